"""The sorts of entry that the table in ``kinds.py`` can have."""

from collections.abc import Iterable
from typing import Any, TypeAlias

Parts: TypeAlias = dict[Any, Any] | list[Any]
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()  # the value of a part that is not there
WRAP = "Keep it in an object whose state_dict and load_state_dict save it in some way"


class Unsaveable(Exception):
    """A value cannot be saved. ``cause`` goes on from the name of what holds it."""

    def __init__(self, cause: str, cure: str = WRAP) -> None:
        super().__init__(cause)
        self.cause, self.cure = cause, cure


class Misfit(Exception):
    """A saved value needs something that this script lacks."""


def needs_pickle(thing: Any) -> Unsaveable:
    return Unsaveable(f"holds an object of the class {type(thing).__name__}, which only pickle could make again")


class Kind:
    """How to handle the objects of some classes. Checkpoints hold the name of a kind's class, so that must stay."""

    types: tuple[type, ...] = ()
    has_attributes = False  # whether the attributes of such an object are state as well
    needs_class = True  # whether make() gets the class, which the script must then have at a resume

    @property
    def name(self) -> str:
        return type(self).__name__

    def matches(self, cls: type) -> bool:
        return issubclass(cls, self.types)

    def leads(self, thing: Any) -> dict[str, Any]:
        """More things that it holds and that never give way to others, by names for them."""
        return {}

    def take_apart(self, thing: Any) -> Any:
        """What :meth:`make` needs, as values of other kinds. Raises ``Unsaveable`` if there is no way."""
        raise needs_pickle(thing)

    def make(self, cls: Any, data: Any) -> Any:
        """The thing again, without its parts. ``cls`` and ``data`` come from a file, so no code of them may run."""
        raise Misfit(f"it holds a {cls.__name__}, which is no longer a class of plain values")


class Value(Kind):
    """A thing that never changes, such as a date."""


class Holder(Kind):
    """A thing with parts, each of which is a thing of its own. This class is for parts with names."""

    is_fixed = False  # whether no part can be replaced

    def parts(self, thing: Any) -> Parts:
        """A new dict or list of them."""
        raise NotImplementedError

    def parts_of_all(self, things: list[Any]) -> list[Any]:
        """For things of one class, and only to be read. A buffer may hold millions."""
        return list(map(self.parts, things))

    def put(self, thing: Any, key: Any, part: Any) -> None:
        """Replace one. ``ABSENT`` removes it."""
        raise NotImplementedError

    def fill(self, thing: Any, parts: Any) -> None:
        """Give all its parts to a thing that has just been made."""
        for key, part in parts.items():
            self.put(thing, key, part)


class Container(Holder):
    """A holder of items, whose order counts. Its ``fill`` also removes those that were there."""

    has_attributes = True
    has_keys = True  # whether ``put`` can replace a single item


class Leaf(Kind):
    """A thing with contents that change in place, such as a tensor.

    If a run may also make such a thing, write ``take_apart`` and ``make`` as well.
    """

    def mark(self, thing: Any, briefly: bool) -> Any:
        """A small value that differs whenever the contents do. With ``briefly`` it may go by a sample of them."""
        raise NotImplementedError

    def size(self, thing: Any) -> int:
        """About how many bytes a mark or a copy has to read."""
        return 0

    def form(self, thing: Any) -> Any:
        """What two things must have in common for one to take the contents of the other, as JSON."""
        return None

    def read(self, thing: Any) -> Any:
        """A copy of the contents, as values of other kinds."""
        raise NotImplementedError

    def write(self, thing: Any, contents: Any) -> None:
        raise NotImplementedError

    # The rest is for a kind that can do better than reading and writing.

    def keep(self, thing: Any) -> Any:
        """What :meth:`restore` needs in this process, or None if there is no way."""
        return self.read(thing)

    def restore(self, thing: Any, kept: Any) -> None:
        self.write(thing, kept)

    def origin(self, thing: Any) -> Any:
        """What :meth:`to_save` needs to know of how the thing began."""

    def to_save(self, thing: Any, origin: Any) -> Any:
        """What :meth:`write` takes. It is copied as it is saved, so it may hold the thing itself."""
        return self.read(thing)


class Sealed(Leaf):
    """A thing of which we can only tell that it has changed."""

    def read(self, thing: Any) -> Any:
        return self.take_apart(thing)  # which says why not

    def keep(self, thing: Any) -> Any:
        return None


def pairs(parts: Parts) -> Iterable[tuple[Any, Any]]:
    return parts.items() if isinstance(parts, dict) else enumerate(parts)


def values_of(parts: Parts) -> Iterable[Any]:
    return parts.values() if isinstance(parts, dict) else parts
