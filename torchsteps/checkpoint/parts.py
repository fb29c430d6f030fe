"""Reading a checkpoint whose ranks have held different modules, or different parts of an optimizer's state."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..state import codec
from ..storage import file_names, store
from ..storage.manifest import Manifest
from .saved_state import SavedState
from .spread import OF_PART, OF_RANK
from .stored_tensors import ShardReader, StoredTensor

_READ_LATER = ("modules", "best_weights", "witness", "kept_weights")
_OF_MODULES = ("manifest", "modules", "best_weights", "derived_buffers", "descriptions")


class SavedPart(NamedTuple):
    """What one rank has written of its modules and optimizers. Their tensors among the shards are not read yet."""

    rank: int
    manifest: Manifest
    state: SavedState


def read_file(saved: store.Saved, name: str, reader: ShardReader, home: torch.device | None = None) -> SavedState:
    content = saved.read_encoded(name, home)
    objects = content.get("objects", {})
    sections = {key: _decode(value, reader, key in _READ_LATER) for key, value in content.items() if key != "objects"}
    state = SavedState.of(sections)
    state.objects = {key: decode_object(value, reader) for key, value in objects.items()}
    return state


def decode_object(value: Any, reader: ShardReader) -> Any:
    return _decode(value, reader, has_state_by_parameter(value))


def _decode(value: Any, reader: ShardReader, is_for_later: bool) -> Any:
    return codec.decode(value, {store.SHARD_TAG: reader.later if is_for_later else reader.now})


def has_state_by_parameter(state: Any) -> bool:
    """Whether it is laid out as that of torch's optimizers."""
    return type(state) is dict and state.keys() == {"state", "param_groups"}


def names_by_number(state: dict[str, Any], names: list[list[str]]) -> dict[int, str]:
    """Those of an optimizer's parameters, by the keys of their entries in its state."""
    numbers = (number for group in state["param_groups"] for number in group["params"])
    return dict(zip(numbers, (name for group in names for name in group), strict=False))


def describers(saved: store.Saved) -> list[int]:
    """The ranks that have written a part."""
    mesh = saved.manifest.mesh
    return sorted(set(mesh.describers)) if mesh and mesh.describers else [0]


def read_part(saved: store.Saved, rank: int, reader: ShardReader, home: torch.device) -> SavedPart:
    return _part(saved, rank, read_file(saved, _file_of(rank), reader, home))


def read_modules(saved: store.Saved, rank: int, reader: ShardReader) -> SavedPart:
    """Without the optimizers, which may be large."""
    content = saved.read_encoded(_file_of(rank), mmap=True)
    sections = {key: _decode(content[key], reader, True) for key in _OF_MODULES if key in content}
    return _part(saved, rank, SavedState.of(sections))


def _file_of(rank: int) -> str:
    return file_names.PART.format(rank) if rank else file_names.STATE


def _part(saved: store.Saved, rank: int, state: SavedState) -> SavedPart:
    if not state.manifest:
        return SavedPart(rank, saved.manifest, state)
    own = Manifest.from_json(state.manifest)
    described = {name: getattr(own, name) for name in Manifest.OF_A_PART}
    return SavedPart(rank, dataclasses.replace(saved.manifest, **described), state)


def endings_for(saved: store.Saved, rank: int, parts: list[int]) -> list[str]:
    """Of the keys that are meant for this rank, as far as that can be told. ``parts`` has the part of each rank."""
    then, found = saved.manifest.mesh_or_copies().parts, []
    if len(then) == len(parts):
        found.append(OF_RANK.format(rank))
    if max(then) == max(parts):
        found.append(OF_PART.format(parts[rank]))
    return found


class Clash:
    """Stands for a name under which several ranks have saved different tensors."""


def merged(of_parts: Iterable[Mapping[str, Any]], endings: Iterable[str] = ()) -> dict[str, Any]:
    """The entries of all. Of different tensors with one name, that one is taken whose key has one of the endings."""
    found: dict[str, dict[Any, Any]] = {}
    for entries in of_parts:
        for name, value in entries.items():
            found.setdefault(name, {}).setdefault(_key_in(value), value)
    return {name: _choose(by_key, tuple(endings)) for name, by_key in found.items()}


def _key_in(value: Any) -> str | None:
    """An optimizer's entry for a parameter is a dict of tensors."""
    values = value.values() if isinstance(value, dict) else [value]
    return next((item.key for item in values if isinstance(item, StoredTensor)), None)


def _choose(by_key: dict[Any, Any], endings: tuple[str, ...]) -> Any:
    if len(by_key) == 1:
        return next(iter(by_key.values()))
    return next((value for key, value in by_key.items() if key and key.endswith(endings)), Clash())


def merged_by_name(of_parts: Sequence[Mapping[str, Mapping[str, Any]]], endings: Iterable[str]) -> dict[str, Any]:
    """:func:`merged` for each module, or each set of weights."""
    names = dict.fromkeys(name for entries in of_parts for name in entries)
    return {name: merged((entries.get(name, {}) for entries in of_parts), endings) for name in names}


def clashes(entries: Mapping[str, Any]) -> list[str]:
    """A line for each."""
    return [
        f"several ranks have saved a {name} of their own, and nothing tells which is meant here"
        for name, value in entries.items()
        if isinstance(value, Clash)
    ]
