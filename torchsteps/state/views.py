"""Tensors and arrays that share their memory with a larger one, and must do so again after a resume."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..integrations import numpy_memory
from ..integrations.numpy import is_array
from ..support.tensors import is_dense


class Placement(NamedTuple):
    """Where a view is in the memory of its base."""

    layout: list[Any]  # of the base
    offset: int  # in bytes, like the strides
    strides: list[int]
    has_graph: bool


class _Span(NamedTuple):
    device: str
    start: int
    end: int
    has_gaps: bool


def _address(thing: Any) -> int:
    return thing.data_ptr() if isinstance(thing, Tensor) else numpy_memory.address(thing)


def _has_plain_memory(thing: Any) -> bool:
    if type(thing) in (Tensor, nn.Parameter):
        return is_dense(thing) and not thing.is_conj() and not thing.is_neg()
    return is_array(thing) and not thing.dtype.hasobject and thing.flags.writeable


def _spans(things: Iterable[Any]) -> Iterator[tuple[_Span, Any]]:
    for thing in things:
        if _has_plain_memory(thing) and thing.nbytes and (start := _address(thing)):
            reaches = [(size - 1) * stride for size, stride in zip(thing.shape, _strides(thing), strict=True)]
            low = sum(min(0, reach) for reach in reaches)
            high = sum(max(0, reach) for reach in reaches) + thing.itemsize
            device = str(thing.device) if isinstance(thing, Tensor) else "cpu"
            yield _Span(device, start + low, start + high, high - low != thing.nbytes), thing


def _strides(thing: Any) -> list[int]:
    if isinstance(thing, Tensor):
        return [stride * thing.itemsize for stride in thing.stride()]
    return list(thing.strides)


def _layout(thing: Any) -> list[Any]:
    return [str(thing.dtype), list(thing.shape), _strides(thing)]


def _bases(spans: list[tuple[_Span, Any]]) -> list[tuple[_Span, Any]]:
    """Those that lie in no other, by their place. Of equal ones the first stays."""
    bases: list[tuple[_Span, Any]] = []
    for span, thing in sorted(spans, key=lambda pair: (pair[0].device, pair[0].start, -pair[0].end)):
        is_inside = bases and bases[-1][0].device == span.device and span.end <= bases[-1][0].end
        if not (is_inside or span.has_gaps or min(_strides(thing), default=0) < 0):
            bases.append((span, thing))
    return bases


def among(made: list[Any], given: Iterable[Any]) -> Iterator[tuple[Any, Any, Placement]]:
    """Each of those ``made`` that lies inside another thing, that thing, and where."""
    own = list(_spans(made))
    bases = _bases([*_spans(given), *own])
    starts = [span[:2] for span, _ in bases]
    for span, thing in own:
        if place := bisect.bisect_right(starts, span[:2]):
            around, base = bases[place - 1]
            if base is not thing and around.device == span.device and span.end <= around.end:
                has_graph = getattr(thing, "grad_fn", None) is not None and getattr(base, "grad_fn", True) is None
                yield thing, base, Placement(_layout(base), _address(thing) - around.start, _strides(thing), has_graph)


def inside(base: Any, copy: Any, where: Placement) -> Any:
    """A view of ``base`` in place of ``copy``. If the script has made the base in another way, the copy counts."""
    if not (_has_plain_memory(base) and _has_plain_memory(copy)) or _layout(base) != where.layout:
        return copy
    if isinstance(base, Tensor):
        flat = (base if where.has_graph else base.detach()).as_strided([base.numel()], [1])
    else:
        flat = torch.from_numpy(base.ravel("K").view("uint8"))
    if isinstance(copy, Tensor):
        return _tensor_inside(flat, copy, where) if flat.device == copy.device else copy
    if not flat.is_cpu:
        return copy
    return numpy_memory.view(flat.view(torch.uint8).numpy(), copy, where.offset, where.strides)


def _tensor_inside(flat: Tensor, copy: Tensor, where: Placement) -> Tensor:
    size = copy.itemsize
    if flat.dtype != copy.dtype:
        flat = flat.view(torch.uint8)[: flat.nbytes // size * size].view(copy.dtype)
    view = flat[where.offset // size :].as_strided(copy.shape, [stride // size for stride in where.strides])
    if isinstance(copy, nn.Parameter):
        return nn.Parameter(view, copy.requires_grad)
    return view.requires_grad_() if copy.requires_grad else view
