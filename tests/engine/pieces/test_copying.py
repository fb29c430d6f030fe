"""A copy of a piece has its own helper objects, and shares those that anyone else holds."""

import collections
import functools
import logging
import threading
import types

import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn

import torchsteps as ts
from tests.common import linear, over, quiet


class Meter:
    def __init__(self, owner=None):
        self.values, self.owner = [], owner

    def add(self, value):
        self.values.append(value)


class Slotted:
    __slots__ = ("meter", "unset")

    def __init__(self):
        self.meter = Meter()


class Forwarding:
    def __init__(self):
        self.meter = Meter()

    def __getattr__(self, name):
        return getattr(self.meter, name)


class Locked(Meter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


Pair = collections.namedtuple("Pair", "meter other")
GLOBAL = Meter()


@functools.cache
def the_only_meter():
    return Meter()


def holder(make):
    class Holder(ts.Accumulator):
        def __init__(self, *given):
            super().__init__()
            self.held = make(self, *given)

    return Holder


def copy_of(piece):
    return ts.pipe(ts.pipe(piece), abs)[0]


def test_one_dict_of_metrics_serves_two_stages():
    class Average(ts.Accumulator):
        def __init__(self):
            super().__init__()
            self.meter = Meter()
            self.add = self.meter.add

        def forward(self, value):
            self.add(value)

        def finish(self):
            values, self.meter.values = self.meter.values, []
            return sum(values) / len(values)

    metrics = {"mean": Average()}
    run = over([1.0] * 4) | {**metrics, "valid": ts.Every(3, over([100.0] * 2) | metrics)}
    assert quiet(run).last == {"valid/mean": 100, "mean": 1}


@pytest.mark.parametrize(
    ("make", "reach"),
    [
        (lambda self: Meter(), lambda held: held),
        (lambda self: {"a": [[[[Meter()]]]]}, lambda held: held["a"][0][0][0][0]),
        (lambda self: [Meter() for _ in range(2000)], lambda held: held[-1]),
        (lambda self: types.SimpleNamespace(meter=Meter()), lambda held: held.meter),
        (lambda self: Slotted(), lambda held: held.meter),
        (lambda self: Pair(Meter(), 1), lambda held: held.meter),
        (lambda self: collections.deque([Meter()], 5), lambda held: held[0]),
        (lambda self: Meter(logging.getLogger("any")), lambda held: held),
        (lambda self: StandardScaler(), lambda held: held),
        (lambda self: torch.distributions.Beta(0.5, 0.5), lambda held: held),
        (lambda self: Forwarding(), lambda held: held.meter),
    ],
)
def test_what_it_made_is_fresh(make, reach):
    piece = holder(make)()
    fresh = reach(copy_of(piece).held)
    assert fresh is not reach(piece.held) and type(fresh) is type(reach(piece.held))
    assert getattr(fresh, "values", 0) is not getattr(reach(piece.held), "values", 1)


def test_a_helper_that_refers_to_its_piece_refers_to_the_copy():
    fresh = copy_of(holder(Meter)())
    assert fresh.held.owner is fresh


@pytest.mark.parametrize(
    ("make", "given"),
    [
        (lambda self, meter: meter, [Meter()]),
        (lambda self, config: config.meters[0], [types.SimpleNamespace(meters=[Meter()])]),
        (lambda self: GLOBAL, []),
        (lambda self: the_only_meter(), []),
        (lambda self: Locked(), []),
        (lambda self: logging.getLogger("any"), []),
        (lambda self: linear(), []),
        (lambda self: torch.utils.data.DataLoader([1]), []),
    ],
)
def test_what_others_hold_or_cannot_be_copied_is_shared(make, given):
    piece = holder(make)(*given)
    assert copy_of(piece).held is piece.held


def test_a_fresh_helper_shares_the_model_and_the_arguments_in_it():
    model, out = linear(), []
    piece = holder(lambda self, *given: Meter((*given, nn.ReLU())))(model, out)
    fresh = copy_of(piece).held
    assert fresh is not piece.held and all(a is b for a, b in zip(fresh.owner, piece.held.owner, strict=True))


def test_what_is_set_on_a_piece_later_is_shared():
    piece, meter = holder(lambda self: [])(), Meter()
    piece.sink = meter
    piece.held.append(meter)
    assert copy_of(piece).sink is meter and copy_of(piece).held[0] is meter


def test_a_helper_that_is_a_hook_of_a_module_is_shared():
    def make(self):
        self.net = linear()
        self.net.register_forward_hook((meter := Meter()).add)
        return meter

    own, later, model = holder(make)(), holder(lambda self: Meter())(), linear()
    model.register_forward_hook(later.held.add)
    assert copy_of(own).held is own.held and copy_of(later).held is later.held


def test_helpers_that_are_keys_are_the_fresh_ones():
    def make(self):
        meter = Meter()
        return meter, {meter: 1}, collections.Counter({meter: 2}), {meter}

    meter, counts, counter, members = copy_of(holder(make)()).held
    assert (counts, counter, members) == ({meter: 1}, {meter: 2}, {meter})


def test_a_helper_that_a_closure_uses_is_shared():
    def make(self):
        self.add = lambda value: self.held.add(value)
        return Meter()

    fresh = copy_of(holder(make)())
    fresh.add(1)
    assert fresh.held.values == [1]
