"""State in modules that are first imported during the run, or got at by a name."""

import importlib
import sys
import types

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.state.trials import Fit, assert_exact, go, pairs, run_of, seeded

pytestmark = pytest.mark.filterwarnings("error")

FILES = {
    "late_config.py": """
import torch

N, LOG, NOISE = 0, [], torch.rand(())
TARGET = torch.nn.Linear(1, 1)

class Note:
    pass

def bump():
    global N
    N += 1
    LOG.append(Note())
    TARGET.weight.data += 1
    return N + len(LOG) + NOISE + TARGET.weight.item()
""",
    "late_package/__init__.py": "TOTAL = 0",
    "late_package/inner.py": "COUNT = 0",
    "late_unused.py": "raise SystemExit('This must not be imported.')",
}


def forget():
    for name in [name for name in sys.modules if name.startswith("late_")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    (tmp_path / "late_package").mkdir()
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    yield
    forget()
    assert not [finder for finder in sys.meta_path if finder not in finders and "torchsteps" in repr(finder)]


def plainly(step):
    import late_config

    late_config.N += 1
    return late_config.N


def by_its_function(step):
    from late_config import bump

    return bump()


def only_later(step):
    if step.context.step > 100:
        import late_unused  # noqa: F401
    return by_its_function(step) if step.context.step > 2 else 0


def in_a_package(step):
    import late_package.inner

    late_package.TOTAL += 1
    late_package.inner.COUNT += 2
    return late_package.TOTAL + late_package.inner.COUNT


def from_a_package(step):
    from late_package import inner

    for name in ["COUNT"]:
        setattr(inner, name, getattr(inner, name) + 1)
    return vars(inner)[name]


# It may get at any variable beside it, and those of this file lead to all of pytest.
by_its_name = eval("lambda step: importlib.import_module('late_config').bump()", {"importlib": importlib})


WAYS = [plainly, by_its_function, only_later, in_a_package, from_a_package, by_its_name]


@pytest.mark.parametrize("function", WAYS)
def test_a_resume_is_exact(function, tmp_path):
    def build():
        forget()
        return run_of(Fit(function))

    assert_exact(build, tmp_path / "run")


def test_also_if_the_data_imports_it(tmp_path):
    class Samples(Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            inputs, targets = pairs()
            return inputs[index] + plainly(None) / 10, targets[index]

    def build():
        forget()
        return run_of(Fit(), data=DataLoader(Samples(), 2, sampler=list(range(6))))

    assert_exact(build, tmp_path / "run")


def test_a_check_leaves_the_module_as_its_import_did():
    run_of(Fit(by_its_function))[0].check(verbose=False)
    module = sys.modules["late_config"]
    assert (module.N, module.LOG) == (0, [])
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_checkpoint_cannot_have_a_module_imported_that_the_script_does_not_import(tmp_path):
    go(seeded(run_of)(Fit(plainly))[0], tmp_path / "run", stop=2)
    forget()
    with pytest.warns(UserWarning, match="holds values for N, which this script lacks"):
        go(seeded(run_of)(Fit())[0], tmp_path / "run")
    assert "late_config" not in sys.modules


LOOKING_UP = """
import sys
variables, log = globals, []

def add(name):
    found = {}[name]
    found.append(1)
    return len(found)
"""
LOOKUPS = ["globals()", "variables()", "vars(sys.modules[__name__])", "eval('globals()')"]


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_variable_that_is_looked_up_by_a_name(lookup, tmp_path):
    def build():
        module = sys.modules["late_script"] = types.ModuleType("late_script")
        exec(LOOKING_UP.format(lookup), vars(module))
        add = module.add
        return run_of(Fit(lambda step: torch.tensor(add("log"))))

    assert_exact(build, tmp_path / "run")
