"""Random objects are changed at random. Each change comes back or is named, and what was left alone is the script's."""

import collections
import datetime
import decimal
import os
import random
import types

import numpy as np
import pytest
import torch

from tests.state.test_attributes import Box, Pool, Slotted, Transition
from tests.state.trials import Fit, go, listening, run_of

ATOMS = [
    lambda rng: rng.randrange(100),
    lambda rng: rng.random(),
    lambda rng: "".join(rng.choices("abc", k=3)),
    lambda rng: rng.choice([None, True, False]),
    lambda rng: slice(rng.randrange(9), None),
    lambda rng: decimal.Decimal(rng.randrange(999)) / 10,
    lambda rng: datetime.date(2000 + rng.randrange(20), 1, 2),
    lambda rng: np.float32(rng.random()),
]
LEAVES = [
    lambda rng: torch.full((rng.randint(1, 3),), rng.random()),
    lambda rng: np.full(rng.randint(1, 3), rng.random()),
    lambda rng: random.Random(rng.random()),
    lambda rng: bytearray(rng.randbytes(2)),
]
HOLDERS = [
    list,
    tuple,
    lambda items: {f"k{number}": item for number, item in enumerate(items)},
    lambda items: collections.OrderedDict(enumerate(items)),
    lambda items: collections.deque(items, maxlen=6),
    lambda items: Box(**{f"a{number}": item for number, item in enumerate(items)}),
    lambda items: types.SimpleNamespace(items=items),
    lambda items: Transition(items, 0),
    lambda items: Pool(items),
    lambda items: Slotted(items),
    lambda items: [*range(150), *items],
]
UNCHANGING = int, float, str, bool, type(None), slice, decimal.Decimal, datetime.date, np.float32
PLACES = "first", "second", "variable", "shared"


def make(rng, pool, depth=3):
    """``pool`` has the things so far, which the new one may refer to."""
    roll = rng.random()
    if roll < 0.1 and pool:
        return rng.choice(pool)
    if roll < 0.35 or not depth:
        return rng.choice(ATOMS)(rng)
    if roll < 0.55:
        thing = rng.choice(LEAVES)(rng)
    else:
        thing = rng.choice(HOLDERS)([make(rng, pool, depth - 1) for _ in range(rng.randrange(4))])
    pool.append(thing)
    return thing


def change(thing, rng, pool):
    value = make(rng, pool, 2)
    if isinstance(thing, (torch.Tensor, np.ndarray, bytearray)):
        thing[0] = rng.randrange(9)
    elif isinstance(thing, random.Random):
        thing.random()
    elif isinstance(thing, dict):
        key = rng.choice([*thing, "new"])
        thing.pop(key, None) if rng.random() < 0.4 else thing.update({key: value})
    elif isinstance(thing, (list, collections.deque)):
        ways = [thing.append, lambda _: thing.reverse(), lambda _: thing.pop(), lambda x: thing.__setitem__(-1, x)]
        rng.choice(ways if thing else ways[:1])(value)
    elif isinstance(thing, Slotted):
        thing.count = value
    elif not isinstance(thing, tuple):
        name = rng.choice([*vars(thing), "new"])
        vars(thing).pop(name, None) if rng.random() < 0.3 else setattr(thing, name, value)


def picture(value, numbers):
    """All of a graph, with a number for each thing that can change, so that what is shared shows."""
    kind = type(value)
    if isinstance(value, tuple):
        return kind, [picture(item, numbers) for item in value]
    if kind in UNCHANGING:
        return repr(value)
    if id(value) in numbers:
        return numbers[id(value)]
    numbers[id(value)] = len(numbers)
    if isinstance(value, (torch.Tensor, np.ndarray, bytearray)):
        return kind, [float(item) for item in value]
    if isinstance(value, random.Random):
        return kind, hash(value.getstate()[1])
    if isinstance(value, dict):
        return kind, [(key, picture(item, numbers)) for key, item in value.items()]
    items = [picture(item, numbers) for item in value] if isinstance(value, (list, collections.deque)) else None
    attributes = {"count": value.count} if kind is Slotted else getattr(value, "__dict__", {})
    return kind, items, [(name, picture(attributes[name], numbers)) for name in sorted(attributes)]


