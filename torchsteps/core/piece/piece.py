"""The base of all pieces, and the three classes that users extend."""

import enum
import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import torch
from torch import Tensor, nn

from ...base.errors import PipeError
from ..context.context import Context, running
from . import attached_state

if TYPE_CHECKING:
    from ...pipes.pipeline import Pipeline
    from ..engine.wiring import Scope, Wire, Wiring

Pipeable: TypeAlias = "nn.Module | Callable[..., Any] | Mapping[str, Any]"

_SHORT = reprlib.Repr()
_SHORT.maxstring = 60


class Kind(enum.Enum):
    """What a piece, or a stretch of pieces, can be called with."""

    STEP = "a step"  # a module and a batch
    OP = "an op"  # a value
    STAGE = "an iteration"  # nothing: it makes a pass
    ASIDE = "an iteration under Every"  # a stage, which may also stand among ops
    RUN = "a whole run"
    DRIVER = "a driver with nothing on its left"


def _brief(value: Any) -> str:
    if value is None or isinstance(value, (int, float, str, torch.dtype)):
        return _SHORT.repr(value)
    return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else type(value).__name__


class Piece(nn.Module):
    """What steps, drivers and ops have in common: ``|``, ``context``, and three methods to override.

    Attributes:
        goes_last: Set it on a class whose ``setup``, ``between_batches`` and ``teardown`` must follow those of
            all other pieces.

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

    _kind: Kind = Kind.OP
    _shared: ClassVar[bool] = False  # the same object in every place, even after Epoch
    _per_place: ClassVar[bool] = False  # fresh state in every place
    _goes_first: ClassVar[bool] = False
    _needs_records: ClassVar[bool] = False
    _transient: ClassVar[tuple[str, ...]] = ()  # attributes that live for one run() and are never copied
    _began_as_none: tuple[str, ...] = ()
    _given: tuple[Any, ...]
    _written: tuple[str, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        piece = super().__new__(cls)
        # What a piece is handed stays shared when the piece is copied into a place.
        vars(piece)["_given"] = (*args, *kwargs.values())
        vars(piece)["_written"] = (*map(_brief, args), *(f"{name}={_brief(item)}" for name, item in kwargs.items()))
        return piece

    def __init__(self) -> None:
        super().__init__()

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """As in ``nn.Module``. A buffer may start as None, change its shape, and be None again."""
        super().register_buffer(name, tensor, persistent)
        if tensor is None and name not in self._began_as_none:
            self._began_as_none += (name,)

    @property
    def context(self) -> Context:
        """The run that this piece is in."""
        return running.context

    def setup(self) -> None:
        """Called at the start of every ``run()``, before the first batch."""

    def between_batches(self) -> None:
        """Called whenever the run's state is whole: at the start, after each batch of any stage, after each epoch."""

    def teardown(self) -> None:
        """Called at the end of every ``run()`` in which ``setup`` returned, whatever has happened since."""

    def __or__(self, other: Pipeable) -> "Pipeline":
        from ...pipes.pipeline import Pipeline

        return Pipeline(self, other)

    def __ror__(self, other: Pipeable) -> "Pipeline":
        from ...pipes.pipeline import Pipeline

        return Pipeline(other, self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def extra_repr(self) -> str:
        """What ``print`` shows between the brackets: by default the arguments in brief, and the pieces held."""
        made = {name: child for name, child in self.named_children() if not any(child is item for item in self._given)}
        held = [f"{name}={child}" for name, child in made.items() if isinstance(child, Piece)]
        return ", ".join([*self._written, *held])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in self._transient}

    def _label(self) -> str:
        return type(self).__name__

    def _renew(self) -> None:
        """Give a new copy the state of a piece that has never run."""

    def _wake(self) -> None:
        """Undo what ``teardown`` did to the weights, now that all state is loaded and the run does go on."""

    def _wire(self, wiring: "Wiring", scope: "Scope") -> "Wire":
        wiring.place(self, scope)
        return wiring.direct(self, scope)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        destination.update({prefix + name: state for name, state in attached_state.unregistered_state(self).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        from .copying import keep_template

        keep_template(self)
        attached_state.load_unregistered_state(self, state_dict, prefix, missing=args[2])
        super()._load_from_state_dict(state_dict, prefix, *args)


class Op(Piece):
    """Takes what the piece on its left emits, and emits something or nothing.

    Write ``forward``. If it returns None, its input passes on; ``ts.NOTHING`` emits nothing.

    Attributes:
        every_turn: Set it on a class whose ``forward`` must also be called in turns with no input. It then gets
            ``ts.NOTHING``, and gets ``ts.Args`` whole.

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

    def _pass_on(self, *args: Any, **kwargs: Any) -> None:
        """Let the input pass, for an op that only has ``setup``, ``between_batches`` or ``teardown``."""

    forward: Callable[..., Any] = _pass_on


class Accumulator(Op):
    """Takes in the stream of an iteration and emits one value when the pass ends.

    ``forward`` takes each value. It emits nothing unless it returns something. ``finish`` returns the result and
    starts anew. Keep what you gather in buffers or extra state, and a checkpoint holds it.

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

    _per_place = True

    def finish(self) -> Any:
        """Return the result of the pass, and forget it."""
        raise NotImplementedError

    def _wire(self, wiring: "Wiring", scope: "Scope") -> "Wire":
        for method, inherited in (("forward", Op.forward), ("finish", Accumulator.finish)):
            if getattr(type(self), method) is inherited:
                raise PipeError(
                    f"{self._label()} is an accumulator with no {method} method. Write forward(self, value) to take "
                    "in each batch, and finish(self) to return the result of the pass."
                )
        scope.require_stream(self)
        wire = super()._wire(wiring, scope)
        wire.absorbs = wire.accumulates = True
        wire.finish = wiring.timed(self.finish, self._label(), scope)
        return wire


class Driver(Piece):
    """Decides when and how often everything on its left is called.

    ``forward`` calls ``self.body``. After a step both take ``(module, batch)``; after an iteration, nothing.

    >>> class Twice(ts.Driver):
    ...     def forward(self, module, batch):
    ...         self.body(module, batch)
    ...         return self.body(module, batch)
    >>> stage = Learn(criterion) | ts.Optimize(optimizer) | Twice() | ts.Iteration(model, loader)
    >>> stage.run(verbose=False).progress["train"].optimizers["optimizer"].step.total.completed
    8
    """

    _kind = Kind.DRIVER
    _per_place = True
    _transient: ClassVar[tuple[str, ...]] = ("_body",)
    _takes: ClassVar[Kind | None] = None  # None: a step or a stage
    _makes: ClassVar[Kind | None] = None  # None: what it takes
    _detaches: ClassVar[bool] = False
    _body: "Wire | None" = None

    @property
    def body(self) -> Callable[..., Any]:
        """Everything on this driver's left, as one function."""
        if self._body is None:
            raise PipeError(
                f"{self._label()} is a driver, and has nothing on its left to call. Pipe a step into it, and call "
                "or run the pipeline."
            )
        return self._body.call

    def finish(self) -> None:
        """Called on a driver inside an iteration when the data or the run ends, for work that it has put off."""

    def _accept(self, left: Sequence[Piece]) -> None:
        """Refuse what cannot stand on the left. ``left`` also holds the pieces inside branches."""

    def _wire_between(self, wiring: "Wiring", scope: "Scope", left: list[Piece], right: list[Piece]) -> "Wire":
        if type(self).forward is nn.Module.forward:
            raise PipeError(f"{self._label()} is a driver with no forward method. Write one that calls self.body.")
        body = wiring.stretch(left, scope.but(drivers=(*scope.drivers, self)))
        wiring.place(self, scope)
        wire = wiring.direct(self, scope)
        wire.aside, wire.detached = body.aside, self._detaches
        if scope.calls_stages:
            wire, body = wiring.resumable(wire, body)
        wiring.attach(self, "_body", body)
        return wiring.then(wire, right, scope)
