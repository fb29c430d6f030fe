"""The package keeps its shape: imports point down, little is loaded, and every public name is documented."""

import ast
import graphlib
import importlib.util
import inspect
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import torchsteps as ts

PACKAGE = Path(ts.__file__).parent
DOCS = Path(__file__).parent.parent / "docs"
OPTIONAL = "IPython PIL matplotlib mlflow nevergrad pandas sklearn tensorboard torchmetrics transformers wandb"


CORE = ("context", "pieces", "running", "display", "dry_runs", "pipes", "__init__")
# Documented in spite of their underscores; and two of other libraries, which are only written or tried.
NOT_PRIVATE = {
    "_asdict",
    "_fields",
    "_make",
    "_field_defaults",
    "_replace",
    "_getframe",
    "_current_frames",
    "_waiters",
    "_worker",
    "_exit",
    "_register_atexit",
    "_update_count",
    "_defaults",
    "_reductions",
}
FILES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def source_of(module):
    return FILES[module].read_text(encoding="utf-8")


def layers():
    """The number of each folder and file, from the manual's table."""
    rows = re.findall(r"^\| (\d+) \|(.*?)\|", (DOCS / "contributing.md").read_text(encoding="utf-8"), re.MULTILINE)
    return {name: int(number) for number, cell in rows for name in re.findall(r"`(\w+)", cell)}


