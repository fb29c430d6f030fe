"""What the script gave at the start, so that a resume can tell what has been edited."""

import functools
import inspect
import itertools
import re
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...integrations.numpy import is_array
from ...state import kinds, variables
from ...state.digest import digest
from ...state.kind_bases import ABSENT, Holder, pairs
from ...state.nodes import Change, Node, Side, step_text
from ...state.snapshot import Snapshot
from ...support import randomness
from ...support.tensors import is_dense, is_sharded

_TYPED = re.compile(r"-?\d{0,4}\.?0*\d{0,4}(e[-+]\d+)?|-?\d{1,4}0*(\.0)?|-?inf|True|False|'[A-Za-z_ -]*\d{0,3}'")
_INTEGERS = re.compile(r"(\d+ times )?-?\d+(, (\d+ times )?-?\d+)*")
_MOST_SETTINGS, _MOST_PARTS = 1000, 100
_MOST_ELEMENTS, _MOST_VALUES = 2**18, 8  # of a typed tensor
_in_earlier_runs = weakref.WeakValueDictionary[int, Any]()


def typed(value: Any) -> str | None:
    """Its text, if it is as short as what people type. A time or a random number differs with no edit at all."""
    if type(value) is tuple and 0 < len(value) <= _MOST_PARTS:
        return repr(value) if all(map(typed, value)) else None
    if type(value) in (bool, int, float, str) and len(text := repr(value)) < 40 and _TYPED.fullmatch(text):
        return text
    return None


def typed_tensor(tensor: Tensor) -> str | None:
    """How often it has each value, if it has only a few, and those are typed."""
    if type(tensor) is not Tensor or not is_dense(tensor) or not 0 < tensor.numel() <= _MOST_ELEMENTS:
        return None
    if tensor.is_complex() or tensor.is_meta:
        return None
    values = tensor.detach().cpu().flatten().double()
    if len(values[:_MOST_PARTS].unique()) > _MOST_VALUES:
        return None
    distinct, counts = values.unique(return_counts=True)
    if ((distinct != 0) & (distinct.abs() < 1e-30)).any():  # what torch.empty leaves
        return None
    texts = [f"{value:.6g}" for value in distinct[: _MOST_VALUES + 1].tolist()]
    if len(texts) > _MOST_VALUES or not all(map(_TYPED.fullmatch, texts)):
        return None
    return ", ".join(text if n == 1 else f"{n} times {text}" for text, n in zip(texts, counts.tolist(), strict=True))


def typed_in(value: Any, snapshot: Snapshot, depth: int = 2) -> dict[str, str]:
    """The typed values in it, by the way to them. A run may replace a whole dict or record to change one entry."""
    if isinstance(value, Tensor):
        node = snapshot.nodes.get(id(value))  # The run may have changed it in place since.
        text = node.sides[0].first_text if node and node.sides else typed_tensor(value)
    else:
        text = typed(value)
    if text is not None:
        return {"": text}
    kind = kinds.kinds_of(value)[0]
    is_record = kind is kinds.ATTRIBUTES and not isinstance(value, nn.Module)
    if not depth or not (is_record or isinstance(kind, kinds.Dict)):
        return {}
    assert isinstance(kind, Holder)
    found: dict[str, str] = {}
    for key, part in itertools.islice(pairs(kind.parts(value)), _MOST_PARTS):
        if type(key) is str:
            inner = typed_in(part, snapshot, depth - 1)
            found |= {step_text(key, is_record) + way: text for way, text in inner.items()}
    return found


def typed_at_start(change: Change, snapshot: Snapshot) -> dict[str, str]:
    is_in_place = isinstance(change.side.kind, kinds.Dense)
    return typed_in(change.side.thing if is_in_place else change.first, snapshot)


def has_only_integers(text: str) -> bool:
    """For the text of a typed number or tensor."""
    return _INTEGERS.fullmatch(text) is not None


def edit_between(then: dict[str, str], now: dict[str, str]) -> str | None:
    """The way to a value that differs. A script that has set no seed may have drawn a small integer, or a mask."""
    for way in sorted(then.keys() & now.keys()):
        may_be_drawn = not randomness.is_seeded() and has_only_integers(now[way])
        if then[way] != now[way] and not may_be_drawn:
            return way
    return None


def is_converted(change: Change) -> bool:
    """Whether the run has only moved the script's value to a device, or given it another type."""
    is_replaced = change.first is not ABSENT and change.value is not change.first
    return is_replaced and type(change.value) not in kinds.ATOMS and _has_same_values(change.first, change.value)


def _has_same_values(old: Any, new: Any) -> bool:
    if type(old) is type(new) is dict and list(old) == list(new):
        old, new = list(old.values()), list(new.values())
    if type(old) in (list, tuple) and type(new) in (list, tuple):
        return 0 < len(old) == len(new) <= _MOST_PARTS and all(map(_has_same_values, old, new))
    return _is_tensor_of(old, new) if isinstance(new, Tensor) else old is new


