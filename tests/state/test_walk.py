"""What is held at any depth, in any number and from any package is found. What cannot be undone is said."""

import collections
import importlib
import itertools
import random
import sys
import types
import warnings

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import torchsteps as ts
from tests import resuming
from tests.common import Kit, Learn, assert_same, dataset, eval_step, linear, quiet, weights
from torchsteps.state import heaps, undo, walk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Box:
    def __init__(self, item):
        self.item, self.itself = item, self


class Slot:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


# Ways to hold a thing, and to get it out again.
WRAPS = [
    (Box, lambda x: x.item),
    (Slot, lambda x: x.item),
    (lambda x: types.SimpleNamespace(item=x), lambda x: x.item),
    (lambda x: (1, x), lambda x: x[1]),
    (lambda x: {"item": x}, lambda x: x["item"]),
    (lambda x: collections.deque([x]), lambda x: x[0]),
    (lambda x: [*((n, "text") for n in range(1500)), (0, x)], lambda x: x[-1][1]),
]


def hidden(thing, seed):
    """The thing in up to twelve random holders, and a function that finds it there."""
    rng = random.Random(seed)
    wraps = rng.choices(WRAPS, k=rng.randint(1, 12))
    for wrap, _ in wraps:
        thing = wrap(thing)

    def find(holder):
        for _, unwrap in reversed(wraps):
            holder = unwrap(holder)
        return holder

    return thing, find


class Holding(ts.steps.Train):
    def __init__(self, held, find):
        super().__init__()
        self.held, self.find = held, find

    def forward(self, module, batch):
        model, optimizer = self.find(self.held)
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss


@pytest.mark.parametrize("seed", range(12))
def test_a_hidden_module_gets_its_mode_and_is_in_the_state(seed):
    model = nn.Sequential(linear(), nn.Dropout())
    holder, find = hidden(model, seed)
    stage = eval_step(lambda module, batch: float(find(module).training)) | ts.Iteration(holder, [0])
    assert quiet(stage).last == {"loss": 0} and model.training
    assert any(
        value.data_ptr() == model[0].weight.data_ptr()
        for value in stage.state_dict().values()
        if torch.is_tensor(value)
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_hidden_module_and_optimizer_resume_exactly(seed, tmp_path):
    def build():
        kit = Kit()
        return Holding(*hidden((kit.model, kit.optimizer), seed)) | ts.Iteration(None, kit.data) | ts.Epoch(
            2
        ), kit.model

    expected, _ = resuming.unbroken(build)
    assert len(expected["losses"]) == 12 and resuming.with_stops(build, tmp_path, [8]) == expected


def test_a_helper_that_holds_everything_renames_nothing_and_starts_no_loader(tmp_path):
    def names(helped):
        kit, experiment = Kit(), types.SimpleNamespace()
        step = Learn(kit.criterion)
        step.experiment = experiment if helped else None
        run = step | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data) | ts.Epoch(1)
        run = run | ts.Checkpoint(tmp_path / str(helped))
        with warnings.catch_warnings(action="ignore"):  # torchdata calls something that is deprecated.
            stateful = StatefulDataLoader(dataset(), shuffle=True)
        vars(experiment).update(vars(kit), run=run, step=step, stateful=stateful)
        quiet(run)
        state = torch.load(next((tmp_path / str(helped)).glob("*/state.pt")), weights_only=True)
        return [list(state[part]) for part in ("modules", "objects", "pieces")], weights(kit.model)

    (plain, plain_weights), (helped, helped_weights) = names(False), names(True)
    assert helped == plain
    assert_same(helped_weights, plain_weights)


def test_what_a_helper_holds_and_the_run_leaves_alone_is_the_scripts(tmp_path):
    def run(epochs, width):
        kit, step = Kit(), Learn(nn.CrossEntropyLoss())
        target, teacher = linear(), nn.Dropout().eval()
        other = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width))
        step.experiment = Box([other, teacher, torch.optim.SGD(other.parameters()), kit.model, target])
        step.register_forward_hook(lambda *_: modes.append((teacher.training, target.bias.data.add_(1))[0]))
        before, start = weights(other), target.bias.clone()
        stage = step | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data, mode="train")
        stage.check(verbose=False)
        quiet(stage | ts.Epoch(epochs) | ts.Checkpoint(tmp_path))
        assert_same(weights(other), before)
        return (target.bias - start).round().tolist()

    modes = []
    assert (run(1, width=5), run(2, width=7)) == ([6] * 3, [12] * 3) and not any(modes)


class NeedsPickle:
    def __init__(self):
        self.items = []

    def state_dict(self):
        return {"items": self.items}

    load_state_dict = print


def test_state_in_a_helper_that_cannot_be_saved_is_named_and_a_new_module_comes_back(tmp_path):
    def run(epochs):
        kit, step = Kit(), Learn(nn.CrossEntropyLoss())
        step.helper = Box({"replay": NeedsPickle()})
        stage = step | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data) | ts.Epoch(epochs)
        change = lambda record: step.helper.item["replay"].items.append(Box(1))  # noqa: E731
        quiet(stage | change | (lambda record: step.helper.item.update(late=linear())) | ts.Checkpoint(tmp_path))
        return step.helper.item["late"]

    with pytest.warns(UserWarning, match="Learn/helper/item/replay has a state_dict that cannot be saved"):
        first = run(2)
    with pytest.warns(UserWarning, match="already finished"):
        assert_same(weights(run(2)), weights(first))