def names_imported(source, package):
    """All that the source imports, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def parts_imported(source, package):
    """The folders and files at the top of torchsteps that the source imports."""
    names = names_imported(source, package)
    return {f"{name}.__init__".split(".")[1] for name in names if name.split(".")[0] == "torchsteps"}


def import_graph():
    """For each file, the files that it imports."""
    graph = {}
    for module in FILES:
        graph[module] = set()
        for name in names_imported(source_of(module), module.rpartition(".")[0]):
            parent = name.rpartition(".")[0]
            file = next((m for m in (name, f"{name}.__init__", parent, f"{parent}.__init__") if m in FILES), None)
            graph[module] |= {file} if file else set()
    return graph


def foreign_private_names(source):
    """The names with an underscore that the source imports, or uses on another object and does not define."""
    nodes = list(ast.walk(ast.parse(source)))
    on_self = {node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")}
    own = {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in on_self}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            used |= {node.args[1].value} if len(node.args) > 1 and isinstance(node.args[1], ast.Constant) else set()
    imported = {part for name in names_imported(source, "a.b.c.d") for part in name.split(".")}
    return {name for name in (used - own) | imported if re.fullmatch(r"_\w*[^_]", name)} - NOT_PRIVATE


def private_names_of_torch():
    model = torch.nn.Linear(1, 1)
    loader = torch.utils.data.DataLoader([0])
    owners = model, model.weight, torch.optim.SGD(model.parameters()), loader, torch, torch.autograd.profiler
    return {name for owner in owners for name in dir(owner) if re.fullmatch(r"_\w*[^_]", name)} | {"_orig_mod"}


def public_names():
    for name in ts.__all__:
        thing = getattr(ts, name)
        if inspect.ismodule(thing):
            yield from ((f"{name}.{inner}", getattr(thing, inner)) for inner in thing.__all__)
        else:
            yield name, thing


def test_every_form_of_import_is_found():
    source = (
        "import torch, torchsteps\n"
        "from .. import steps\n"
        "from . import run\n"
        "from torchsteps.ops import log\n"
        "def late():\n"
        "    from ..trainer.config import TrainConfig\n"
    )

    assert parts_imported(source, "torchsteps.engine") == {"__init__", "steps", "engine", "ops", "trainer"}


def test_every_part_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}

    assert parts - {"__init__"} == set(layers())


def test_imports_point_down():
    def height(module):
        part, *rest = module.split(".")[1:]
        return layers().get(part, sys.maxsize), CORE.index(rest[0]) if part == "engine" and rest[0] in CORE else 0

    wrong = [
        f"{module} imports {other}"
        for module, imported in import_graph().items()
        for other in imported
        if height(other) > height(module)
        or (height(other) == height(module) and other.split(".")[1] != module.split(".")[1])
    ]

    assert wrong == []


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph()

    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)
    assert "torchsteps.engine.pieces.slot" in graph["torchsteps.engine.pieces.piece"]


def twins(names_and_homes):
    homes = defaultdict(list)
    for name, home in names_and_homes:
        homes[name].append(home)
    return {name: found for name, found in homes.items() if len(found) > 1}


def test_no_two_files_share_a_name():
    assert twins((path.stem, module) for module, path in FILES.items() if path.stem != "__init__") == {}


def test_no_two_classes_share_a_name():
    nodes = ((node, module) for module in FILES for node in ast.walk(ast.parse(source_of(module))))

    assert twins((node.name, module) for node, module in nodes if isinstance(node, ast.ClassDef)) == {}


@pytest.mark.parametrize(
    "module", [module for module in FILES if module.endswith("__init__") and module.count(".") > 1]
)
def test_an_init_file_only_lists_names(module):
    statements = ast.parse(source_of(module)).body[1:]
    rest = [ast.unparse(node).split(" = ")[0] for node in statements if not isinstance(node, ast.ImportFrom)]

    assert set(rest) <= {"__all__", "__version__"}


def test_the_public_names_are_there_without_the_sources_too():
    bundled = {"__name__": "torchsteps", "__package__": "torchsteps", "__file__": "no/source/here.pyc"}
    exec(source_of("torchsteps.__init__"), bundled)

    assert [name for name in ts.__all__ if bundled[name] is not getattr(ts, name)] == []


@pytest.mark.slow
def test_a_type_checker_sees_the_public_names_and_what_a_pipe_is(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(
        "import torchsteps as ts\n"
        "from typing import assert_type\n"
        f"from torchsteps import {', '.join(ts.__all__)}\n"
        "assert_type(Op() | abs, Pipeline)\n"
        "assert_type(abs | Op(), Pipeline)\n"
        "assert_type(Op().context.root, Pipeline | None)\n"
        "ts.Optimise\n"
    )
    (tmp_path / "mypy.ini").write_text(  # Reading the types of other libraries would take a minute.
        "[mypy]\nstrict = True\nno_site_packages = True\nignore_missing_imports = True\nfollow_imports = silent\n"
        f"mypy_path = {PACKAGE.parent}\n"
    )
    done = subprocess.run([sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True)

    assert re.findall(r"user.py:(\d+): error", done.stdout) == ["7"], done.stdout


@pytest.mark.slow
def test_any_part_can_be_the_first_that_is_loaded():
    code = (
        "import sys, torch, torchsteps\n"
        "for name in torchsteps.__all__:\n"
        "    [sys.modules.pop(module) for module in list(sys.modules) if module.startswith('torchsteps')]\n"
        "    getattr(__import__('torchsteps'), name)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_way_to_a_private_name_is_found():
    source = (
        "from .other import _a, b\n"
        "class C:\n"
        "    def _own(self, other):\n"
        "        self._mine = other._mine, other._own, other._theirs, hasattr(other, '_probed'), other.__class__\n"
    )

    assert foreign_private_names(source) == {"_a", "_theirs", "_probed"}


def test_outside_the_core_no_file_reads_the_private_name_of_another():
    outside = [
        module for module in FILES if not module.startswith(("torchsteps.engine.", "torchsteps.support.torch_private"))
    ]
    found = {module: foreign_private_names(source_of(module)) for module in outside}

    assert {module: names for module, names in found.items() if names} == {}


def test_the_private_names_of_torch_are_in_one_file():
    theirs, found = private_names_of_torch(), {}
    for module in FILES:
        nodes = list(ast.walk(ast.parse(source_of(module))))
        own = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
        own |= {
            node.name for node in nodes if isinstance(node, ast.FunctionDef) and not hasattr(torch.nn.Module, node.name)
        }
        words = {getattr(node, "attr", None) or getattr(node, "name", None) for node in nodes}
        words |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        found[module] = (words - own) & theirs

    assert [module for module, names in found.items() if names] == [
        "torchsteps.support.torch_private",
        "torchsteps.support.torch_private_ranks",
    ]


@pytest.mark.slow
def test_import_loads_nothing_optional():
    code = "import sys; from torchsteps import *; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert "torchsteps.trainer" in loaded
    assert set(OPTIONAL.split()) & set(loaded) == set()
    assert {"torch._dynamo", "torch.distributed.tensor", "torch.distributed.checkpoint"} & set(loaded) == set()


def test_the_reference_lists_just_the_public_names():
    text = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "api").glob("*.md"))
    listed = re.findall(r"^\.\. \w+:: torchsteps\.(\S+)", text, re.MULTILINE)

    assert sorted(listed) == sorted(dict(public_names()))


def test_every_public_name_has_an_example():
    # NOTHING is a value, and so has its example in the reference itself.
    docstrings = {name: thing.__doc__ or "" for name, thing in public_names() if thing is not ts.NOTHING}

    assert [name for name, docstring in docstrings.items() if ">>> " not in docstring] == []
