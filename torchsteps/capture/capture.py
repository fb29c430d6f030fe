"""The driver that replays a step."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from typing_extensions import override

from ..drivers.autocast import Autocast
from ..drivers.compile import Compile
from ..drivers.optimize.optimize import Optimize
from ..drivers.optimize.update import Shortcuts
from ..engine.context.context import running
from ..engine.context.place import Place, Scope
from ..engine.pieces.piece import Driver, Piece
from ..engine.pieces.slot import PieceKind, body_of, label_of, role
from ..engine.pieces.updater import Updater
from ..engine.running.wiring import WiresAround, Wiring
from ..engine.wire import Wire
from ..support.argument_checks import check_flag
from ..support.errors import PipeError, warn
from ..support.modules import is_second_order


@role(takes=PieceKind.STEP, takes_idle_turns=True, same_on_ranks=None, only_observes=True)
class Capture(Driver, WiresAround):
    """Records the kernels of the step on its left and of its backward pass, and replays them without their Python.

    It follows ``Optimize``, or an ``Eval`` step. The results are those of the pipe without it, bit for bit. A step that
    cannot be replayed runs as it is, with a warning that names the line. ``report.replayed`` counts the batches.

    Args:
        compile: Also compile the step, its backward pass, clipping, and Adam, AdamW or SGD. The results are then
            the same up to rounding.

    >>> train = Learn(criterion) | ts.Optimize(optimizer) | ts.Capture() | ts.Iteration(model, loader)
    >>> (train | ts.Epoch(25)).run(verbose=False).replayed
    {'train': 93}
    """

    run_only = ("_places", "_replayers")
    _places: Sequence[Place] = ()
    _replayers: Sequence[Any] = ()

    def __init__(self, *, compile: bool = False) -> None:
        super().__init__()
        self.compiles = check_flag("compile", compile)
        self.after_copy()

    @override
    def after_copy(self) -> None:
        self._kept = threading.local()  # It is no state, and no search looks into it.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.after_copy()

    def extra_repr(self) -> str:
        return "compile=True" if self.compiles else ""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call what is on the left, whose steps may be replayed."""
        if not self._replayers:
            return self.body(*args, **kwargs)
        tally, run = self._tally, running.run
        tally.calls = tally.real_calls = 0
        output = self.body(*args, **kwargs) if kwargs or self._learns else self._evaluate(args)
        run.replayed[run.loop.stage] += tally.calls > 0 and not tally.real_calls
        return output

    def _evaluate(self, args: tuple[Any, ...]) -> Any:
        result = self._replayers[0](args, None)
        running.run.records.logged.update(result.logged)
        return result.output

    @override
    def check_left(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, (Capture, Compile)):
                raise PipeError(
                    f"Capture follows {label_of(piece)}. Keep one of them; Capture(compile=True) compiles too."
                )

    def wire_around(self, wiring: Wiring, scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        """:meta private:"""
        if optimize := next((piece for piece in scope.around if isinstance(piece, Optimize)), None):
            raise PipeError(
                f"Capture comes before {label_of(optimize)}, so it could not replay the backward pass. Put it after: "
                f"step | {label_of(optimize)}(...) | Capture()."
            )
        start = len(wiring.places)
        wire = wiring.wire_driver(self, scope, left, right)
        if wiring.run is not None:
            self._places = [place for place in wiring.places[start:] if self in place.scope.around]
            wire.detached = not right and body_of(self).detached
            wire.shows_loss = not right and body_of(self).shows_loss
        return wire

    def setup(self) -> None:
        """Take the place of each step on the left."""
        run = running.run
        run.replayed.setdefault(run.loop.stage, 0)
        if run.profiler:
            run.profiler.small_stages = [stage for stage in run.profiler.small_stages if stage != run.loop.stage]
        updaters = [place.piece for place in self._places if isinstance(place.piece, Updater) and not place.owner]
        reason = self._obstacle(updaters)
        if reason is None:
            self._begin_replays(updaters)
        elif run.mesh.is_leader and vars(self._kept).get("told") != reason:
            self._kept.told = reason
            warn(f"Capture replays nothing in stage {run.loop.stage!r}, as {reason}. That is right, but no faster.")

    def _begin_replays(self, updaters: Sequence[Piece]) -> None:
        from .compiler import Compiler
        from .replayer import Replayer, Tally
        from .updates import CompiledUpdate

        is_undone = running.run.mode.is_undone
        kept: dict[str, Any] = {} if is_undone else vars(self._kept)
        compiler = kept.setdefault("compiler", Compiler()) if self.compiles and not is_undone else None
        self._tally = Tally()
        self._learns = bool(updaters)
        self._replayers = []
        for number, driver in enumerate(updaters or [self]):
            replayer = kept.setdefault(str(number), Replayer(compiler))
            replayer.begin(_call_of(driver), [x.piece for x in self._places if driver in x.scope.around], self._tally)
            self._replayers.append(replayer)
            if isinstance(driver, Optimize):
                update = CompiledUpdate(compiler, driver) if compiler and _has_plain_update(driver) else None
                Optimize.use_shortcuts(driver, Shortcuts(replayer, update))

    def teardown(self) -> None:
        """Let go of this run's wires."""
        for replayer in self._replayers:
            replayer.end()

    def _obstacle(self, updaters: Sequence[Piece]) -> str | None:
        if running.run.mesh.world.size > 1:
            return "several ranks must make the same calls in each batch, and a recording or an audit makes more"
        for updater in updaters:
            if not isinstance(updater, Optimize):
                return f"it cannot look into {label_of(updater)}. Put it before that, right after the step"
            if updater.closure:
                return f"{type(updater.optimizer).__name__} calls the step through a closure"
            if any(map(is_second_order, updater.optimizers)):
                return f"{type(updater.optimizer).__name__} needs the graph of its gradients"
            if Optimize.has_own_phase(updater, "backward"):
                return f"{label_of(updater)} has a backward method of its own"
        around = running.run.place_of(self)
        pieces = [*(place.piece for place in self._places), *(around.scope.around if around else ())]
        if updaters and any(isinstance(piece, Autocast) and piece.dtype is torch.float16 for piece in pieces):
            return "float16 needs a gradient scaler. Use bfloat16, which needs none"
        return None


def _has_plain_update(optimize: Optimize) -> bool:
    return not (Optimize.has_own_phase(optimize, "clip") or Optimize.has_own_phase(optimize, "step"))


def _call_of(driver: Piece) -> Callable[..., Any]:
    wire = body_of(driver)
    return lambda *args: wire.call(*args)  # A hook changes the wire's call.
