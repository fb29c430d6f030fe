"""No rank waits for ever, and none loses a save through another."""

import os
import signal
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_gather
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests.common import eval_step, quiet, train_step
from tests.forking import Raised, on_ranks
from tests.resuming import Check, Learn, StopAt, loader, outcome, tensors

pytestmark = pytest.mark.slow


def rank():
    return int(os.environ["RANK"])


def stage(data=None, step=None, width=3, **options):
    ts.seed(0)
    model = nn.Linear(4, width)
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1), **options)
    return (step or Learn()) | optimize | ts.Iteration(model, loader(20) if data is None else data)


def each(function, cases, *args):
    """One launch serves all cases, which also shows that ranks can run again after an error."""
    found = {}
    for name in cases:
        try:
            found[name] = function(name, *args)
        except Exception as error:
            found[name] = Raised(error)
    return found


def valid():
    return {"valid": Check() | ts.Iteration(nn.Linear(4, 3), loader())}


def with_rate(rate):
    model = nn.Linear(4, 3)
    return Learn() | ts.Optimize(torch.optim.SGD(model.parameters(), rate)) | ts.Iteration(model, loader())


PIPES = {
    "rank 0 has valid: Iteration": lambda: {"train": stage(), **({} if rank() else valid())} | ts.Epoch(1),
    "rank 1 has Epoch(epochs=2)": lambda: stage() | ts.Epoch(1 + rank()),
    "rank 1 has Epoch(steps=4)": lambda: stage() | ts.Epoch(steps=3 + rank()),
    "rank 1 has Optimize(accumulate=2": lambda: stage(accumulate=1 + rank()),
    "under Every(3)": lambda: stage() | {"check": ts.Every(2 + rank(), valid()["valid"])},
    "rank 1 has EarlyStop(monitor=loss": lambda: ts.pipe(stage(), ts.Epoch(1), *[ts.EarlyStop("loss", 1)] * rank()),
    "rank 1 has a tensor (4, 4) torch.float32 in stage 'train'": lambda: stage(width=3 + rank()),
    "rank 1 has lr=0.2 in its SGD": lambda: with_rate(0.1 + rank() / 10),
    "allowed": lambda: ts.pipe(stage(), ts.Epoch(1), *[ts.Log(), ts.Every(2, print), ts.Monitor()] * rank()),
}


def run_pipe(name):
    return quiet(PIPES[name]()).last


def test_pipes_that_differ_are_shown_before_the_first_batch():
    for found in on_ranks(2, each, run_pipe, list(PIPES)):
        assert list(found.pop("allowed")) == ["loss"]
        for words, raised in found.items():
            assert raised.kind == "PipeError" and words in raised.text and "raised in" not in raised.text


