"""The changes of a run as a checkpoint holds them. ``docs/format.md`` describes them."""

import enum
from typing import Any, NamedTuple

from ...state.nodes import Side


class Action(enum.StrEnum):
    SET = "set"
    DELETE = "delete"
    FILL = "fill"  # all the items or contents
    EXTEND = "extend"  # a list that has only grown
    BUILD = "build"  # a new buffer, whose value is saved with its module


class Note(enum.StrEnum):
    NEW = "new"  # the script did not have this part
    OPTIONAL = "optional"  # it needs no word if the script has no place for it
    PER_RANK = "per rank"
    BUFFER = "buffer"  # of a module, and not persistent
    CONVERTED = "converted"  # the script's value, on another device or in another dtype
    ONCE = "once"  # made in a first batch, and never changed since


class SavedChange(NamedTuple):
    address: str
    class_name: str  # of the thing at that address
    side: str
    action: str
    key: Any  # packed, like the value
    began: Any  # the shape, length or mark of what the script gave
    value: Any
    notes: list[str]
    typed: dict[str, str] | None = None  # the values in it that the script gave, if they are as short as people type
    built_from: dict[str, str] | None = None  # the settings that show in what the run has made, such as its size


class SavedChanges(NamedTuple):
    """The top of the pack."""

    changes: list[Any]
    labels: dict[str, str]  # what tells roots of one name apart
    settings: dict[str, dict[str, Any]]  # for the objects that have made something once: what the script gave them
    epochs: int | None = None  # that the run was to make


def side_name(side: Side) -> str:
    """The main side has the contents of a leaf, the items of a container, or the attributes of any other object."""
    return "main" if side is side.node.sides[0] else side.kind.name
