"""Averaging gradients over the ranks."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..engine.context.context import running
from ..ranks.group import Ranks
from ..support.devices import widest_float
from ..support.errors import PipeError
from ..support.modules import parameters_of
from ..support.tensors import is_sharded

_ONE_BUCKET = 2**20  # DDP sends this many bytes in one message, so there is nothing to overlap.


class Outcome(NamedTuple):
    """What all ranks together put into an update."""

    surplus: Any  # how far their mean weight lies above the expected one
    counted: bool  # some rank had a batch with weight
    skipped: bool  # some rank skipped its batch
    loss: Any  # the mean of their weighted loss sums


class _Shell(nn.Module):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.tensors = parameters  # Bare tensors cannot be registered.

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return ((str(index), tensor) for index, tensor in enumerate(self.tensors))

    def forward(self) -> None:
        return None


class GradientSync:
    """DDP around the parameters of one ``Optimize``, and not around a module's ``forward``.

    DDP hooks the parameters, so it sees their gradients by whichever method or attribute a step reached them, and
    still overlaps the exchange with the backward pass. A second, trivial backward pass then supplies zeros for
    the parameters that this rank did not reach, and one extra "gradient", the note: the loss, weights, flags and votes.

    A small model on the CPU needs no DDP: its gradients and the note are one message. Reading the note from a device
    would wait for the backward pass, so there the hosts exchange what they need among themselves, during that pass.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._parameters: list[Tensor] = []
        self._reached: set[int] = set()
        self._hooks, self._is_armed = ExitStack(), False
        self._ddp: Any = None
        self._note: Tensor | None = None
        self._facts: list[float] = []
        self._surplus: Tensor | None = None
        self._sent: Any = None  # the facts on their way between the hosts

    def close(self) -> None:
        self._hooks.close()
        self._ddp = self._note = self._sent = None
        self._is_armed = False

    def arm(self, parameters: list[Tensor], surplus: float | Tensor, counted: bool, skipped: bool) -> None:
        """Call this before the last backward pass of an update, with this rank's part of the :class:`Outcome`."""
        wanted = [parameter for parameter in parameters if parameter.requires_grad and not is_sharded(parameter)]
        is_same = len(wanted) == len(self._parameters) and all(map(operator.is_, wanted, self._parameters))
        if self._note is None or not is_same:
            self._build(wanted, parameters[0].device)
        # A surplus that lies on the device travels with the gradients, and the hosts only learn that it does.
        self._surplus = surplus if isinstance(surplus, Tensor) and not parameters[0].is_cpu else None
        self._facts = [float(surplus) if self._surplus is None else 0, counted, skipped]
        if not parameters[0].is_cpu:
            self._sent = self._start_mean([self._surplus is not None, *self._facts, *running.run.stops.vote()])
        if self._ddp is not None:
            self._reached, self._is_armed = set(), True
            with torch.enable_grad():
                self._ddp()

    def complete(self, loss: Any) -> Outcome:
        """Call this after that backward pass, or in place of it."""
        assert self._note is not None
        stops, used = running.run.stops, [parameter.grad is not None for parameter in self._parameters]
        if self._note.is_cpu:
            note = torch.tensor([float(loss), *self._facts, *stops.vote(), *used], dtype=self._note.dtype, device="cpu")
            loss, *numbers = (self._through_ddp(note) if self._ddp else self._in_one_message(note)).tolist()
        else:
            any_used = self._start_mean(used)
            note = torch.zeros_like(self._note)
            note[0].fill_(loss)
            note[1].fill_(0 if self._surplus is None else self._surplus)
            note = self._through_ddp(note)
            is_on_device, *numbers = self._sent() + (used if all(used) else any_used())
            loss = note[0]
            if is_on_device:
                numbers[0] = note[1].to(widest_float(note.device)) + numbers[0]
        surplus, any_counted, any_skipped, requests, elapsed, *were_used = numbers
        stops.count_votes(requests, elapsed * self._ranks.size)
        for parameter, was_used in zip(self._parameters, were_used, strict=True):
            if not was_used:  # As in one process, the optimizer passes over it.
                parameter.grad = None
        return Outcome(surplus, any_counted > 0, any_skipped > 0, loss)

    def _start_mean(self, numbers: Sequence[float]) -> Callable[[], list[float]]:
        assert self._note is not None
        values = torch.tensor(numbers, dtype=self._note.dtype, device="cpu").div_(self._ranks.size)
        work = self._ranks.start_sum(values)

        def result() -> list[float]:
            work.wait()
            return values.tolist()

        return result

    def _through_ddp(self, note: Tensor) -> Tensor:
        assert self._note is not None
        self._is_armed = False
        unreached = [parameter for parameter in self._parameters if id(parameter) not in self._reached]
        torch.autograd.backward([*unreached, self._note], [*map(torch.zeros_like, unreached), note])
        mean, self._note.grad = self._note.grad, None
        assert mean is not None
        return mean

    def _in_one_message(self, note: Tensor) -> Tensor:
        gradients = []
        for parameter in self._parameters:
            if (gradient := parameter.grad) is None:
                gradient = parameter.grad = torch.zeros_like(parameter)
            gradients.append(_dense(gradient).detach())
        flat = torch.cat([*(gradient.reshape(-1) for gradient in gradients), note]).mul_(1 / self._ranks.size)
        *parts, note = self._ranks.sum(flat).split_with_sizes(
            [*(gradient.numel() for gradient in gradients), len(note)]
        )
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))
        return note

    def _build(self, parameters: list[Tensor], device: torch.device) -> None:
        self.close()
        self._parameters = parameters
        wide = torch.float64 if any(parameter.dtype is torch.float64 for parameter in parameters) else torch.float32
        self._note = nn.Parameter(torch.zeros(6 + len(parameters), dtype=wide, device=device))
        everything = [self._note, *parameters]
        is_alike = all(parameter.is_cpu and parameter.dtype is wide for parameter in everything)
        if is_alike and sum(parameter.nbytes for parameter in parameters) <= _ONE_BUCKET:
            return
        group = self._ranks.group
        self._ddp = DistributedDataParallel(_Shell(everything), process_group=group, init_sync=False)
        # DDP lays its buckets out in the order of the first backward pass, and the layout decides the order of the
        # additions. A pass of our own makes it the same after a resume.
        kept = [parameter.grad for parameter in everything]
        with torch.enable_grad():
            self._ddp()
        for parameter in reversed(everything):
            parameter.grad = None
            torch.autograd.backward(parameter, torch.zeros_like(parameter))
        for parameter, gradient in zip(everything, kept, strict=True):
            parameter.grad = gradient
        for parameter in parameters:
            self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._reach))  # type: ignore[no-untyped-call]

    def _reach(self, parameter: Tensor) -> None:
        if self._is_armed and id(parameter) in self._reached:
            raise PipeError(
                "A parameter has got its gradient twice in one backward pass, after it was sent to the other ranks. "
                "That happens to a shared layer under activation checkpointing: pass use_reentrant=False."
            )
        self._reached.add(id(parameter))
        if parameter.grad is not None:
            _dense(parameter.grad)


def _dense(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        raise PipeError("Sparse gradients cannot be exchanged between ranks. Build the Embedding with sparse=False.")
    return gradient


def average_before_step(optimizer: Any) -> None:
    """Average, by weight, the gradients of an optimizer that a user's piece steps by itself."""
    context = running.context
    parameters = [p for p in parameters_of([optimizer]) if p.requires_grad and not is_sharded(p)]
    weights, have = zip(*context.gather((context.weight, [p.grad is not None for p in parameters])), strict=True)
    total = sum(weights)
    used = list(itertools.compress(parameters, map(any, zip(*have, strict=True))))
    if not (total and used):
        return
    gradients = [p.grad if p.grad is not None and context.weight else torch.zeros_like(p) for p in used]
    flat = torch.cat([gradient.reshape(-1) for gradient in gradients]) * (context.weight / total)
    dist.all_reduce(flat, group=running.run.ranks.group)
    for parameter, part in zip(used, flat.split([p.numel() for p in used]), strict=True):  # type: ignore[no-untyped-call]
        parameter.grad = part.view(parameter.shape).to(parameter.dtype)
