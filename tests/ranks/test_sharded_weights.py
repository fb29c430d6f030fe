"""Sharded weights in and out: the files, ts.load, export, on_save, best weights and URLs."""

import json
import math
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.local import LocalFileSystem
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import torchsteps as ts
from tests.common import quiet, train_step
from tests.forking import on_ranks
from tests.ranks.meshes import KINDS, Job, Net, spread, whole_state
from tests.resuming import StopAt
from torchsteps.__main__ import main
from torchsteps.storage import shard_writing

pytestmark = pytest.mark.slow
SAVED = {"fsdp+tp": 4, "pp+tp": 4, "plain": 1}


def on_all(ranks, function, *arguments):
    found = on_ranks(ranks, function, *arguments)
    assert not (failures := [own for own in found if not isinstance(own, dict)]), failures
    return found


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def train_and_save(folder):
    return {kind: Job.of(kind, 4, samples=8).run(folder / kind) for kind in SAVED if SAVED[kind] == 4}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of the runs, and for each its whole weights and average."""
    folder = tmp_path_factory.mktemp("runs")
    found = [*on_all(4, train_and_save, folder), {"plain": Job(samples=8).run(folder / "plain")}]
    wholes = {kind: {"weights": {}, "average": {}} for kind in SAVED}
    for own in found:
        for kind, result in own.items():
            for part in ("weights", "average"):
                wholes[kind][part] |= result[part]
    return folder, wholes


def load_sharded(folder):
    found = {}
    for kind in SAVED:
        for target in ("fsdp", "tp"):
            with torch.device("meta"):
                model = Net()
            spread(model, KINDS[2][target])
            found[kind, target] = whole_state(ts.load(folder / kind, model))
            model(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
    return found


def test_any_checkpoint_fills_a_plain_a_meta_and_a_sharded_model_and_is_exported_whole(runs, tmp_path):
    folder, wholes = runs
    for (kind, _), state in on_all(2, load_sharded, folder)[1].items():
        assert_equal(state, wholes[kind]["weights"])
    for kind, whole in wholes.items():
        with torch.device("meta"):
            empty = Net()
        assert_equal(ts.load(folder / kind, empty).state_dict(), whole["weights"])
        assert_equal(ts.load(folder / kind, Net(), stage="valid").state_dict(), whole["average"])

        assert main(["export", str(folder / kind), str(tmp_path / kind), "--stage", "valid"]) == 0
        index = json.loads((tmp_path / kind / "model.safetensors.index.json").read_text())
        exported = {key: load_file(tmp_path / kind / file)[key] for key, file in index["weight_map"].items()}
        assert_equal(exported, whole["average"])
        assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in exported.values())
        assert len(set(index["weight_map"].values())) >= SAVED[kind]


def test_shards_are_safetensors_that_torch_reads_and_a_damaged_one_is_passed_over(runs, tmp_path):
    folder, wholes = runs
    run = shutil.copytree(folder / "fsdp+tp", tmp_path / "run")
    older, newest = sorted(run.glob("checkpoint-*"))
    assert {path.suffix for path in (newest / "shards").iterdir()} == {".safetensors", ".json"}
    state = {f"train/module:{key}": torch.empty_like(x) for key, x in wholes["fsdp+tp"]["weights"].items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(newest / "shards")))
    assert_equal(list(state.values()), list(wholes["fsdp+tp"]["weights"].values()))

    index = json.loads((newest / "shards/index.json").read_text())
    file = newest / index["train/module:head.weight"][-1]["file"]
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    with pytest.warns(UserWarning, match="damaged"):
        assert_equal(ts.load(run, Net()).state_dict(), ts.load(older, Net()).state_dict())


@pytest.mark.parametrize("shape", [(1000, 1024), (1, 3, 2**19), (2**20 + 5,)])
def test_a_large_shard_is_cut_into_files_that_torch_puts_together(tmp_path, shape):
    whole = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)
    chunk = shard_writing.Chunk(whole, (0,) * len(shape), shape, is_weight=True)
    chunks = {"small": chunk._replace(values=torch.ones(3), offsets=(0,), shape=(3,)), "large": chunk, "tied": chunk}
    files = shard_writing.sort_into_files(chunks, 0, [shard_writing.names_of(chunks)])
    shard_writing.write(tmp_path, files, 0, live=False)

    state = {key: torch.empty(chunk.shape) for key, chunk in chunks.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "shards")))
    assert_equal(state, {key: chunk.values for key, chunk in chunks.items()})
    assert max(path.stat().st_size for path in (tmp_path / "shards").iterdir()) < 2**20 + 1000


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))


def test_a_meta_model_gets_its_computed_buffers_and_keeps_its_ties_and_from_pretrained_reads_an_export(tmp_path):
    from transformers import AutoModelForCausalLM

    model, tokens = tiny_llama(), torch.arange(8)[None]
    step = train_step(lambda module, batch: module(batch, labels=batch).loss)
    quiet(
        step
        | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
        | ts.Iteration(model, [tokens])
        | ts.Epoch(1)
        | ts.Checkpoint(tmp_path / "run")
    )
    with torch.device("meta"):
        empty = tiny_llama()
    optimizer = torch.optim.SGD(empty.parameters())
    ts.load(tmp_path / "run", empty)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    exported, facts = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)

    assert not any(facts.values())
    assert all(map(torch.Tensor.is_set_to, optimizer.param_groups[0]["params"], empty.parameters()))
    for loaded in (empty, exported):
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_a_meta_tensor_that_no_checkpoint_holds_is_named_and_nothing_changes(tmp_path):
    def build():
        model = nn.Linear(4, 1)
        model.register_buffer("mask", torch.ones(2**21), persistent=False)
        return model

    model = build()
    stage = ts.Iteration(model, [torch.ones(1, 4)])
    quiet(train_step(lambda module, batch: module(batch).sum()) | stage | ts.Epoch(1) | ts.Checkpoint(tmp_path))
    with torch.device("meta"):
        empty = build()
    with pytest.raises(ts.CheckpointError, match="mask is on the meta device"):
        ts.load(tmp_path, empty)
    assert empty.weight.is_meta


def test_export_says_what_it_cannot_do_and_overwrites_nothing(tmp_path, capsys):
    modules = {"a": nn.Linear(4, 1), "b": nn.Linear(4, 1).requires_grad_(False)}
    step = train_step(lambda module, batch: (module["a"](batch) + module["b"](batch)).sum())
    stage = step | ts.Optimize(torch.optim.SGD(modules["a"].parameters())) | ts.Iteration(modules, [torch.ones(1, 4)])
    quiet(stage | ts.Epoch(1) | ts.Checkpoint(tmp_path / "run", frozen=False))

    def export(*words):
        status = main(["export", str(tmp_path / "run"), str(tmp_path / "out"), *words])
        return status, "".join(capsys.readouterr())

    for words, message in [((), "--module: a, b"), (("--module", "b"), "frozen=False"), (("--best",), "no best")]:
        status, said = export(*words)
        assert status == 2 and message in said and not list(tmp_path.glob("out/*"))
    assert export("--module", "a")[0] == 0
    assert "already holds weights" in export("--module", "a")[1]


def save_the_best(kind, ranks, folder, stop):
    """The validation loss is made to be best after the first of three epochs."""
    pipe, model, _ = Job.of(kind, ranks, samples=8, epochs=3, accumulate=1, is_padded=False).build()
    gathered = []

    def on_save(path, is_best):
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        gathered.append((is_best, {key: tensor.clone() for key, tensor in state.items()}))

    def score(record):
        return {"score": record.epoch} if "valid/loss" in record else None

    saving = ts.Checkpoint(folder, best="score", on_save=on_save)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*and there are now")
        quiet(pipe | score | ts.EarlyStop("score", 5, restore=True) | StopAt(stop) | saving)
    return {"gathered": gathered, "weights": whole_state(model)}


@pytest.mark.parametrize(("first", "second"), [("fsdp", "tp"), ("pp", "fsdp")])
def test_on_save_gathers_on_all_ranks_and_the_best_weights_outlast_a_change_of_mesh(first, second, tmp_path):
    best = {}
    for own in on_all(2, save_the_best, first, 2, tmp_path, 12 if first == "pp" else 6):
        [state] = [state for is_best, state in own["gathered"] if is_best]
        best |= state
    assert_equal(ts.load(tmp_path, Net(), best=True, stage="train").state_dict(), best)
    for own in on_all(2, save_the_best, second, 2, tmp_path, None):
        assert_equal(own["weights"], best)


def fetched_to_resume(kind, url):
    names, get_file = [], LocalFileSystem.get_file

    def noting(self, source, *more, **options):
        names.append(source)
        return get_file(self, source, *more, **options)

    job = Job.of(kind, 4, samples=16)
    unbroken = job.run()
    job.run(url, stop=1, keep=1)
    LocalFileSystem.get_file = noting
    assert_equal(job.run(url, keep=1)["weights"], unbroken["weights"])
    return {"files": {Path(name).name for name in names}}


def test_from_a_url_a_rank_fetches_only_the_shards_that_it_holds(tmp_path):
    found = on_all(4, fetched_to_resume, "hsdp", f"local://{tmp_path}/run")
    for rank, own in enumerate(found):
        writers = {int(name.split("-")[1]) - 1 for name in own["files"] if name.startswith("shard-")}
        assert writers == {rank % 2}
        assert {name for name in own["files"] if name.startswith("rank-")} <= {f"rank-{rank}.pt"}
