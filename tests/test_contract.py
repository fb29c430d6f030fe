"""What holds for every built-in piece."""

import copy
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from tests.common import Check, Kit, Learn, StopAt, assert_same, quiet, weights
from tests.devices.chosen import IS_LIKE_MPS, IS_STANDIN


def cosine(optimizer, total):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)


def around_step(kit, piece):
    return Learn(kit.criterion) | piece | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data) | ts.Epoch(2)


def after_optimize(kit, piece):
    return Learn(kit.criterion) | ts.Optimize(kit.optimizer) | piece | ts.Iteration(kit.model, kit.data) | ts.Epoch(2)


def updater(kit, piece):
    step = Check if isinstance(piece, ts.Search) else Learn
    return step(kit.criterion) | piece | ts.Iteration(kit.model, kit.data) | ts.Epoch(2)


def loop(kit, piece):
    return Learn(kit.criterion) | ts.Optimize(kit.optimizer) | piece | ts.Epoch(2)


def on_loss(kit, piece):
    return kit.train() | {"value": ts.Select(0) | piece, "loss": ts.Select(0) | ts.Mean()} | ts.Epoch(2)


def as_a_count(kit, piece):
    return kit.train() | {"has rate": piece | ts.pipe(bool), "loss": ts.Select(0) | ts.Mean()} | ts.Epoch(2)


def on_output(kit, piece):
    return kit.train() | piece | ts.Epoch(2)


def as_model(kit, piece):
    return {"train": kit.train() | piece, "valid": Check(kit.criterion) | ts.Iteration(piece, kit.held_out)} | ts.Epoch(
        2
    )


def on_stage(kit, piece):
    return kit.train() | piece


def on_records(kit, piece):
    return kit.train() | ts.Epoch(2) | piece


PIECES = {
    "Autocast": (lambda kit: ts.Autocast(torch.bfloat16), around_step),
    "Branches": (lambda kit: ts.Branches({"mean": ts.Mean()}), on_loss),
    "Capture": (lambda kit: ts.Capture(), after_optimize),
    "Checkpoint": (lambda kit: ts.Checkpoint("run"), on_records),
    "Collect": (lambda kit: ts.Collect(), on_loss),
    "Compile": (lambda kit: ts.Compile(disable=True), around_step),
    "ConfigHandler": (lambda kit: ts.ConfigHandler(ts.TrainConfig(seed=0)), on_records),
    "EMA": (lambda kit: ts.EMA(kit.model, 0.5), as_model),
    "EarlyStop": (lambda kit: ts.EarlyStop("loss", 2, restore=True), on_records),
    "Epoch": (lambda kit: ts.Epoch(2), on_stage),
    "Every": (lambda kit: ts.Every(2, ts.Sum()), on_loss),
    "Iteration": (lambda kit: ts.Iteration(kit.model, kit.data, batches=4), loop),
    "Log": (lambda kit: ts.Log(), on_records),
    "Logger": (lambda kit: ts.Logger(), on_records),
    "Mean": (lambda kit: ts.Mean(every=4), on_loss),
    "Monitor": (lambda kit: ts.Monitor(), on_records),
    "Optimize": (lambda kit: ts.Optimize(kit.optimizer, accumulate=4, scheduler=cosine), updater),
    "Pipeline": (lambda kit: ts.Branches({"x": ts.Select(1, 2) | MulticlassAccuracy(3)}), on_output),
    "Rate": (lambda kit: ts.Rate(every=4), as_a_count),
    "Recover": (lambda kit: ts.Recover(spike=10), on_records),
    "Schedule": (lambda kit: ts.Schedule(StepLR(kit.optimizer, 1)), on_records),
    "Search": (lambda kit: ts.Search(ts.SPSA(kit.model.parameters(), seed=0)), updater),
    "Select": (lambda kit: ts.Select(0), on_loss),
    "StopOnNaN": (lambda kit: ts.StopOnNaN(), around_step),
    "Sum": (lambda kit: ts.Sum(), on_loss),
    "TimeLimit": (lambda kit: ts.TimeLimit(hours=1), on_records),
    "CSV": (lambda kit: ts.writers.CSV("log.csv"), on_records),
    "JSONL": (lambda kit: ts.writers.JSONL("log.jsonl"), on_records),
}


