"""The driver that makes passes over data."""

from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn
from typing_extensions import override

from ...data import contents, inspection
from ...data.cursor import BATCH_SIZE, DataCursor
from ...data.cursor_state import CursorState
from ...data.ranks import overlap
from ...data.reading import Options
from ...engine.context.context import running
from ...engine.context.place import Level, Scope
from ...engine.pieces.piece import Driver, Piece
from ...engine.pieces.slot import PieceKind, role, role_of, slot_of
from ...engine.protocols import EXTRA_STATE, MergesRanks, ReadsData, Resumable, SavedPiece, StreamsPass
from ...engine.running.epochs import end_epoch
from ...engine.running.wiring import WiresAround, Wiring
from ...engine.wire import Wire
from ...integrations.omegaconf import is_config
from ...progress import LoopProgress
from ...results.run_state import Loop
from ...results.values import NOTHING, join
from ...state.find_modules import find_members, members
from ...support.argument_checks import as_builtin, check_choice, check_count, check_flag, check_takes
from ...support.errors import PipeError, warn
from ...support.modules import unwrap
from .batch_loading import END
from .one_pass import Pass
from .participants import Participants
from .position import IterationState, Position

_BATCHES, _LIMIT = "batches", "limit"  # settings, as they are stored
_LENGTH_OF_A_PASS = {_BATCHES, _LIMIT}


