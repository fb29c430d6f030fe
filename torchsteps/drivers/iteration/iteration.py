"""The driver that makes passes over data."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...base.errors import PipeError, check_choice, check_count
from ...base.modules import members, unwrap
from ...core.engine.runner import end_epoch
from ...core.engine.wiring import Level, Scope, Wire, Wiring
from ...core.piece.piece import Driver, Kind, Piece
from ...core.results.state import Loop
from ...core.results.values import NOTHING, join
from ...data import inspection
from ...data.cursor import Feed
from ...progress import LoopProgress
from .one_pass import END, Pass
from .participants import Crew
from .position import Position


class Iteration(Driver):
    """Calls the step on its left once for each batch of ``data``, and emits the stream of outputs.

    It never reads ahead and draws no random number, so a seed gives the plain loop's weights.

    Args:
        module: What the step gets as its first argument: a module, a tuple, list or dict of them, or any object.
        data: An iterable of batches, a function that returns one, or None together with ``batches``.
        batches: End a pass after this many. The next goes on from there, and starts the data again at its end.
        weight: A function from a batch to how much it counts. The default is its number of samples.
        mode: ``"train"`` or ``"eval"``, to put all modules in that mode for the pass whatever the step is.
        progress: A ``LoopProgress`` to count in, or a subclass of it.
        seed_batches: Load each batch under a seed of its own. A resume then skips ahead exactly, even with
            persistent workers, but random augmentation gives other numbers than in the plain loop.
        sharded: Whether each rank's data is already its own. The default is to look for a ``DistributedSampler``.

    >>> for loss, logits, labels in Check(criterion) | ts.Iteration(model, loader, batches=2):
    ...     print(tuple(logits.shape))
    (8, 3)
    (8, 3)
    """

    _takes, _makes = Kind.STEP, Kind.STAGE
    _goes_first = True  # It moves modules to their device, which others rely on in their setup.
    _transient = ("_body", "_pass", "_cleanup")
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
    ) -> None:
        super().__init__()
        _check_arguments(module, data, batches, weight, progress)
        check_choice("mode", mode, (None, "train", "eval"))
        self.module: Any = module
        for name, member in members(module):
            if isinstance(member, nn.Module) and member is not module:
                self._modules[join("module", name).replace(".", "_")] = member
        self.batches = None if batches is None else check_count("batches", batches)
        self.weight, self.mode = weight, mode
        self._position = Position(Feed(data, seed_batches, sharded), Loop(), progress or LoopProgress)
        self._renew()

    def _renew(self) -> None:
        feed, given = self._position.feed, self._position.counting
        loop = Loop(given() if isinstance(given, type) else given)
        self._position = Position(Feed(feed.data, feed.seeded, feed.sharded), loop, given)

    @property
    def data(self) -> Any:
        """The data that was given."""
        return self._position.feed.data

    @property
    def progress(self) -> LoopProgress:
        """This iteration's counts."""
        return self._position.loop.progress

    def forward(self) -> Any:
        """Make one pass, or the rest of one, and return what the accumulators emit."""
        self.body  # noqa: B018 - raises if there is no step
        if self._pass.left_out:
            return NOTHING
        with self._pass as current:
            turn = current.turn
            while turn() is not END:
                pass
            return current.finish()

    def _stream(self) -> Iterator[Any]:
        with self._pass as current:
            try:
                while (value := current.turn()) is not END:
                    yield value
                    del value
            except GeneratorExit:
                current.abandon()
                raise
            value = current.finish()
        end_epoch(self.context, value)
        if current.after and current.after.finish:
            yield value

    def extra_repr(self) -> str:
        module = self.module
        names = [type(unwrap(m) if isinstance(m, nn.Module) else m).__name__ for _, m in members(module)]
        shown = f"({', '.join(names)})" if isinstance(module, (tuple, list, dict)) else _name(module)
        options = {"batches": self.batches, "mode": self.mode and repr(self.mode)}
        return ", ".join([shown, _name(self.data), *(f"{k}={v}" for k, v in options.items() if v)])

    def setup(self) -> None:
        """Move the modules to the device, and get ready for passes."""
        with ExitStack() as cleanup:
            self._pass.prepare(cleanup)
            vars(self)["_cleanup"] = cleanup.pop_all()

    def teardown(self) -> None:
        """Undo what ``setup`` did to modules and optimizers."""
        vars(self).pop("_cleanup").close()

    def get_extra_state(self) -> Any:
        """The counts, and the place in the data."""
        return {**self._position.save(), "tensors": {name: t.detach() for name, t in self._tensors().items()}}

    def set_extra_state(self, state: Any) -> None:
        """Take up what :meth:`get_extra_state` returned."""
        self._position.load(state)
        with torch.no_grad():
            for name, tensor in self._tensors().items():
                tensor.copy_(state["tensors"][name])

    def _tensors(self) -> dict[str, Tensor]:
        """Bare tensors that are trained in place of a module."""
        found = members(self.module)
        return {name: item for name, item in found if isinstance(item, Tensor) and item.requires_grad and item.is_leaf}

    def _wire_between(self, wiring: Wiring, scope: Scope, left: list[Piece], right: list[Piece]) -> Wire:
        context, loop = wiring.context, self._position.loop
        assert context is not None
        loop.prefix = join(*scope.path)
        context._loops.append(loop)
        within = Scope(Level.STEP, scope.path, loop, (*scope.around, self))
        start = len(wiring.places)
        body = wiring.stretch(left, within)
        crew = Crew(self.module, wiring.places[start:])
        loop.trains = crew.has_gradients or crew.updates
        loop.stage = _unique(loop.prefix or ("train" if loop.trains else "eval"), context._loops[:-1])
        wiring.place(self, within)
        after = wiring.ops(right, within.but(level=Level.STREAM)) if right else None
        if after and after.aside:
            _require_names(loop, context._loops)
        wiring.attach(self, "_body", body)
        loop.nested = any(isinstance(piece, Iteration) for piece in scope.around)
        wiring.attach(self, "_pass", Pass(self, context, crew, body, after))
        return wiring.direct(self, scope)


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
    counting = progress if isinstance(progress, type) else type(progress)
    if progress is not None and not issubclass(counting, LoopProgress):
        raise PipeError(f"progress must be a ts.progress.LoopProgress or a subclass of it, not {progress!r}.")
