"""What a piece knows of the run that it is in."""

import copy
import math
import numbers
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...progress import LoopProgress
from ...ranks.group import Ranks
from ...results.report import Report
from ...results.run_state import RunState
from ...support.argument_checks import check_flag
from ...support.errors import PipeError
from ...support.precision import widened
from ...support.transfers import kept
from .. import pipe_type
from .active_run import ActiveRun
from .stops import Stop

T = TypeVar("T")


class Context:
    """A piece's view of the run: ``self.context``. Outside a run it holds defaults.

    >>> class Anneal(ts.steps.Train):
    ...     def forward(self, module, batch):
    ...         beta = min(1.0, self.context.step / 8)
    ...         self.context.log("beta", beta)
    ...         return beta * module(batch[0]).square().mean()
    >>> stage = Anneal() | ts.Optimize(optimizer) | ts.Iteration(model, loader)
    >>> stage.run(verbose=False).history["beta"]
    [0.0, 0.125, 0.25, 0.375]
    """

    def __init__(
        self,
        root: Any = None,
        state: RunState | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        if not isinstance(ranks, Ranks | None):
            raise PipeError("A run makes its own context. For one with the defaults, write Context().")
        self._run = ActiveRun(root, RunState() if state is None else state, Ranks() if ranks is None else ranks)

    @property
    def root(self) -> "pipe_type.Pipeline | None":
        """The pipeline that is running, or None."""
        return self._run.root  # type: ignore[no-any-return]

    @property
    def epochs(self) -> int | None:
        """How many epochs the run is to make, or None if it has no end or goes by steps."""
        return self._run.stops.epochs

    @epochs.setter
    def epochs(self, epochs: int | None) -> None:
        self._run.stops.epochs = epochs

    @property
    def error(self) -> BaseException | None:
        """In ``teardown``, the exception that is ending the run, or None."""
        return self._run.error

    @property
    def dry(self) -> bool:
        """True under ``check()``, ``seek()`` and ``torchsteps verify``. A piece should then write nothing."""
        return not self._run.mode.writes

    @property
    def epoch(self) -> int:
        """The epoch under way, counted from 0, which is the number of epochs finished."""
        return self._run.state.epoch

    @property
    def step(self) -> int:
        """The optimizer steps made so far. A batch in which several optimizers step counts once."""
        return self._run.state.step

    @property
    def stepped(self) -> bool:
        """Whether an optimizer has stepped in this batch."""
        return self._run.loop.stepped

    @property
    def stage(self) -> str:
        """The name of the running stage, as in ``report.progress``. Empty between stages and after ``Epoch``."""
        return self._run.loop.stage

    @property
    def progress(self) -> LoopProgress:
        """The counts of the running loop; between stages, those of the first one that trains."""
        return self._run.loop.progress

    @property
    def weight(self) -> float:
        """How much this batch counts in means and accumulation."""
        return self._run.loop.weight

    @property
    def loss(self) -> Any:
        """The loss of the latest batch, detached and still on its device, or None."""
        return self._run.loop.loss

    @property
    def device(self) -> torch.device:
        """The device of the running loop."""
        return self._run.loop.device

    @property
    def rank(self) -> int:
        """This process's number among the ranks."""
        return self._run.mesh.world.rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._run.mesh.world.size

    @property
    def elapsed(self) -> float:
        """The seconds since ``run()`` was called. All ranks see the same value."""
        return self._run.stops.elapsed

    @property
    def run_id(self) -> str:
        """A name for this run that a resume keeps."""
        return self._run.state.run_id

    @property
    def records(self) -> int:
        """How many records have passed the whole pipe, which is the ``index`` of the next one."""
        return self._run.state.history.records

    @property
    def finished(self) -> bool:
        """Whether the run has made all its epochs or steps, or was stopped permanently."""
        return self._run.stops.finished

    def report(self) -> Report:
        """The report of the run so far. Making it reads the whole history."""
        run = self._run
        progress = {loop.stage: copy.deepcopy(loop.progress) for loop in run.loops}
        profile = run.profiler.result() if run.profiler else None
        return Report._of(
            run.state, progress=progress, stop_reason=run.stops.reason, profile=profile, replayed={**run.replayed}
        )

    def log(self, name: str, value: Any) -> None:
        """Report a value under the stage's name. It comes as a record after this batch."""
        if not isinstance(name, str):
            raise PipeError(f"context.log takes a name and then a value, but its first argument is {name!r}.")
        if self._run.root is not None and not self._run.loop.idle:
            self._run.records.logged[name] = widened(kept(value) if isinstance(value, Tensor) else value)

    def by_step(self, function: Callable[[int], float]) -> Tensor:
        """``function(self.step)`` as a scalar tensor on the device. Unlike a number, it can change in a replayed step.

        >>> class Anneal(ts.steps.Train):
        ...     def forward(self, module, batch):
        ...         return self.context.by_step(lambda step: min(1.0, step / 8)) * module(batch[0]).square().mean()
        """
        if not callable(function):
            raise PipeError(f"by_step takes a function from the step to a number, such as a lambda, not {function!r}.")

        def make(value: Any) -> Tensor:
            if not isinstance(value, numbers.Real):
                raise PipeError(
                    f"The function of by_step must return one of Python's or NumPy's numbers, not {value!r}."
                )
            return torch.full((), float(value), device=self._run.loop.device)

        return self._run.on_schedule(function, make) if self._run.on_schedule else make(function(self._run.state.step))

    def stop(self, reason: str = "stopped", *, final: bool = False) -> None:
        """End the run at the next batch boundary.

        ``run()`` then resumes from there, unless the stop is ``final``: such a run counts as finished.
        """
        final = check_flag("final", final)
        if self._run.root is not None and (final or self._run.mode.heeds_stops):
            self._run.stops.ask(Stop(str(reason), final))

    def count_step(self, loss: Any = None) -> None:
        """Tell the run that weights were updated in this batch.

        Only an :class:`Updater` that has no torch optimizer needs this.
        """
        run = self._run
        if run.root is not None and not run.loop.stepped:
            run.loop.stepped = True
            run.state.step += 1
            run.state.history.losses.append(math.nan if loss is None else loss)

    def gather(self, value: T) -> list[T]:
        """The ``value`` of every rank that has other batches, and of this one.

        All ranks must call this at the same point, as in ``finish``.
        """
        if self._run.before_gather is not None:
            self._run.before_gather("context.gather", {"group": self._run.mesh.data.control})
        return self._run.mesh.data.gather(value)


class _OfAutograd:
    """On a device, autograd calls hooks and recomputes in threads of its own. Those see the run that waits for them."""

    def __init__(self, read: Callable[[Context], Any]) -> None:
        self._read = read

    def __get__(self, running: Any, kind: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # In torch 2.9 it comes here even if the thread has its own.
            return self._read(running.own_context)
        contexts = list(_under_way.values())
        on_device = (context for context in reversed(contexts) if context.device.type != "cpu")
        return self._read(next(on_device, None) or Context())


_under_way: dict[int, Context] = {}  # by thread


class _Running(threading.local):
    """The run of this thread. Outside a run it holds defaults."""

    context: Context = _OfAutograd(lambda context: context)  # type: ignore[assignment]
    run: ActiveRun = _OfAutograd(lambda context: context._run)  # type: ignore[assignment]

    def __init__(self) -> None:
        thread = threading.current_thread()
        if not (thread.daemon and thread.name.startswith("Dummy-")):  # That is one which Python has not started.
            self.switch_to(Context())

    def switch_to(self, context: Context) -> None:
        self.context = self.own_context = context
        self.run = context._run
        if context.root is None:
            _under_way.pop(threading.get_ident(), None)
        else:
            _under_way[threading.get_ident()] = context


running = _Running()