def test_every_built_in_piece_is_listed():
    classes = {name for name in ts.__all__ if inspect.isclass(kind := getattr(ts, name)) and issubclass(kind, ts.Piece)}
    assert classes - {"Piece", "Op", "Accumulator", "Driver", "Updater"} <= set(PIECES)


class Case:
    outcomes = {}

    def __init__(self, name, folder, monkeypatch):
        self.name, self._folder, self._monkeypatch = name, folder, monkeypatch

    def build(self):
        """A new kit, piece and run, in a new working folder."""
        folder = self._folder / str(len(list(self._folder.iterdir())))
        folder.mkdir()
        self._monkeypatch.chdir(folder)
        make, self.place = PIECES[self.name]
        self.kit = Kit()
        self.piece = make(self.kit)
        return self.place(self.kit, self.piece)

    def expected(self):
        """The outcome of an undisturbed run."""
        if self.name not in self.outcomes:
            self.outcomes[self.name] = outcome(self.build())
        return self.outcomes[self.name]


@pytest.fixture(params=PIECES)
def case(request, tmp_path, monkeypatch):
    return Case(request.param, tmp_path, monkeypatch)


def outcome(run):
    report = quiet(run)
    assert report.stop_reason is None
    return weights(run[ts.Iteration].module), report.history, report.last


def test_it_prints_in_one_line_without_the_model(case):
    run = case.build()
    text = repr(case.piece)
    assert text in repr(run) and not re.search(r"\n|Dropout|0x", text)
    assert "Dropout" not in run._repr_html_()


CLONES = {"copy": copy.deepcopy} | ({} if IS_STANDIN else {"pickle": lambda run: pickle.loads(pickle.dumps(run))})


@pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)
@pytest.mark.parametrize("stop", [0, 4], ids=["new", "midway"])
@pytest.mark.filterwarnings("ignore:Seems like")  # torch says so of any scheduler that was copied.
def test_a_copy_gives_the_same_run(case, clone, stop):
    expected = case.expected()
    run = case.build() | StopAt(stop)
    if stop:
        quiet(run)
    before = weights(case.kit.model)
    assert_same(outcome(clone(run)), expected)
    assert_same(weights(case.kit.model), before)


def test_its_state_dict_carries_a_run_over(case):
    expected = case.expected()
    run = case.build() | StopAt(9)
    assert quiet(run).stop_reason
    state, other = run.state_dict(), case.build() | StopAt()
    other.load_state_dict(state)
    assert_same(outcome(other), expected)


def test_to(case):
    run, dtype = case.build(), torch.bfloat16 if IS_LIKE_MPS else torch.float64
    for rows in (case.kit.data.dataset, case.kit.held_out.dataset):
        rows.tensors = rows.tensors[0].to(dtype), rows.tensors[1]
    assert run.to(dtype) is run and quiet(run).state_loss_map
    assert case.kit.model[0].weight.dtype is dtype


def test_forward_hooks_run_and_change_nothing(case):
    expected, calls = case.expected(), []
    run = case.build()
    case.piece.register_forward_pre_hook(lambda *_: calls.append("before"))
    case.piece.register_forward_hook(lambda *_: calls.append("after"))
    assert_same(outcome(run), expected)
    assert calls and calls == ["before", "after"] * (len(calls) // 2)


def test_a_run_leaves_no_state_in_the_piece_that_was_piped(case):
    def own_state():
        parts = [part for part in case.piece.modules() if isinstance(part, ts.Piece)]
        return repr(
            [part.get_extra_state() for part in parts if type(part).get_extra_state is not ts.Piece.get_extra_state]
        )

    run = case.build()
    before = own_state()
    quiet(run)
    assert own_state() == before or type(case.piece).placement == "shared"


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_check_changes_nothing_and_writes_nothing(case):
    expected = case.expected()
    run = case.build()
    run.check()
    assert not list(Path.cwd().iterdir())
    assert_same(outcome(run), expected)