def test_a_very_long_container_is_read_once_in_a_run_and_then_only_its_newest_items():
    def modules():
        return sum(isinstance(found.thing, nn.Module) for found in walk.search(buffer, walk.is_helper))

    buffer = collections.deque((n, "text") for n in range(2000))
    with heaps.remembering():
        assert modules() == 0
        buffer.append((0, linear()))
        assert modules() == 1
    buffer.rotate(500)
    assert modules() == 1


class Noisy(Dataset):
    def __init__(self, seed):
        self.rows, (self.held, self.find) = dataset(), (Box(Box(numpy.random.default_rng(seed))), lambda x: x.item.item)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index][0] + self.find(self.held).random(), self.rows[index][1]


def test_a_generator_deep_in_the_data_resumes_exactly(tmp_path):
    def data():
        rows = Noisy(0)
        for _ in range(8):
            rows = Subset(rows, range(len(rows)))
        return DataLoader(rows, 4, shuffle=True)

    expected, _ = resuming.unbroken(lambda: resuming.simple(data))
    assert resuming.with_stops(lambda: resuming.simple(data), tmp_path, [9]) == expected


def test_a_project_of_many_modules_is_no_library(tmp_path, monkeypatch):
    (folder := tmp_path / "large_project").mkdir()
    for number in range(50):
        (folder / f"part_{number}.py").write_text("")
    (folder / "__init__.py").write_text("".join(f"from . import part_{number}\n" for number in range(50)))
    (folder / "part_0.py").write_text("import torchsteps as ts")
    (folder / "part_1.py").write_text("class Feed:\n    def __iter__(self):\n        return self.source")
    monkeypatch.syspath_prepend(tmp_path)
    feed = importlib.import_module("large_project").part_1.Feed()
    feed.source = (number for number in range(3))
    with pytest.warns(UserWarning, match="read only once"):
        (eval_step(lambda module, batch: batch) | ts.Iteration(None, feed)).check(verbose=False)
    assert list(feed) == [0, 1, 2]


def test_the_samples_of_a_long_list_are_not_visited_one_by_one():
    samples = [Slot((n, {"text": "word", "image": torch.zeros(1)})) for n in range(500)]
    assert len(list(walk.search({"samples": samples}, walk.is_helper))) == 2
    samples[250].item[1]["model"] = model = linear()
    found = [item.name() for item in walk.search({"samples": samples}, walk.is_helper) if item.thing is model]
    assert found == ["samples/250/item/1/model"]


def test_predictions_that_are_read_side_by_side_leave_no_stale_search_behind():
    streams = [iter(eval_step(lambda module, batch: batch) | ts.Iteration(None, [1, 2])) for _ in range(2)]
    assert list(itertools.zip_longest(*streams)) == [(1, 1), (2, 2)]
    test_the_samples_of_a_long_list_are_not_visited_one_by_one()


INSTALLED = {
    "lab_steps": """
import threading, torchsteps as ts, lab_meters
CALLS = []
class Counter:
    def __init__(self):
        self.count, self.lock = 0, threading.Lock()
class Count(ts.steps.Eval):
    def __init__(self):
        super().__init__()
        self.counter, self.meter, self.tracker = Counter(), lab_meters.Meter(), lab_meters.Tracker()
    def forward(self, module, batch):
        CALLS.append(batch)
        self.counter.count += 1
        self.meter.total += 1
        self.tracker.sent += 1
        return 0.0
""",
    "lab_meters": """
import queue
SEEN = []
class Meter:
    def __init__(self):
        self.total = 0
class Tracker:
    def __init__(self):
        self.sent, self.outbox = 0, [queue.Queue()]
def note(value):
    SEEN.append(value)
""",
}


def test_a_check_puts_back_installed_classes(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    for name, source in INSTALLED.items():
        (folder / f"{name}.py").write_text(source)
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(folder)
    steps, meters = map(importlib.import_module, INSTALLED)
    step = steps.Count()
    (step | ts.Iteration(None, [1, 2, 3]) | meters.note).check(verbose=False)
    assert (step.counter.count, step.meter.total, steps.CALLS, meters.SEEN) == (0, 0, [], [])
    assert step.tracker.sent == 0


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: torch.zeros(1000), lambda big: big.add_(1)),
        (lambda: numpy.zeros(1000), lambda big: big.fill(1)),
        (lambda: [{"seen": 0} for _ in range(10_001)], lambda big: big[7].update(seen=1)),
    ],
)
def test_a_check_says_what_was_too_large_to_put_back_only_if_it_changed(make, change, monkeypatch):
    monkeypatch.setattr(undo, "_SPARE_BYTES", 100)
    box = Box(make())
    (eval_step(lambda module, batch: float(len(module.item))) | ts.Iteration(box, [1])).check(verbose=False)
    with pytest.warns(UserWarning, match=r"check\(\) has changed something in Box\.item, which is too large"):
        (eval_step(lambda module, batch: change(module.item)) | ts.Iteration(box, [1])).check(verbose=False)


def test_a_check_finds_state_in_a_long_list():
    generators = [*range(20_000), torch.Generator()]
    before = generators[-1].get_state()
    (eval_step(lambda module, batch: torch.rand((), generator=generators[-1])) | ts.Iteration(None, [1])).check(False)
    assert torch.equal(generators[-1].get_state(), before)
