"""Entries of a ``state_dict`` that cannot be saved, such as a function. A load takes them from the live object."""

import inspect
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from typing_extensions import override

from ..engine.pieces import attached_state
from ..engine.pieces.inventory import Inventory
from ..state import codec
from ..support.errors import CheckpointError
from ..support.modules import plain_namer, state_of
from ..support.tensors import checksum
from .host_buffers import loadable

_GAP = "__from_the_script__"  # the key of the dict that is stored in place of such an entry
_ABSENT = object()


class UnsaveableEntries:
    """Remembers how the script has made them, to tell whether the run has changed one.

    Raises ``CheckpointError`` if the pipe has other state that cannot be saved.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._first: dict[str, dict[str, bytes | None]] = {}  # by thing, and by the path in its state
        for name, piece in inventory.pieces.items():
            _require_saveable(name, attached_state.own_state(piece))
        for name, module in inventory.modules.items():
            if name not in inventory.incidental:
                rename = plain_namer(module)
                self._note(name, {rename(key): value for key, value in module.state_dict().items()})
        for name, item in inventory.objects.items():
            if name not in inventory.incidental:
                self._note(name, state_of(item))

    def _note(self, name: str, state: Any) -> None:
        entries: dict[str, Any] = {}
        rest = _with_gaps(state, "", entries)
        fingerprints = {path: _fingerprint(value) for path, value in entries.items()}
        can_follow = "" not in entries and None not in fingerprints.values()
        _require_saveable(name, rest if can_follow else state)
        if entries:
            self._first[name] = fingerprints

    def leave_out(self, name: str, state: Any, changed: list[str]) -> Any:
        """The state of the named thing without them. The names of those that have changed are added to a list."""
        if name not in self._first:
            return state
        entries: dict[str, Any] = {}
        rest = _with_gaps(state, "", entries)
        first = self._first[name]
        changed += [name + path for path, value in entries.items() if _fingerprint(value) != first.get(path, b"")]
        return rest


def filled(saved: Any, live: Callable[[], Any]) -> Any:
    """A saved state with the entries that it lacks. ``live`` gives the present state, if that is needed."""
    return _filled(saved, live()) if _has_gap(saved) else saved


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, (list, tuple)) else {}


def _rebuilt(container: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(container, Mapping):
        return parts
    return list(parts.values()) if isinstance(container, list) else tuple(parts.values())


def _is_gap(value: Any) -> bool:
    return type(value) is dict and _GAP in value


def _has_gap(value: Any) -> bool:
    return _is_gap(value) or any(map(_has_gap, _parts(value).values()))


def _filled(saved: Any, live: Any) -> Any:
    if _is_gap(saved):
        return live
    if not _has_gap(saved):
        return saved
    present = _parts(live)
    parts = {key: _filled(part, present.get(key, _ABSENT)) for key, part in _parts(saved).items()}
    return _rebuilt(saved, {key: part for key, part in parts.items() if part is not _ABSENT})


def _with_gaps(value: Any, path: str, entries: dict[str, Any]) -> Any:
    """Leave out as little as possible, and put that into ``entries``."""
    if _can_save(value):
        return value
    if parts := _parts(value):
        inner: dict[str, Any] = {}
        rest = _rebuilt(value, {key: _with_gaps(part, f"{path}.{key}", inner) for key, part in parts.items()})
        if _can_save(rest):
            entries |= inner
            return rest
    entries[path] = value
    return {_GAP: True}


def _can_save(value: Any) -> bool:
    try:
        codec.encode(value, tensor=lambda tensor: None)
    except CheckpointError:
        return False
    return True


def _require_saveable(name: str, state: Any) -> None:
    codec.encode(state, f"The state of {name}", lambda tensor: None if is_lazy(tensor) else loadable(tensor))


class _Fingerprinter(pickle.Pickler):
    """What it writes is only compared, and never loaded."""

    @override
    def persistent_id(self, thing: Any) -> Any:
        if inspect.isroutine(thing) or inspect.isclass(thing) or inspect.ismodule(thing):
            return getattr(thing, "__qualname__", thing.__name__)
        if isinstance(thing, nn.Module):  # Its mode changes with each pass.
            return type(thing).__qualname__, thing.state_dict()
        return checksum(thing) if isinstance(thing, Tensor) else None


def _fingerprint(value: Any) -> bytes | None:
    """None if there is no way to tell whether the value changes."""
    written = io.BytesIO()
    try:
        _Fingerprinter(written).dump(value)
    except Exception:  # An object's own way to be pickled can raise any kind.
        return None
    return written.getvalue()