def _is_tensor_of(old: Any, new: Tensor) -> bool:
    if not (type(old) in (int, float, list, tuple) or isinstance(old, Tensor) or is_array(old)):
        return False
    if any(isinstance(x, Tensor) and (is_sharded(x) or not is_dense(x)) for x in (old, new)):
        return False
    try:
        converted = torch.as_tensor(old.copy() if is_array(old) else old).detach()
    except (TypeError, ValueError, RuntimeError):  # It does not hold numbers.
        return False
    return converted.numel() == new.numel() and torch.equal(converted.to(new).flatten(), new.flatten())


def mark_of(value: Any) -> str:
    return digest(value).hex()


def settings_in(node: Node, snapshot: Snapshot, read_by: Iterable[type] | None = None) -> dict[str, str]:
    """The typed values that an object and its helpers hold, or its code names, and that the run has left alone.

    A config holds the settings of the whole script. With ``read_by``, only those count that the object's code names, or
    a method of these classes.
    """
    found: dict[str, str] = {}
    code = _code_of(node, snapshot)
    named = _words_in(code, read_by or (), snapshot)
    pending = [node]
    for side, key in _variables_of(code, snapshot):
        part = snapshot.nodes.get(id(side.first(key)))
        if (text := _setting(side, key)) is not None:
            found[str(side.node.name_of(key))] = text
        elif part is not None and part.is_outside and part not in pending:
            pending.append(part)
    for holder in itertools.islice(pending, _MOST_SETTINGS):
        for side, key, value in _first_parts(holder):
            part = snapshot.nodes.get(id(value))
            if (text := _setting(side, key)) is not None:
                if read_by is None or holder is node or _last_word(key) in named:
                    found[str(holder.name_of(key, side.keys_are_names))] = text
            elif part is not None and part.holder is holder:
                pending.append(part)
    return found


def _setting(side: Side, key: Any) -> str | None:
    return None if key in side.changed else typed(side.first(key))


def _words_in(code: list[Any], classes: Iterable[type], snapshot: Snapshot) -> set[str]:
    methods = [method for cls in classes for method in _methods_of(cls, snapshot)]
    return {word for function in (*code, *methods) for word in variables.words_in(function)}


def _first_parts(node: Node) -> Iterator[tuple[Side, Any, Any]]:
    for side in node.sides:
        if not side.is_heap:
            yield from ((side, key, value) for key, value in pairs(side.before))


def _last_word(key: Any) -> Any:
    """A nested config has paths as keys."""
    return key[-1] if type(key) is tuple and key else key


def holder_of(node: Node, snapshot: Snapshot) -> Node | types.FunctionType:
    """The nearest object, or the function that has the thing in its closure."""
    node = node.nearest_object
    maker = snapshot.makers.get(node)
    return maker if inspect.isfunction(maker) and type(node.thing) in (types.CellType, dict, list) else node


def _code_of(node: Node, snapshot: Snapshot) -> list[Any]:
    holder = holder_of(node, snapshot)
    return _methods_of(type(holder.thing), snapshot) if isinstance(holder, Node) else [holder]


def _variables_of(code: list[Any], snapshot: Snapshot) -> Iterator[tuple[Side, str]]:
    """Where the snapshot has those that these functions name."""
    places: list[tuple[Node | None, str]] = []
    for function in code:
        places += [(snapshot.nodes.get(id(cell)), "") for _, cell in variables.cells_of(function)]
        places += [(snapshot.node_of_namespace(x.namespace), x.key) for x in variables.globals_of(function)]
    return ((node.sides[0], key) for node, key in places if node is not None and node.sides)


def _methods_of(cls: type, snapshot: Snapshot) -> list[Any]:
    bases = [base for base in cls.__mro__ if snapshot.reach.is_own(base.__module__)]
    members = [member for base in bases for member in vars(base).values()]
    return list(filter(inspect.isfunction, map(_function_in, members)))


def _function_in(member: Any) -> Any:
    if isinstance(member, functools.cached_property):
        return member.func
    if isinstance(member, property):
        return member.fget
    return inspect.unwrap(member) if inspect.isfunction(member) else None


def _makers(snapshot: Snapshot, node: Node) -> list[Any]:
    return [snapshot.makers.get(node.root), *(step.thing for step in node.path())]


def used_things() -> set[int]:
    """The ids of the objects that an earlier run of this process had. Their values are no longer the script's."""
    return set(_in_earlier_runs)


def is_fresh(snapshot: Snapshot, node: Node, used: set[int]) -> bool:
    return used.isdisjoint(map(id, _makers(snapshot, node)))


def note_used(snapshot: Snapshot) -> None:
    helpers = (side.thing for side in snapshot.sides if side.kind is kinds.ATTRIBUTES)
    for thing in (*snapshot.makers.values(), *helpers):
        if type(thing).__weakrefoffset__:
            _in_earlier_runs[id(thing)] = thing
