"""The driver that trains with gradients."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from ...engine.context.active_run import Guard
from ...engine.context.context import running
from ...engine.pieces.piece import Driver, Piece
from ...engine.pieces.slot import role, slot_of
from ...engine.pieces.updater import Updater, counts_of, name_in_loop, scope_of
from ...progress import OptimizerProgress
from ...results.values import NOTHING, join, loss_of
from ...support import keys, torch_private
from ...support.errors import PipeError, as_list, check_choice, check_count, check_flag, check_positive
from ...support.loss_counts import LossCount
from ...support.modules import TrainingWeights, is_second_order, parameters_of
from ...support.tensors import detach
from ..gradient_sync import GradientSync
from ..run_length import counting_repeats, total_steps
from . import own_backward, refusals, stepping
from .accumulation import Backward, GradientAccumulator
from .clipping import ModelOrder
from .closures import closure_for
from .scaling import gradient_norm, gradients_of
from .scheduler_calls import after_update, require_effect
from .schedulers import PlannedScheduler, as_schedulers, scheduler_name
from .window import Plan

# The phases, and what the profiler calls them.
_PHASES = {name: name for name in ("backward", "clip", "zero_grad")} | {"step": "optimizer", "schedule": "scheduler"}
Gradients = list[tuple[Tensor, Tensor]]  # each after its parameter


class Shortcuts(NamedTuple):
    """What ``Capture`` puts in place of phases."""

    evaluate: Callable[[tuple[Any, ...], Plan], Any]  # the step and its backward pass
    update: Callable[[], bool] | None  # clip and step, unless it returns False


@role(detaches=True, shows_loss=True, takes_idle_turns=True, same_on_ranks=("accumulate", "clip_norm", "clip_value"))
class Optimize(Updater):
    """Calls the step, updates the weights from its loss, and emits the output detached.

    Gradients from a ``backward()`` inside the step are learned from too. The phases are methods that a subclass can
    override: :meth:`backward`, :meth:`clip`, :meth:`step`, :meth:`schedule` and :meth:`zero_grad`.

    Args:
        optimizer: An optimizer, or a list of them that share one backward pass and one clip.
        accumulate: Make one update from this many batches, equal to that of one batch made of them.
        clip_norm: The largest norm of all gradients together.
        clip_value: The largest size of any one gradient entry.
        scheduler: A scheduler that steps after each update, a list of them, or a function
            ``(optimizer, total_steps)`` or a ``functools.partial`` that builds one.
        log: Any of ``"lr"`` and ``"grad_norm"`` (before clipping), to report at each update.
        closure: Whether ``optimizer.step`` gets a closure. The default is yes for LBFGS and any other that
            requires one.

    >>> one_cycle = lambda optimizer, total: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total)
    >>> optimize = ts.Optimize(optimizer, accumulate=2, clip_norm=1.0, scheduler=one_cycle, log=["lr"])
    >>> run = Learn(criterion) | optimize | ts.Iteration(model, loader) | ts.Epoch(5)
    >>> len(run.run(verbose=False).history["lr"])
    10
    """

    run_only = (
        *("__name", "__whole_name", "__phases", "__counting", "__cleanup", "__shortcuts", "__guard"),
        *("__in_order", "__is_second_order"),
    )
    __in_order: ModelOrder | None = None
    __is_second_order = False
    __name = ""  # among the updaters of its loop
    __counting: tuple[Any, list[OptimizerProgress]] = None, []  # the progress last counted in, and our part of it
    __phases: Any = None
    __shortcuts: Shortcuts | None = None
    __guard: Guard | None = None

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
        self.optimizers = refusals.as_optimizers(optimizer)
        self.accumulate = check_count("accumulate", accumulate)
        self.clip_norm = None if clip_norm is None else check_positive("clip_norm", clip_norm)
        self.clip_value = None if clip_value is None else check_positive("clip_value", clip_value)
        self.log = tuple(check_choice("A name in log", name, ("lr", "grad_norm")) for name in as_list(log))
        needs_closure = any(map(refusals.needs_closure, self.optimizers))
        self.closure = needs_closure if closure is None else check_flag("closure", closure)
        if self.closure:
            refusals.allow_closure(self.optimizers, self.accumulate)
        self.schedulers = as_schedulers(scheduler, self.optimizers)
        Optimize.after_copy(self)

    @override
    def after_copy(self) -> None:
        self.__accumulator = GradientAccumulator(refusals.unreached(self.optimizer))
        self.__resting: TrainingWeights | None = None
        self.__orphans: list[int] = []  # parameters that no module of the pipe holds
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
        if self.__guard is not None and self.__guard.leaves_out():
            self.__learn(None)
            return NOTHING
        if self.closure:
            return self.__with_closure(lambda: self.body(*args, **kwargs))
        self.__take_gradients()  # Whatever is found after the step is then its own.
        if self.__shortcuts is None or kwargs or (plan := self.__accumulator.plan(self.accumulate)) is None:
            output = self.body(*args, **kwargs) if kwargs else self.body(*args)
        else:
            result = self.__shortcuts.evaluate(args, plan)
            if result.logged:
                running.run.records.logged.update(result.logged)
            if result.leaves is not None:
                return result.output if self.__learn(result.loss, result.count, result.backward) else NOTHING
            output = result.output
        return detach(output) if self.__learn(*self.__lesson_in(output)) else NOTHING

    def update(self, loss: Tensor) -> None:
        """Learn from a loss that a step has computed itself. The step holds this ``Optimize`` as an attribute."""
        if self.closure:
            raise PipeError(refusals.no_closure_in_update(self.optimizer))
        device = loss.device.type if isinstance(loss, Tensor) else "cpu"
        if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):  # type: ignore[attr-defined]
            is_left_out = self.__guard is not None and self.__guard.leaves_out()
            self.__learn(*self.__lesson_in(NOTHING if is_left_out else loss))
            return
        with torch.autocast(device, enabled=False):
            self.update(loss)
        torch.clear_autocast_cache()  # It holds casts of the weights from before the update.

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of ``loss``, which is already weighted and scaled."""
        if not self.__is_second_order:
            torch_private.backward(loss)
            return
        with warnings.catch_warnings():  # torch warns of a leak, which clearing the gradients prevents.
            warnings.filterwarnings("ignore", "Using backward.. with create_graph=True")
            loss.backward(create_graph=True)  # type: ignore[no-untyped-call]

    def clip(self) -> None:
        """Clip the gradients of the whole update, which are no longer scaled."""
        if self.clip_norm is not None:
            clip_grad_norm_(self.__in_model_order(), self.clip_norm)
        if self.clip_value is not None:
            clip_grad_value_(parameters_of(self.optimizers), self.clip_value)

    def __in_model_order(self) -> list[Tensor]:
        return (self.__in_order or parameters_of)(self.optimizers)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """Step the optimizers."""
        for optimizer in self.optimizers:
            if closure is None:
                stepping.step(optimizer)
            else:
                optimizer.step(closure)

    def schedule(self) -> None:
        """Step the schedulers."""
        for scheduler in self.schedulers:
            if isinstance(scheduler, LRScheduler | PlannedScheduler):
                scheduler.step()
            else:
                after_update(scheduler, self.__all_counts()[0].scheduler.total.completed + 1)

    def zero_grad(self) -> None:  # type: ignore[override]
        """Clear the gradients."""
        for optimizer in self.optimizers:
            torch_private.zero_grad(optimizer)

    def finish(self) -> None:
        """Apply a window that is not yet full."""
        accumulator = self.__accumulator
        if accumulator.window.turns:
            backward = (self.__phases or self).backward
            whole, _ = accumulator.flush(parameters_of(self.optimizers), self.accumulate, backward)
            if whole is not None:
                self.__apply_update(whole)
        accumulator.window.unit = None

    def __lesson_in(self, output: Any) -> tuple[Tensor | None, LossCount | None, Backward | None]:
        """The output's loss, how that counts the batch, and what takes the place of its backward pass."""
        if output is NOTHING:
            return None, None, None
        counts = running.run.loop.counts
        if counts.is_used:
            counts.settle(loss_of, output)
        loss = output[0] if type(output) is tuple and output else loss_of(output)
        count = counts.of(loss) if counts.is_used else None
        if type(loss) is Tensor and loss.requires_grad and not (loss.ndim or counts.freed):
            return loss, count, None
        if (finished := own_backward.finished_loss(output, parameters_of(self.optimizers))) is not None:
            return finished, count, lambda loss: None
        return refusals.loss_in(output), count, None

    def __gather(self, loss: Tensor | None, count: LossCount | None, backward: Backward | None) -> tuple[Any, bool]:
        backward = backward or (self.__phases or self).backward
        return self.__accumulator.add(loss, count, parameters_of(self.optimizers), self.accumulate, backward)

    def __learn(self, loss: Tensor | None, count: LossCount | None = None, backward: Backward | None = None) -> bool:
        """Add a batch to the window, and update if that fills it. False if the batch is skipped."""
        owners = running.run.gradient_owners.get(running.run.loop, ())
        theirs = self.__set_aside(owners) if len(owners) > 1 else None
        whole, taken = self.__gather(loss, count, backward)
        if whole is not None:
            taken &= self.__apply_update(whole)
        elif self.__guard is not None and loss is not None and taken:
            taken = self.__guard.passes(loss)
        if theirs is not None:
            self.__take_from_others(owners)  # This loss may have reached their parameters.
            for parameter, gradient in theirs:
                parameter.grad = gradient
        return taken

    def __set_aside(self, owners: Sequence[Callable[[], Gradients]]) -> Gradients:
        """What the step has gathered for other optimizers. If it has reached these parameters too, it was for them."""
        return [] if gradients_of(parameters_of(self.optimizers)) else self.__take_from_others(owners)

    def __take_from_others(self, owners: Sequence[Callable[[], Gradients]]) -> Gradients:
        return [pair for take in owners if take != self.__take_gradients for pair in take()]

    def __take_gradients(self) -> Gradients:
        """Take them off the parameters."""
        taken = []
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        taken.append((parameter, parameter.grad))
                        parameter.grad = None
        return taken

    def __apply_update(self, loss: Any, closure: Callable[[], Any] | None = None) -> bool:
        """False if a ``Recover`` leaves it out."""
        scaling, phases, counts = self.__accumulator.scaling, self.__phases or self, self.__all_counts()
        for count in counts:
            count.step.increment_ready()
        # A gradient scaler has its own way with gradients that are not finite.
        is_admitted = self.__guard is None or self.__guard.admits(
            self.__whole_name, loss, self.optimizers if scaling.options is None else ()
        )
        if is_admitted and (scaling.options is None or scaling.unscale(self.optimizers)):
            if self.log and self.context.root is not None:
                self.__log()
            if not (self.__shortcuts and self.__shortcuts.update and self.__shortcuts.update()):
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
        if scaling.options is not None and is_admitted:
            scaling.update()
        for count in counts:
            count.zero_grad.increment_ready()
        phases.zero_grad()
        for count in counts:
            count.zero_grad.increment_completed()
        return is_admitted

    def __with_closure(self, call: Callable[[], Any]) -> Any:
        """Evaluate once, and let the optimizer evaluate again as often as it likes."""

        def evaluate() -> tuple[Any, Any]:
            self.__take_gradients()
            output = call()
            with torch.enable_grad():  # An optimizer may call its closure under no_grad.
                loss, taken = self.__gather(*self.__lesson_in(output))
            return loss, detach(output) if taken else NOTHING

        first, output = evaluate()
        if first is not None:
            closure = closure_for(
                self.optimizer, parameters_of(self.optimizers), first, lambda: evaluate()[0], self.clip
            )
            output = output if self.__apply_update(first, closure) else NOTHING
        return output

    @override
    def skip_batch(self) -> None:
        if self.__accumulator.last_turn != running.run.loop.batches_begun:
            self.__learn(None)

    @override
    def use_scaler(self, options: Mapping[str, Any]) -> None:
        if self.closure:
            raise PipeError(
                f"{type(self.optimizer).__name__} needs a closure, which a gradient scaler cannot serve. "
                "Use Autocast(torch.bfloat16), which needs no scaler."
            )
        scaling = self.__accumulator.scaling
        scaling.options = scaling.options or dict(options)

    def __log(self) -> None:
        logged = running.run.records.logged  # Not context.log: an idle rank takes part in the update too.
        if "lr" in self.log:
            rates = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
            for number, rate in enumerate(rates):
                name = join(self.__name, f"lr/{number}" if number else "lr")
                if rate is not None:
                    logged[name] = rate.clone() if isinstance(rate, Tensor) else float(rate)
        if "grad_norm" in self.log:
            logged[join(self.__name, "grad_norm")] = gradient_norm(self.__in_model_order())

    @override
    def trained_parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizers)

    @property
    def syncs_every_turn(self) -> bool:
        return self.accumulate == 1

    def __all_counts(self) -> list[OptimizerProgress]:
        progress, counts = self.__counting
        if progress is not running.run.loop.progress:
            several = len(self.optimizers)
            counts = [counts_of(self.context.progress, self.__name, number, several) for number in range(several)]
            self.__counting = self.context.progress, counts
        return counts

    @override
    def check_left(self, pieces: Sequence[Piece]) -> None:
        super().check_left(pieces)
        refusals.require_training_step(pieces, self)

    def setup(self) -> None:
        """Check the optimizer against the pipe, and build the schedulers that need the length of the run."""
        run, scope = running.run, scope_of(self)
        self.__name, self.__counting, self.__cleanup = name_in_loop(scope), (None, []), ExitStack()
        self.__orphans = refusals.check_in_pipe(self.optimizers)
        if scope.loop and scope.loop.trains:
            self.__all_counts()
        for optimizer in self.optimizers:
            refusals.follow_parameters(optimizer)
        planned = [scheduler for scheduler in self.schedulers if isinstance(scheduler, PlannedScheduler)]
        for scheduler in planned:
            scheduler.plan(total_steps(scope.around, self.accumulate))
        for piece in scope.around if planned else ():
            if isinstance(piece, Driver) and not slot_of(piece).makes:
                self.__cleanup.enter_context(counting_repeats(piece))
        run.gradient_owners.setdefault(scope.loop, []).append(self.__take_gradients)
        self.__cleanup.enter_context(own_backward.observed())
        self.__in_order = ModelOrder(refusals.modules_of_stage(self))
        refusals.explain_missing_rates(self.optimizers if "lr" in self.log else [])
        for scheduler in self.schedulers:
            require_effect(
                scheduler.scheduler if isinstance(scheduler, PlannedScheduler) else scheduler, by_epoch=False
            )
        self.__accumulator.sync = GradientSync(run.ranks) if run.ranks.size > 1 else None
        if run.profiler:
            timed = {name: run.timed(getattr(self, name), join(*scope.path), label) for name, label in _PHASES.items()}
            self.__phases = SimpleNamespace(**timed)
            if not (self.closure or self.__accumulator.sync) and refusals.is_small(self.optimizers):
                run.profiler.small_stages.append(run.loop.stage)

    @override
    def before_batches(self) -> None:
        self.__guard, self.__whole_name = running.run.guard, join(running.run.loop.stage, self.__name)
        for optimizer in self.optimizers:
            if is_second_order(optimizer):
                refusals.allow_second_order(optimizer, self.accumulate, self.__accumulator.scaling.options is not None)
                self.__is_second_order = True
        if self.__resting is not None:
            self.__resting.put_back()
            running.run.training_optimizers = [*running.run.training_optimizers, *self.__resting.optimizers]
            self.__resting = None

    def teardown(self) -> None:
        """Leave no stray gradients, and the weights of a schedule-free optimizer ready to evaluate."""
        if self.__accumulator.sync is not None:
            self.__accumulator.sync.close()
        self.__accumulator.sync = None
        self.__take_gradients()
        run = running.run
        if training := [optimizer for optimizer in self.optimizers if optimizer in run.training_optimizers]:
            run.training_optimizers = [optimizer for optimizer in run.training_optimizers if optimizer not in training]
            self.__resting = TrainingWeights(training)
        self.__cleanup.close()

    def get_extra_state(self) -> Any:
        """The unfinished window and the gradient scaler."""
        parameters = parameters_of(self.optimizers)
        if self.__resting is not None:
            training, values = self.__resting.optimizers, self.__resting.values
        else:
            training = [optimizer for optimizer in self.optimizers if optimizer in running.run.training_optimizers]
            values = [parameter.detach() for parameter in parameters_of(training)]
        accumulator, orphans = self.__accumulator, {index: parameters[index].detach() for index in self.__orphans}
        modes = [self.optimizers.index(optimizer) for optimizer in training], values
        return keys.OPTIMIZE.pack(accumulator.window.state_dict(parameters), accumulator.scaling.save(), orphans, modes)

    def set_extra_state(self, state: Any) -> None:
        parameters = parameters_of(self.optimizers)
        window, scaler, orphans, (training, values) = keys.OPTIMIZE.unpack(state)
        self.__accumulator.window.load_state_dict(window, parameters)
        self.__accumulator.scaling.load(scaler)
        with torch.no_grad():
            for index, value in orphans.items():
                parameters[index].copy_(value)
        self.__resting = TrainingWeights([self.optimizers[number] for number in training], values) if training else None

    @override
    def resume_settings(self) -> Mapping[str, Any]:
        return keys.OPTIMIZE_SETTINGS.pack(self.accumulate, self.clip_norm, self.clip_value)

    def set_changed_state(self, state: Any, changed: set[str], ranks_before: int) -> None:
        window = self.__accumulator.window.state_dict(parameters_of(self.optimizers))  # The saved one may not fit.
        self.set_extra_state({**state, keys.OPTIMIZE_WINDOW: window})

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


def set_shortcuts(optimize: Optimize, shortcuts: Shortcuts) -> None:
    """For the rest of this run."""
    vars(optimize)["_Optimize__shortcuts"] = shortcuts


def is_plain_phase(optimize: Optimize, name: str) -> bool:
    return getattr(type(optimize), name) is getattr(Optimize, name) and name not in vars(optimize)


def _listed(names: Iterable[str]) -> str:
    text = ", ".join(names)
    return f"[{text}]" if "," in text else text