class Script:
    """The same graph for a seed, on a step, in a closure and in a class."""

    def __init__(self, seed, setting, spoilt=None):
        rng, pool = random.Random(seed), []
        first, second, variable, shared = (Box(value=make(rng, pool)) for _ in PLACES)
        self.places = dict(zip(PLACES, (first, second, variable, shared), strict=True))
        pool += self.places.values()
        changes = [[(rng.random(), rng.random()) for _ in range(rng.randrange(6))] for _ in range(9)]

        class Shared:
            value = shared

        def function(step):
            things = reachable([step.first, step.second, variable, Shared.value])
            for pick, own_seed in changes[step.context.step]:
                change(things[int(pick * len(things))], random.Random(own_seed), list(things))
            if spoilt and step.context.step == 1:
                {"first": step.first, "variable": variable}[spoilt].spoilt = iter([])
            return 0

        self.step = Fit(function, first=first, second=second, settings=Box(setting=setting, count=0))
        self.step.register_forward_hook(lambda step, *_: setattr(step.settings, "count", step.settings.count + 1))
        self.run = run_of(self.step)[0]

    def picture(self):
        return picture(tuple(self.places.values()), {})


def reachable(things):
    found = {}
    for thing in things:
        if id(thing) in found or type(thing) in UNCHANGING:
            continue
        if not isinstance(thing, tuple):
            found[id(thing)] = thing
        if isinstance(thing, (dict, list, tuple, collections.deque)):
            things += thing.values() if isinstance(thing, dict) else thing
        elif isinstance(thing, Slotted):
            things.append(thing.count)
        elif isinstance(thing, (Box, types.SimpleNamespace)):
            things += [vars(thing)[name] for name in sorted(vars(thing))]
    return list(found.values())


SEEDS = range(int(os.environ.get("TORCHSTEPS_SEEDS", 25)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", SEEDS)
def test_all_changes_come_back_and_an_edited_setting_stays(seed, tmp_path):
    unbroken = Script(seed, setting=1)
    unbroken.run.run(verbose=False)
    for setting, stop in enumerate([*random.Random(seed).choices([1, 2, 3], k=2), None]):
        script = Script(seed, setting)
        go(script.run, tmp_path, stop)
    assert script.picture() == unbroken.picture()
    assert vars(script.step.settings) == {"setting": 2, "count": 9}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", SEEDS[:10])
def test_what_the_run_has_not_changed_is_the_scripts(seed, tmp_path):
    """The second script has other numbers in all its tensors, arrays and objects."""

    def plain_things(script):
        kinds = (torch.Tensor, np.ndarray, Box)
        return [thing for thing in reachable(list(script.places.values())) if isinstance(thing, kinds)]

    def values(thing):
        return thing.tolist() if not isinstance(thing, Box) else None

    first, second = Script(seed, 0), Script(seed, 0)
    things, edited = plain_things(first), plain_things(second)
    before = list(map(values, things))
    go(first.run, tmp_path, stop=2)
    for thing in edited:
        setattr(thing, "edited", 7) if isinstance(thing, Box) else thing.__iadd__(100)
    in_script = list(map(values, edited))
    go(second.run, tmp_path, stop=0)
    for old, thing, expected, new in zip(before, things, in_script, edited, strict=True):
        if isinstance(thing, Box):
            assert new.edited == 7
        elif values(thing) == old:
            assert values(new) == expected


@pytest.mark.parametrize("seed", SEEDS[:6])
@pytest.mark.parametrize("place", ["first", "variable"])
def test_what_cannot_be_saved_is_named_and_the_checkpoint_still_loads(seed, place, tmp_path):
    with listening() as said:
        go(Script(seed, 0, spoilt=place).run, tmp_path, stop=2)
    assert len(said) == 1 and "holds an iterator" in said[0]
    script = Script(seed, 0)
    go(script.run, tmp_path, stop=0)
    assert script.step.settings.count == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", SEEDS[:10])
def test_a_check_undoes_all_changes(seed):
    script = Script(seed, 0)
    before = script.picture()
    script.run.check(verbose=False)
    assert script.picture() == before