# It goes first as it moves modules to their device, which others rely on in their setup.
@role(takes=PieceKind.STEP, makes=PieceKind.STAGE, goes_first=True, same_on_ranks=("batches", "limit", "mode"))
class Iteration(Driver, WiresAround, StreamsPass, MergesRanks, Resumable, ReadsData):
    """Calls the step on its left once for each batch of ``data``, and emits the stream of outputs.

    It never reads ahead and draws no random number, so a seed gives the plain loop's weights.

    Args:
        module: What the step gets as its first argument: a module, a tuple, list or dict of them, or any object.
        data: An iterable of batches, a function that returns one, or None together with ``batches``.
        batches: End a pass after this many. The next continues from there, and starts the data again at its end.
        limit: Take only the first so many batches of the data, and so the same ones in each pass.
        weight: A function from a batch to how much it counts. The default is what its loss divides by, such as its
            target tokens, or else its number of samples.
        mode: ``"train"`` or ``"eval"``, to put all modules in that mode for the pass whatever the step is.
        progress: A ``LoopProgress`` to count in, or a subclass of it.
        seed_batches: Load each batch under a seed of its own. Random augmentation is then the same with any number
            of workers, and gives other numbers than in the plain loop.
        sharded: Whether each rank's data is already its own. By default the ranks compare what they read.
        reread: How a resume finds its place in data that has a ``state_dict``: with True it reads the batches again,
            and with False it loads that state. The default is to load it unless that is seen to be inexact.
            ``"never"`` says that an endless stream draws each batch at random: a resume starts it again, unchecked.
        set_epoch: Whether samplers, datasets and transforms that have a ``set_epoch`` are told each cycle's number.

    >>> for loss, logits, labels in Check(criterion) | ts.Iteration(model, loader, batches=2):
    ...     print(tuple(logits.shape))
    (8, 3)
    (8, 3)
    """

    run_only = ("_pass", "_cleanup")
    _pass: Pass
    _cleanup: ExitStack

    def __init__(
        self,
        module: Any,
        data: Any,
        *,
        batches: int | None = None,
        weight: Callable[[Any], float | Tensor] | None = None,
        mode: str | None = None,
        progress: LoopProgress | type[LoopProgress] | None = None,
        seed_batches: bool = False,
        sharded: bool | None = None,
        reread: bool | Literal["never"] | None = None,
        set_epoch: bool = True,
        limit: int | None = None,
    ) -> None:
        super().__init__()
        _check_arguments(module, data, batches, weight, progress)
        mode = check_choice("mode", mode, (None, "train", "eval"))
        reread = check_choice("reread", reread, (None, True, False, "never"))
        set_epoch = check_choice("set_epoch", set_epoch, (True, False))
        seed_batches = check_flag("seed_batches", seed_batches)
        sharded = None if sharded is None else check_flag("sharded", sharded)
        if is_config(module) and not isinstance(module, Mapping):  # A list of modules, as Hydra builds it.
            module = as_builtin(module)
        self.module: Any = module
        for found, member in find_members(module):
            if isinstance(member, nn.Module) and member is not module:
                name = join("module", found.name()).replace(".", "_")
                self.add_module(name, member)
                if found.is_in_helper:
                    slot_of(self).in_helpers += (name,)
        self.batches = None if batches is None else check_count("batches", batches)
        self.limit = None if limit is None else check_count("limit", limit)
        self.weight = weight
        self.mode = mode
        _check_reading(data, self.batches, self.limit, reread)
        cursor = DataCursor(data, Options(seed_batches, sharded, reread, set_epoch, self.limit))
        self._position = Position(cursor, Loop(), progress or LoopProgress)
        Iteration.after_copy(self)

    @override
    def after_copy(self) -> None:
        cursor, given = self._position.cursor, self._position.given_progress
        loop = Loop(given() if isinstance(given, type) else given)
        self._position = Position(DataCursor(cursor.data, cursor.options), loop, given)

    @property
    def data(self) -> Any:
        """The data that was given."""
        return self._position.cursor.data

    @property
    def progress(self) -> LoopProgress:
        """This iteration's counts."""
        return self._position.loop.progress

    @property
    def loop_position(self) -> Position:
        """:meta private:"""
        return self._position

    def forward(self) -> Any:
        """Make one pass, or the rest of one, and return what the accumulators emit."""
        self.body  # noqa: B018 - raises if there is no step
        if self._pass.left_out:
            return NOTHING
        if self._pass.counts_steps and running.run.is_closing:
            return self._pass.results_so_far()
        with self._pass as current:
            turn = current.turn
            while turn() is not END:
                pass
            return current.finish()

    def stream_pass(self) -> Generator[Any, None, None]:
        """:meta private:"""
        with self._pass as current:
            try:
                while (value := current.turn()) is not END:
                    yield value
                    del value
            except GeneratorExit:
                current.abandon()
                raise
            value = current.finish()
        end_epoch(running.run, value)
        if current.ops and current.ops.finish:
            yield value

    def extra_repr(self) -> str:
        module = self.module
        names = [type(unwrap(m) if isinstance(m, nn.Module) else m).__name__ for _, m in members(module)]
        shown = f"({', '.join(names)})" if isinstance(module, (tuple, list, dict)) else _name(module)
        options = {"batches": self.batches, "limit": self.limit, "mode": self.mode and repr(self.mode)}
        return ", ".join([shown, _name(self.data), *(f"{k}={v}" for k, v in options.items() if v)])

    def setup(self) -> None:
        """Move the modules to the device, and get ready for passes."""
        self._look_at_other_stages()
        with ExitStack() as cleanup:
            self._pass.prepare(cleanup)
            self._cleanup = cleanup.pop_all()
        if self.limit and not self._position.loop.trains and inspection.shuffles(self.data) and not self.context.rank:
            warn(
                f"Stage {self.context.stage!r} has limit={self.limit}, but its data is shuffled, so each pass takes "
                "other batches. Use shuffle=False; or batches= in place of limit=, if other batches are meant."
            )

    def _look_at_other_stages(self) -> None:
        run, loop, own = running.run, self._position.loop, self._position.cursor.rewinder
        if run.mesh.data.size > 1:
            own.give_back_loaders()
        stages = (place.piece for place in run.places if isinstance(place.piece, Iteration))
        others = [stage.loop_position for stage in stages if stage is not self]
        if inspection.is_factory(self.data):
            theirs = [loader for other in others for loader in other.cursor.rewinder.loaders]
            own.named_here_only = [loader for loader in own.loaders if loader not in theirs]
        for other in others:
            if other.loop.trains and not loop.trains and run.mesh.data.size > 1:
                overlap.require_apart((other.loop.stage, loop.stage), other.cursor.rewinder, own, run.mesh.data)

    def teardown(self) -> None:
        """Undo what ``setup`` did to modules and optimizers."""
        self._cleanup.close()

    def get_extra_state(self) -> Any:
        """The counts, and the place in the data."""
        tensors = {name: tensor.detach() for name, tensor in bare_tensors(self.module).items()}
        return self._position.save(tensors)._asdict()

    def set_extra_state(self, state: Any) -> None:
        saved = IterationState.of(state)
        self._position.load(saved)
        with torch.no_grad():
            for name, tensor in bare_tensors(self.module).items():
                if name in saved.tensors:
                    tensor.copy_(saved.tensors[name])
                else:
                    warn(f"The saved state has no value for the tensor {name!r} of Iteration's module.")

    @override
    def resume_settings(self) -> Mapping[str, Any]:
        limit = {_LIMIT: self.limit} if self.limit else {}
        return {**self._position.cursor.settings(), _BATCHES: self.batches, **limit}

    def accepts(self, saved: SavedPiece) -> Collection[str]:
        """:meta private:"""
        if not self._position.loop.trains:  # A validation may cut its data in another way.
            is_cut_otherwise = self.data is not None and saved.changed <= {BATCH_SIZE, *_LENGTH_OF_A_PASS}
            return saved.changed if is_cut_otherwise else ()
        if saved.batch_sizes is None or self.limit or not saved.changed <= {BATCH_SIZE, _BATCHES}:
            return ()
        old, new = saved.batch_sizes
        has_same_samples = (saved.settings[_BATCHES] or 0) * old == (self.batches or 0) * new
        return saved.changed if has_same_samples else ()

    def adapt(self, saved: SavedPiece) -> None:
        """:meta private:"""
        state, ranks, cursor = saved.state, running.run.mesh.data, self._position.cursor
        if saved.batch_sizes is not None:
            rebatched = IterationState.of(state).rebatched(*saved.batch_sizes, inspection.length_of(self.data))
            state = state | rebatched._asdict()
        if saved.ranks != ranks.size:  # take_over adds up the losses of all.
            state = state | IterationState.of(state)._replace(losses={})._asdict()
        self.set_extra_state(state)
        if saved.changed - _LENGTH_OF_A_PASS:
            cursor.close()  # A place in other data means nothing.
            cursor.earlier.forget()
        elif saved.ranks != ranks.size:
            cursor.change_ranks(saved.ranks, ranks.size, self._position.loop.stage, saved.is_forced)

    def take_over(self, saved: list[dict[str, Any]]) -> None:
        """:meta private:"""
        for state in saved:
            self._position.losses.add_saved(IterationState.of(state[EXTRA_STATE]).losses)

    def batch_size_in(self, state: Any) -> int | None:
        """:meta private:"""
        return CursorState.of(IterationState.of(state).feed).batch_size

    def data_contents(self) -> dict[str, Any]:
        """:meta private:"""
        return contents.contents_of(self._position.cursor.rewinder.parts_with_samples())

    def warn_if_inexact(self, name: str) -> None:
        """:meta private:"""
        self._position.cursor.warn_if_inexact(self._position.loop.stage or name)

    def restart_pass(self) -> None:
        """:meta private:"""
        run, loop, ops = running.run, self._position.loop, self._pass.ops
        if loop.in_pass and loop.batches_done and ops and ops.finish:
            with run.at(run.place_of(self)):
                ops.finish()
        self._position.restart_pass()

    def end_pass(self) -> None:
        """Call this between batches. The next pass goes on in the data, unless the cursor is closed.

        :meta private:
        """
        self._position.data_over = True
        self._pass.limit = 0

    def watch_batches(self, see: Callable[[Any], None]) -> None:
        """:meta private:"""
        move = self._pass.move

        def see_and_move(batch: Any) -> Any:
            see(batch)
            return batch if move is None else move(batch)

        self._pass.move = see_and_move

    def wire_around(self, wiring: Wiring, scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        """:meta private:"""
        run, loop = wiring.run, self._position.loop
        assert run is not None
        loop.prefix = join(*scope.path)
        loop.is_nested = any(role_of(piece).makes is PieceKind.STAGE for piece in scope.around)
        run.loops.append(loop)
        within = scope.inside(self).but(level=Level.STEP, loop=loop)
        start = len(wiring.places)
        step = wiring.wire_row(left, within)
        participants = Participants(self.module, wiring.places[start:])
        loop.updates = participants.updates
        loop.trains = participants.has_gradients or loop.updates
        loop.stage = _unique(loop.prefix or ("train" if loop.trains else "eval"), run.loops[:-1])
        wiring.place(self, within)
        ops = wiring.wire_ops(right, within.but(level=Level.STREAM)) if right else None
        if ops and ops.nested:
            _require_names(loop, run.loops)
        wiring.set_body(self, step)
        self._pass = Pass(self, self._position, run, participants, step, ops)
        return wiring.direct(self, scope)


def bare_tensors(module: Any) -> dict[str, Tensor]:
    """The tensors that are trained in place of a module."""
    return {name: x for name, x in members(module) if isinstance(x, Tensor) and x.requires_grad and x.is_leaf}


def _name(value: Any) -> str:
    value = unwrap(value) if isinstance(value, nn.Module) else value
    return "None" if value is None else str(getattr(value, "__name__", type(value).__name__))


def _unique(name: str, loops: list[Loop]) -> str:
    taken = {loop.stage for loop in loops}
    return next(key for key in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 3))) if key not in taken)


