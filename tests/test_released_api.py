"""The public names and signatures of release 0.1.0 all stay."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch

import torchsteps as ts
from tests.fixtures import api

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "released-api.json").read_text())


def test_all_that_was_released_is_still_there():
    """But for the default of ``mode``, which is now found from the metric."""
    promised = json.loads(re.sub(r"(\"mode \w+) 'min'", r"\1 None", json.dumps(RELEASED)))
    promised["TrainConfig"]["members"]["mode"] = {"value": "None"}
    assert api.broken(promised, api.public_things()) == []


def test_instances_have_the_released_attributes():
    """A docstring may go on listing an attribute that nothing sets any more."""
    model = torch.nn.Linear(1, 1)
    instances = {
        "AskTell": ts.AskTell(model.parameters(), print),
        "ConfigHandler": ts.ConfigHandler(ts.TrainConfig()),
        "Context": ts.Op().context,
        "EMA": ts.EMA(model),
        "EarlyStop": ts.EarlyStop("loss", 1),
        "Record": ts.Record({}),
        "Report": ts.Report(),
        "SPSA": ts.SPSA(model.parameters()),
        "Trainer": ts.Trainer(),
        "writers.Entry": ts.writers.Entry({}, 0, 0, 0),
    }
    missing = [
        f"{name}.{key}"
        for name, item in instances.items()
        for key in RELEASED[name]["members"]
        if not hasattr(item, key)
    ]
    assert missing == []


def compare(old, new):
    return api.broken(api.describe({"thing": old}), {"thing": new})


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        pytest.param(lambda a, b=1, *, c=2: None, True, id="the same"),
        pytest.param(lambda a, b=1, d=0, *, c=2, e=0: None, True, id="new ones with defaults at the end"),
        pytest.param(lambda a=0, b=1, *, c=2: None, True, id="a default where there was none"),
        pytest.param(lambda a, *, c=2: None, False, id="removed"),
        pytest.param(lambda a, b=1: None, False, id="removed keyword"),
        pytest.param(lambda x, b=1, *, c=2: None, False, id="renamed"),
        pytest.param(lambda a, b=3, *, c=2: None, False, id="another default"),
        pytest.param(lambda a, b, *, c=2: None, False, id="no default"),
        pytest.param(lambda a, *, b=1, c=2: None, False, id="another kind"),
        pytest.param(lambda a, d=0, b=1, *, c=2: None, False, id="new one in the middle"),
        pytest.param(lambda a, b=1, *, c=2, d: None, False, id="new one without a default"),
        pytest.param(3, False, id="no function"),
    ],
)
def test_the_comparison_of_signatures(new, kept):
    assert (compare(lambda a, b=1, *, c=2: None, new) == []) is kept


def test_the_comparison_catches_reordered_and_starred_parameters():
    assert compare(lambda a, b: None, lambda b, a: None)
    assert compare(lambda *args, **options: None, lambda *args: None)
    assert compare(lambda *args: None, lambda first=0, *args: None)


class Released(dict):
    """A class with each kind of member.

    Attributes:
        size: Set on the instance.
    """

    flag = False

    def __init__(self, size=1):
        self.size = size

    def grow(self, by=1):
        pass


def test_the_comparison_allows_properties_inheritance_and_wrapped_constructors():
    class Base(dict):
        size = flag = property()
        grow = Released.grow

    class Later(Base):
        @functools.wraps(Released.__init__)
        def __init__(self, *args, **kwargs):
            pass

        def shrink(self):
            pass

    assert compare(Released, Later) == []


def test_the_comparison_catches_what_a_class_has_lost():
    class Later:
        flag = True

        def __init__(self, size=2):
            pass

    lost = [line.split()[0] for line in compare(Released, Later)]
    assert lost == ["thing", "thing", "thing.flag:", "thing.grow", "thing.size"]
    assert api.broken(api.describe({"thing": Released}), {}) == ["thing is gone"]
