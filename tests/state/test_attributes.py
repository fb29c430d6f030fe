"""What the run has changed in plain attributes is saved, and what it has left alone is the script's."""

import argparse
import collections
import dataclasses
import enum
import functools
import pathlib
import random
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, TensorDataset

import torchsteps as ts
from tests.resuming import assert_exact_at_every_stop
from tests.state.trials import Fit, assert_exact, go, pairs, run_of, seeded

pytestmark = pytest.mark.filterwarnings("error")


class Transition(NamedTuple):
    state: object
    reward: object


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


class Phase(enum.Enum):
    WARM, COLD = 1, 2


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("count", "unset")

    def __init__(self, count=0):
        self.count = count


class Pool(list):
    def __init__(self, items=(), turn=0):
        super().__init__(items)
        self.turn = turn


def facts(value):
    """All that tells a value from another, as something to compare with ``==``."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        layout = value.stride() if value.layout is torch.strided else value.layout
        return kind, value.dtype, value.shape, layout, value.requires_grad, repr(value.to_dense().tolist())
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, value.flags.f_contiguous, facts(value.tolist())
    if isinstance(value, (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)):
        getter = getattr(value, "getstate", None) or getattr(value, "get_state", None)
        return kind, facts(getter() if getter else value.bit_generator.state)
    extra = getattr(value, "maxlen", None), getattr(value, "default_factory", None), getattr(value, "turn", None)
    if isinstance(value, dict):
        return kind, extra, [(facts(key), facts(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return kind, extra, [facts(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return kind, sorted(map(repr, value))
    if isinstance(value, (Box, Record, types.SimpleNamespace, torch.distributions.Distribution)):
        return kind, facts(vars(value))
    return kind, (value.count, hasattr(value, "unset")) if kind is Slotted else repr(value)


LEAVES = {
    "numbers": lambda: [None, True, -3, 2**80, 0.1, -0.0, float("inf"), float("nan"), 1 + 2j],
    "text": lambda: ["é\n\ud800", b"\x00\xff", bytearray(b"ab"), pathlib.Path("a/b")],
    "ranges": lambda: [range(1, 9, 2), Phase.COLD],
    "facts of torch": lambda: [torch.float16, torch.device("cpu"), torch.Size([2, 3])],
    "dtypes": lambda: [torch.rand(3).to(kind) for kind in (torch.bfloat16, torch.bool, torch.int8, torch.cdouble)],
    "shapes": lambda: [torch.rand(()), torch.rand(0, 3), torch.rand(4, 1, 2), torch.rand(200, 100), torch.rand(9)[3:]],
    "strides": lambda: [torch.rand(2, 3).T, torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)],
    "sparse": lambda: torch.eye(3).to_sparse(),
    "trained": lambda: [torch.rand(2, requires_grad=True), [nn.Parameter(torch.rand(2), requires_grad=False)]],
    "arrays": lambda: [np.random.rand(2, 3), np.random.rand(2, 3).T, np.zeros((0, 2), "i2"), np.array(1.5)],
    "rare arrays": lambda: [np.array(["a", "bc"]), np.array([{}, 1], object), np.ones(2, [("a", "f4"), ("b", "i8")])],
    "scalars of numpy": lambda: [np.float32(0.1), np.float64(0.1), np.int64(3), np.bool_(True), np.str_("a")],
    "generators": lambda: [random.Random(1), np.random.RandomState(2), torch.Generator().manual_seed(3)],
    "new generators of numpy": lambda: [np.random.default_rng(4), np.random.Generator(np.random.Philox(5))],
    "keys": lambda: {1: 0, "1": 1, (1, "a"): 2, None: 3, 2.5: 4, np.int64(7): 5, Phase.WARM: 6},
    "sets": lambda: [{1, "a", (2, 3)}, frozenset({4})],
    "collections": lambda: [
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        collections.deque(maxlen=3),
    ],
    "records": lambda: [Slotted(3), torch.rand(3).max(0), argparse.Namespace(a=1), Pool([1], turn=2)],
    "distribution": lambda: torch.distributions.Normal(torch.rand(2), 1.0),
}
HOLDERS = [
    list,
    tuple,
    lambda items: dict(enumerate(items)),
    lambda items: collections.OrderedDict((f"k{-number}", item) for number, item in enumerate(items)),
    lambda items: collections.deque(items, maxlen=5),
    lambda items: Transition(items, None),
    lambda items: Record(items),
    lambda items: Box(items=items),
    lambda items: types.SimpleNamespace(items=items),
    lambda items: Pool(items, turn=len(items)),
]


def assign_once(make):
    def function(step):
        if step.context.step == 0:
            step.value = make()
        return 0

    return function


@pytest.mark.parametrize("kind", LEAVES)
def test_each_kind_of_value_comes_back_as_it_was(kind, tmp_path):
    first, second = (Fit(assign_once(LEAVES[kind])) for _ in range(2))
    go(run_of(first)[0], tmp_path, stop=1)
    go(run_of(second)[0], tmp_path, stop=1)
    assert facts(second.value) == facts(first.value)


@pytest.mark.parametrize("seed", range(3))
def test_random_nests_survive_packing_and_what_is_held_twice_stays_one(seed, tmp_path):
    ts.seed(seed)

    def nest(depth):
        if depth == 0 or random.random() < 0.2:
            return random.choice(list(LEAVES.values()))()
        return random.choice(HOLDERS)([nest(depth - 1) for _ in range(random.randrange(4))])

    def make():
        return [[nest(3)] for _ in range(40)] * 2

    first, second = (Fit(assign_once(make)) for _ in range(2))
    go(run_of(first)[0], tmp_path, stop=1)
    go(run_of(second)[0], tmp_path, stop=1)
    assert facts(second.value) == facts(first.value)
    assert all(a is b for a, b in zip(second.value, second.value[40:], strict=False))


def count(thing, name="count"):
    setattr(thing, name, getattr(thing, name, 0) + 1)
    return getattr(thing, name)


def bump(container, key):
    container[key] += 1
    return container[key]


def replay(step):
    step.value.append(Transition(torch.rand(2), random.random()))
    return random.choice(step.value).state.sum()


def drop(step):
    if step.context.step == 1:
        del step.value
    return hasattr(step, "value")


def swap(step):
    step.value.reverse()
    step.value[0].count += step.context.step
    return step.value[0].count


def rotate(step):
    step.value.move_to_end(next(iter(step.value)))
    return next(iter(step.value.values()))


def toggle(step):
    step.value = not step.value
    return step.value


def choose(step):
    step.now = step.value[step.now(step.context.step) % 2] if hasattr(step, "now") else step.value[1]
    return step.now(2)


CHANGES = {
    "a new attribute": (lambda: None, count),
    "a number": (lambda: 0, lambda step: count(step, "value")),
    "a flag that returns to its start": (lambda: False, toggle),
    "a deleted attribute": (lambda: 1, drop),
    "a tensor in place": (lambda: torch.zeros(3), lambda step: step.value.add_(1).sum()),
    "a tensor through data": (lambda: torch.zeros(70_000), lambda step: bump(step.value.data, 60_001)),
    "a resized tensor": (lambda: torch.zeros(1), lambda step: len(step.value.resize_(len(step.value) + 1).zero_())),
    "an array in place": (lambda: np.zeros((50, 200)), lambda step: bump(step.value, (31, 7))),
    "a generator of Python": (lambda: random.Random(1), lambda step: step.value.gauss(0, 1)),
    "a generator of NumPy": (lambda: np.random.default_rng(1), lambda step: step.value.random()),
    "a generator of torch": (torch.Generator, lambda step: torch.rand((), generator=step.value)),
    "a Sobol sequence": (lambda: torch.quasirandom.SobolEngine(1), lambda step: step.value.draw().sum()),
    "a replay deque": (lambda: collections.deque(maxlen=4), replay),
    "a replay list": (list, replay),
    "one of many tensors": (lambda: list(torch.zeros(150, 1)), lambda step: bump(step.value[120].data, 0)),
    "an item of a long list": (lambda: [0] * 500, lambda step: bump(step.value, 321)),
    "an item deep in a long list": (lambda: [[0] for _ in range(200)], lambda step: bump(step.value[150], 0)),
    "an object in a long list": (lambda: [Box(count=0) for _ in range(200)], lambda step: count(step.value[150])),
    "a list in a tuple": (lambda: ([0], "a"), lambda step: bump(step.value[0], 0)),
    "a counter": (collections.Counter, lambda step: bump(step.value, step.context.step % 2)),
    "a defaultdict": (lambda: collections.defaultdict(lambda: 2), lambda step: bump(step.value, ("a", 1))),
    "a set": (set, lambda step: step.value.add(step.context.step) or len(step.value)),
    "the order of a dict": (lambda: collections.OrderedDict(a=1, b=2, c=3, d=4), rotate),
    "the order of helpers": (lambda: [Box(count=0), Box(count=3)], swap),
    "a helper in a helper": (lambda: Box(inner={"a": Box()}), lambda step: count(step.value.inner["a"])),
    "slots": (Slotted, lambda step: count(step.value)),
    "an attribute of a list": (Pool, lambda step: count(step.value, "turn")),
    "a namespace": (argparse.Namespace, lambda step: count(step.value)),
    "a UserDict": (lambda: collections.UserDict(a=0), lambda step: bump(step.value, "a")),
    "a choice of the script's functions": (lambda: [lambda x: x + 1, lambda x: x * 3], choose),
    "an expanded tensor": (lambda: torch.zeros(2, 1).expand(2, 3), lambda step: bump(step.value[:, 0], 1)),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_each_kind_of_change_on_a_step(kind, tmp_path):
    make, function = CHANGES[kind]
    assert_exact(lambda: run_of(Fit(function, value=make())), tmp_path)


def test_a_recurrent_state_at_every_stop(tmp_path):
    class Carry(ts.steps.Train):
        hidden = None

        def forward(self, module, inputs, targets):
            outputs, state = module(inputs, self.hidden)
            self.hidden = tuple(part.detach() for part in state)
            return (outputs - targets).square().mean()

    assert_exact_at_every_stop(seeded(lambda: run_of(Carry(), nn.LSTM(4, 2), epochs=2)), tmp_path)


class Warming(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * count(self) / 9


class Centred(nn.Linear):
    """``how`` says in which way its buffer, which no state_dict has, comes about."""

    def __init__(self, how):
        super().__init__(4, 2)
        self.how = how
        if how != "late":
            self.register_buffer("centre", None if how == "from None" else torch.zeros(4), persistent=False)

    def forward(self, inputs):
        if getattr(self, "centre", None) is None:
            self.register_buffer("centre", torch.zeros(4), persistent=False)
        if self.how == "rebound":
            self.centre = self.centre + inputs.mean(0)
        else:
            self.centre.add_(inputs.mean(0))
        return super().forward(inputs - self.centre)


class Slowing(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad /= count(self)
        super().step()


class Noam:
    """A scheduler with no state_dict."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.param_groups[0]["lr"] = 0.1 / count(self)


