"""What the engine knows of a piece. All of it is in one attribute, so that none of it can clash with a user's."""

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from ...results.run_state import RunState
from ..context.active_run import ActiveRun
from ..wire import Call, Wire

C = TypeVar("C", bound=type)
SLOT = "_torchsteps"
_ROLE = "__torchsteps__"


class PieceKind(enum.Enum):
    """What a piece, or a row of pieces, can be called with."""

    STEP = "a step"  # a module and a batch
    OP = "an op"  # a value
    STAGE = "an iteration"  # nothing: it makes a pass
    NESTED_STAGE = "an iteration under Every"  # a stage that may also be placed among ops
    RUN = "a whole run"
    DRIVER = "a driver with nothing on its left"


@dataclass(frozen=True)
class Role:
    """The facts of a class of pieces, as :func:`role` declares them."""

    saved_as: str  # in the names of its state
    run_only: frozenset[str]  # as the class and all its bases list them
    kind: PieceKind = PieceKind.OP  # unless it arranges other pieces, which then decide
    takes: PieceKind | None = None  # for a driver: a step or a stage, or with None either
    makes: PieceKind | None = None  # for a driver: a stage or a run, or with None what it takes
    arranges: bool = False  # it only arranges other pieces
    accumulates: bool = False
    collects: bool = False  # its result has an entry for each sample
    takes_16_bits: bool = False  # it computes nothing from such tensors, or widens them itself
    seeds: bool = False  # it seeds a new run
    reads_clock: bool = False  # its values differ from run to run
    must_report: bool = False  # it is a mistake if no batch of a whole run reaches this accumulator
    goes_first: bool = False  # it is set up first, and names what it holds first
    detaches: bool = False  # its output has no autograd graph
    shows_loss: bool = False  # it puts each batch's loss on the loop
    same_on_ranks: tuple[str, ...] | None = None  # all ranks must have the piece, with these attributes equal
    takes_idle_turns: bool = False  # a rank with no batch may call it with NOTHING
    only_observes: bool = False  # no attribute of it, or of a subclass, is state of the training


@dataclass(eq=False)
class Slot:
    """How one piece was made, and what it is wired to."""

    role: Role
    label: str  # in messages and pictures
    kind: PieceKind
    given: tuple[Any, ...] = ()  # its arguments, which copies share
    written: tuple[str, ...] = ()  # those, as it prints
    made: tuple[Any, ...] = ()  # the helper objects that are its own, which copies do not share
    initial: tuple[tuple[str, Any], ...] = ()  # what its run_only attributes are outside a run
    began_as_none: tuple[str, ...] = ()  # buffers
    in_helpers: tuple[str, ...] = ()  # children that only a helper object leads to
    branches: tuple[str, ...] | None = None  # the names of its children, if it is a dict
    device: torch.device | None = None  # what a step was asked to run on
    after_epoch: bool | None = None  # of a copy: whether it was made for a place after Epoch
    template: Any = None  # of a copy that has run: what further copies are made from
    late: tuple[str, ...] = ()  # of a pipeline: the stages that were added on a resume, and name their things last
    run_state: RunState | None = None  # of a pipeline that has run

    # For one run.
    body: Wire | None = None  # what is on a driver's left
    call: Call | None = None  # what a piece that arranges others comes to
    runner: ActiveRun | None = None  # of a pipeline that is running


def role(**facts: Any) -> Callable[[C], C]:
    """Declare fields of a class's ``Role``. Subclasses inherit all but ``saved_as`` and ``takes_idle_turns``."""

    def declare(cls: C) -> C:
        setattr(cls, _ROLE, facts)
        return cls

    return declare


def new_slot(cls: type) -> Slot:
    facts = {name: fact for base in reversed(cls.__mro__) for name, fact in vars(base).get(_ROLE, {}).items()}
    own = {"saved_as": cls.__name__, "takes_idle_turns": False, **vars(cls).get(_ROLE, {})}
    declared = Role(run_only=_run_only(cls), **{**facts, **own})
    return Slot(declared, cls.__name__, declared.kind)


def is_piece(thing: Any) -> bool:
    return hasattr(type(thing), _ROLE)


def slot_of(piece: nn.Module) -> Slot:
    return piece.__dict__[SLOT]  # type: ignore[no-any-return]


def role_of(piece: nn.Module) -> Role:
    return slot_of(piece).role


def body_of(driver: nn.Module) -> Wire:
    """The wire of all that is on the left of a driver that has been wired."""
    body = slot_of(driver).body
    assert body is not None
    return body


def kind_of(piece: nn.Module) -> PieceKind:
    return slot_of(piece).kind


def label_of(piece: nn.Module) -> str:
    return slot_of(piece).label


class ClassOnly:
    """A class attribute that instances do not see, as it would hide a submodule or buffer of the same name."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __get__(self, piece: Any, cls: type) -> Any:
        if piece is not None:
            raise AttributeError  # nn.Module then looks among what it has registered.
        return self.value


def _run_only(cls: type) -> frozenset[str]:
    names = set()
    for base in cls.__mro__:
        listed = vars(base).get("run_only", ())
        if isinstance(listed, str):
            listed = [listed]
        elif not isinstance(listed, Collection):  # The user means something else by it.
            continue
        for name in listed:
            names.add(f"_{base.__name__.lstrip('_')}{name}" if name.startswith("__") else name)
    return frozenset(names)
