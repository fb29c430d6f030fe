"""Steps: subclass one, and write ``forward`` to turn a module and a batch into an output."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from .engine.context.place import Level, Scope
from .engine.pieces.piece import Piece
from .engine.pieces.slot import ClassOnly, PieceKind, label_of, role, slot_of
from .engine.running.wiring import WiresItself, Wiring
from .engine.wire import Wire
from .results.values import NOTHING
from .support import torch_private
from .support.argument_checks import check_device, check_flag, signature_of
from .support.errors import PipeError
from .support.tensors import describe

__all__ = ["Eval", "Step", "Train"]

_is_grad_enabled, _set_grad_enabled = torch.is_grad_enabled, torch_private.set_grad_enabled


@role(kind=PieceKind.STEP)
class Step(Piece, WiresItself):
    """Runs ``forward`` with gradients on or off, and puts the caller's mode back.

    An iteration calls ``forward(module, batch)``. If ``forward`` needs more arguments than two, the batch is
    spread over them. Called on its own, a step passes on whatever it is given.

    Args:
        criterion: Kept as ``self.criterion``.
        gradient: Whether ``forward`` records gradients.
        device: Where the module, the criterion and each batch go. The default is where the module is.

    >>> class Saliency(ts.steps.Step):
    ...     def forward(self, module, images):
    ...         images = images.clone().requires_grad_()
    ...         return torch.autograd.grad(module(images).sum(), images)[0]
    >>> with torch.no_grad():
    ...     Saliency(None, gradient=True)(model, torch.ones(2, 4)).shape
    torch.Size([2, 4])
    """

    placement: ClassVar[Any] = ClassOnly("shared")

    def __init__(self, criterion: Any, gradient: bool, device: torch.device | str | int | None = None) -> None:
        super().__init__()
        if inspect.isclass(criterion) and issubclass(criterion, nn.Module):
            raise PipeError(f"The criterion is the class {criterion.__name__}. Write {criterion.__name__}().")
        self.criterion: Any = criterion
        self.gradient = check_flag("gradient", gradient)
        slot_of(self).device = None if device is None else check_device("device", device)

    @property
    def device(self) -> torch.device:
        """The device of the loop that is running; outside a run, the one that was given, else the CPU."""
        context, asked = self.context, slot_of(self).device
        return asked if asked is not None and context.root is None else context.device

    @device.setter
    def device(self, device: torch.device | str | int | None) -> None:
        slot_of(self).device = None if device is None else check_device("device", device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.__require_forward()
        with torch.set_grad_enabled(self.gradient):
            return super().__call__(*args, **kwargs)

    def __require_forward(self) -> None:
        if type(self).forward is nn.Module.forward and "forward" not in vars(self):
            raise PipeError(
                f"{label_of(self)} is a step with no forward method. Subclass it, and write "
                "`def forward(self, module, batch)` to return the loss, or a tuple that starts with it."
            )

    def wire_into(self, wiring: Wiring, scope: Scope) -> Wire:
        self.__require_forward()
        wiring.place(self, scope)
        forward = self.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            before = _is_grad_enabled()
            if before is not self.gradient:
                _set_grad_enabled(self.gradient)
            try:
                if len(args) == 2 and not kwargs:  # Python makes such a call much more quickly.
                    return forward(args[0], args[1])
                return forward(*args, **kwargs)
            finally:
                if _is_grad_enabled() is not before:
                    _set_grad_enabled(before)

        wire = wiring.direct(self, scope, call if type(self).__call__ is Step.__call__ else self)
        wire.detached = not self.gradient
        if scope.level is Level.STEP:
            wire = self.__fitted(wire)
            if wiring.run and wiring.run.mesh.world.size > 1:
                wire = self.__on_ranks(wire, scope.loop)
        return wire

    def __on_ranks(self, inner: Wire, loop: Any) -> Wire:
        def call(module: Any, batch: Any) -> Any:
            if batch is NOTHING:  # This rank is idle.
                return batch
            output = inner.call(module, batch)
            return output if loop.share_output is None else loop.share_output(self, output)

        return Wire(self, call, detached=inner.detached)

    def __fitted(self, wire: Wire) -> Wire:
        """Fit ``(module, batch)`` to the signature of ``forward``."""
        signature = signature_of(self.forward)
        try:
            signature.bind(None, None)
            return wire
        except TypeError:
            names = [p.name for p in signature.parameters.values()]

        def spread(module: Any, batch: Any) -> Any:
            if len(names) >= 2:
                if isinstance(batch, (tuple, list)):
                    return wire.call(module, *batch)
                if isinstance(batch, Mapping):
                    return wire.call(module, **batch)
            elif batch is None or module is None:
                return wire.call(module if batch is None else batch) if names else wire.call()
            raise PipeError(
                f"{label_of(self)}.forward takes ({', '.join(names)}), but an iteration has a module and a batch for "
                f"it, and the batch is {describe(batch)}. Write `def forward(self, module, batch)`."
            )

        return Wire(self, spread, detached=wire.detached)


class Train(Step):
    """A step that records gradients.

    >>> class Learn(ts.steps.Train):
    ...     def forward(self, module, batch):
    ...         inputs, labels = batch
    ...         return self.criterion(module(inputs), labels)
    >>> Learn(criterion)(model, next(iter(loader))).requires_grad
    True
    """

    def __init__(self, criterion: Any = None, device: torch.device | str | int | None = None) -> None:
        super().__init__(criterion, True, device)


class Eval(Step):
    """A step that records no gradients. An iteration over it puts the module in eval mode.

    >>> class Predict(ts.steps.Eval):
    ...     def forward(self, module, batch):
    ...         return module(batch[0]).argmax(dim=1)
    >>> (Predict() | ts.Iteration(model, loader) | ts.Collect())().shape
    torch.Size([32])
    """

    def __init__(self, criterion: Any = None, device: torch.device | str | int | None = None) -> None:
        super().__init__(criterion, False, device)