class Forgetful(Noam):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Decay:
    def __call__(self, step):
        return 1 / count(self)


class Curriculum(Sampler):
    """It changes as a pass begins and as it goes."""

    def __init__(self):
        self.order, self.passes = list(range(6)), 0

    def __len__(self):
        return 6

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        for index in self.order:
            yield (index + count(self, "given") // 4) % 6


class Growing(Dataset):
    """An op sets how strongly it augments."""

    def __init__(self):
        self.inputs, self.targets = pairs()
        self.strength = 1

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.inputs[index] / self.strength, self.targets[index]


class Fading(Growing):
    def __getitem__(self, index):
        self.strength += 1
        return self.inputs[index] / self.strength, self.targets[index]


class Tally(ts.Op):
    def __init__(self, thing=None, name="count"):
        super().__init__()
        self.thing, self.name = thing, name

    def forward(self, record):
        self.context.log("tally", count(self if self.thing is None else self.thing, self.name))


class Annealed(nn.MSELoss):
    def forward(self, outputs, targets):
        return super().forward(outputs, targets) / count(self)


def with_optimizer(kind=torch.optim.SGD, scheduler=lambda optimizer: None):
    model = nn.Linear(4, 2)
    optimizer = kind(model.parameters(), 0.05)
    return run_of(Fit(), model, optimizer=optimizer, scheduler=scheduler(optimizer))


def with_op(op, *args, **options):
    run, model = run_of(Fit(), *args, **options)
    return run | op, model


def with_dropout():
    def raise_dropout(record):
        model[0].p += 0.2

    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 2))
    return with_op(raise_dropout, model)