def _require_names(loop: Loop, loops: list[Loop]) -> None:
    if any(other.prefix == loop.prefix for other in loops[loops.index(loop) + 1 :]):
        raise PipeError(
            "An iteration inside another needs a name, or the values of the two would mix. "
            'Put it in a dict: ... | {"valid": ts.Every(n, iteration)}.'
        )


def _check_reading(data: Any, batches: int | None, limit: int | None, reread: Any) -> None:
    if limit and batches:
        raise PipeError(
            "With batches=n each pass goes on in the data, and with limit=n each takes its first n batches. Give one."
        )
    if limit and inspection.reads_once(data):
        raise PipeError(
            f"limit= starts the data again in each pass, and a {type(data).__name__} can be read only once. Hand "
            "Iteration the function that makes it."
        )
    if reread == "never" and (data is None or inspection.length_of(data) is not None):
        raise PipeError('reread="never" is for a stream with no end, and this data has one. Leave it out.')


def _check_arguments(module: Any, data: Any, batches: Any, weight: Any, progress: Any) -> None:
    if isinstance(module, type) and issubclass(module, nn.Module):
        raise PipeError(f"The module is the class {module.__name__}. Write {module.__name__}(...).")
    if isinstance(data, nn.Module) and not isinstance(module, nn.Module):
        raise PipeError("Iteration takes the module first and the data second. Swap the two arguments.")
    inspection.check_data(data)
    if data is None and batches is None:
        raise PipeError("With no data, Iteration must be told the length of a pass. Add batches=n.")
    if weight is not None and not callable(weight):
        raise PipeError(f"weight must be a function from a batch to a number, not {weight!r}.")
    if weight is not None:
        check_takes("weight", weight, "batch")
    if inspection.is_factory(data):
        check_takes("A function that makes the data", data)
    counting = progress if isinstance(progress, type) else type(progress)
    if progress is not None and not issubclass(counting, LoopProgress):
        raise PipeError(f"progress must be a ts.progress.LoopProgress or a subclass of it, not {progress!r}.")
