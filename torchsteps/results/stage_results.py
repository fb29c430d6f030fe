"""How the results of an epoch's finished stages are named and saved."""

from collections.abc import Mapping
from typing import Any

from ..state import codec
from .values import NOTHING, Named


class StageKey:
    """A result is kept under the names of the calls that led to it, one to a line. These are the engine's calls."""

    EPOCH = "epoch"
    BEFORE_FIRST_EPOCH = "first"
    NESTED = "aside"
    LAST = "last"  # what runs once more at the end
    GENERATORS = "generators"  # inside that: their states before it
    RESULT = "result"  # and what it gave
    LOST = "\0lost"  # below any result: the names of its values that could not be saved


_NAMED, _VALUE, _NOTHING = "named", "value", "nothing"  # the kinds of a saved result


def key_of_lost(key: str) -> str:
    return f"{key}\n{StageKey.LOST}"


def encode(results: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """A figure or the like in a result must not stand in the way of saving. Only its name is kept."""
    saved, lost = {}, {}
    for key, value in results.items():
        if isinstance(value, Named):
            plain = {name: item for name, item in value.items() if codec.is_plain(item)}
            saved[key] = _NAMED, codec.encode(plain)
            lost[key] = [name for name in value if name not in plain]
        elif codec.is_plain(value):
            saved[key] = _VALUE, codec.encode(value)
        else:
            saved[key] = _NOTHING, None
            lost[key] = [] if value is NOTHING else ["value"]
    return saved | {key_of_lost(key): (_VALUE, codec.encode(names)) for key, names in lost.items() if names}


def decode(saved: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for key, (kind, value) in saved.items():
        if kind == _NOTHING:
            results[key] = NOTHING
        elif kind == _NAMED:
            results[key] = Named(codec.decode(value))
        else:
            results[key] = codec.decode(value)
    return results