def with_growing_data():
    data = Growing()
    return with_op(Tally(data, "strength"), data=DataLoader(data, 2, shuffle=True))


def with_new_weights():
    def reweigh(record):
        sampler.weights = sampler.weights * torch.arange(1, 7)

    sampler = torch.utils.data.WeightedRandomSampler(torch.ones(6), 6)
    return with_op(reweigh, data=DataLoader(TensorDataset(*pairs()), 2, sampler=sampler))


def with_larger_batches():
    def enlarge(record):
        data.batch_sampler.batch_size += 1

    data = DataLoader(TensorDataset(*pairs(12)), 2, shuffle=True)
    return with_op(enlarge, data=data)


class Divide:
    def __call__(self, module, inputs, output):
        return output / count(self)


def with_hook():
    model = nn.Linear(4, 2)
    model.register_forward_hook(Divide())
    return run_of(Fit(), model)


class Rows(Dataset):
    def __init__(self):
        self.rows = list(zip(*pairs(), strict=True))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Reshuffled(IterableDataset):
    """Its samples could not be saved."""

    def __init__(self):
        self.rows = [types.MappingProxyType({"row": row}) for row in Rows().rows]

    def __iter__(self):
        random.shuffle(self.rows)
        return (row["row"] for row in self.rows)


def with_list(change, of_batches):
    data = [pairs(2, seed) for seed in range(3)] if of_batches else DataLoader(Rows(), 2)
    rows = data if of_batches else data.dataset.rows
    return with_op(lambda record: change(rows), data=data)


