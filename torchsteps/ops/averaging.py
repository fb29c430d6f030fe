"""Moving one model's weights and buffers towards another's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..support import torch_private
from ..support.errors import PipeError
from ..support.tensors import local

_COARSE = (torch.float16, torch.bfloat16)


class Averager:
    """In 16 bits a small share of a new weight is rounded away, so those averages are kept in float32 as well.

    Attributes:
        precise: Those, by the number of the tensor.
    """

    def __init__(self, precise: dict[int, Tensor] | None = None) -> None:
        self.precise = precise or {}
        self._versions: dict[int, int] = {}

    @torch.no_grad()
    def update(self, average: nn.Module, model: nn.Module, decay: float | None, buffers: bool) -> None:
        """With no decay, all is copied."""
        ours, theirs = list(average.parameters()), list(model.parameters())
        if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
            raise PipeError(
                f"The parameters of {type(model).__name__} are no longer those that EMA has copied. Make the EMA once "
                "the model is complete, and a new one after the model has grown."
            )
        pairs: list[tuple[Tensor, Tensor, bool]] = [(a, b, True) for a, b in zip(ours, theirs, strict=True)]
        pairs += [(a, b, buffers and not is_new) for a, b, is_new in _buffers(average, model)]
        groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
        coarse = []
        for number, (own, other, is_averaged) in enumerate(pairs):
            own, other = local(own), local(other)
            if not (is_averaged and decay is not None and (own.is_floating_point() or own.is_complex())):
                own.copy_(other)
                self.precise.pop(number, None)
                continue
            if own.dtype in _COARSE:
                coarse.append((number, own))
                own = self._precise(number, own)
            averages, values = groups.setdefault((own.device, own.dtype), ([], []))
            averages.append(own)
            values.append(other.to(own))
        for averages, values in groups.values():
            get_ema_multi_avg_fn(decay)(averages, values, None)  # type: ignore[no-untyped-call]
        for number, own in coarse:
            self._versions[number] = torch_private.version(own.copy_(self.precise[number]))

    def _precise(self, number: int, own: Tensor) -> Tensor:
        kept = self.precise.get(number)
        if kept is None or kept.shape != own.shape:
            self.precise[number] = own.float()
        elif self._versions.get(number) != torch_private.version(own) or kept.device != own.device:
            kept = kept.to(own.device)  # Weights have been loaded, which may or may not be these.
            self.precise[number] = torch.where(kept.to(own.dtype) == own, kept, own.float())
        return self.precise[number]


def _buffers(average: nn.Module, model: nn.Module) -> list[tuple[Tensor, Tensor, bool]]:
    """Give the average each buffer that the model has now, in its shape. Returns the pairs, and which are new."""
    pairs = {}
    parts = dict(average.named_modules())
    for path, source in model.named_modules():
        if path not in parts:
            continue
        for name, other in torch_private.buffers(source).items():
            own = torch_private.buffers(parts[path]).get(name)
            if own is None and other is None:
                continue
            is_new = own is None or other is None or (own.shape, own.dtype) != (other.shape, other.dtype)
            if is_new:
                own = _copy_buffer(source, parts[path], name)
            if own is not None and other is not None:
                pairs[id(own)] = own, other, is_new
    return list(pairs.values())


def _copy_buffer(source: nn.Module, target: nn.Module, name: str) -> Tensor | None:
    buffer = torch_private.buffers(source)[name]
    copied = None if buffer is None else buffer.detach().clone()
    vars(target).pop(name, None)
    target.register_buffer(name, copied, persistent=name not in torch_private.unsaved_buffers(source))
    # A cache often has its length beside it.
    vars(target).update({key: value for key, value in vars(source).items() if type(value) is int})
    return copied
