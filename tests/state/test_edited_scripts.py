"""An edited script wins, or is refused."""

import collections
import functools
import random
import time

import numpy as np
import pytest
import torch

import torchsteps as ts
from tests.state.test_attributes import Box, count
from tests.state.trials import Fit, assert_exact, go, pairs, run_of

pytestmark = pytest.mark.filterwarnings("error")

CONVERSIONS = {
    "a dtype": (lambda x: torch.tensor(x, dtype=torch.float64), lambda x: x.float(), float),
    "a number": (lambda x: x, torch.as_tensor, float),
    "a list": (lambda x: [x, 1], torch.as_tensor, lambda x: float(x[0])),
    "a dict": (lambda x: {"a": torch.tensor(x)}, lambda x: {"a": x["a"].half()}, lambda x: float(x["a"])),
}


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_a_value_that_the_run_has_only_converted_does_not_beat_an_edit(kind, tmp_path):
    make, convert, read = CONVERSIONS[kind]
    for weight in 1.0, 0.25:
        step = Fit(lambda step: setattr(step, "weight", convert(step.weight)) or 0, weight=make(weight))
        go(run_of(step)[0], tmp_path, stop=2)
    assert read(step.weight) == 0.25


class Caching(Fit):
    @functools.cached_property
    def scale(self):
        return 2 * self.options.weight

    @functools.cached_property
    def noise(self):
        return torch.rand(())


def test_a_cached_property_follows_an_edit_unless_it_is_random(tmp_path):
    steps = [Caching(lambda step: step.scale + step.noise, options=Box(weight=weight)) for weight in (1.0, 0.25)]
    for step in steps:
        go(run_of(step)[0], tmp_path, stop=2)
    assert (steps[1].scale, steps[1].noise) == (0.5, steps[0].noise)


def test_what_a_first_batch_has_made_is_made_again_after_an_edit_and_only_then(tmp_path):
    def function(step):
        if not step.is_ready:
            step.scale, step.is_ready = step.weight + random.random(), True
        return count(step)

    first, same, edited = (Fit(function, weight=weight, is_ready=False) for weight in (1, 1, 5))
    go(run_of(first)[0], tmp_path, stop=2)
    go(run_of(same)[0], tmp_path, stop=2)
    with pytest.warns(UserWarning, match=r"another Fit\.weight.*makes Fit\.is_ready, Fit\.scale again"):
        go(run_of(edited)[0], tmp_path, stop=1)
    assert same.scale == first.scale and edited.scale > 5 and edited.count == 4


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: {"weight": x}], ids=["a number", "a dict"])
def test_so_is_what_it_has_made_of_a_variable(hold, tmp_path):
    def script(setting):
        class Lazy(Fit):
            def forward(self, module, inputs, targets):
                if self.scale is None:
                    self.scale = (setting["weight"] if isinstance(setting, dict) else setting) + random.random()
                return super().forward(module, inputs, targets)

        go(run_of(step := Lazy(scale=None))[0], tmp_path, stop=2)
        return step.scale

    assert script(hold(1)) == script(hold(1))
    with pytest.warns(UserWarning, match=r"another setting.*makes Lazy\.scale again"):
        assert script(hold(5)) > 5


def annealed(start, where):
    def in_a_step(step):
        step.temperature /= 2
        return 0

    def in_a_variable(step):
        nonlocal start
        start /= 2
        return 0

    step = Fit(in_a_step, temperature=start) if where == "step" else Fit(in_a_variable)
    return run_of(step)[0], lambda: step.temperature if where == "step" else start


@pytest.mark.parametrize("where", ["step", "variable"])
def test_another_first_value_of_what_the_run_changes_is_refused_or_forced(where, tmp_path):
    go(annealed(1.0, where)[0], tmp_path, stop=2)
    run, value = annealed(8.0, where)
    with pytest.raises(ts.CheckpointError, match=r"(temperature|start) began as 1\.0, and now begins as 8\.0"):
        go(run, tmp_path)
    with pytest.warns(UserWarning, match="began as 1.0"):
        go(run, tmp_path, stop=1, resume="force")
    assert value() == 4


def test_an_edit_inside_what_the_run_replaces_as_a_whole_is_refused(tmp_path):
    def script(aux):
        def anneal(step):
            step.weights = dict(step.weights, kl=step.weights["kl"] + 0.5)
            return 0

        return run_of(Fit(anneal, weights={"kl": 0.0, "aux": aux}))[0]

    go(script(1.0), tmp_path, stop=2)
    go(script(1.0), tmp_path, stop=1)
    with pytest.raises(ts.CheckpointError, match=r"Fit\.weights\['aux'\] began as 1\.0, and now begins as 2\.0"):
        go(script(2.0), tmp_path)