def with_rollouts():
    class Collect(ts.steps.Eval):
        def forward(self, module, batch):
            rollout[:] = [(inputs, module(inputs) + 1) for inputs in torch.randn(3, 2, 4)]
            return torch.zeros(())

    model, rollout = nn.Linear(4, 2), []
    train = Fit() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.05)) | ts.Iteration(model, rollout)
    return {"collect": Collect() | ts.Iteration(model, None, batches=1), "train": train} | ts.Epoch(3), model


def relabel(rows):
    rows[1] = rows[1][0], rows[1][1] + 1


def grow(rows):
    rows.append((rows[0][0] / 2, rows[-1][1] / 2))


HOLDS_IT = {
    "a hook": with_hook,
    "a stream that shuffles its samples": lambda: run_of(Fit(), data=DataLoader(Reshuffled(), 2)),
    **{
        f"{change.__name__} on a list of {kind}": functools.partial(with_list, change, kind == "batches")
        for change in (random.shuffle, relabel, grow)
        for kind in ("batches", "samples")
    },
    "an op": lambda: with_op(Tally()),
    "a module": lambda: run_of(Fit(), Warming(4, 2)),
    "a part of a module": lambda: run_of(Fit(), nn.Sequential(nn.Tanh(), nn.Sequential(Warming(4, 2)))),
    "a layer of torch": with_dropout,
    "a criterion": lambda: run_of(Fit(lambda step: step.criterion(*torch.eye(2)), criterion=Annealed())),
    **{
        f"a buffer, {how}": lambda how=how: run_of(Fit(), Centred(how))
        for how in ("in place", "rebound", "from None", "late")
    },
    "an optimizer": lambda: with_optimizer(Slowing),
    "a scheduler": lambda: with_optimizer(scheduler=Noam),
    "a scheduler whose state_dict lacks it": lambda: with_optimizer(scheduler=Forgetful),
    "a planned scheduler": lambda: with_optimizer(scheduler=lambda _: lambda optimizer, total: Noam(optimizer)),
    "the rule of a scheduler": lambda: with_optimizer(
        scheduler=lambda x: torch.optim.lr_scheduler.LambdaLR(x, Decay())
    ),
    "a sampler": lambda: run_of(Fit(), data=DataLoader(TensorDataset(*pairs()), 2, sampler=Curriculum())),
    "the list that another stage fills": with_rollouts,
    "a sampler of torch": with_new_weights,
    "a batch sampler": with_larger_batches,
    "a dataset that counts as it loads": lambda: run_of(Fit(), data=DataLoader(Fading(), 2, shuffle=True)),
    "a dataset": with_growing_data,
}


@pytest.mark.parametrize("kind", HOLDS_IT)
def test_each_kind_of_holder(kind, tmp_path):
    assert_exact(HOLDS_IT[kind], tmp_path)


def test_aliases_cycles_and_references_to_the_scripts_things_are_kept(tmp_path):
    def link(step):
        if step.context.step == 0:
            step.a = [torch.ones(2), step.own, step.layer.weight]
            step.b = Box(same=step.a, tensor=step.a[0], layer=step.layer)
            step.b.me = step.b
            step.own += 1
        return 0

    for _ in range(2):
        step = Fit(link, own=(own := torch.zeros(2)), layer=nn.Linear(1, 1))
        go(run_of(step)[0], tmp_path, stop=1)
    assert step.b.same is step.a and step.b.tensor is step.a[0] and step.b.me is step.b
    assert step.a[1] is step.own is own and own.tolist() == [1, 1]
    assert step.a[2] is step.layer.weight and step.b.layer is step.layer


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_views_of_one_buffer_stay_views(make, tmp_path):
    def build():
        whole = make(6)
        return run_of(Fit(lambda step: bump(step.part, 0) + step.whole.sum(), whole=whole, part=whole[2:]))

    assert_exact(build, tmp_path)


