"""Recipes for optimizers. A ``Trainer`` takes one, and builds the optimizer once the model is on its device."""

import inspect
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .drivers.search.ask_tell import Nevergrad
from .drivers.search.spsa import SPSA
from .support.argument_checks import as_builtin, check_count, check_options
from .support.devices import FUSED_DTYPES
from .support.errors import PipeError, refusing
from .support.modules import parameters_of
from .support.tensors import is_sharded

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "Descent", "GradientFree", "Torch"]

_FUSED_KINDS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)


class Descent:
    """The base class: write :meth:`get_optimizer`. A descent holds no state, so one serves many runs.

    >>> class SlowBiases(ts.descent.Descent):
    ...     def get_optimizer(self, params):
    ...         params = list(params)
    ...         weights, biases = [p for p in params if p.ndim > 1], [p for p in params if p.ndim <= 1]
    ...         return torch.optim.SGD([{"params": weights}, {"params": biases, "lr": 0.01}], lr=0.1)
    >>> len(SlowBiases().get_optimizer(model.parameters()).param_groups)
    2
    """

    def get_optimizer(self, params: Iterable[Any]) -> Optimizer:
        """A new optimizer for these parameters, or groups of them."""
        raise NotImplementedError(f"{type(self).__name__} must define get_optimizer(self, params).")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Torch(Descent):
    """Any optimizer class, with its arguments.

    torch's Adam, AdamW, SGD and Adagrad are fused where that is safe, unless ``fused`` or ``foreach`` is given.
    Fused updates are faster and repeatable, but differ from the others in their last bits.

    >>> ts.descent.Torch(torch.optim.RMSprop, lr=0.01).get_optimizer(model.parameters()).defaults["lr"]
    0.01
    """

    def __init__(self, optimizer: Any, /, **options: Any) -> None:
        if not callable(optimizer) or isinstance(optimizer, Optimizer):
            raise PipeError(f"Torch takes an optimizer's class, such as torch.optim.RMSprop, not {_name(optimizer)}.")
        self.optimizer, self.options = optimizer, check_options(optimizer, options, first=1)
        if isinstance(optimizer, type) and optimizer.__module__.startswith("torch.optim."):  # Others may need a model.
            with refusing(f"{self!r} cannot work", f"See the arguments of torch.optim.{optimizer.__name__}"):
                _try_out(optimizer, self.options)

    def get_optimizer(self, params: Iterable[Any]) -> Optimizer:
        """A new optimizer for these parameters, or groups of them."""
        if isinstance(params, (nn.Module, Tensor)):
            raise PipeError("get_optimizer takes several parameters. Write model.parameters(), or [tensor].")
        # An optimizer writes its settings into the groups that it is given.
        given = [dict(item) if isinstance(item, dict) else item for item in params]
        optimizer: Optimizer = self.optimizer(given, **self.options)
        if self.optimizer in _FUSED_KINDS and _can_fuse(optimizer):
            groups = [{**group, "fused": True} for group in optimizer.param_groups]
            optimizer = self.optimizer(groups, **{**self.options, "fused": True})
            if self.optimizer in (torch.optim.SGD, torch.optim.Adagrad):
                optimizer.register_step_pre_hook(_unfuse_if_needed)
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None and len(set(map(is_sharded, group["params"]))) > 1:
                group["foreach"] = False  # Those kernels refuse a list of plain tensors and DTensors.
        return optimizer

    def __repr__(self) -> str:
        return _call(self, [_name(self.optimizer)] if type(self) is Torch else [], self.options)


class _Named(Torch):
    _optimizer: ClassVar[type[Optimizer]]

    def __init__(self, lr: float | None = None, **options: Any) -> None:
        super().__init__(self._optimizer, **({} if lr is None else {"lr": lr}), **options)


class Adam(_Named):
    """``torch.optim.Adam``, with its arguments and defaults.

    >>> ts.descent.Adam(lr=0.01).get_optimizer(model.parameters()).defaults["fused"]
    True
    """

    _optimizer = torch.optim.Adam


class AdamW(_Named):
    """``torch.optim.AdamW``, with its arguments and defaults.

    >>> ts.descent.AdamW(3e-4, weight_decay=0.1)
    AdamW(lr=0.0003, weight_decay=0.1)
    """

    _optimizer = torch.optim.AdamW