def test_a_cached_property_follows_an_edited_variable(tmp_path):
    def script(args):
        class Step(Fit):
            @functools.cached_property
            def scale(self):
                return 2 * args.weight

        go(run_of(step := Step(lambda step: step.scale))[0], tmp_path, stop=2)
        return step.scale

    assert [script(Box(weight=weight)) for weight in (1.0, 0.25)] == [2, 0.5]


def test_a_branch_takes_the_new_first_value(tmp_path):
    go(annealed(1.0, "step")[0], tmp_path / "parent", stop=2)
    run, value = annealed(8.0, "step")
    go(run, tmp_path / "branch", stop=1, start_from=tmp_path / "parent")
    assert value() == 4


def test_a_time_or_a_random_number_at_the_start_is_no_edit(tmp_path):
    def function(step):
        step.began, step.level = time.time(), step.level + 1
        return 0

    steps = [Fit(function, began=time.time(), level=random.random()) for _ in range(2)]
    for step, stop in zip(steps, (2, 0), strict=True):
        go(run_of(step)[0], tmp_path, stop)
    assert steps[1].level == steps[0].level


def test_objects_that_have_run_on_since_the_save_are_no_edit(tmp_path):
    step = Fit(count, count=0)
    go(run_of(step)[0], tmp_path, stop=2)
    step.count += 5
    go(run_of(step)[0], tmp_path, stop=1)
    assert step.count == 3


class Total(ts.Op):
    def __init__(self, amount):
        super().__init__()
        self.amount, self.total = amount, 0

    def forward(self, record):
        self.total += self.amount


@pytest.mark.parametrize(
    ("amounts", "totals"),
    [([100], [300]), ([100, 1], [300, 3]), ([7, 1, 100], [7, 3, 300]), ([1, 50], [3, 250])],
)
def test_ops_of_one_class_keep_their_own_state_wherever_they_are(amounts, totals, tmp_path):
    def run(epochs, amounts):
        pipe = ts.pipe(run_of(Fit(), epochs=epochs)[0], *map(Total, amounts), ts.Checkpoint(tmp_path))
        pipe.run(verbose=False)
        return [piece.total for piece in pipe.modules() if isinstance(piece, Total)]

    run(2, [1, 100])
    assert run(3, amounts) == totals


def test_variables_of_one_name_keep_their_own_state_when_one_goes(tmp_path):
    def counter(amount):
        total = 0

        def add(record):
            nonlocal total
            total += amount
            seen[amount] = total

        return add

    def other_counter():
        total = 0

        def add(record):
            nonlocal total
            total += 1

        return add

    seen = {}
    go(run_of(Fit(), epochs=2)[0] | other_counter() | counter(100), tmp_path, ignore=["seen"])
    with pytest.warns(UserWarning, match="holds values for total, which this script lacks"):
        go(run_of(Fit())[0] | counter(100), tmp_path, ignore=["seen"])
    assert seen == {100: 300}


@pytest.mark.parametrize("in_place", [False, True])
def test_another_first_value_of_a_tensor_that_the_run_changes_is_refused(in_place, tmp_path):
    def regrow(step):
        step.mask = step.mask.copy_(step.mask.roll(1)) if in_place else step.mask.roll(1)
        return step.mask[0]

    def script(kept):
        ts.seed(0)
        go(run_of(step := Fit(regrow, mask=(torch.arange(10) < kept).float()))[0], tmp_path, stop=2)
        return step.mask.nonzero().flatten().tolist()

    assert [script(2), script(2)] == [[2, 3], [3, 4]]
    with pytest.raises(ts.CheckpointError, match="began as 8 times 0, 2 times 1, and now begins as 4 times 0, 6 times"):
        script(6)


class Ring:
    def __init__(self, size, make):
        self.size, self.make, self.items, self.place = size, make, None, 0

    def push(self):
        if self.items is None:
            self.items = self.make(self.size)
        self.items[self.place % self.size] = self.place + 1
        self.place += 1
        return self.place


STORES = {
    "a tensor": lambda size: torch.zeros(size, 3),
    "an array with room to spare": lambda size: np.zeros(2 * size),
    "a list": lambda size: [None] * size,
    "a deque": lambda size: collections.deque([0] * size, maxlen=size),
    "a dict of tensors": lambda size: collections.defaultdict(int, x=torch.zeros(size + 1)),
}


