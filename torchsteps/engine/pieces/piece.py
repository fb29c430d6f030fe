"""The base of all pieces, and the three classes that users extend."""

import copy
import functools
import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import torch
from torch import Tensor, nn
from typing_extensions import override

from ...support import torch_private
from ...support.argument_checks import check_flag
from ...support.errors import PipeError
from .. import pipe_type
from ..context.context import Context, running
from . import attached_state, copying
from .slot import SLOT, ClassOnly, PieceKind, Slot, label_of, new_slot, role, role_of

Pipeable: TypeAlias = "nn.Module | Callable[..., Any] | Mapping[str, Any]"

_SHORT = reprlib.Repr()
_SHORT.maxstring = 60


def _brief(value: Any) -> str:
    if value is None or isinstance(value, (int, float, str, torch.dtype)):
        return _SHORT.repr(value)
    has_name = (inspect.isroutine(value) or inspect.isclass(value)) and hasattr(value, "__name__")
    return value.__name__ if has_name else type(value).__name__


def _noting_what_is_own(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: "Piece", /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if type(self).__init__ is __init__:  # and not that of a base class
            copying.note_what_is_own(self)

    vars(__init__)[SLOT] = __init__
    return __init__


@role()
class Piece(nn.Module):
    """What steps, drivers and ops have in common: ``|``, ``context``, and methods to override.

    Set these attributes on the class. An attribute of the same name on an instance is yours.

    Attributes:
        goes_last: Whether its ``setup``, ``before_batches``, ``between_batches`` and ``teardown`` follow those of all
            other pieces.
        placement: ``"shared"`` if every pipeline runs this very object, or ``"copied"`` if each runs a fresh copy.
            With None it is copied only after ``Epoch``.
        run_only: The names of attributes that last for one ``run()``, such as an open file. They are dropped after
            ``teardown``, and never copied or saved. Those of base classes count too.
        needs_records: Whether it is an error to place the piece before ``Epoch``.

    >>> class Announce(ts.Op):
    ...     def setup(self):
    ...         print("starting at step", self.context.step)
    ...     def teardown(self):
    ...         print("ending at step", self.context.step)
    >>> report = (train | Announce()).run(verbose=False)
    starting at step 0
    ending at step 4
    """

    goes_last: ClassVar[bool] = False
    placement: ClassVar[Any] = ClassOnly(None)
    run_only: ClassVar[tuple[str, ...]] = ()
    needs_records: ClassVar[bool] = False

    _torchsteps: Slot

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        if getattr(cls.__init__, SLOT, None) is not cls.__init__:  # Only now has a dataclass got its __init__.
            cls.__init__ = _noting_what_is_own(cls.__init__)  # type: ignore[method-assign]
        piece = super().__new__(cls)
        slot = vars(piece)[SLOT] = new_slot(cls)
        slot.given = (*args, *kwargs.values())
        slot.written = (*map(_brief, args), *(f"{name}={_brief(item)}" for name, item in kwargs.items()))
        return piece

    def __init__(self) -> None:
        super().__init__()

    @override
    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """As in ``nn.Module``. A buffer may start as None, change its shape, and be None again."""
        super().register_buffer(name, tensor, check_flag("persistent", persistent))
        if tensor is None and name not in self._torchsteps.began_as_none:
            self._torchsteps.began_as_none += (name,)

    @property
    def context(self) -> Context:
        """The run that this piece is in."""
        return running.context

    def setup(self) -> None:
        """Called at the start of every ``run()``, before a checkpoint is loaded."""

    def before_batches(self) -> None:
        """Called once every ``setup`` has returned and any checkpoint is loaded, unless the run is finished.

        It is called again whenever ``Recover`` has gone back to a checkpoint.
        """

    def between_batches(self) -> None:
        """Called at each batch boundary, where it is safe to save: at the start, after each batch, after each epoch."""

    def teardown(self) -> None:
        """Called at the end of every ``run()`` in which ``setup`` returned, whatever has happened since."""

    def after_copy(self) -> None:
        """Called on the copy that a new pipeline gets, to give it state that it must not share with the original."""

    def resume_settings(self) -> Mapping[str, Any]:
        """Names and JSON values. A ``Checkpoint`` refuses to resume if they differ from those of the saved run."""
        return {}

    def __or__(self, other: Pipeable) -> "pipe_type.Pipeline":
        return pipe_type.Pipeline(self, other)

    def __ror__(self, other: Pipeable) -> "pipe_type.Pipeline":
        return pipe_type.Pipeline(other, self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def extra_repr(self) -> str:
        """What ``print`` shows between the brackets: by default the arguments in brief, and the pieces held."""
        slot = self._torchsteps
        made = {name: child for name, child in self.named_children() if not any(child is item for item in slot.given)}
        held = [f"{name}={child}" for name, child in made.items() if isinstance(child, Piece)]
        return ", ".join([*slot.written, *held])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        slot = copy.copy(self._torchsteps)
        slot.body = slot.call = slot.runner = None
        return {
            **{name: value for name, value in state.items() if name not in role_of(self).run_only},
            **dict(slot.initial),
            SLOT: slot,
        }

    @override
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As in ``nn.Module``, and also the state of the optimizers, metrics and the like that the piece holds.

        :meta private:
        """
        state = super().state_dict(*args, **kwargs)
        prefix = args[1] if len(args) > 1 else kwargs.get("prefix", "")
        state.update({prefix + name: item for name, item in attached_state.unregistered_state(self).items()})
        return state


def _before_loading(piece: Piece, state: dict[str, Any], prefix: str) -> list[str]:
    copying.keep_template(piece)
    return attached_state.load_unregistered_state(piece, state, prefix)


def _before_moving(piece: Piece, convert: Callable[[Tensor], Tensor]) -> None:
    slot = piece._torchsteps
    if slot.device is not None and slot.device.type != "meta":  # Or the next run would undo `run.to(device)`.
        slot.device = convert(torch.empty(0, device=slot.device)).device


torch_private.before_loading(Piece, _before_loading)
torch_private.before_moving(Piece, _before_moving)


class Op(Piece):
    """Takes what the piece on its left emits, and emits something or nothing.

    Write ``forward``. If it returns None, its input passes on; ``ts.NOTHING`` emits nothing.

    Attributes:
        every_turn: Set it on a class whose ``forward`` must also be called in turns with no input. It then gets
            ``ts.NOTHING``, and gets ``ts.Args`` as one value.
        watches_only: Set it on a class whose ``forward`` the pipe must not call, as it serves another purpose.

    >>> class Scale(ts.Op):
    ...     def __init__(self, factor):
    ...         super().__init__()
    ...         self.factor = factor
    ...     def forward(self, value):
    ...         return value * self.factor
    >>> (ts.Select(0) | Scale(10))((4, 5))
    40
    """

    every_turn: bool = False
    watches_only: ClassVar[bool] = False

    def __pass_on(self, *args: Any, **kwargs: Any) -> None:
        """Let the input pass, for an op that only has ``setup``, ``between_batches`` or ``teardown``."""

    forward: Callable[..., Any] = __pass_on


@role(accumulates=True, same_on_ranks=())
class Accumulator(Op):
    """Takes in the stream of an iteration and emits one value when the pass ends.

    ``forward`` takes each value. It emits nothing unless it returns something. ``finish`` returns the result and
    starts again. Keep what you gather in buffers or extra state, and a checkpoint holds it.

    >>> class Largest(ts.Accumulator):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.register_buffer("largest", None)
    ...     def forward(self, value):
    ...         self.largest = value if self.largest is None else torch.maximum(self.largest, value)
    ...     def finish(self):
    ...         result, self.largest = self.largest, None
    ...         return result
    >>> report = (valid | {"worst": ts.Select(0) | Largest()}).run(verbose=False)
    >>> list(report.last)
    ['worst']
    """

    placement: ClassVar[Any] = ClassOnly("copied")

    def finish(self) -> Any:
        """Return the result of the pass, and forget it."""
        raise NotImplementedError


@role(kind=PieceKind.DRIVER, same_on_ranks=())
class Driver(Piece):
    """Decides when and how often everything on its left is called.

    ``forward`` calls ``self.body``. After a step both take ``(module, batch)``; after an iteration, nothing.

    Attributes:
        repeats: How often one call of ``forward`` calls ``body``, or None if that varies. It decides the length of a
            schedule on the driver's left. Set it on the class, or make it a property.

    >>> class Twice(ts.Driver):
    ...     repeats = 2
    ...     def forward(self, module, batch):
    ...         self.body(module, batch)
    ...         return self.body(module, batch)
    >>> stage = Learn(criterion) | ts.Optimize(optimizer) | Twice() | ts.Iteration(model, loader)
    >>> stage.run(verbose=False).progress["train"].optimizers["optimizer"].step.total.completed
    8
    """

    placement: ClassVar[Any] = ClassOnly("copied")
    repeats: ClassVar[Any] = ClassOnly(1)

    @property
    def body(self) -> Callable[..., Any]:
        """Everything on this driver's left, as one function."""
        body = self._torchsteps.body
        if body is None:
            raise PipeError(
                f"{label_of(self)} is a driver, and has nothing on its left to call. Pipe a step into it, and call "
                "or run the pipeline."
            )
        return body.call

    def finish(self) -> None:
        """Called on a driver inside an iteration when the data or the run ends, for work that it has put off."""

    def check_left(self, pieces: Sequence[Piece]) -> None:
        """Called by ``|`` with all pieces on the left, those in branches too. Raise ``PipeError`` to refuse them."""


def repeats_of(driver: Driver) -> Any:
    """``repeats`` as the driver's class gives it. An attribute of the instance is the user's."""
    repeats = type(driver).repeats
    return repeats.__get__(driver, type(driver)) if hasattr(repeats, "__get__") else repeats


def only_watches(piece: nn.Module) -> bool:
    """Whether the piece's class sets ``watches_only``."""
    return isinstance(piece, Op) and type(piece).watches_only is True
