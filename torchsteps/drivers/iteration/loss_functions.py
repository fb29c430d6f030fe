"""Seeing the calls of torch's loss functions, and what each divides by.

The functions of ``torch.nn.functional`` look their kernels up at each call. So a wrapper in a kernel's place sees
the call however the script has imported the function, and costs the step's other operations nothing.
"""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...base import torch_private
from ...base.errors import signature_of
from ...base.losses.counts import SUMMED, LossCount
from ...base.patching import StandIn, standing_in
from ...core.context.context import running

# From a call's first argument, all its arguments by name, and whether values may be read, to its mean's divisor.
Divisor: TypeAlias = Callable[[Tensor, dict[str, Any], bool], int | Tensor]
_MEAN, _SUM = ("mean", 1), ("sum", 2)  # as functions and as kernels take them
_MOST_LISTED = 512  # So few targets are counted sooner in Python than by any kernel.


def _entries(inputs: Tensor, given: dict[str, Any], may_read: bool) -> int:
    return inputs.numel()


def _rows(inputs: Tensor, given: dict[str, Any], may_read: bool) -> int:
    return math.prod(inputs.shape[:-1])


def _sequences(inputs: Tensor, given: dict[str, Any], may_read: bool) -> int:
    return math.prod(inputs.shape[1:-1])


def _targets(inputs: Tensor, given: dict[str, Any], may_read: bool) -> int | Tensor:
    """The targets that are not ignored, each by the weight of its class."""
    targets, weights, ignored = given["target"], given.get("weight"), given.get("ignore_index")
    if targets.is_floating_point():  # probabilities, whose mean takes no account of weights
        return math.prod(inputs.shape[:1] + inputs.shape[2:]) if inputs.ndim > 1 else 1
    ignored = -100 if ignored is None else ignored
    if weights is None and may_read and targets.is_cpu and targets.ndim == 1 and targets.numel() <= _MOST_LISTED:
        labels = targets.tolist()
        return len(labels) - labels.count(ignored)
    targets = targets.long()
    counted = targets != ignored
    if weights is None:
        return counted.sum()  # type: ignore[no-any-return]
    weights = weights.detach().to(torch.promote_types(weights.dtype, torch.float32))
    return (weights[targets * counted] * counted).sum()  # type: ignore[no-any-return]


# Each loss function, its kernel if it has one, and what its mean divides by.
_LOSSES: list[tuple[str, str | None, Divisor]] = [
    ("binary_cross_entropy", "binary_cross_entropy", _entries),
    ("binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits", _entries),
    ("cosine_embedding_loss", "cosine_embedding_loss", _rows),
    ("cross_entropy", "cross_entropy_loss", _targets),
    ("ctc_loss", "ctc_loss", _sequences),
    ("gaussian_nll_loss", None, _entries),
    ("hinge_embedding_loss", "hinge_embedding_loss", _entries),
    ("huber_loss", "huber_loss", _entries),
    ("kl_div", "kl_div", _entries),
    ("l1_loss", "l1_loss", _entries),
    ("linear_cross_entropy", None, _targets),
    ("margin_ranking_loss", "margin_ranking_loss", _entries),
    ("mse_loss", "mse_loss", _entries),
    ("multi_margin_loss", "multi_margin_loss", _rows),
    ("multilabel_margin_loss", "multilabel_margin_loss", _rows),
    ("multilabel_soft_margin_loss", None, _rows),
    ("nll_loss", "nll_loss_nd", _targets),
    ("poisson_nll_loss", "poisson_nll_loss", _entries),
    ("smooth_l1_loss", "smooth_l1_loss", _entries),
    ("soft_margin_loss", "soft_margin_loss", _entries),
    ("triplet_margin_loss", "triplet_margin_loss", _rows),
    ("triplet_margin_with_distance_loss", None, _rows),
]


def observed(has_compiled_code: bool) -> AbstractContextManager[None]:
    """Inside, each loss that is computed for a batch is noted in the ``counts`` of the running loop."""
    always, for_the_compiler = _stand_ins()
    if not has_compiled_code:
        return standing_in(always)
    torch_private.let_compiler_list_functions()
    return standing_in(always + for_the_compiler)


@functools.cache
def _stand_ins() -> tuple[list[StandIn], list[StandIn]]:
    """The compiler does not look into torch's functions, so for it the function itself is wrapped."""
    always, for_the_compiler = [], []
    for kind, kernel, divisor_of in _LOSSES:
        function = getattr(nn.functional, kind, None)
        if function is None:  # It is newer than this release of torch.
            continue
        owner = torch_private.home_of_kernel(kernel) if kernel else None
        names = tuple(signature_of(function).parameters)
        wrapper = _wrapped(function, names, kind, divisor_of, only_compiled=owner is not None)
        (always if owner is None else for_the_compiler).append(StandIn(nn.functional, kind, function, wrapper))
        if owner is not None and kernel is not None:
            original = getattr(owner, kernel)
            wrapper = _wrapped(original, torch_private.arguments_of(kernel), kind, divisor_of, only_compiled=False)
            torch_private.script_as_kernel(wrapper, kernel)
            always.append(StandIn(owner, kernel, original, wrapper))
    return always, for_the_compiler


def _wrapped(original: Any, names: tuple[str, ...], kind: str, divisor_of: Divisor, only_compiled: bool) -> Any:
    is_compiling, is_transformed = torch.compiler.is_dynamo_compiling, torch_private.is_transformed

    def loss_function(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        counts = running.run.loop.counts
        if not counts.is_on or type(result) is not Tensor or is_transformed():
            return result
        given = dict(zip(names, args), **kwargs)  # noqa: B905 - arguments may be left out
        reduction, inputs = given.get("reduction", "mean"), given.get(names[0])
        if inputs is None or result.ndim or (reduction not in _MEAN and reduction not in _SUM):
            return result
        if is_compiling():
            if not torch_private.is_compiling_a_region():  # There, the compiler allows no effect on the outside.
                entry = (SUMMED.kind, 1) if reduction in _SUM else (kind, divisor_of(inputs, given, False))
                counts.compiled = (result.detach(), *entry) if counts.compiled is None else False
                counts.is_used = True
        elif not only_compiled:
            if reduction in _SUM:
                counts.note(result, SUMMED)
                return result
            divisor = divisor_of(inputs, given, not counts.is_traced)
            source = given["target"] if divisor_of is _targets and not given["target"].is_floating_point() else None
            counts.note(result, LossCount(kind, divisor if type(divisor) is int else counts.number(divisor), source))
        return result

    loss_function.__name__ = original.__name__
    return loss_function