@pytest.mark.parametrize("layers", [1, 60])
@pytest.mark.parametrize("is_outside", [False, True])
def test_a_modules_state_dict_that_is_kept_goes_on_changing_the_module(is_outside, layers, tmp_path):
    def build():
        average = nn.Sequential(*(nn.Linear(1, 1) for _ in range(layers)))
        state = average.state_dict()
        function = (lambda step: bump(state["0.bias"], 0)) if is_outside else lambda step: bump(step.state["0.bias"], 0)
        run, model = run_of(Fit(function, average=average, state=None if is_outside else state))
        return run, (model, average)

    assert_exact(build, tmp_path, stops=[2])


def test_edited_settings_stay_edited_beside_counters_that_come_back(tmp_path):
    def work(step):
        step.same = step.same * 1.0
        return count(step) + count(step.helper) + bump(step.options, "count") + bump(step.pair, 0)

    for setting, stop in (1.0, 2), (3.0, 1):
        model = nn.Sequential(nn.Dropout(setting / 10), Warming(4, 2))
        model.register_buffer("mask", torch.full((2,), setting), persistent=False)
        holders = {"helper": Box(scale=setting), "options": {"count": 0, "scale": setting}, "pair": [0, setting]}
        step = Fit(work, scale=setting, same=setting, table=np.full(2, setting), **holders)
        go(run_of(step, model)[0], tmp_path, stop)
    assert step.count == step.helper.count == step.options["count"] == step.pair[0] == model[1].count == 3
    assert step.scale == step.same == step.helper.scale == step.options["scale"] == step.pair[1] == 3
    assert step.table[0] == model.mask[0] == 3 and model[0].p == 0.3


def test_a_second_run_of_the_same_pipe_still_saves_what_only_the_first_changed(tmp_path):
    def build():
        return run_of(Fit(lambda step: count(step) if step.context.step < 2 else step.count, count=0))[0]

    expected = seeded(build)().run(verbose=False).state_loss_map
    run = seeded(build)() | (lambda record: record.epoch < 2 and run.context.stop("a break")) | ts.Checkpoint(tmp_path)
    assert [len(run.run(verbose=False).state_loss_map) for _ in range(2)] == [3, 6]
    assert go(build(), tmp_path).state_loss_map == expected


@pytest.mark.parametrize("held_by", ["loader", "step", "closure"])
def test_it_never_walks_through_the_samples_of_a_dataset(held_by, tmp_path):
    looks = []

    class Sample:
        """Whoever searches it asks for its __dict__."""

        @property
        def __dict__(self):
            looks.append(self)
            return {}

    class Corpus(Growing):
        def __init__(self):
            super().__init__()
            self.samples = [Sample() for _ in range(300)]
            self.by_name = {str(number): Sample() for number in range(300)}

        def __getitem__(self, index):
            loads.append(index)
            return super().__getitem__(index)

    loads, corpus = [], Corpus()
    step = {"loader": Fit(), "step": Fit(corpus=corpus), "closure": Fit(lambda step: len(corpus))}[held_by]
    go(run_of(step, data=DataLoader(corpus, 2) if held_by == "loader" else None)[0], tmp_path, every=1)
    assert not looks and len(loads) == (18 if held_by == "loader" else 0)


def test_a_shuffled_list_of_samples_that_now_has_another_length_is_refused(tmp_path):
    go(run_of(Fit(), data=DataLoader(Reshuffled(), 2))[0], tmp_path, stop=2)
    (shorter := Reshuffled()).rows.pop()
    with pytest.raises(ts.CheckpointError, match="rows: it began as a list of 6 samples"):
        go(run_of(Fit(), data=DataLoader(shorter, 2))[0], tmp_path)


def test_attributes_are_read_at_saves_and_not_in_batches(tmp_path):
    class Watched:
        @property
        def __dict__(self):
            looks.append(1)
            return {}

    totals = []
    for batches in 2, 20:
        looks = []
        go(run_of(Fit(count, helper=Watched()), data=[pairs()] * batches)[0], tmp_path / str(batches))
        totals.append(len(looks))
    assert totals[0] == totals[1] > 0
