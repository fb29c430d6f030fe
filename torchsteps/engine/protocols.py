"""What built-in pieces can do beyond the public protocol.

A class takes part by naming a protocol among its bases, and callers ask with ``isinstance``. So a user's piece that
happens to have a method of the same name is never called. Call through the class, as in
``type(piece).take_over(piece, saved)``: a user's subclass may have an attribute of that name.

The two protocols for wiring are beside ``Wiring``.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Generator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

# Keys in the saved state of a piece, beside those of its tensors.
EXTRA_STATE = "_extra_state"  # torch's own, for what get_extra_state gives
METRIC_STATES = "_metric_states"  # for the running states of the torchmetrics that it holds


class StreamsPass:
    """A driver that can be iterated over."""

    @abstractmethod
    def stream_pass(self) -> Generator[Any, None, None]:
        """Yield the outputs of one pass."""


class StageMembers:
    """The modules and optimizers that work in one iteration."""

    optimizers: list[Any]

    @abstractmethod
    def own_modules(self) -> list[nn.Module]:
        """Those that the script has handed to the stage, that its steps hold, or that are trained in it."""

    @abstractmethod
    def pipeline_stages(self) -> Mapping[Any, list[Any]]:
        """For each step, torch's ``PipelineStage`` objects that it uses."""

    @abstractmethod
    def move_if_asked(self) -> None:
        """Put the modules on the device that a step names."""


class KeepsWeights:
    """A piece whose extra state has copies of this rank's weights, which another mesh needs in other parts."""

    @abstractmethod
    def without_weights(self, state: Any) -> tuple[Any, dict[str, dict[str, Any]]]:
        """The rest of the state, and each set of weights by a name."""

    @abstractmethod
    def with_weights(self, state: Any, sets: Mapping[str, dict[str, Any]]) -> Any:
        """The reverse. The state may still have its own."""


class MergesRanks:
    """A piece that has partial results on each rank."""

    @abstractmethod
    def take_over(self, saved: list[dict[str, Any]]) -> None:
        """On rank 0, add up the saved states of all ranks of a run that had another number of them."""


class CarriesVotes:
    """An updater that exchanges gradients between ranks."""

    @property
    @abstractmethod
    def syncs_every_turn(self) -> bool:
        """Whether it does so in each turn, so that the votes for a stop can travel with the gradients."""


class StatedMode(NamedTuple):
    """The name that a piece watches, and whether it seeks the ``"min"`` or the ``"max"``."""

    name: str | None
    mode: str | None
    may_be_default: bool = False  # A scheduler has a mode even if the script gives none.


class WatchesValue:
    """A piece that looks for the best value of one name in the records."""

    @abstractmethod
    def stated_mode(self) -> StatedMode:
        """What the script has told it."""


class KeepsBest:
    """A piece that remembers the best value of the name in its ``monitor``."""

    monitor: Any

    @abstractmethod
    def forget_best(self) -> None:
        """Start again, as the data that gives the value has changed."""


class SavedPiece(NamedTuple):
    """What a checkpoint holds of a piece, and how the script differs from the run that saved it."""

    state: Any  # what get_extra_state gave
    settings: Mapping[str, Any]  # what resume_settings gave
    ranks: int  # among how many the saved run shared out its batches
    changed: frozenset[str]  # the settings that differ; for adapt, without those that the piece has accepted
    batch_sizes: tuple[int, int] | None = None  # the old and the new one of its stage, if they differ
    gradients_fit: bool = True  # whether gradients of the saved run still belong to these weights and this data
    has_other_modules: bool = False  # whether the rank that saved it may have held another part of the model
    is_new_branch: bool = False  # whether a branch with other settings starts here
    is_forced: bool = False  # whether the script has said resume="force"


class Resumable:
    """A piece that can resume although the script has changed."""

    @abstractmethod
    def accepts(self, saved: SavedPiece) -> Collection[str]:
        """The changed settings that leave its training as it was, and so need no ``resume="force"``.

        A new batch size is accepted only if every such piece of the stage names a setting.
        """

    @abstractmethod
    def adapt(self, saved: SavedPiece) -> None:
        """Load the state, fitted to the present script. A resume calls this in place of ``set_extra_state``."""


class ReadsData:
    """A piece that makes passes over its ``data``."""

    data: Any

    @abstractmethod
    def batch_size_in(self, state: Any) -> int | None:
        """That of the data from which this extra state comes."""

    @abstractmethod
    def data_contents(self) -> dict[str, Any]:
        """Fingerprints of the indices and the tensors that its data holds, as JSON values."""

    @abstractmethod
    def restart_pass(self) -> None:
        """Drop what an unfinished pass has gathered. All ranks call this before the batches."""

    @abstractmethod
    def warn_if_inexact(self, name: str) -> None:
        """Warn if a resume cannot find its place in the data exactly."""

    @abstractmethod
    def watch_batches(self, see: Callable[[Any], None]) -> None:
        """For the rest of this run, show each batch to a function before the step gets it."""


class GathersBatches:
    """A piece that makes one update from several batches."""

    @abstractmethod
    def has_open_window(self, state: Any) -> bool:
        """Whether this extra state holds batches whose update is yet to come."""


class StepsSchedulers:
    """A piece that steps learning rate schedulers."""

    @abstractmethod
    def stepped_schedulers(self) -> Sequence[Any]:
        """The schedulers."""

    @abstractmethod
    def scheduler_steps(self) -> int:
        """How often it has stepped them in this run."""


class HasHyperparameters:
    """A piece that was given the user's settings, to store with its log."""

    hyperparameters: dict[str, Any]


class PrintsAsCall:
    """A piece that arranges others, and takes them as arguments."""

    @abstractmethod
    def printed_arguments(self) -> list[str | nn.Module]:
        """What is printed between its brackets."""


class Seekable:
    """A piece that can take a run to one of its saved steps."""

    @abstractmethod
    def make_seeker(self, step: int) -> nn.Module:
        """The op that joins the run of ``seek``. It leaves the batch to return in its attribute ``batch``."""


class Saver:
    """The piece that saves the run: ``run.saver``."""

    @abstractmethod
    def before_teardowns(self) -> None:
        """After a signal, complete the save. Otherwise read attributes before a ``teardown`` changes them."""

    @abstractmethod
    def save_if_due(self) -> None:
        """Make the save that is due at this batch boundary, though another piece has failed there."""

    @abstractmethod
    def wait_for_other_ranks(self, seconds: float) -> bool:
        """Whether all ranks have begun to write the latest checkpoint, so that it no longer needs their training."""

    @abstractmethod
    def left_out(self) -> Container[int]:
        """The ids of the frozen tensors that it does not save."""

    @abstractmethod
    def turns_saved(self) -> list[int]:
        """The ``run.turn`` of each checkpoint that the run can go back to."""

    @abstractmethod
    def go_back(self, turn: int) -> None:
        """Load the newest checkpoint of that turn, and set the later ones aside."""
