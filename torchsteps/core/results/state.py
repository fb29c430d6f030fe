"""The state of a run as a whole, and of each of its loops."""

import uuid
from dataclasses import dataclass, field
from typing import Any

import torch

from ...base import randomness
from ...progress import LoopProgress
from ...storage import plain
from .history import History
from .values import NOTHING, Named


@dataclass(frozen=True)
class Stop:
    """A wish to end the run."""

    reason: str
    final: bool = False
    signal: int | None = None


class Stopped(BaseException):
    """Unwinds a run from a batch boundary. No ``except Exception`` of a user's driver catches it."""


@dataclass(eq=False)
class Loop:
    """Where one iteration stands. The context shows the loop that is running."""

    progress: LoopProgress = field(default_factory=LoopProgress)
    stage: str = ""
    prefix: str = ""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    trains: bool = False
    nested: bool = False  # it runs between the batches of another

    turn: int = 0  # batches begun, in all passes
    done: int = 0  # batches finished in this pass
    total: int | None = None  # batches in this pass
    left: int | None = None  # batches in the data after this one
    weight: float = 1
    stepped: bool = False
    loss: Any = None  # of the latest batch
    in_turn: bool = True  # false for an update that is made between batches
    idle: bool = False  # other ranks have a batch in this turn, and this one has none
    began: tuple[float, int] = (0.0, 0)  # the time, and `done`, when the pass began or was taken up
    replayed: tuple[int, int] | None = None  # batches read again, and to read again, on a resume


class RunState:
    """What a pipeline remembers of its run, besides the state of its pieces."""

    def __init__(self) -> None:
        self.run_id = uuid.uuid4().hex
        self.seed = randomness.last_seed()
        self.epoch = 0
        self.step = 0
        self.step_at_epoch = 0
        self.opened = False  # what comes before the first epoch is done
        self.ended: tuple[str, int | None] | None = None  # why it ended for good, and its number of epochs then
        self.history = History()
        self.done: dict[str, Any] = {}  # results of the stages that this epoch has finished
        self.random: dict[str, Any] | None = None  # the generators as the run left them
        self.interrupted = False  # the next run() picks up `random`
        self.spoiled = False  # an error came between two boundaries
        self.resumed_from: str | None = None

    _PLAIN = ("run_id", "seed", "epoch", "step", "step_at_epoch", "opened", "ended")

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in self._PLAIN},
            "history": self.history.state_dict(),
            "done": {key: _pack(value) for key, value in self.done.items()},
            "random": plain.encode(self.random),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._PLAIN:
            setattr(self, name, state[name])
        self.history.load_state_dict(state["history"])
        self.done = {key: _unpack(*packed) for key, packed in state["done"].items()}
        self.random = plain.decode(state["random"])
        self.interrupted, self.spoiled = True, False


def _pack(value: Any) -> tuple[str, Any]:
    # A figure or the like in a finished stage's result must not stand in the way of saving.
    if isinstance(value, Named):
        return "named", plain.encode({name: item for name, item in value.items() if plain.is_plain(item)})
    return ("value", plain.encode(value)) if plain.is_plain(value) else ("nothing", None)


def _unpack(kind: str, value: Any) -> Any:
    value = plain.decode(value)
    return Named(value) if kind == "named" else value if kind == "value" else NOTHING
