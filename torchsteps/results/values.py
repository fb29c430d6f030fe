"""What flows through a pipe."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any, Final

from torch import Tensor

from ..support.argument_checks import check_flag
from ..support.errors import PipeError, did_you_mean
from ..support.scalars import as_scalar, to_python
from .value_parts import is_complex, is_number


class _Nothing(enum.Enum):
    NOTHING = enum.auto()

    def __repr__(self) -> str:
        return "NOTHING"

    __str__ = __repr__


NOTHING: Final = _Nothing.NOTHING


class Args:
    """Several arguments for the next op.

    >>> split = ts.pipe(lambda pair: ts.Args(pair[0], b=pair[1]), lambda a, b: a - b)
    >>> split((5, 3))
    2
    """

    __slots__ = ("args", "kwargs")

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        return f"Args({', '.join([*map(repr, self.args), *(f'{k}={v!r}' for k, v in self.kwargs.items())])})"


def by_key(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    """Arguments in one dict, by their positions and names."""
    return dict([*enumerate(args), *kwargs.items()])


class Named(dict[str, Any]):
    """What branches emit. ``declared`` also names the branches that were silent."""

    declared: tuple[str, ...] = ()

    def include(self, name: str, value: Any) -> None:
        """Add a branch's output. Nested names join with a slash."""
        if isinstance(value, Named):
            self.update({join(name, key): item for key, item in value.items()})
            self.declared += tuple(join(name, key) for key in value.declared)
        elif value is not NOTHING:
            self[name or "value"] = value


class Outputs(Named):
    """What a dict of steps emits: outputs by name, which are not meant for the history."""


def join(*names: str) -> str:
    return "/".join(name for name in names if name)


def to_number(value: Any) -> Any:
    """One real or complex number as Python's own; anything else as it is."""
    return complex(value) if is_complex(value) else to_python(value)


def as_named(value: Any) -> Any:
    """A plain dict of scalars, such as an accumulator's result, as named values. Anything else as it is."""
    if (
        type(value) is dict
        and value
        and all(isinstance(key, str) and is_number(as_scalar(item)) for key, item in value.items())
    ):
        return Named(value)
    return value


class Record(Mapping[str, Any]):
    """Named values, as the ops after ``Epoch`` receive them. A scalar becomes a Python number when it is read.

    Attributes:
        epoch: The epoch that it comes from, counted from 0.
        step: The optimizer steps made so far.
        ends_epoch: Whether it closes the epoch. If not, it left an iteration mid-pass.
        index: How many records came before it in the run.

    >>> def show(record):
    ...     print(record.epoch, record.step, record.ends_epoch, list(record))
    >>> report = ({"train": train} | ts.Epoch(2) | show).run(verbose=False)
    0 4 True ['train/loss']
    1 8 True ['train/loss']
    """

    __slots__ = ("_values", "ends_epoch", "epoch", "index", "step")

    def __init__(
        self, values: Mapping[str, Any], epoch: int = 0, step: int = 0, ends_epoch: bool = True, index: int = 0
    ) -> None:
        try:
            self._values = dict(values)
        except (TypeError, ValueError):
            raise PipeError(f"A Record takes a mapping of names to values, not {values!r}.") from None
        if type(ends_epoch) is not bool:
            ends_epoch = check_flag("ends_epoch", ends_epoch)
        self.epoch, self.step, self.ends_epoch, self.index = epoch, step, ends_epoch, index

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            when = "" if self.ends_epoch else " It comes from mid-pass; record.ends_epoch tells the two kinds apart."
            error = KeyError(name)
            error.add_note(f"This record does not hold {name!r}. {did_you_mean(name, self._values)}{when}")
            raise error
        value = self._values[name] = to_number(self._values[name])
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        """The value, or ``default`` if this record does not hold the name."""
        return self[name] if name in self._values else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Record({dict(self)}, epoch={self.epoch}, step={self.step}, ends_epoch={self.ends_epoch})"


def unread(record: Record) -> dict[str, Any]:
    """A record's values without waiting for their device: a scalar may still be a tensor."""
    return record._values


def with_values(record: Record, values: Mapping[str, Any]) -> Record:
    added = values._values if isinstance(values, Record) else values
    return Record({**record._values, **added}, record.epoch, record.step, record.ends_epoch, record.index)


def loss_of(output: Any) -> Any:
    """The output itself if it is a tensor, else its ``loss`` key or attribute, else its first item, else None."""
    if isinstance(output, (Tensor, float)):
        return output
    if type(output) is tuple:
        return output[0] if output else None
    if output is None:
        return None
    if isinstance(output, Mapping):
        return output.get("loss", None)
    if hasattr(output, "loss"):
        return output.loss
    items = output.args if isinstance(output, Args) else output
    return items[0] if isinstance(items, (tuple, list)) and items else None