@pytest.mark.parametrize("size", [4, 9])
@pytest.mark.parametrize("store", STORES)
def test_another_size_of_what_the_run_has_built_and_filled_is_refused_or_forced(store, size, tmp_path):
    def script(size, stop, **options):
        go(
            run_of(step := Fit(lambda step: step.ring.push(), ring=Ring(size, STORES[store])))[0],
            tmp_path,
            stop,
            **options,
        )
        return step.ring

    assert [script(7, stop=3).place, script(7, stop=2).place] == [3, 4]
    with pytest.raises(ts.CheckpointError, match=rf"items was built while Fit.ring.size was 7, which is now {size}"):
        script(size, stop=1)
    with pytest.warns(UserWarning, match="was built while"):
        ring = script(size, stop=1, resume="force")
    fresh = Ring(size, STORES[store])
    fresh.push()
    assert ring.place == 1 and repr(ring.items) == repr(fresh.items)


def test_so_is_another_number_that_the_run_has_given_to_a_helper(tmp_path):
    def average(step):
        step.average = step.average or Box(decay=step.decay, value=0.0)
        step.average.value = step.average.decay * step.average.value + 1
        return 0

    go(run_of(Fit(average, decay=0.9, average=None))[0], tmp_path, stop=2)
    with pytest.raises(ts.CheckpointError, match=r"Fit\.average was built while Fit\.decay was 0\.9"):
        go(run_of(Fit(average, decay=0.5, average=None))[0], tmp_path)


def test_a_setting_that_has_no_part_in_what_the_run_has_built_is_free(tmp_path):
    def script(args, warmup):
        class Step(Fit):
            def forward(self, module, inputs, targets):
                self.totals = torch.zeros(args.classes) if self.totals is None else self.totals + 1
                return super().forward(module, inputs, targets)

        go(run_of(step := Step(totals=None, warmup=warmup))[0], tmp_path, stop=2)
        return step.totals.tolist()

    assert script(Box(classes=10, epochs=10), warmup=5) == [1] * 10
    assert script(Box(classes=10, epochs=20), warmup=2) == [2] * 10


def test_a_longer_run_is_no_edit_of_a_size_that_equals_its_epochs(tmp_path):
    def script(args):
        class Step(Fit):
            def forward(self, module, inputs, targets):
                self.totals = torch.zeros(args.classes) if self.totals is None else self.totals + 1
                return super().forward(module, inputs, targets) / args.epochs

        go(run_of(step := Step(totals=None), epochs=args.epochs)[0], tmp_path)
        return step.totals.tolist()

    assert script(Box(classes=3, epochs=3)) == [8] * 3
    assert script(Box(classes=3, epochs=4)) == [11] * 3
    with pytest.raises(ts.CheckpointError, match=r"args\.classes was 3, which is now 5"):
        script(Box(classes=5, epochs=5))


@pytest.mark.parametrize("print_every", [10, 5, 3, 6])
def test_the_sizes_of_a_batch_and_of_the_output_come_from_no_setting(print_every, tmp_path):
    class Step(ts.steps.Train):
        def forward(self, module, inputs, targets):
            logits = module(inputs)
            self.last, self.calls = logits.detach(), self.calls + 1
            return logits.square().mean()

    def script(print_every, stop):
        step = Step()
        step.print_every, step.calls = print_every, 0
        go(run_of(step, torch.nn.Linear(4, 10), ts.Batches(*pairs(18), batch_size=6))[0], tmp_path, stop)
        return step.calls

    assert [script(print_every, stop=2), script(100, stop=None)] == [2, 9]


def in_a_closure(size):
    queue = None

    def push(step):
        nonlocal queue
        queue = torch.zeros(size) if queue is None else queue + 1
        return queue.sum()

    return Fit(push)


class Memory:
    def __init__(self, config):
        self.items = torch.zeros(config.size)


def in_a_helper_with_the_config(size):
    def push(step):
        step.memory = step.memory or Memory(step.config)
        return step.memory.items.add_(1).sum()

    return Fit(push, config=Box(size=size), memory=None)


def in_a_buffer(size, is_registered_early=True):
    def push(step):
        if getattr(step, "queue", None) is None:
            step.register_buffer("queue", torch.zeros(step.size))
        return step.queue.add_(1).sum()

    step = Fit(push, size=size)
    if is_registered_early:
        step.register_buffer("queue", None)
    return step


def in_a_new_buffer(size):
    return in_a_buffer(size, is_registered_early=False)


@pytest.mark.parametrize("make", [in_a_closure, in_a_helper_with_the_config, in_a_buffer, in_a_new_buffer])
def test_it_makes_no_difference_where_the_run_keeps_what_it_has_built(make, tmp_path):
    assert_exact(lambda: run_of(make(5)), tmp_path / "same")
    for _ in range(2):
        go(run_of(make(5))[0], tmp_path / "edited", stop=3)
    with pytest.raises(ts.CheckpointError, match=r"was built while \S*size was 5, which is now 8"):
        go(run_of(make(8))[0], tmp_path / "edited")
