import collections
import datetime
import io
import pathlib
import random

import numpy as np
import pytest
import torch

import torchsteps as ts
from torchsteps.state import codec

LEAVES = [
    None,
    True,
    -3,
    2**100,
    -(2**70),
    0.25,
    1j,
    "text",
    b"\x00\xff",
    range(1, 9, 2),
    pathlib.Path("a/b"),
    datetime.datetime(2020, 1, 2, 3),
    np.float32(0.1),
    np.bool_(True),
    np.arange(6, dtype=np.uint32).reshape(2, 3).T,
    np.array([]),
    np.array(["a", "bc"]),
    torch.bfloat16,
    torch.arange(3),
    {1},
    frozenset({2}),
    tuple(range(100)),
]


def random_value(choose, depth=3):
    if not depth or choose.random() < 0.2:
        return choose.choice(LEAVES)
    items = [random_value(choose, depth - 1) for _ in range(choose.randint(0, 3))]
    named = dict(zip(choose.sample(["a", 1, ("b", 2), "__type__", "value"], len(items)), items, strict=True))
    mappings = [named, collections.OrderedDict(named), collections.defaultdict(list, named), collections.Counter("aab")]
    return choose.choice([items, tuple(items), collections.deque(items, 5), *mappings])


def test_random_values_come_back_through_a_weights_only_load():
    choose = random.Random(0)
    for _ in range(300):
        value, file = random_value(choose), io.BytesIO()
        torch.save(codec.encode(value), file)
        assert repr(codec.decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True))) == repr(value)


@pytest.mark.parametrize(
    "value", [object(), len, np.array([object()]), collections.defaultdict(lambda: 0), {object(): 1}]
)
def test_what_would_need_code_is_refused_with_its_place(value):
    with pytest.raises(ts.CheckpointError, match=r"state\['deep'\]\[1\]"):
        codec.encode({"deep": [0, value]})
