"""The variables that code leads to: those of its closure, its module and the modules that it names."""

import builtins
import dis
import functools
import importlib.util
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import kinds, packages
from .kind_bases import ABSENT, Holder, Parts, Value

CODE = (types.FunctionType, types.BuiltinFunctionType, type)
_LOOKUPS = set(map(id, (globals, eval, exec, importlib.import_module, sys.modules)))  # They take a name as text.


class Global(NamedTuple):
    name: str  # as the code has it, such as "config.WEIGHT"
    namespace: dict[str, Any]
    key: str

    @property
    def value(self) -> Any:
        return self.namespace.get(self.key, ABSENT)


def module_of(function: types.FunctionType) -> str:
    """A decorator copies ``__module__`` onto its own function."""
    return str(function.__globals__.get("__name__"))


def home_of(thing: Any) -> str:
    """The name of a module; or that of the module which defines a function, a class, or the class of an object."""
    if type(thing) is types.FunctionType:
        return module_of(thing)
    if is_module(thing):
        return str(packages.own_dict(thing).get("__name__"))
    return str((thing if issubclass(type(thing), (type, kinds.CACHED)) else type(thing)).__module__)


def is_module(thing: Any) -> bool:
    return issubclass(type(thing), types.ModuleType)


def cells_of(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def defaults_of(function: types.FunctionType) -> dict[str, Any]:
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(positional), **(function.__kwdefaults__ or {})}


def globals_of(function: types.FunctionType, imports: list[str] | None = None) -> Iterator[Global]:
    """Those that the function names, also in the modules that it names or imports. Some may have no value yet."""
    imports = imports_of(function) if imports is None else imports
    namespace, names = function.__globals__, _names_in(function.__code__)
    used = [name for name in names if name in namespace]
    # An attribute may have the name of a global. Reading the instructions tells them apart, but is slow.
    if _has(function.__code__, "STORE_GLOBAL") or any(_may_change(namespace[name]) for name in used):
        used = _globals_in(function.__code__)
    modules = [(name, kinds.CELL.value(cell)) for name, cell in cells_of(function)]
    modules += [(name.rpartition(".")[2], sys.modules.get(name)) for name in imports]
    for name in filter(str.isidentifier, used):  # Any other is a tool's, as pytest adds some to each assert.
        yield Global(name, namespace, name)
        modules.append((name, namespace.get(name)))
    seen = set()
    for prefix, module in modules:
        if is_module(module) and id(module) not in seen:
            seen.add(id(module))
            inner = packages.own_dict(module)
            for name in filter(inner.__contains__, names):
                yield Global(f"{prefix}.{name}", inner, name)
                modules.append((f"{prefix}.{name}", inner[name]))


def imports_of(function: types.FunctionType) -> list[str]:
    """The names of the modules that it may import as it runs, each after its package. Some may be no modules."""
    code = function.__code__
    if packages.is_library(module_of(function)):
        return []
    names = _in_import_statements(code, function.__globals__.get("__package__")) if _has(code, "IMPORT_NAME") else []
    if looks_names_up(function, names):
        names = [*names, *(text for text in _texts_in(code) if all(map(str.isidentifier, text.split("."))))]
    with_packages = (itertools.accumulate(name.split("."), "{}.{}".format) for name in names)
    return list(dict.fromkeys(itertools.chain.from_iterable(with_packages)))


@functools.lru_cache(maxsize=2**12)
def _in_import_statements(code: types.CodeType, package: str | None) -> list[str]:
    names = []
    for part in _all_code(code):
        instructions = [item for item in dis.get_instructions(part) if item.opname != "EXTENDED_ARG"]
        for level, members, item in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if item.opname == "IMPORT_NAME" and (package or not level.argval):
                name = importlib.util.resolve_name("." * level.argval + item.argval, package)
                names += [name, *(f"{name}.{member}" for member in members.argval or ())]
    return names


def looks_names_up(function: types.FunctionType, imports: list[str]) -> bool:
    """Whether it has the means to get at a variable or a module by a name that it works out, as ``globals()`` is."""
    if any(_is_a_lookup(variable.value) for variable in globals_of(function, imports)):
        return True
    code = function.__code__
    return any(_is_a_lookup(vars(builtins).get(name)) and name in _globals_in(code) for name in _names_in(code))


def _is_a_lookup(value: Any) -> bool:
    return id(value) in _LOOKUPS


def _may_change(value: Any) -> bool:
    is_constant = type(value) in kinds.ATOMS or isinstance(kinds.kinds_of(value)[0], Value)
    return not is_constant and not issubclass(type(value), CODE)


def _all_code(code: types.CodeType) -> list[types.CodeType]:
    """It, and the functions and comprehensions in it."""
    found = [code]
    for outer in found:
        found += [constant for constant in outer.co_consts if type(constant) is types.CodeType]
    return found


@functools.lru_cache(maxsize=2**14)
def _names_in(code: types.CodeType) -> list[str]:
    return sorted({name for part in _all_code(code) for name in part.co_names if not name.startswith("__")})


def _texts_in(code: types.CodeType) -> list[str]:
    return [constant for part in _all_code(code) for constant in part.co_consts if type(constant) is str]


def words_in(function: types.FunctionType) -> list[str]:
    """All that it may use as the name of an attribute, or as a key."""
    return [*_names_in(function.__code__), *_texts_in(function.__code__)]


def _has(code: types.CodeType, instruction: str) -> bool:
    return any(dis.opmap[instruction] in part.co_code[::2] for part in _all_code(code))


@functools.lru_cache(maxsize=2**12)
def _globals_in(code: types.CodeType) -> list[str]:
    instructions = (item for part in _all_code(code) for item in dis.get_instructions(part))
    return sorted({item.argval for item in instructions if item.opname.endswith("_GLOBAL")})


def code_of_class(cls: type, is_followed: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """Its bases, and the special methods that are not among its parts."""
    for base in cls.__mro__[1:]:
        if is_followed(base.__module__):
            yield base.__name__, base
    for name, member in packages.own_dict(cls).items():
        if name.startswith("__") and type(member) is types.FunctionType:
            yield f"{cls.__name__}.{name}", member


class Namespace:
    """The global variables of one module that are watched.

    Attributes:
        names: For each, what the code calls it.
        prefix: If the code has the module itself, its name there. All its plain variables are then watched.
    """

    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables
        self.names: dict[str, str] = {}
        self.prefix: str | None = None

    def name_of(self, key: str) -> str:
        return self.names.get(key) or f"{self.prefix}.{key}"

    def plain_keys(self) -> list[str]:
        """Of all variables but code and modules."""
        items = list(self.variables.items())
        return [key for key, x in items if key[:2] != "__" and not issubclass(type(x), (*CODE, types.ModuleType))]


class Globals(Holder):
    def parts(self, thing: Any) -> Parts:
        keys = thing.names if thing.prefix is None else [*thing.names, *thing.plain_keys()]
        return {key: thing.variables[key] for key in keys if key in thing.variables}

    def put(self, thing: Any, key: Any, part: Any) -> None:
        kinds.DICT.put(thing.variables, key, part)


GLOBALS = Globals()
