"""Averaging the gradients of an ``Optimize`` over the data group."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...engine.context.context import running
from ...ranks.holders import Holders
from ...ranks.mesh import Mesh
from ...support.devices import widest_float
from ...support.errors import PipeError
from ...support.tensors import device_of
from .buckets import Buckets
from .routes import Routes

_ONE_BUCKET = 2**20  # DDP sends this many bytes in one message, so there is nothing to overlap.
_FACTS = 6  # the numbers of a note before its flags: the loss, three of the Outcome and two votes


class Outcome(NamedTuple):
    """What all ranks together put into an update, or one of them."""

    surplus: Any  # how far their mean weight lies above the expected one
    counted: bool  # some rank had a batch with weight
    skipped: bool  # some rank skipped its batch
    loss: Any  # the mean of their weighted loss sums


class GradientSync:
    """The plain gradients go through a DDP of ours, with one extra "gradient", the note: the loss, weights, flags and
    votes. The others take their ``Routes``.

    A small model on the CPU needs no DDP: its gradients and the note are one message. Reading the note from a device
    would wait for the backward pass, so there the hosts exchange what they need among themselves, during that pass.
    So they do with the whole note, if no gradient goes with it, as under FSDP.

    The exchange overlaps with the backward pass once one has been seen, and while none has called ``backward()`` again.
    Such a call may reach a parameter twice, and DDP sends the first gradient that it sees.
    """

    def __init__(self, mesh: Mesh, holders: Holders) -> None:
        self._ranks = mesh.data
        self._carries_votes = mesh.data is mesh.world
        self._holders = holders
        self.routes = Routes(holders)
        self._parameters: list[Tensor] = []  # the trainable ones
        self._is_sorted = False
        self._buckets: Buckets | None = None
        self._note: Tensor | None = None
        self._loss: Any = None
        self._facts: list[float] = []
        self._surplus: Tensor | None = None
        self._sent: Any = None  # the facts on their way between the hosts
        self._has_seen_backward = self._makes_backward = False

    def close(self) -> None:
        self.routes.close()
        self._drop_buckets()
        self._sent = None

    def _drop_buckets(self) -> None:
        if self._buckets is not None:
            self._buckets.close()
        self._buckets = self._note = None

    def arm(self, parameters: list[Tensor], loss: Tensor | None, own: Outcome) -> None:
        """Call this before the last backward pass of an update, which is that of ``loss``, with this rank's part."""
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._device = device_of(parameters[0])
        self._is_sorted = self._note is not None and self.routes.fits(self._parameters)
        if not self._is_sorted:
            self._drop_buckets()
        self._take_in(own)
        self._makes_backward = loss is not None
        may_overlap = self._is_sorted and self._has_seen_backward and not running.run.loop.nests_backward
        if loss is not None and may_overlap:
            for buckets in filter(None, (*self.routes.buckets, self._buckets)):
                buckets.arm(loss)

    def _take_in(self, own: Outcome) -> None:
        """What need not wait for the gradients is sent at once."""
        self._loss = own.loss
        # A surplus that lies on the device travels with the gradients, and the hosts only learn that it does.
        is_cpu = self._device.type == "cpu"
        self._surplus = own.surplus if isinstance(own.surplus, Tensor) and not is_cpu else None
        self._facts = [float(own.surplus) if self._surplus is None else 0, own.counted, own.skipped]
        if not is_cpu:
            self._sent = self._start_mean([self._surplus is not None, *self._facts, *running.run.stops.vote()])
        elif self._is_sorted and not (self.routes.plain or self.routes.wrapped):
            self._sent = self._ranks.start_sum(self._note_on_host([]).mul_(1 / self._ranks.size))
        else:
            self._sent = None

    def complete(self) -> Outcome:
        """Call this after that backward pass, or in place of it."""
        self._has_seen_backward |= self._makes_backward
        if not self._is_sorted:
            self._build()
        routes, stops = self.routes, running.run.stops
        flagged = routes.plain + routes.wrapped
        used = [parameter.grad is not None for parameter in flagged]
        if routes.buckets:
            routes.finish_wrapped()
        loss, numbers = self._on_host(used) if self._device.type == "cpu" else self._on_device(used)
        surplus, any_counted, any_skipped, requests, elapsed, *were_used = numbers
        if self._carries_votes:
            stops.count_votes(requests, elapsed * self._ranks.size)
        for parameter, was_used in zip(flagged, were_used, strict=True):
            if not was_used:  # As in one process, the optimizer passes over it.
                parameter.grad = None
        routes.finish_others()
        return Outcome(surplus, any_counted > 0, any_skipped > 0, loss)

    def _note_on_host(self, used: list[bool]) -> Tensor:
        assert self._note is not None
        numbers = [float(self._loss), *self._facts, *running.run.stops.vote(), *used]
        return torch.tensor(numbers, dtype=self._note.dtype, device="cpu")

    def _on_host(self, used: list[bool]) -> tuple[Any, list[Any]]:
        if self._sent is not None:
            mean = self._sent()
        elif self._buckets is not None:
            mean = self._through_ddp(self._note_on_host(used))
        else:
            mean = self._in_one_message(self._note_on_host(used))
        loss, *numbers = mean.tolist()
        return loss, numbers

    def _on_device(self, used: list[bool]) -> tuple[Any, list[Any]]:
        assert self._note is not None
        any_used = self._start_mean(used)
        note = torch.zeros_like(self._note)
        note[0].fill_(self._loss)
        note[1].fill_(0 if self._surplus is None else self._surplus)
        note = self._through_ddp(note)
        is_on_device, *numbers = self._sent() + (used if all(used) else any_used())
        if is_on_device:
            numbers[0] = note[1].to(widest_float(note.device)) + numbers[0]
        return note[0], numbers

    def _start_mean(self, numbers: Sequence[float]) -> Callable[[], list[float]]:
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu").div_(self._ranks.size)
        finish = self._ranks.start_sum(values)
        return lambda: finish().tolist()

    def _through_ddp(self, note: Tensor) -> Tensor:
        assert self._note is not None and self._buckets is not None
        self._buckets.finish({id(self._note): note})
        mean, self._note.grad = self._note.grad, None
        assert mean is not None
        return mean

    def _in_one_message(self, note: Tensor) -> Tensor:
        gradients = []
        for parameter in self.routes.plain:
            if (gradient := parameter.grad) is None:
                gradient = parameter.grad = torch.zeros_like(parameter)
            elif gradient.is_sparse:
                raise _has_become_sparse()
            gradients.append(gradient.detach())
        flat = torch.cat([*(gradient.reshape(-1) for gradient in gradients), note]).mul_(1 / self._ranks.size)
        mean = self._ranks.start_sum(flat)()
        *parts, note = mean.split_with_sizes([*(gradient.numel() for gradient in gradients), len(note)])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))
        return note

    def _build(self) -> None:
        """After a backward pass, which shows the sparse gradients that no layer has told of."""
        self.routes.sort(self._parameters)
        plain = self.routes.plain
        are_sparse = self._ranks.gather([x.grad is not None and x.grad.is_sparse for x in plain])
        self._holders.sparse.update(id(x) for x, *on_ranks in zip(plain, *are_sparse, strict=True) if any(on_ranks))
        self.routes.sort(self._parameters)
        plain = self.routes.plain
        wide = (
            torch.float64 if any(parameter.dtype is torch.float64 for parameter in self._parameters) else torch.float32
        )
        size = _FACTS + len(plain) + len(self.routes.wrapped)
        self._note = nn.Parameter(torch.zeros(size, dtype=wide, device=self._device))
        everything = [self._note, *plain]
        is_alike = all(parameter.is_cpu and parameter.dtype is wide for parameter in everything)
        if not is_alike or sum(parameter.nbytes for parameter in plain) > _ONE_BUCKET:
            self._buckets = Buckets.around(everything, self._ranks)


def _has_become_sparse() -> PipeError:
    return PipeError(
        "A parameter has got a sparse gradient, and had none in the first update. Keep it in an nn.Embedding or an "
        "nn.EmbeddingBag with sparse=True, so that the ranks know of that."
    )
