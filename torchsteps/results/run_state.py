"""The state of a run as a whole, and of each of its loops."""

import copy
import uuid
from dataclasses import astuple, dataclass, field
from typing import Any

import torch

from ..progress import LoopProgress
from ..state import codec
from ..support import keys, randomness
from ..support.loss_counts import LossCounts
from .history import History
from .values import NOTHING, Named


@dataclass(eq=False)
class Loop:
    """How far one iteration has come. The context shows the loop that is running."""

    progress: LoopProgress = field(default_factory=LoopProgress)
    stage: str = ""
    prefix: str = ""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    trains: bool = False
    updates: bool = False  # it has an optimizer or the like
    is_nested: bool = False  # it runs between the batches of another

    in_pass: bool = False
    batches_begun: int = 0  # batches begun, in all passes
    batches_done: int = 0  # batches finished in this pass
    batches_in_pass: int | None = None  # batches in this pass
    batches_left: int | None = None  # batches in the data after this one
    samples: int = 1  # in this batch
    weight: float = 1  # its samples, unless the user gives another
    counts: LossCounts = field(default_factory=LossCounts)  # how its losses count it
    keeps_empty: bool = True  # A batch of weight 0 is empty, and not one that the user wants left out.
    stepped: bool = False
    loss: Any = None  # of the latest batch
    in_turn: bool = True  # false for an update that is made between batches
    idle: bool = False  # other ranks have a batch in this turn, and this one has none
    began: tuple[float, int] = (0.0, 0)  # the time, and `batches_done`, when the pass began or resumed
    replayed: tuple[int, int] | None = None  # batches read again, and to read again, on a resume
    entries: int = 0  # how often a pass has begun or resumed in this process
    origin: float = 0.0  # the time when the pass began or resumed, moved on by what nested passes have taken


@dataclass
class Recovery:
    """What ``Recover`` has done. It outlasts a return to a checkpoint."""

    actions: list[dict[str, Any]] = field(default_factory=list)
    gaps: list[tuple[int, int, int]] = field(default_factory=list)  # first and last turn left out, and the next record
    tries: int = 0  # since the run last made progress
    furthest: int = 0  # the step at which it diverged


class RunState:
    """What a pipeline remembers of its run, besides the state of its pieces."""

    def __init__(self) -> None:
        self.run_id = uuid.uuid4().hex
        self.seed = randomness.last_seed()
        self.chosen_seed = randomness.chosen_seed()  # this script's, whatever run it resumes
        self.epoch = 0
        self.step = 0
        self.step_at_epoch = 0
        self.has_begun = False  # what comes before the first epoch is done
        self.ended: tuple[str, int | None] | None = None  # why it ended permanently, and its length then
        self.closed_at: int | None = None  # the step at which a run by steps has had its last record
        self.history, self.recovery = History(), Recovery()
        self.finished_stages: dict[str, Any] = {}  # results of the stages that this epoch has finished
        self.random: dict[str, Any] | None = None  # the generators as the run left them
        self.interrupted = False  # the next run() picks up `random`
        self.failed_mid_batch = False  # an error came between two boundaries
        self.resumed_from: str | None = None

    def state_dict(self, with_values: bool = True) -> dict[str, Any]:
        clock = self.run_id, self.seed, self.epoch, self.step, self.step_at_epoch, self.has_begun, self.ended
        stages = {key: _pack(value) for key, value in self.finished_stages.items()}
        for key, value in self.finished_stages.items():
            if lost := _left_out(value, *stages[key]):
                stages[keys.Stage.LOST.format(key)] = _pack(lost)
        state = keys.RUN.pack(*clock, self.history.state_dict(with_values), stages, codec.encode(self.random))
        recovery = keys.RECOVERY.pack(*astuple(self.recovery)) if self.recovery.actions else None
        optional = {keys.RUN_CLOSED: self.closed_at, keys.RUN_RECOVERY: recovery}
        return state | {key: value for key, value in optional.items() if value is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        *clock, history, stages, random = keys.RUN.unpack(state)
        self.run_id, self.seed, self.epoch, self.step, self.step_at_epoch, self.has_begun, self.ended = clock
        self.history.load_state_dict(history)
        self.finished_stages = {key: _unpack(*packed) for key, packed in stages.items()}
        self.random, self.closed_at = codec.decode(random), state.get(keys.RUN_CLOSED)
        recovery = state.get(keys.RUN_RECOVERY)
        self.recovery = Recovery(*copy.deepcopy(keys.RECOVERY.unpack(recovery))) if recovery else Recovery()
        self.interrupted, self.failed_mid_batch = True, False


def _pack(value: Any) -> tuple[str, Any]:
    # A figure or the like in a finished stage's result must not stand in the way of saving.
    if isinstance(value, Named):
        return keys.Stage.NAMED, codec.encode({name: item for name, item in value.items() if codec.is_plain(item)})
    return (keys.Stage.VALUE, codec.encode(value)) if codec.is_plain(value) else (keys.Stage.NOTHING, None)


def _left_out(value: Any, kind: str, saved: Any) -> list[str]:
    if isinstance(value, Named):
        return [name for name in value if name not in saved and not codec.is_plain(value[name])]
    return ["value"] if kind == keys.Stage.NOTHING and value is not NOTHING else []


def _unpack(kind: str, value: Any) -> Any:
    value = codec.decode(value)
    return Named(value) if kind == keys.Stage.NAMED else value if kind == keys.Stage.VALUE else NOTHING
