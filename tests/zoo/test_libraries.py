"""What is particular to a library, and is no cell of the table."""

import json

import pytest
import torch
from hydra.utils import instantiate
from tensordict import TensorDict
from torch_geometric.data import Data, TemporalData
from torch_geometric.loader import DenseDataLoader, TemporalDataLoader
from transformers import AutoModelForCausalLM

import torchsteps as ts
from tests import resuming
from tests.common import over
from tests.state import trials
from tests.zoo.by_hand import OneProcess
from tests.zoo.programs import common, sentences, with_hydra, with_tensordict, with_transformers


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_gradient_checkpointing_computes_each_block_twice():
    """It changes no number, so the table cannot tell whether it is on."""
    program, calls = with_transformers.recomputing(), []
    block = program.state()["model"].transformer.h[0]
    block.ln_1.register_forward_pre_hook(lambda module, _: calls.append(module.training))
    report = program.pipe(ts.Iteration).run(verbose=False)
    assert calls.count(True) == 2 * report.progress["train"].total_batches_processed


def test_generated_text_reaches_a_writer_also_across_stops(tmp_path):
    saved, tokenizer = sentences.saved_gpt(), sentences.tokenizer()
    prompts = tokenizer(["the cat", "a dog"], return_tensors="pt")

    def generate(model, batch):
        return tokenizer.batch_decode(model.generate(**batch, do_sample=True, max_new_tokens=4))

    class Generate(ts.steps.Eval):
        def forward(self, module, batch):
            return generate(module, batch)

    def parts():
        ts.seed(0)
        model = AutoModelForCausalLM.from_pretrained(saved)
        return model, with_transformers.causal_data(), torch.optim.AdamW(model.parameters(), lr=0.05)

    def build(log):
        model, data, optimizer = parts()
        stages = {
            "train": sentences.Learn() | ts.Optimize(optimizer) | ts.Iteration(model, data),
            "samples": Generate() | ts.Iteration(model, [prompts]) | {"text": ts.Collect()},
        }
        return stages | ts.Epoch(2) | ts.writers.JSONL(tmp_path / log), model

    (model, data, optimizer), expected = parts(), []
    for _ in range(2):
        common.train(OneProcess(len), model, data, optimizer, sentences.by_next_tokens)
        expected.append("\n".join(generate(model.eval(), prompts)))
    assert expected[0] != expected[1]

    whole, _ = resuming.unbroken(lambda: build("whole.jsonl"))
    assert resuming.with_stops(lambda: build("resumed.jsonl"), tmp_path / "run", [1, 4, 3]) == whole
    for log in ("whole.jsonl", "resumed.jsonl"):
        assert [json.loads(line)["samples/text"] for line in (tmp_path / log).read_text().splitlines()] == expected


def test_the_generator_of_a_collator_is_saved(tmp_path):
    """Only within one process: in another, the collator itself makes a new one."""

    def build():
        ts.seed(0)
        program = with_transformers.masked(seed=1)
        return program.pipe(ts.Iteration), program.state()["model"]

    assert resuming.with_stops(build, tmp_path / "run", [1, 8, 8]) == resuming.unbroken(build)[0]


@pytest.mark.filterwarnings("error")
def test_a_config_of_hydra_as_arguments_and_as_hyperparameters(tmp_path):
    config, model = with_hydra.compose(), common.network()
    optimize = instantiate(config.optimize, instantiate(config.optimizer)(model.parameters()))
    writer = ts.writers.CSV(tmp_path / "log.csv", hyperparameters=config)
    run = common.Learn() | optimize | ts.Iteration(model, instantiate(config.data)) | ts.Epoch(1) | writer
    assert run.run(verbose=False).history["lr"] == [0.05] * 4
    written = json.loads((tmp_path / "log.csv.json").read_text())["hyperparameters"]
    assert (written["optimizer/lr"], written["optimizer/betas"]) == (0.05, "[0.8, 0.9]")


def test_collecting_tensorclasses():
    whole = with_tensordict.Samples(*resuming.tensors(14), batch_size=[14])
    joined = (over(whole.split(4)) | ts.Collect())()
    assert type(joined) is dict  # and no Samples with the batch size of its last part
    assert torch.equal(joined["inputs"], whole.inputs) and torch.equal(joined["labels"], whole.labels)


def test_stacked_graphs_and_events_are_counted():
    graphs = [Data(x=torch.zeros(5, 4), adj=torch.zeros(5, 5), y=torch.zeros(1)) for _ in range(9)]
    events = TemporalData(src=torch.arange(9), dst=torch.arange(9) + 3, t=torch.arange(9), msg=torch.zeros(9, 4))
    for loader in (DenseDataLoader(graphs, 4), TemporalDataLoader(events, 4)):
        assert list(over(loader) | (lambda batch: ts.Op().context.weight)) == [4, 4, 1]


def _sum_of(tensordict):
    return sum(value.sum() for value in tensordict.values(include_nested=True, leaves_only=True))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("place", ["attribute", "variable"])
def test_a_tensordict_whose_keys_and_shapes_change_comes_back(place, tmp_path):
    def build():
        def remember(step):
            number = step.context.step
            memory["recent", str(number % 4)] = torch.rand(2, number + 1)
            memory.pop("first", None)
            memory["count"] += 1
            return _sum_of(memory)

        memory = TensorDict({"count": torch.zeros(2), "first": torch.ones(2)}, [2])
        return trials.run_of(trials.Fit(remember, held=memory if place == "attribute" else None))

    trials.assert_exact(build, tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_buffer_of_tensordicts_comes_back(tmp_path):
    def collect(step):
        step.buffer.append(TensorDict({"next": {"reward": torch.rand(2)}}, [2]))
        return sum(map(_sum_of, step.buffer))

    trials.assert_exact(lambda: trials.run_of(trials.Fit(collect, buffer=[])), tmp_path)
