"""No saved name changes. ``test_released.py`` shows that these are the names in the released files."""

import json
from pathlib import Path

import torch

import torchsteps as ts
from torchsteps.support import keys

FIXTURES = Path(__file__).parents[1] / "checkpoint" / "fixtures"


def names_in(value):
    if isinstance(value, str):
        return [value]
    if isinstance(value, keys.Fields):
        return list(value.names)
    inner = value if isinstance(value, tuple) else [item for name, item in vars(value).items() if name.isupper()]
    return [name for item in inner for name in names_in(item)]


def saved_names():
    groups = {
        name: value
        for name, value in vars(keys).items()
        if getattr(value, "__module__", keys.__name__) == keys.__name__
    }
    return {name: names_in(value) for name, value in groups.items() if name[0].isupper() and name != "Fields"}


def test_every_saved_name_stays():
    """New names go at the end of their group, and into the stored list once they are released."""
    stored, now = json.loads((FIXTURES / "saved-names.json").read_text()), saved_names()
    assert {group: now[group][: len(names)] for group, names in stored.items()} == stored


def test_the_listed_attributes_and_classes_are_those_in_the_released_checkpoints():
    words = set()
    for path in FIXTURES.glob("format-1-runs/**/state*.pt"):
        state = torch.load(path, weights_only=True)
        names = [name for part in ("modules", "objects", "pieces", "metrics") for name in state.get(part, ())]
        words |= {word for name in names or state for word in name.replace(".", "/").split("/")}
    assert {*keys.ATTRIBUTES, *names_in(keys.Piece)} - words == {"Function", "function"}
    assert list(ts.pipe(torch.nn.PReLU()).state_dict()) == ["_extra_state", "Function.function.weight"]