class SGD(_Named):
    """``torch.optim.SGD``, with its arguments and defaults.

    >>> ts.descent.SGD(0.1, momentum=0.9)
    SGD(lr=0.1, momentum=0.9)
    """

    _optimizer = torch.optim.SGD


class LBFGS(_Named):
    """``torch.optim.LBFGS``, with its arguments and defaults. It is at its best with the whole data in one batch.

    >>> ts.descent.LBFGS(line_search_fn="strong_wolfe")
    LBFGS(line_search_fn='strong_wolfe')
    """

    _optimizer = torch.optim.LBFGS


class GradientFree(Descent):
    """Training by the loss alone.

    Args:
        name: ``"SPSA"`` for :class:`torchsteps.SPSA`, or an algorithm of :class:`torchsteps.Nevergrad`.
        **options: The further arguments of that class.

    >>> ts.descent.GradientFree("CMA", sigma=0.5)
    GradientFree('CMA', sigma=0.5)
    """

    def __init__(self, name: Any = "CMA", **options: Any) -> None:
        self.name = as_builtin(name)
        self.options = check_options(SPSA if self._is_spsa() else Nevergrad, options, first=1)
        if "algorithm" in options:
            raise PipeError('GradientFree takes the algorithm as its name: GradientFree("CMA").')
        self.get_optimizer([nn.Parameter(torch.zeros(1, device="cpu"))])  # What is wrong fails here.

    def get_optimizer(self, params: Iterable[Any]) -> Optimizer:
        """A new optimizer for ``ts.Search``."""
        return SPSA(params, **self.options) if self._is_spsa() else Nevergrad(params, self.name, **self.options)

    def _is_spsa(self) -> bool:
        return isinstance(self.name, str) and self.name == "SPSA"

    def __repr__(self) -> str:
        return _call(self, [repr(self.name)], self.options)


def _can_fuse(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        if group["fused"] is not None or group["foreach"] is not None or group["differentiable"]:
            return False
    devices = ("cpu",) if isinstance(optimizer, torch.optim.Adagrad) else FUSED_DTYPES
    return all(
        type(parameter) in (nn.Parameter, Tensor)
        and parameter.layout is torch.strided
        and parameter.device.type in devices
        and parameter.dtype in FUSED_DTYPES[parameter.device.type]
        and (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last))
        for parameter in parameters_of([optimizer])
    )


def _unfuse_if_needed(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Only the gradients show that one is sparse, or that a weight has none yet and so will lack its momentum."""
    for group in optimizer.param_groups:
        if not group["fused"]:
            continue
        updated = [parameter for parameter in group["params"] if parameter.grad is not None]
        uneven = group.get("momentum") and len({parameter in optimizer.state for parameter in updated}) > 1
        if uneven or any(parameter.grad.is_sparse for parameter in updated):
            group["fused"] = False


def _try_out(kind: Any, options: dict[str, Any]) -> None:
    """torch reads many of its options only in the first step."""
    weight = nn.Parameter(torch.ones(1, 1, device="cpu"))
    optimizer = kind([weight], **options)
    weight.grad = torch.ones_like(weight)
    check_count("history_size", options.get("history_size", 1))  # LBFGS would find out in its second iteration.
    needs_more = any(options.get(name) for name in ("capturable", "differentiable", "fused"))
    on_cpu = all(value.is_cpu for value in options.values() if isinstance(value, Tensor))
    if on_cpu and not needs_more and kind in (*_FUSED_KINDS, torch.optim.LBFGS):
        optimizer.param_groups[0]["max_iter"] = 1  # for LBFGS
        with torch.no_grad():
            inspect.unwrap(kind.step)(optimizer, lambda: 1.0)  # Without the wrapper, no hook hears of it.


def _name(value: Any) -> str:
    return str(getattr(value, "__name__", f"an object of type {type(value).__name__}"))


def _call(descent: Descent, first: list[str], options: dict[str, Any]) -> str:
    return f"{type(descent).__name__}({', '.join([*first, *(f'{k}={v!r}' for k, v in options.items())])})"
