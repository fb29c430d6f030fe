"""The driver that trains with gradients."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from typing_extensions import override

from ...engine.context.context import running
from ...engine.pieces.piece import Piece
from ...engine.pieces.slot import role
from ...engine.pieces.updater import Updater, counts_of, name_in_loop, scope_of
from ...engine.protocols import CarriesVotes, GathersBatches, Resumable, SavedPiece, StepsSchedulers
from ...engine.running.lasting import lasting
from ...integrations import opacus
from ...progress import OptimizerProgress
from ...results.values import NOTHING, join, loss_of
from ...support import torch_private
from ...support.argument_checks import as_list, check_choice, check_count, check_flag, check_positive
from ...support.containers import detach
from ...support.errors import PipeError
from ...support.loss_counts import LossCount
from ...support.modules import TrainingWeights, is_second_order, parameters_of
from ...support.tensors import local
from ..exchange.gradient_sync import GradientSync
from . import norms, own_backward, refusals, stepping
from .accumulation import GradientAccumulator
from .clipping import ModelOrder
from .closures import closure_for
from .gradients import Gradients, gradients_of, take_from_others
from .scaling import LossScaling
from .scheduler_calls import after_update
from .schedulers import PlannedScheduler, as_schedulers, prepare_schedulers, scheduler_name
from .update import Backward, Closure, Shortcuts, Update
from .window import Window, WindowState

# The phases, and what the profiler calls them.
_PHASES = {name: name for name in ("backward", "clip", "zero_grad")} | {"step": "optimizer", "schedule": "scheduler"}


class OptimizeState(NamedTuple):
    """The extra state of an ``Optimize``."""

    window: dict[str, Any]  # a WindowState
    scaler: dict[str, Any] | None
    orphans: dict[int, Tensor]  # the parameters that no module of the pipe holds, by their number
    training: tuple[list[int], list[Tensor]]  # which optimizers with modes were training, and with what weights


@role(detaches=True, shows_loss=True, takes_idle_turns=True, same_on_ranks=("accumulate", "clip_norm", "clip_value"))
class Optimize(Updater, CarriesVotes, Resumable, GathersBatches, StepsSchedulers):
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
        "__name",
        "__counting",
        "__phases",
        "__update",
        "__shortcuts",
        "__in_order",
        "__is_second_order",
        "__cleanup",
    )
    __name = ""  # among the updaters of its loop
    __counting: tuple[Any, list[OptimizerProgress]] = None, []  # the progress last counted in, and our part of it
    __phases: Any = None  # the timed methods, under the profiler
    __update: Update | None = None
    __shortcuts: Shortcuts | None = None
    __in_order: ModelOrder | None = None
    __is_second_order = False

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
        self.__scaling = LossScaling()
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

    # The path of one batch.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the step and learn from its loss."""
        update = self.__update or self.__new_update()
        if update.skips is not None and update.skips(args):
            self.__learn(update, None)
            return NOTHING
        if self.closure:
            return self.__with_closure(update, args, kwargs)
        self.__take_gradients()  # Whatever is found after the step is then its own.
        if self.__shortcuts is None or kwargs or (plan := self.__accumulator.plan(self.accumulate)) is None:
            output = self.body(*args, **kwargs) if kwargs else self.body(*args)
        else:
            result = self.__shortcuts.evaluate(args, plan)
            if result.logged:
                running.run.records.logged.update(result.logged)
            if result.leaves is not None:
                return result.output if self.__learn(update, result.loss, result.count, result.backward) else NOTHING
            output = result.output
        loss, count, backward = self.__loss_in(output)
        return detach(output) if self.__learn(update, loss, count, backward) else NOTHING

    def __learn(
        self, update: Update, loss: Tensor | None, count: LossCount | None = None, backward: Backward | None = None
    ) -> bool:
        """Add a batch to the window, and update if that fills it. False if the batch is skipped."""
        run, parameters = running.run, parameters_of(self.optimizers)
        owners = run.gradient_owners.get(run.loop, ())
        theirs = self.__set_aside(owners) if len(owners) > 1 else None
        if update.before_backward is not None and loss is not None:
            update.before_backward()
        whole, taken = self.__accumulator.add(loss, count, parameters, self.accumulate, backward or update.backward)
        if whole is not None:
            taken &= self.__end_window(update, whole)
        elif update.keeps is not None and loss is not None and taken:
            taken = update.keeps(loss)
        if theirs is not None:
            self.__give_back(owners, theirs)
        return taken

    def __end_window(self, update: Update, loss: Any, closure: Closure | None = None) -> bool:
        """Apply the window's gradient, and clear it. False if the update is left out."""
        progress, counts = self.__counting
        if progress is not running.run.loop.progress:
            counts = self.__find_counts()
        for count in counts:
            count.step.increment_ready()
        is_kept = update.apply(loss, closure)
        for count in counts:
            count.zero_grad.increment_ready()
        (self.__phases or self).zero_grad()
        for count in counts:
            count.zero_grad.increment_completed()
        return is_kept

    def __clip_step_schedule(self, loss: Any, closure: Closure | None) -> bool:
        """The innermost ``Update.apply``."""
        phases, counts, shortcuts = self.__phases or self, self.__counting[1], self.__shortcuts
        if self.log:
            self.__log()
        if not (shortcuts and shortcuts.update and shortcuts.update()):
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
        return True

    # The phases, which a subclass can override.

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
            norms.clip_norm(self.__in_model_order(), self.clip_norm)
        if self.clip_value is not None:
            norms.clip_values(parameters_of(self.optimizers), self.clip_value)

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
                after_update(scheduler, Optimize.scheduler_steps(self) + 1)

    def zero_grad(self) -> None:  # type: ignore[override]
        """Clear the gradients."""
        for optimizer in self.optimizers:
            torch_private.zero_grad(optimizer)

    # The other ways to an update.

    def update(self, loss: Tensor) -> None:
        """Learn from a loss that a step has computed itself. The step holds this ``Optimize`` as an attribute."""
        if self.closure:
            raise PipeError(refusals.no_closure_in_update(self.optimizer))
        device = loss.device.type if isinstance(loss, Tensor) else "cpu"
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):  # type: ignore[attr-defined]
            with torch.autocast(device, enabled=False):
                self.update(loss)
            torch.clear_autocast_cache()  # It holds casts of the weights from before the update.
            return
        update = self.__update or self.__new_update()
        if update.skips is not None and update.skips(None):
            self.__learn(update, None)
        else:
            self.__learn(update, *self.__loss_in(loss))

    def finish(self) -> None:
        """Apply a window that is not yet full."""
        accumulator = self.__accumulator
        if accumulator.window.turns:
            update = self.__update or self.__new_update()
            whole = accumulator.flush(parameters_of(self.optimizers), self.accumulate, update.backward)
            if whole is not None:
                self.__end_window(update, whole)
        accumulator.window.unit = None

    @override
    def skip_batch(self) -> None:
        if self.__accumulator.last_turn != running.run.loop.batches_begun:
            self.__learn(self.__update or self.__new_update(), None)

    def __with_closure(self, update: Update, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Evaluate once, and let the optimizer evaluate again as often as it likes."""
        parameters = parameters_of(self.optimizers)

        def evaluate() -> tuple[Any, Any]:
            self.__take_gradients()
            output = self.body(*args, **kwargs)
            with torch.enable_grad():  # An optimizer may call its closure under no_grad.
                loss, count, backward = self.__loss_in(output)
                whole, taken = self.__accumulator.add(loss, count, parameters, 1, backward or update.backward)
            return whole, detach(output) if taken else NOTHING

        first, output = evaluate()
        if first is None:
            return output
        output = lasting(output)
        closure = closure_for(self.optimizer, parameters, first, lambda: evaluate()[0], self.clip)
        return output if self.__end_window(update, first, closure) else NOTHING

    # Their helpers.

    def __loss_in(self, output: Any) -> tuple[Tensor | None, LossCount | None, Backward | None]:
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

    def __set_aside(self, owners: Sequence[Callable[[], Gradients]]) -> Gradients:
        """What the step has gathered for other optimizers. If it has reached these parameters too, it was for them."""
        return [] if gradients_of(parameters_of(self.optimizers)) else take_from_others(owners, self.__take_gradients)

    def __give_back(self, owners: Sequence[Callable[[], Gradients]], theirs: Gradients) -> None:
        take_from_others(owners, self.__take_gradients)  # This loss may have reached their parameters.
        for parameter, gradient in theirs:
            parameter.grad = gradient

    def __exchanges_by_itself(self) -> bool:
        return all(map(opacus.exchanges_gradients, self.optimizers))

    def __in_model_order(self) -> list[Tensor]:
        return (self.__in_order or parameters_of)(self.optimizers)

    def __log(self) -> None:
        if running.run.root is None:
            return
        logged = running.run.records.logged  # Not context.log: an idle rank takes part in the update too.
        if "lr" in self.log:
            rates = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
            for number, rate in enumerate(rates):
                name = join(self.__name, f"lr/{number}" if number else "lr")
                if rate is not None:
                    logged[name] = rate.clone() if isinstance(rate, Tensor) else float(rate)
        if "grad_norm" in self.log:
            logged[join(self.__name, "grad_norm")] = norms.gradient_norm(self.__in_model_order())

    def __find_counts(self) -> list[OptimizerProgress]:
        """Those of each optimizer in the running loop."""
        progress, counts = self.__counting
        if progress is not running.run.loop.progress:
            several = len(self.optimizers)
            counts = [counts_of(self.context.progress, self.__name, number, several) for number in range(several)]
            self.__counting = self.context.progress, counts
        return counts

    # Before and after the batches.

    @override
    def check_left(self, pieces: Sequence[Piece]) -> None:
        super().check_left(pieces)
        refusals.require_training_step(pieces, self)

    @override
    def use_scaler(self, options: Mapping[str, Any]) -> None:
        if self.closure:
            raise PipeError(refusals.no_closure_with_scaler(self.optimizer))
        self.__scaling.options = self.__scaling.options or dict(options)

    def setup(self) -> None:
        """Check the optimizer against the pipe, and build the schedulers that need the length of the run."""
        run, scope = running.run, scope_of(self)
        self.__name = name_in_loop(scope)
        self.__counting = None, []
        self.__cleanup = ExitStack()
        self.__orphans = refusals.check_in_pipe(self.optimizers)
        if self.accumulate > 1:
            refusals.refuse_to_accumulate_flat_shards(self)
        if scope.loop and scope.loop.trains:
            self.__find_counts()
        for optimizer in self.optimizers:
            refusals.follow_parameters(optimizer)
        prepare_schedulers(self.schedulers, scope.around, self.accumulate, self.__cleanup)
        if "lr" in self.log:
            refusals.explain_missing_rates(self.optimizers)
        run.gradient_owners.setdefault(scope.loop, []).append(self.__take_gradients)
        self.__cleanup.enter_context(own_backward.observed())
        self.__in_order = ModelOrder(lambda: refusals.modules_of_stage(self))
        if run.mesh.data.size > 1 and not self.__exchanges_by_itself():
            self.__accumulator.sync = GradientSync(run.mesh, run.holders)
        self.__accumulator.has_shards = run.holders.has_shards
        if run.profiler:
            timed = {name: run.timed(getattr(self, name), join(*scope.path), label) for name, label in _PHASES.items()}
            self.__phases = SimpleNamespace(**timed)
            if not (self.closure or self.__accumulator.sync) and refusals.is_small(self.optimizers):
                run.profiler.small_stages.append(run.loop.stage)
        self.__update = self.__update or self.__new_update()

    def __new_update(self) -> Update:
        """Only a run keeps one: it refers to this piece, and so would keep a dropped model's memory."""
        innermost = Update((self.__phases or self).backward, self.__clip_step_schedule)
        return self.__scaling.wrap(innermost, lambda: self.optimizers)

    def wrap_update(self, wrap: Callable[[Update], Update]) -> None:
        """For the rest of this run.

        :meta private:
        """
        self.__update = wrap(self.__update or self.__new_update())

    def use_shortcuts(self, shortcuts: Shortcuts) -> None:
        """For the rest of this run.

        :meta private:
        """
        self.__shortcuts = shortcuts

    def has_own_phase(self, name: str) -> bool:
        """Whether the user has replaced that method.

        :meta private:
        """
        return getattr(type(self), name) is not getattr(Optimize, name) or name in vars(self)

    @override
    def before_batches(self) -> None:
        for optimizer in filter(is_second_order, self.optimizers):
            refusals.allow_second_order(optimizer, self.accumulate, self.__scaling.options is not None)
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

    # Saved state.

    def get_extra_state(self) -> Any:
        """The unfinished window and the gradient scaler."""
        parameters = parameters_of(self.optimizers)
        if self.__resting is not None:
            training, values = self.__resting.optimizers, self.__resting.values
        else:
            training = [optimizer for optimizer in self.optimizers if optimizer in running.run.training_optimizers]
            values = [parameter.detach() for parameter in parameters_of(training)]
        return OptimizeState(
            window=self.__accumulator.window.save(parameters)._asdict(),
            scaler=self.__scaling.save(),
            orphans={index: parameters[index].detach() for index in self.__orphans},
            training=([self.optimizers.index(optimizer) for optimizer in training], values),
        )._asdict()

    def set_extra_state(self, state: Any) -> None:
        # A subclass may have added entries of its own.
        saved = OptimizeState(*(state[name] for name in OptimizeState._fields))
        parameters = parameters_of(self.optimizers)
        self.__accumulator.window.load(WindowState(**saved.window), parameters)
        self.__scaling.load(saved.scaler)
        with torch.no_grad():
            for index, value in saved.orphans.items():
                local(parameters[index]).copy_(local(value))
        training, values = saved.training
        self.__resting = TrainingWeights([self.optimizers[number] for number in training], values) if training else None

    @override
    def resume_settings(self) -> Mapping[str, Any]:
        return {"accumulate": self.accumulate, "clip_norm": self.clip_norm, "clip_value": self.clip_value}

    def accepts(self, saved: SavedPiece) -> Collection[str]:
        """Another ``accumulate``, if with the new batch size each update still has the same samples.

        :meta private:
        """
        if saved.batch_sizes is None:
            return ()
        old, new = saved.batch_sizes
        has_same_samples = saved.settings["accumulate"] * old == self.accumulate * new
        ends_with_a_batch = _window_in(saved.state).turns * old % new == 0
        return {"accumulate"} if has_same_samples and ends_with_a_batch else ()

    def adapt(self, saved: SavedPiece) -> None:
        """:meta private:"""
        window = _window_in(saved.state)
        if not saved.gradients_fit:
            window = Window().save([])
        elif saved.batch_sizes is not None:
            window = window.rebatched(*saved.batch_sizes)
        orphans = {} if saved.has_other_modules else saved.state["orphans"]
        self.set_extra_state({**saved.state, "window": window._asdict(), "orphans": orphans})

    def has_open_window(self, state: Any) -> bool:
        """:meta private:"""
        return bool(_window_in(state).turns)

    # What it tells other pieces.

    @override
    def trained_parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizers)

    @property
    def syncs_every_turn(self) -> bool:
        return self.accumulate == 1 and not self.__exchanges_by_itself()

    def stepped_schedulers(self) -> Sequence[Any]:
        """:meta private:"""
        return self.schedulers

    def scheduler_steps(self) -> int:
        """:meta private:"""
        return self.__find_counts()[0].scheduler.total.completed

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


def _window_in(state: Any) -> WindowState:
    return WindowState(**state["window"])


def _listed(names: Iterable[str]) -> str:
    text = ", ".join(names)
    return f"[{text}]" if "," in text else text
