"""Tensors and arrays that share their memory with a larger one, and must do so again after a resume."""

import bisect
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..support.tensors import is_array, is_dense


class _Span(NamedTuple):
    device: str
    start: int
    end: int
    has_gaps: bool


def _span(thing: Any) -> _Span | None:
    if type(thing) in (Tensor, nn.Parameter) and is_dense(thing) and not (thing.is_conj() or thing.is_neg()):
        device, start, item = str(thing.device), thing.data_ptr(), thing.element_size()
    elif is_array(thing) and not thing.dtype.hasobject and thing.flags.writeable:
        device, start, item = "cpu", thing.__array_interface__["data"][0], thing.itemsize
    else:
        return None
    reaches = [(size - 1) * stride for size, stride in zip(thing.shape, byte_strides(thing), strict=True)]
    low, high = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches) + item
    return _Span(device, start + low, start + high, high - low != thing.nbytes) if thing.nbytes and start else None


def byte_strides(thing: Any) -> list[int]:
    return (
        [stride * thing.element_size() for stride in thing.stride()] if isinstance(thing, Tensor) else [*thing.strides]
    )


def layout(thing: Any) -> list[Any]:
    return [str(thing.dtype), list(thing.shape), byte_strides(thing)]


def among(made: list[Any], given: Iterable[Any]) -> Iterator[tuple[Any, Any, int]]:
    """Each of those ``made`` that lies inside another thing, that thing, and how many bytes from its start."""
    spans = [(span, thing) for thing in (*given, *made) if (span := _span(thing))]
    bases: list[tuple[_Span, Any]] = []  # Of equal ones, the first stays, so the script's are preferred.
    for span, thing in sorted(spans, key=lambda pair: (pair[0].device, pair[0].start, -pair[0].end)):
        is_inside = bases and bases[-1][0].device == span.device and span.end <= bases[-1][0].end
        if not (is_inside or span.has_gaps or min(byte_strides(thing), default=0) < 0):
            bases.append((span, thing))
    starts, own = [span[:2] for span, _ in bases], set(map(id, made))
    for span, thing in spans:
        if id(thing) in own and (place := bisect.bisect_right(starts, span[:2])):
            around, base = bases[place - 1]
            if base is not thing and around.device == span.device and span.end <= around.end:
                first = thing.data_ptr() if isinstance(thing, Tensor) else thing.__array_interface__["data"][0]
                yield thing, base, first - around.start


def inside(base: Any, copy: Any, offset: int, strides: list[int], has_graph: bool) -> Any:
    """A view of ``base`` in place of ``copy``; or the copy, if they are on different devices now."""
    if isinstance(base, Tensor):
        flat = base.as_strided([base.numel()], [1]) if has_graph else base.detach().as_strided([base.numel()], [1])
    else:
        flat = torch.from_numpy(base.ravel("K").view("uint8"))
    if flat.device != (copy.device if isinstance(copy, Tensor) else torch.device("cpu")):
        return copy
    if not isinstance(copy, Tensor):
        return sys.modules["numpy"].ndarray(copy.shape, copy.dtype, flat.view(torch.uint8).numpy(), offset, strides)
    size = copy.element_size()
    if flat.dtype != copy.dtype:
        flat = flat.view(torch.uint8)[: flat.nbytes // size * size].view(copy.dtype)
    view = flat[offset // size :].as_strided(copy.shape, [stride // size for stride in strides])
    if isinstance(copy, nn.Parameter):
        return nn.Parameter(view, copy.requires_grad)
    return view.requires_grad_() if copy.requires_grad else view