def warnings_on_data(sharded):
    model = nn.Linear(4, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quiet(Check() | ts.Iteration(model, loader(20 + 8 * rank()), sharded=sharded) | ts.Epoch(2))
    return [str(warning.message) for warning in caught]


def test_data_that_differs_is_not_shared_out_in_silence():
    first, second = on_ranks(2, each, warnings_on_data, [False, None])
    assert len(first[False]) == 1 and "[5, 7] batches" in first[False][0] and "sharded=False" in first[False][0]
    assert first[None] == second[None] == second[False] == []


class Contrastive(Learn):
    def forward(self, module, batch):
        everyones = [torch.empty_like(batch[0]) for _ in range(2)]
        all_gather(everyones, batch[0])
        return super().forward(module, batch)[0] + torch.cat(everyones).mean()


def reduces(module, batch):
    dist.all_reduce(torch.ones(()))
    return module(batch[0]).sum()


def gathers(module, batch):
    return float(len(ts.Op().context.gather(None)))


def skips_its_own_optimizer():
    def forward(module, batch):
        if not rank():
            module(batch[0]).sum().backward()
            step.optimizer.step()

    step, model = train_step(forward), nn.Linear(4, 3)
    step.optimizer = torch.optim.SGD(model.parameters())
    return step | ts.Iteration(model, loader(16))


TALKING = {
    "no batch": lambda: stage(loader(20), Contrastive()),
    "no batch, before another stage": lambda: ts.pipe({"train": stage(loader(20), Contrastive()), **valid()}),
    "no batch in the first turn": lambda: stage(loader(4), Contrastive()),
    "no batch, no length": lambda: stage(lambda: (batch for batch in loader(20)), train_step(reduces), accumulate=2),
    "no batch in an op": lambda: stage() | (lambda output: dist.barrier()),
    "no batch for gather": lambda: eval_step(gathers) | ts.Iteration(None, loader(20)),
    "different shapes": lambda: stage(loader(14), Contrastive()),
    "out of step": skips_its_own_optimizer,
    "fine with drop_last": lambda: stage(loader(22, drop_last=True), Contrastive()),
    "fine with short batches": lambda: stage(loader(14), train_step(reduces)),
}


def run_talking(name):
    return len(quiet(TALKING[name]()).state_loss_map)


def test_a_step_that_talks_to_other_ranks_works_or_fails_with_the_cure():
    for found in on_ranks(2, each, run_talking, list(TALKING)):
        assert (found.pop("fine with drop_last"), found.pop("fine with short batches")) == (2, 2)
        assert "out of step" in found.pop("out of step").text
        for name, raised in found.items():
            assert ("no batch" if "no batch" in name else name) in raised.text and "drop_last=True" in raised.text


class Logs(Learn):
    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks

    def forward(self, module, batch):
        if self.context.rank in self.ranks:
            self.context.log("x", [5, 3, 4, 1, 2, 2, 2, 2, 2][self.context.step] + self.context.rank)
        return super().forward(module, batch)


def watch(name, folder):
    step = Logs([int(word) for word in name.split() if word.isdigit()])
    added = lambda record: {"x": [5, 3, 4, 4, 4][record.epoch]} if rank() == 1 and "added" in name else None  # noqa: E731
    run = stage(loader(20), step) | ts.Epoch(5) | added | ts.EarlyStop("x", 2)
    report = quiet(run | ts.Checkpoint(folder / name, best="x"))
    best = ts.Report.load(next(path for path in sorted((folder / name).glob("ch*"), reverse=True) if is_best(path)))
    return len(report.state_loss_map), len(best.state_loss_map)


def is_best(path):
    return '"is_best": true' in (path / "manifest.json").read_text()


def test_a_watched_value_may_come_from_any_rank(tmp_path):
    # Rank 1 has no batch in steps 3, 6 and 9, so by itself it logs 6, 4, 2 (in step 4), 3, 3 (in step 7).
    expected = {"logged by 0 and 1": (6, 4), "logged by 0": (6, 4), "logged by 1": (7, 4), "added": (12, 6)}
    assert on_ranks(2, each, watch, list(expected), tmp_path) == [expected] * 2


class Fails(ts.Op):
    def __init__(self, where, stops):
        super().__init__()
        self.where, self.stops = where, stops

    def fail(self, where, step):
        if (where, step, 1) == (self.where, self.context.step, self.context.rank):
            raise MemoryError

    def forward(self, output):
        if self.stops and self.context.step == 1:
            self.context.stop()
        self.fail("the next batch", 3)

    def between_batches(self):
        self.fail("the boundary", 2)

    def teardown(self):
        self.fail("teardown", 2)


def save_and_fail(name, folder):
    sync = os.fsync
    os.fsync = lambda descriptor: (time.sleep(0.05), sync(descriptor))  # A slow disk.
    where, _, stops = name.partition(", ")
    try:
        quiet(
            stage(loader(40))
            | Fails(where, stops)
            | ts.Epoch(1)
            | ts.Checkpoint(folder / name, every=None if stops else 2)
        )
    finally:
        os.fsync = sync


def test_an_error_on_one_rank_discards_no_save_that_is_under_way_or_due(tmp_path):
    names = ["the next batch", "the boundary", "the boundary, at a stop", "teardown, at a stop"]
    for found in on_ranks(2, each, save_and_fail, names, tmp_path):
        assert all("MemoryError" in repr(raised) for raised in found.values()), found
    assert {name: len(ts.Report.load(tmp_path / name).state_loss_map) for name in names} == dict.fromkeys(names, 2)


def dies(folder, step):
    def die(output):
        if rank() == 1 and ts.Op().context.step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    quiet(stage(loader(200, num_workers=1)) | die | ts.Epoch(1) | ts.Checkpoint(folder, every=1))


@pytest.mark.parametrize(("size", "step"), [(2, 1), (2, 4), (3, 3)])
def test_when_a_rank_dies_the_others_say_so(size, step, tmp_path):
    found = on_ranks(size, dies, tmp_path, step)
    assert found.pop(1) == "exit status -9"
    assert all("rank 1 has died or was killed" in raised.text for raised in found), found


def fails_and_lives_on():
    run = stage(loader(200, num_workers=1)) | ts.Every(3, lambda output: 1 / (1 - rank()))
    try:
        quiet(run)
    except Exception as error:
        dist.barrier()
        return Raised(error)


def test_a_rank_that_fails_frees_the_others_although_its_workers_live():
    assert all("ZeroDivisionError" in repr(raised) for raised in on_ranks(2, fails_and_lives_on))


def fails_while_one_is_late_and_one_is_idle(failing):
    """The votes go round in a ring, so the idle rank has the failing rank's, and waits for the late one alone."""
    idle, late = (failing + 1) % 3, (failing + 2) % 3

    def batches():
        yield tensors(4)
        if rank() == late:
            time.sleep(0.6)
        if rank() != idle:
            yield tensors(4)

    class Failing(Learn):
        def forward(self, module, batch):
            if rank() == failing and self.context.step == 1:
                time.sleep(0.2)
                raise ValueError("planted")
            return super().forward(module, batch)

    model = nn.Linear(4, 3)
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
    try:
        quiet(Failing() | optimize | ts.Iteration(model, batches, sharded=True))
    except Exception as error:
        dist.barrier()  # The error's traceback still holds the group.
        return Raised(error)


def test_a_rank_that_hears_of_an_error_frees_those_that_wait_for_it():
    for found in on_ranks(3, each, fails_while_one_is_late_and_one_is_idle, range(3)):
        assert all("planted" in repr(found[failing]) for failing in range(3)), found


def resume_a_list(folder):
    data = list(DataLoader(TensorDataset(*tensors(40)), 4))
    runs = [
        stage(data) | ts.Epoch(2) | StopAt(stop) | ts.Checkpoint(folder / name)
        for name, stop in (("a", None), ("b", 2), ("b", None))
    ]
    return [outcome(quiet(run), run[ts.Iteration].module) for run in runs][::2]


def test_a_list_of_batches_resumes_inside_the_first_pass(tmp_path):
    for unbroken, resumed in on_ranks(2, resume_a_list, tmp_path):
        assert resumed == unbroken
