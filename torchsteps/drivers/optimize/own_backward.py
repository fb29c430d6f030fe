"""A step that calls ``backward()`` itself."""

import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...engine.context.context import running
from ...results.values import loss_of
from ...support import torch_private, torch_private_ranks
from ...support.errors import PipeError
from ...support.patching import StandIn, standing_in
from .gradients import gradients_of


def observed() -> AbstractContextManager[None]:
    """Inside, the running loop learns of each graph that a step's backward pass has freed, and of nested passes."""
    return standing_in([_stand_in()])


@functools.cache
def _stand_in() -> StandIn:
    original = torch.autograd.backward

    def backward(
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: Any = None,
        create_graph: bool = False,
        *args: Any,
        **more: Any,
    ) -> None:
        loop = running.run.loop
        loop.nests_backward |= torch_private_ranks.is_in_backward()
        original(tensors, grad_tensors, retain_graph, create_graph, *args, **more)
        counts = loop.counts
        if counts.follows and not (retain_graph or create_graph):
            roots = tensors if isinstance(tensors, (tuple, list)) else [tensors]
            for root in roots:
                if isinstance(root, Tensor) and root.numel() == 1 and root.grad_fn is not None:
                    counts.freed.append(root.grad_fn)
                    counts.is_used = True

    return StandIn(torch.autograd, "backward", original, backward)


def has_reached(parameters: list[Tensor]) -> bool:
    """Whether a backward pass has left its gradients. A frozen stage of a pipeline expects none."""
    if gradients_of(parameters):
        return True
    return running.run.mesh.has_parts and not any(parameter.requires_grad for parameter in parameters)


def finished_loss(output: Any, parameters: list[Tensor]) -> Tensor | None:
    """The output's loss if the step has made its whole backward pass, so that the loss is only to be reported."""
    loss = loss_of(output)
    if isinstance(loss, float):
        return torch.tensor(loss, dtype=torch.float64, device="cpu") if has_reached(parameters) else None
    if not isinstance(loss, Tensor) or loss.numel() != 1 or (loss.requires_grad and not _is_freed(loss)):
        return None
    if has_reached(parameters):
        return loss.detach().reshape(())
    if loss.requires_grad:
        raise PipeError(
            "The step has called backward() on the loss that it returns, and those gradients have been cleared since, "
            "by zero_grad() or by the update of another optimizer. Compute the loss again, or call "
            "backward(retain_graph=True). For one loss and several optimizers, write Optimize([first, second])."
        )
    return None


def _is_freed(loss: Tensor) -> bool:
    """Whether all its terms have been through a backward pass, alone or as terms of another loss."""
    freed, nodes = set(), list(running.run.loop.counts.freed)
    if not nodes:
        return False
    while nodes:
        node = nodes.pop()
        if node not in freed and node.next_functions:
            freed.add(node)
            nodes += [term for term, _ in node.next_functions if term is not None and torch_private.gives_scalar(term)]
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is None or not node.next_functions:  # A parameter is reached.
            return False
        if node not in freed and node not in seen:
            seen.add(node)
            nodes += [term for term, _ in node.next_functions if term is not None]
    return True


def mean_weight(weight: Any, factor: Any) -> float:
    """That of the ranks' batches, whose gradients a sharded model has averaged after multiplying each by its factor."""
    weights, factors = zip(*running.context.gather((float(weight), factor)), strict=True)
    mean = sum(weights) / len(weights)
    if not all(math.isclose(own, mean * used, rel_tol=1e-6) for own, used in zip(weights, factors, strict=True)):
        raise PipeError(
            "The step calls backward() on a sharded model, which averages over the ranks at once, before it is known "
            "that their batches count differently. Return the sum of all terms; or tell Iteration how much a batch "
            "counts, as in weight=lambda batch: (batch[1] >= 0).sum()."
        )
    return float(mean)
