"""The driver that trains with gradients."""

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer

from ...base import torch_private
from ...base.errors import PipeError, check_choice, check_count, check_positive
from ...base.modules import TrainingWeights, parameters_of
from ...base.tensors import detach
from ...core.context.context import running
from ...core.piece.piece import Piece
from ...core.piece.updater import Updater
from ...core.results.values import NOTHING, join
from ...progress import OptimizerProgress
from ..gradient_sync import Exchange
from . import checks
from .accumulation import Gatherer
from .closures import closure_for
from .scaling import gradient_norm
from .schedulers import PlannedScheduler, as_schedulers, scheduler_name, total_steps

# The phases, and what the profiler calls them.
_PHASES = {
    "backward": "backward",
    "clip": "clip",
    "step": "optimizer",
    "schedule": "scheduler",
    "zero_grad": "zero_grad",
}


class Optimize(Updater):
    """Calls the step, updates the weights from its loss, and emits the output detached.

    The phases are methods that a subclass can override: :meth:`backward`, :meth:`clip`, :meth:`step`,
    :meth:`schedule` and :meth:`zero_grad`.

    Args:
        optimizer: An optimizer, or a list of them that share one backward pass and one clip.
        accumulate: Make one update from this many batches, equal to that of one batch made of them.
        clip_norm: The largest norm of all gradients together.
        clip_value: The largest size of any one gradient entry.
        scheduler: A scheduler that steps after each update, a list of them, or a function
            ``(optimizer, total_steps)`` that builds one.
        log: Any of ``"lr"`` and ``"grad_norm"`` (before clipping), to report at each update.
        closure: Whether ``optimizer.step`` gets a closure. The default is yes for LBFGS and any other that
            requires one.

    >>> one_cycle = lambda optimizer, total: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total)
    >>> optimize = ts.Optimize(optimizer, accumulate=2, clip_norm=1.0, scheduler=one_cycle, log=["lr"])
    >>> run = Learn(criterion) | optimize | ts.Iteration(model, loader) | ts.Epoch(5)
    >>> len(run.run(verbose=False).history["lr"])
    10
    """

    _transient = ("_body", "_phases", "_counting")
    _counting: tuple[Any, list[OptimizerProgress]] = None, []  # the progress last counted in, and our part of it
    _phases: Any = None

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        scheduler: Any = None,
        log: Iterable[str] = (),
        closure: bool | None = None,
    ) -> None:
        super().__init__()
        self.optimizers = checks.as_optimizers(optimizer)
        self.accumulate = check_count("accumulate", accumulate)
        self.clip_norm = None if clip_norm is None else check_positive("clip_norm", clip_norm)
        self.clip_value = None if clip_value is None else check_positive("clip_value", clip_value)
        self.log = (log,) if isinstance(log, str) else tuple(log)
        for name in self.log:
            check_choice("A name in log", name, ("lr", "grad_norm"))
        self.closure = any(map(checks.needs_closure, self.optimizers)) if closure is None else closure
        if self.closure:
            checks.allow_closure(self.optimizers, self.accumulate)
        self.schedulers = as_schedulers(scheduler, self.optimizers)
        self._renew()

    def _renew(self) -> None:
        self._gatherer = Gatherer(checks.unreached(self.optimizer))
        self._resting: TrainingWeights | None = None
        self._orphans: list[int] = []  # parameters that no module of the pipe holds
        self.schedulers = [
            PlannedScheduler(item.factory, item.optimizer) if isinstance(item, PlannedScheduler) else item
            for item in self.schedulers
        ]

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, or the first of several."""
        return self.optimizers[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the step and learn from its loss."""
        if self.closure:
            return self._with_closure(lambda: self.body(*args, **kwargs))
        output = self.body(*args, **kwargs)
        return detach(output) if self._learn(None if output is NOTHING else checks.loss_in(output)) else NOTHING

    def update(self, loss: Tensor) -> None:
        """Learn from a loss that a step has computed itself. The step holds this ``Optimize`` as an attribute."""
        if self.closure:
            raise PipeError(checks.no_closure_in_update(self))
        device = loss.device.type if isinstance(loss, Tensor) else "cpu"
        if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):  # type: ignore[attr-defined]
            self._learn(checks.loss_in(loss))
            return
        with torch.autocast(device, enabled=False):
            self.update(loss)
        torch.clear_autocast_cache()  # It holds casts of the weights from before the update.

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of ``loss``, which is already weighted and scaled."""
        torch_private.backward(loss)

    def clip(self) -> None:
        """Clip the gradients of the whole update, which are no longer scaled."""
        if self.clip_norm is not None:
            clip_grad_norm_(self._trained(), self.clip_norm)
        if self.clip_value is not None:
            clip_grad_value_(self._trained(), self.clip_value)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """Step the optimizers."""
        for optimizer in self.optimizers:
            if closure is None:
                torch_private.step(optimizer)
            else:
                optimizer.step(closure)

    def schedule(self) -> None:
        """Step the schedulers."""
        for scheduler in self.schedulers:
            scheduler.step()

    def zero_grad(self) -> None:  # type: ignore[override]
        """Clear the gradients."""
        for optimizer in self.optimizers:
            torch_private.zero_grad(optimizer)

    def finish(self) -> None:
        """Apply a window that is not yet full."""
        if self._gatherer.window.turns:
            mean, _ = self._gatherer.flush(self._trained(), self.accumulate, (self._phases or self).backward)
            if mean is not None:
                self._apply_update(mean)

    def _gather(self, loss: Tensor | None) -> tuple[Any, bool]:
        return self._gatherer.add(loss, self._trained(), self.accumulate, (self._phases or self).backward)

    def _learn(self, loss: Tensor | None) -> bool:
        """Add a batch to the window, and update if that fills it. False if the batch is skipped."""
        mean, taken = self._gather(loss)
        if mean is not None:
            self._apply_update(mean)
        return taken

    def _apply_update(self, loss: Any, closure: Callable[[], Any] | None = None) -> None:
        scaling, phases, counts = self._gatherer.scaling, self._phases or self, self._all_counts()
        for count in counts:
            count.step.increment_ready()
        if scaling.options is None or scaling.unscale(self.optimizers):
            if self.log and self.context.root is not None:
                self._log()
            phases.clip()
            if closure is None:
                phases.step()
            else:
                phases.step(closure)
            running.context.count_step(loss)
            for count in counts:
                count.step.increment_completed()
            if self.schedulers or type(self).schedule is not Optimize.schedule:
                for count in counts:
                    count.scheduler.increment_ready()
                phases.schedule()
                for count in counts:
                    count.scheduler.increment_completed()
        if scaling.options is not None:
            scaling.update()
        for count in counts:
            count.zero_grad.increment_ready()
        phases.zero_grad()
        for count in counts:
            count.zero_grad.increment_completed()

    def _with_closure(self, call: Callable[[], Any]) -> Any:
        """Evaluate once, and let the optimizer evaluate again as often as it likes."""

        def evaluate() -> tuple[Any, Any]:
            output = call()
            with torch.enable_grad():  # An optimizer may call its closure under no_grad.
                loss, taken = self._gather(None if output is NOTHING else checks.loss_in(output))
            return loss, detach(output) if taken else NOTHING

        first, output = evaluate()
        if first is not None:
            closure = closure_for(self.optimizer, self._trained(), first, lambda: evaluate()[0], self.clip)
            self._apply_update(first, closure)
        return output

    def _skip_turn(self) -> None:
        if self._gatherer.last_turn != self.context._loop.turn:
            self._learn(None)

    def _scale_with(self, options: dict[str, Any]) -> None:
        """Use a gradient scaler, as the step runs in float16."""
        if self.closure:
            raise PipeError(
                f"{type(self.optimizer).__name__} needs a closure, which a gradient scaler cannot serve. "
                "Use Autocast(torch.bfloat16), which needs no scaler."
            )
        scaling = self._gatherer.scaling
        scaling.options = scaling.options or dict(options)

    def _log(self) -> None:
        logged = self.context._logged  # Not context.log: an idle rank takes part in the update too.
        if "lr" in self.log:
            rates = [group["lr"] for optimizer in self.optimizers for group in optimizer.param_groups]
            for number, rate in enumerate(rates):
                name = join(self._name, f"lr/{number}" if number else "lr")
                logged[name] = rate.clone() if isinstance(rate, Tensor) else float(rate)
        if "grad_norm" in self.log:
            logged[join(self._name, "grad_norm")] = gradient_norm(self._trained())

    def _trained(self) -> list[Tensor]:
        return parameters_of(self.optimizers)

    def _all_counts(self) -> list[OptimizerProgress]:
        progress, counts = self._counting
        if progress is not running.context._loop.progress:
            several = len(self.optimizers)
            counts = [self._counts(number, several) for number in range(several)]
            vars(self)["_counting"] = self.context.progress, counts
        return counts

    def _accept(self, left: Sequence[Piece]) -> None:
        super()._accept(left)
        checks.require_training_step(left, self)

    def setup(self) -> None:
        """Check the optimizer against the pipe, and build the schedulers that need the length of the run."""
        context, place = self.context, self._place()
        self._take_name()
        self._counting = None, []
        self._orphans = checks.check_in_pipe(self)
        if place.scope.loop and place.scope.loop.trains:
            self._all_counts()
        for optimizer in self.optimizers:
            checks.follow_parameters(optimizer)
        for scheduler in self.schedulers:
            if isinstance(scheduler, PlannedScheduler):
                scheduler.plan(total_steps(context, place.scope.around, self.accumulate))
        self._gatherer.exchange = Exchange(context._ranks) if context.world_size > 1 else None
        if profiler := context._profiler:
            path = join(*place.scope.path)
            timed = {name: profiler.wrap(getattr(self, name), path, label) for name, label in _PHASES.items()}
            self._phases = SimpleNamespace(**timed)

    def _wake(self) -> None:
        if self._resting is not None:
            modes = self.context._modes
            self._resting.put_back()
            modes.training, self._resting = [*modes.training, *self._resting.optimizers], None

    def teardown(self) -> None:
        """Leave no stray gradients, and the weights of a schedule-free optimizer ready to evaluate."""
        if self._gatherer.exchange is not None:
            self._gatherer.exchange.close()
        self._gatherer.exchange = self._phases = None
        for parameter in self._trained():
            parameter.grad = None
        modes = self.context._modes
        if training := [optimizer for optimizer in self.optimizers if optimizer in modes.training]:
            modes.training = [optimizer for optimizer in modes.training if optimizer not in training]
            self._resting = TrainingWeights(training)

    def get_extra_state(self) -> Any:
        """The unfinished window and the gradient scaler."""
        parameters = self._trained()
        if self._resting is not None:
            training, values = self._resting.optimizers, self._resting.values
        else:
            training = [optimizer for optimizer in self.optimizers if optimizer in self.context._modes.training]
            values = [parameter.detach() for parameter in parameters_of(training)]
        return {
            "window": self._gatherer.window.state_dict(parameters),
            "scaler": self._gatherer.scaling.save(),
            "orphans": {index: parameters[index].detach() for index in self._orphans},
            "training": ([self.optimizers.index(optimizer) for optimizer in training], values),
        }

    def set_extra_state(self, state: Any) -> None:
        """Take up what :meth:`get_extra_state` returned."""
        parameters = self._trained()
        self._gatherer.window.load_state_dict(state["window"], parameters)
        self._gatherer.scaling.load(state["scaler"])
        with torch.no_grad():
            for index, value in state["orphans"].items():
                parameters[index].copy_(value)
        training, values = state["training"]
        self._resting = TrainingWeights([self.optimizers[number] for number in training], values) if training else None

    def extra_repr(self) -> str:
        options = {
            "accumulate": self.accumulate > 1 and self.accumulate,
            "clip_norm": self.clip_norm,
            "clip_value": self.clip_value,
            "scheduler": _listed(dict.fromkeys(map(scheduler_name, self.schedulers))),
            "log": self.log,
        }
        optimizers = _listed(type(optimizer).__name__ for optimizer in self.optimizers)
        return ", ".join([optimizers, *(f"{name}={value}" for name, value in options.items() if value)])


def _listed(names: Iterable[str]) -> str:
    text = ", ".join(names)
    return f"[{text}]" if "," in text else text
