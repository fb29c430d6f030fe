"""The ranks of a model group see one batch and draw alike; a mesh can be given; and errors name their true cause."""

import gc
import inspect
import itertools
import os
import socket
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import torchsteps as ts
from tests.common import eval_step, quiet, train_step
from tests.forking import Raised, on_ranks
from tests.ranks.meshes import KINDS, Check, Job, Learn, Net, cross_entropy, mesh_of, spread, whole_state
from tests.resuming import Noisy, StopAt, tensors
from torchsteps.ranks import failures
from torchsteps.support.tensors import local

pytestmark = pytest.mark.slow


def on_all(ranks, function, *arguments):
    found = on_ranks(ranks, function, *arguments)
    assert not (failed := [own for own in found if not isinstance(own, dict)]), failed
    return found


def refusal(function):
    try:
        function()
    except Exception as error:
        return Raised(error).text
    return "nothing was raised"


def what_ranks_see(kind):
    """Each has another seed, and the stages of a pipeline draw different amounts."""
    mesh = mesh_of(*KINDS[4][kind].items())
    ts.seed(dist.get_rank())
    model, seen = Net(), []
    if "tp" in kind:
        spread(model, KINDS[4][kind])

    def look(module, batch):
        seen.append((batch[0].tolist(), torch.rand(1 + dist.get_rank() // 2 * ("pp" in kind))[0].item()))
        return len(batch[0])

    stage = eval_step(look) | ts.Iteration(model, DataLoader(Noisy(10), 2, shuffle=True)) | {"samples": ts.Sum()}
    report = (stage | ts.Epoch(2)).run(verbose=False, mesh=mesh if "pp" in kind else None)
    return {"seen": seen[:2] + seen[3:5], "samples": report.history["samples"], "weights": whole_state(model)}


@pytest.mark.parametrize(("kind", "groups"), [("dp+tp", [(0, 1), (2, 3)]), ("pp+dp", [(0, 2), (1, 3)])])
def test_a_model_group_has_the_same_batches_and_dropout_and_counts_once(kind, groups):
    found = on_all(4, what_ranks_see, kind)
    assert all(found[first]["seen"] == found[second]["seen"] for first, second in groups)
    assert all(a != b for a, b in zip(found[0]["seen"], found[3]["seen"], strict=True))
    assert all(own["samples"] == [10, 10] for own in found)
    heads = [own["weights"]["head.weight"] for own in found]
    assert [torch.equal(heads[0], head) for head in heads] == [True, True, "tp" in kind, "tp" in kind]


class SplitByHand(nn.Module):
    """Tensor parallelism in plain tensors: each rank has half of the hidden units, and all have the bias."""

    def __init__(self, ranks):
        super().__init__()
        torch.manual_seed(0)
        up, down = torch.randn(4, 6), torch.randn(6, 3)
        own = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3) if ranks > 1 else slice(None)
        self.up, self.down, self.bias = (nn.Parameter(x.clone()) for x in (up[:, own], down[own], torch.zeros(3)))
        self.ranks = ranks

    def forward(self, x):
        own = (x @ self.up).tanh() @ self.down
        if self.ranks > 1:
            own = own + (collectives.all_reduce(own.detach()) - own.detach())
        return own + self.bias


def split_by_hand(ranks, mesh=None, *more):
    model = SplitByHand(ranks)
    config = ts.TrainConfig(epochs=2, clip_norm=0.2, accumulate=2, seed=0, mesh=mesh, verbose=False)
    trainer = ts.Trainer(ts.descent.SGD(0.5, momentum=0.5), config=config)
    if more:
        ts.pipe(trainer.pipeline(model, nn.CrossEntropyLoss(), tensors(14), batch_size=4), *more).run(
            verbose=False, mesh=mesh
        )
    else:
        trainer.fit(model, nn.CrossEntropyLoss(), tensors(14), batch_size=4)
    outputs = eval_step(lambda module, batch: module(batch)) | ts.Iteration(model, [torch.eye(4)]) | ts.Collect()
    return outputs()  # This run is given no mesh.


def given_meshes(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    split_by_hand(2, mesh, StopAt(2), ts.Checkpoint(folder))
    unnamed = init_device_mesh("cpu", (2,))
    return {
        "outputs": [
            split_by_hand(2, mesh),
            split_by_hand(2, mesh["dp"]),
            split_by_hand(2, mesh, ts.Checkpoint(folder)),
        ],
        "unnamed": refusal(lambda: split_by_hand(2, unnamed)),
    }


def test_a_given_mesh_tells_what_the_model_does_not_show(tmp_path):
    for own in on_all(2, given_meshes, tmp_path):
        torch.testing.assert_close(own["outputs"], [split_by_hand(1)] * 3)
        assert torch.equal(own["outputs"][0], own["outputs"][2])
        assert "Say it in mesh_dim_names" in own["unnamed"]
    with pytest.raises(ts.PipeError, match="mesh must be one of torch's"):
        ts.TrainConfig(mesh=(2, 2))


def with_sharded_logits(ranks):
    ts.seed(0)
    model = Net()
    if ranks > 1:
        plan = {"head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)}
        parallelize_module(model, mesh_of(("tp", 2))["tp"], plan)

    def forward(module, batch):
        logits = module(batch[0])
        return cross_entropy(logits, batch[1]), logits

    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.5), accumulate=3)
    results = {
        "loss": ts.Select(0) | ts.Mean(),
        "size": ts.Select(1) | (lambda logits: logits.abs().mean()) | ts.Mean(),
    }
    run = train_step(forward) | optimize | ts.Iteration(model, Job().data(12, 2, shuffle=False)) | results
    with loss_parallel():
        return {"last": quiet(run).last, "weights": whole_state(model)}


def test_a_loss_of_dtensors_counts_its_tokens_and_ops_get_plain_tensors():
    for own in on_all(2, with_sharded_logits, 2):
        torch.testing.assert_close(own, with_sharded_logits(1))


def tensors_left_to_the_collector(kind):
    """The batches are uneven, so that each collective call is looked at."""

    def clear_up(module, args):
        if not began:  # What the start of a run leaves does not grow with it.
            began.append(gc.collect())
            gc.set_debug(gc.DEBUG_SAVEALL)

    (pipe, model, _), began = Job.of(kind, 2, samples=13).build(), []
    quiet(Job.of(kind, 2).build()[0])  # torch fills its caches.
    model.register_forward_pre_hook(clear_up)
    quiet(pipe)
    gc.collect()
    frames = [thing for thing in gc.garbage if inspect.isframe(thing)]
    return {x.f_code.co_name: x.f_lineno for x in frames if any(map(torch.is_tensor, x.f_locals.values()))}


def test_what_fsdp_has_gathered_is_freed_at_once():
    assert on_all(2, tensors_left_to_the_collector, "fsdp") == [{}, {}]


def dry_runs(kind):
    job = Job.of(kind, 2, samples=8)
    pipe, model, _ = job.build()
    pipe.check(verbose=False)
    quiet(pipe)
    return {"checked": whole_state(model), "plain": job.run()["weights"]}


@pytest.mark.parametrize("kind", ["tp", "fsdp", "pp", "zero"])
def test_a_check_leaves_no_trace(kind):
    for own in on_all(2, dry_runs, kind):
        torch.testing.assert_close(own["checked"], own["plain"], rtol=0, atol=0)


def sought(kind, folder):
    job = Job.of(kind, 2, samples=32, epochs=1, dropout=0.2)
    early = job.run(folder / "early", stop=3 * job.accumulate)
    job.run(folder / "all", keep_every=2)
    pipe, model, _ = job.build()
    (pipe | ts.Checkpoint(folder / "all", keep_every=2)).seek(3)
    return early["weights"], whole_state(model)


def recovered(kind):
    pipe, model, _ = Job.of(kind, 2, samples=16, epochs=1, accumulate=1).build()
    calls = itertools.count()

    def spoil(parameter):
        if next(calls) == 2:
            local(parameter.grad).fill_(torch.nan)

    if dist.get_rank():
        model.blocks["1"].up.weight.register_post_accumulate_grad_hook(spoil)
    report = quiet(pipe | ts.Recover())
    return [action["action"] for action in report.recoveries], whole_state(model)


def sought_and_recovered(folder):
    return {kind: (sought(kind, folder / kind), recovered(kind)) for kind in ("tp", "fsdp", "pp", "zero")}


def test_seek_finds_a_step_and_recover_leaves_out_on_all_ranks_what_one_has_spoilt(tmp_path):
    first, second = on_all(2, sought_and_recovered, tmp_path)
    for kind, ((early, found), (actions, weights)) in [*first.items(), *second.items()]:
        torch.testing.assert_close(found, early, rtol=0, atol=0)
        assert len(actions) == 1 and all(weight.isfinite().all() for weight in weights.values()), kind


def mistakes():
    model = Net()
    spread(model, KINDS[2]["tp"])
    rows = Job().data(8, 2, shuffle=False).dataset
    by_world_rank = DataLoader(rows, 2, sampler=DistributedSampler(rows))
    stage = nn.ModuleDict({f"layer{dist.get_rank()}": nn.Linear(2, 2)})
    whole = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    halves = Learn() | ts.Optimize(torch.optim.SGD(whole[dist.get_rank()].parameters(), 0.1))
    return {
        "optimizers of only some": refusal(lambda: quiet(halves | ts.Iteration(whole, [0]))),
        "has given them different ones": refusal(lambda: quiet(Check() | ts.Iteration(model, by_world_rank))),
        "has only a part of it": refusal(lambda: (Check() | ts.Iteration(model, by_world_rank)).run(alone=True)),
        'a dimension "pp"': refusal(lambda: quiet(Learn() | ts.Iteration(stage, [0]))),
    }


def test_what_would_train_wrongly_or_hang_is_refused():
    for own in on_all(2, mistakes):
        assert all(words in text for words, text in own.items()), own


def one_rank_tests(alone):
    inputs = torch.arange(11.0)[:, None]
    trainer = ts.Trainer(config=ts.TrainConfig(verbose=False))
    trainer.fit(nn.Linear(1, 1), nn.MSELoss(), (inputs, inputs), batch_size=2)
    if dist.get_rank():
        return None
    report = trainer.test(nn.Identity(), nn.L1Loss(), (inputs, 0 * inputs), alone=alone)
    return report.last["test/loss"], trainer.predict(nn.Identity(), (inputs,), alone=alone).flatten().tolist()


def test_one_rank_tests_alone_and_is_told_so_if_it_does_not():
    assert on_ranks(2, one_rank_tests, True)[0] == (5, list(range(11)))
    text = on_ranks(2, one_rank_tests, False)[0].text
    assert "rank 1 has ended before this run began" in text and "alone=True" in text and "killed" not in text


def fails(errors):
    def forward(module, batch):
        time.sleep(0.3 * dist.get_rank())
        if error := errors[dist.get_rank()]:
            raise error
        return module(batch).sum()

    model = nn.Linear(2, 1)
    optimize = ts.Optimize(torch.optim.SGD(model.parameters()))
    return refusal(lambda: quiet(train_step(forward) | optimize | ts.Iteration(model, [torch.ones(1, 2)] * 4)))


def fail_in_turn():
    own = dist.DistBackendError("NCCL error: unhandled cuda error"), RuntimeError("Connection reset by the database")
    return {"alone": [fails((error, None)) for error in own], "both": fails((KeyError("first"), KeyError("second")))}


def test_an_error_is_blamed_on_another_rank_only_if_that_is_known():
    first, second = on_all(2, fail_in_turn)
    assert not any("elsewhere" in text for text in [*first["alone"], first["both"], second["both"]])
    assert "rank 0 failed with DistBackendError" in second["alone"][0]
    assert "rank 0 failed with RuntimeError: Connection reset by the database" in second["alone"][1]


def fails_inside_the_model(flag):
    """Rank 1 waits in the script's own process group, and rank 0 lives on."""
    failures.GRACE_SECONDS = 0.2
    model = Net()
    spread(model, KINDS[2]["tp"])

    def forward(module, batch):
        if dist.get_rank() == 0:
            raise KeyError("planted")
        return cross_entropy(module(batch[0]), batch[1]).item()

    text = refusal(lambda: quiet(eval_step(forward) | ts.Iteration(model, Job().data(4, 2, shuffle=False))))
    if dist.get_rank() == 1:
        flag.touch()
    while not os.path.exists(flag):
        time.sleep(0.02)
    return {"text": text}


def test_a_failed_rank_frees_one_that_waits_where_our_messages_do_not_reach(tmp_path):
    assert "rank 0 failed with KeyError: 'planted'" in on_all(2, fails_inside_the_model, tmp_path / "freed")[1]["text"]


def overflows_in_one_part(kind):
    """In the second update, only a gradient that rank 1 holds is not finite."""
    dist.init_process_group("gloo")
    model, mesh = SplitByHand(2), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    if kind == "DTensor":
        model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
        parallelize_module(model, mesh, {"1": ColwiseParallel(output_layouts=Replicate())})

    class Overflow(ts.Optimize):
        def backward(self, loss):
            super().backward(loss)
            if dist.get_rank() == 1 and self.context.progress.total_batches_processed == 1:
                local(list(model.parameters())[-2].grad).fill_(torch.inf)

    step = train_step(lambda module, batch: module(batch).float().square().mean()) | ts.Autocast(
        torch.float16, init_scale=8
    )
    run = step | Overflow(torch.optim.SGD(model.parameters(), 0.01)) | ts.Iteration(model, [torch.eye(4)] * 4)
    steps = len(run.run(verbose=False, mesh=mesh).state_loss_map)
    return {"steps": steps, "scale": run[Overflow].get_extra_state()["scaler"]["scale"]}


@pytest.mark.parametrize("kind", ["by hand", "DTensor"])
def test_an_overflow_in_one_part_of_a_model_lowers_the_scale_of_all(kind):
    assert on_all(2, overflows_in_one_part, kind) == [{"steps": 3, "scale": 4}] * 2


def outlives_a_foreign_socket():
    """Another thread, as of a tracker, has a connection open while the ranks meet, and closes it later."""
    failures.GRACE_SECONDS = 0
    model, new_group, opened = Net(), dist.new_group, []
    spread(model, KINDS[2]["tp"])
    with socket.create_server(("127.0.0.1", 0)) as server:

        def while_connecting(*arguments, **options):
            opened.append(socket.create_connection(server.getsockname()))
            return new_group(*arguments, **options)

        def forward(module, batch):
            while opened:
                opened.pop().close()
            time.sleep(0.4)
            return cross_entropy(module(batch[0]), batch[1])

        dist.new_group = while_connecting
        return quiet(eval_step(forward) | ts.Iteration(model, Job().data(6, 2, shuffle=False))).last


def test_only_the_loss_of_a_rank_closes_the_scripts_groups():
    assert all("loss" in own for own in on_all(2, outlives_a_foreign_socket))
