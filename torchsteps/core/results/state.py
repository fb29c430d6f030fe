"""The state of a run as a whole, and of each of its loops."""

import uuid
from dataclasses import dataclass, field
from typing import Any

import torch

from ...base import keys, randomness
from ...progress import LoopProgress
from ...storage import plain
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
    is_nested: bool = False  # it runs between the batches of another

    batches_begun: int = 0  # batches begun, in all passes
    batches_done: int = 0  # batches finished in this pass
    batches_in_pass: int | None = None  # batches in this pass
    batches_left: int | None = None  # batches in the data after this one
    samples: int = 1  # in this batch
    weight: float = 1
    loss_share: float = 1  # how much the loss counts for each unit of the weight
    keeps_empty: bool = True  # A batch of weight 0 is empty, and not one that the user wants left out.
    stepped: bool = False
    loss: Any = None  # of the latest batch
    in_turn: bool = True  # false for an update that is made between batches
    idle: bool = False  # other ranks have a batch in this turn, and this one has none
    began: tuple[float, int] = (0.0, 0)  # the time, and `batches_done`, when the pass began or resumed
    replayed: tuple[int, int] | None = None  # batches read again, and to read again, on a resume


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
        self.ended: tuple[str, int | None] | None = None  # why it ended permanently, and its number of epochs then
        self.history = History()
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
        return keys.RUN.pack(*clock, self.history.state_dict(with_values), stages, plain.encode(self.random))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        *clock, history, stages, random = keys.RUN.unpack(state)
        self.run_id, self.seed, self.epoch, self.step, self.step_at_epoch, self.has_begun, self.ended = clock
        self.history.load_state_dict(history)
        self.finished_stages = {key: _unpack(*packed) for key, packed in stages.items()}
        self.random = plain.decode(random)
        self.interrupted, self.failed_mid_batch = True, False


def _pack(value: Any) -> tuple[str, Any]:
    # A figure or the like in a finished stage's result must not stand in the way of saving.
    if isinstance(value, Named):
        return keys.Stage.NAMED, plain.encode({name: item for name, item in value.items() if plain.is_plain(item)})
    return (keys.Stage.VALUE, plain.encode(value)) if plain.is_plain(value) else (keys.Stage.NOTHING, None)


def _left_out(value: Any, kind: str, saved: Any) -> list[str]:
    if isinstance(value, Named):
        return [name for name in value if name not in saved and not plain.is_plain(value[name])]
    return ["value"] if kind == keys.Stage.NOTHING and value is not NOTHING else []


def _unpack(kind: str, value: Any) -> Any:
    value = plain.decode(value)
    return Named(value) if kind == keys.Stage.NAMED else value if kind == keys.Stage.VALUE else NOTHING
