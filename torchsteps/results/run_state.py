"""The state of a run as a whole, and of each of its loops."""

import copy
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from ..progress import LoopProgress
from ..state import codec
from ..support import randomness
from ..support.loss_counts import LossCounts
from . import stage_results
from .history import History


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
    nests_backward: bool = False  # One of its backward passes has called backward() again.
    bucket_orders: dict[int, list[int]] = field(default_factory=dict)  # of the gradients of each DDP of the script's
    weighs_in_step: bool | None = None  # Whether StepWeights is needed, once that has been seen.
    step_factor: float | None = None  # with which it multiplies gradients just now
    is_split_by_script: bool = False  # Each rank has its data from the script, and not from us.
    share_output: Callable[[Any, Any], Any] | None = None  # takes a step and its output, in a model group
    began: tuple[float, int] = (0.0, 0)  # the time, and `batches_done`, when the pass began or resumed
    replayed: tuple[int, int] | None = None  # batches read again, and to read again, on a resume
    entries: int = 0  # how often a pass has begun or resumed in this process
    origin: float = 0.0  # the time when the pass began or resumed, moved on by what nested passes have taken

    @property
    def is_in_window(self) -> bool:
        """Whether its latest batch has yet to lead to an update."""
        return self.updates and self.in_pass and self.batches_done > 0 and not self.stepped


@dataclass
class Recovery:
    """What ``Recover`` has done. It outlasts a return to a checkpoint."""

    actions: list[dict[str, Any]] = field(default_factory=list)
    gaps: list[tuple[int, int, int]] = field(default_factory=list)  # first and last turn left out, and the next record
    tries: int = 0  # since the run last made progress
    furthest: int = 0  # the step at which it diverged


class SavedRandom(NamedTuple):
    """The states of the global random generators."""

    own: dict[str, Any]  # this rank's
    shared: dict[str, Any]  # what all ranks have in common, if there are several
    ranks: int


class SavedRun(NamedTuple):
    """What ``RunState.state_dict`` gives."""

    run_id: str
    seed: int | None
    epoch: int
    step: int
    step_at_epoch: int
    opened: bool
    ended: tuple[str, int | None] | None
    history: dict[str, Any]
    done: dict[str, tuple[str, Any]]
    random: Any
    closed: int | None = None
    recovery: dict[str, Any] | None = None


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
        self.history = History()
        self.recovery = Recovery()
        self.finished_stages: dict[str, Any] = {}  # results of the stages that this epoch has finished
        self.random: dict[str, Any] | None = None  # the generators as the run left them, as in SavedRandom
        self.interrupted = False  # the next run() picks up `random`
        self.failed_mid_batch = False  # an error came between two boundaries
        self.resumed_from: str | None = None

    def state_dict(self, with_values: bool = True) -> dict[str, Any]:
        saved = SavedRun(
            run_id=self.run_id,
            seed=self.seed,
            epoch=self.epoch,
            step=self.step,
            step_at_epoch=self.step_at_epoch,
            opened=self.has_begun,
            ended=self.ended,
            history=self.history.state_dict(with_values),
            done=stage_results.encode(self.finished_stages),
            random=codec.encode(self.random),
            closed=self.closed_at,
            recovery=asdict(self.recovery) if self.recovery.actions else None,
        )
        return saved._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = SavedRun(**state)
        self.run_id = saved.run_id
        self.seed = saved.seed
        self.epoch = saved.epoch
        self.step = saved.step
        self.step_at_epoch = saved.step_at_epoch
        self.has_begun = saved.opened
        self.ended = saved.ended
        self.history.load_state_dict(saved.history)
        self.finished_stages = stage_results.decode(saved.done)
        self.random = codec.decode(saved.random)
        self.closed_at = saved.closed
        self.recovery = Recovery(**copy.deepcopy(saved.recovery or {}))
        self.interrupted = True
        self.failed_mid_batch = False
