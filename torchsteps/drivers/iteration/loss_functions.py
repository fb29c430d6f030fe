"""Seeing the calls of torch's loss functions, and what each divides by.

The functions of ``torch.nn.functional`` look their kernels up at each call. So a wrapper in a kernel's place sees
the call however the script has imported the function, and costs the step's other operations nothing.
"""

import functools
import math
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...engine.context.context import running
from ...support import torch_private
from ...support.argument_checks import signature_of
from ...support.loss_counts import EACH, SUMMED, LossCount, LossCounts
from ...support.patching import StandIn, standing_in
from ...support.tensors import is_sharded, local, whole

Divisor: TypeAlias = Callable[..., Any]  # takes the arguments of _targets, and gives what a mean divides by
_NONE, _MEAN, _SUM = ("none", 0), ("mean", 1), ("sum", 2)  # as functions and as kernels take them
_WITHOUT_DIVISOR = dict.fromkeys(_SUM, SUMMED) | dict.fromkeys(_NONE, EACH)
_MOST_LISTED = 512  # So few targets are counted sooner in Python than by any kernel.


def _entries(inputs: Tensor, *_: Any) -> int:
    return inputs.numel()


def _rows(inputs: Tensor, *_: Any) -> int:
    return math.prod(inputs.shape[:-1])


def _sequences(inputs: Tensor, *_: Any) -> int:
    return math.prod(inputs.shape[1:-1])


def _targets(inputs: Tensor, targets: Tensor, weights: Tensor | None, ignored: int | None, may_read: bool) -> Any:
    """The targets that are not ignored, each by the weight of its class."""
    ignored = -100 if ignored is None else ignored
    if targets.is_floating_point():  # probabilities, whose mean takes no account of weights
        return math.prod(inputs.shape[:1] + inputs.shape[2:]) if inputs.ndim > 1 else 1
    if weights is None and may_read and targets.is_cpu and targets.ndim == 1 and targets.numel() <= _MOST_LISTED:
        labels = targets.tolist()
        return len(labels) - labels.count(ignored)
    targets = targets.long()
    counted = targets != ignored
    if weights is None:
        return counted.sum()
    weights = weights.detach().to(torch.promote_types(weights.dtype, torch.float32))
    return (weights[targets * counted] * counted).sum()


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


@contextmanager
def observed(compiles: bool) -> Iterator[None]:
    """Inside, each loss that is computed for a batch is noted in the ``counts`` of the running loop.

    ``compiles`` says that code is going to be compiled, though the script may not have asked for any so far.
    """
    functions = [getattr(nn.functional, kind) for kind, kernel, _ in _LOSSES if kernel]
    is_compiled = compiles or torch_private.has_compiled()
    with torch_private.compiler_looking_into(functions) if is_compiled else nullcontext(), standing_in(_stand_ins()):
        yield


@functools.cache
def _stand_ins() -> list[StandIn]:
    if hasattr(os, "register_at_fork"):  # A loader's worker has no turns, at whose end its losses would be let go.
        os.register_at_fork(after_in_child=lambda: setattr(running.run.loop.counts, "is_on", False))
    stand_ins = []
    for kind, kernel, divisor_of in _LOSSES:
        if kernel is not None:
            owner = torch_private.home_of_kernel(kernel)
            original = getattr(owner, kernel)
            wrapper = _wrapped(original, torch_private.arguments_of(kernel), kind, divisor_of)
            torch_private.script_as_kernel(wrapper, kernel)
            stand_ins.append(StandIn(owner, kernel, original, wrapper))
        elif function := getattr(nn.functional, kind, None):  # One may be newer than this release of torch.
            wrapper = _wrapped(function, tuple(signature_of(function).parameters), kind, divisor_of)
            stand_ins.append(StandIn(nn.functional, kind, function, wrapper))
    return stand_ins


def _wrapped(original: Any, names: tuple[str, ...], kind: str, divisor_of: Divisor) -> Any:
    """``names`` are those of the original's arguments."""
    is_compiling = torch.compiler.is_dynamo_compiling
    wanted = (names[0], "target", "weight", "ignore_index", "reduction")
    places = _places(names, wanted)
    pick, last = operator.itemgetter(*places), max(places)

    def loss_function(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        counts = running.run.loop.counts
        if not counts.is_on or (type(result) is not Tensor and not is_sharded(result)):
            return result
        if len(args) > last and not is_compiling():
            inputs, targets, weights, ignored, reduction = pick(args)
        else:
            inputs, targets, weights, ignored, reduction = _by_name(names, wanted, args, kwargs)
        if inputs is None or torch_private.is_transformed():
            return result
        if type(result) is not Tensor:
            arguments = _plain_arguments(divisor_of, inputs, targets, weights, ignored)
            _note_unfollowed(counts, local(result), kind, divisor_of, reduction, arguments)
        elif is_compiling():
            _note_unfollowed(counts, result, kind, divisor_of, reduction, (inputs, targets, weights, ignored))
        elif reduction in _MEAN:
            divisor = divisor_of(inputs, targets, weights, ignored, not counts.is_traced)
            source = targets if divisor_of is _targets and not targets.is_floating_point() else None
            counts.note(result, LossCount(kind, divisor if type(divisor) is int else counts.number(divisor), source))
        elif reduction in _WITHOUT_DIVISOR:
            counts.note(result, _WITHOUT_DIVISOR[reduction])
        return result

    loss_function.__name__ = original.__name__
    return loss_function


def _plain_arguments(divisor_of: Divisor, inputs: Any, targets: Any, weights: Any, ignored: Any) -> Any:
    """Those DTensors whose values the divisor needs are gathered."""
    return inputs, whole(targets) if divisor_of is _targets else targets, whole(weights), ignored


def _places(names: tuple[str, ...], wanted: tuple[str, ...]) -> list[int]:
    """A loss that lacks one of these arguments has no use for it, so any value does."""
    return [names.index(name) if name in names else 0 for name in wanted]


def _by_name(names: tuple[str, ...], wanted: tuple[str, ...], args: Any, kwargs: Any) -> list[Any]:
    given = {"reduction": "mean", **dict(zip(names, args, strict=False)), **kwargs}
    return [given.get(name) for name in wanted]


def _note_unfollowed(
    counts: LossCounts, result: Tensor, kind: str, divisor_of: Divisor, reduction: Any, arguments: tuple[Any, ...]
) -> None:
    """For a loss of compiled code, or one that is a DTensor."""
    # In a region that it traces apart, the compiler allows no effect on the outside.
    if reduction in _NONE or (torch.compiler.is_dynamo_compiling() and torch_private.is_compiling_a_region()):
        return
    if reduction in _SUM:
        entry = result.detach(), SUMMED.kind, 1
    else:
        entry = result.detach(), kind, divisor_of(*arguments, False)
    counts.compiled = entry if counts.compiled is None else False
    counts.is_used = True
