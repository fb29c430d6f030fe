"""Putting objects back, in place, as they were."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..base import randomness
from ..base.tensors import is_sharded, local
from . import references

Undo: TypeAlias = Callable[[], Any]

_SPARE_BYTES = 2**28  # for copies of the tensors and arrays that no module or optimizer holds, which may be data


@contextmanager
def undone(root: Any) -> Iterator[None]:
    """Whatever happens inside to the random generators, and to all that ``root`` leads to, is undone afterwards."""
    things = list(references.reachable([root]))
    with ExitStack() as stack:
        stack.enter_context(randomness.preserved())
        for undo in [*_values(things), *(undo for thing in things for undo in _structure(thing))]:
            stack.callback(undo)
        for thing in things:
            if isinstance(thing, DataLoader):
                vars(thing)["_iterator"] = None  # Persistent workers have a random state of their own.
        yield


def _structure(thing: Any) -> Iterator[Undo]:
    if randomness.is_generator(thing):
        yield functools.partial(randomness.set_state, thing, randomness.get_state(thing))
    elif isinstance(thing, Tensor):
        if type(thing) is not Tensor or thing.requires_grad:
            yield _tensor(thing)
    elif isinstance(thing, types.FunctionType):
        yield functools.partial(thing.__globals__.update, references.globals_of(thing))
    elif isinstance(thing, types.CellType):
        if thing != types.CellType():
            yield functools.partial(setattr, thing, "cell_contents", thing.cell_contents)
    elif isinstance(thing, references.CONTAINERS):
        yield _container(thing)
    elif references.is_open(thing):
        yield _attributes(thing)


def _container(container: Any) -> Undo:
    def contents() -> list[Any]:
        return [*container, *container.values()] if isinstance(container, dict) else list(container)

    before = contents()

    def undo() -> None:
        if list(map(id, contents())) != list(map(id, before)):
            container.clear()
            if isinstance(container, dict):
                for key, item in zip(before, before[len(before) // 2 :], strict=False):
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(before)

    return undo


def _attributes(thing: Any) -> Undo:
    kind, slots, undo_vars = type(thing), references.slots_of(thing), _container(getattr(thing, "__dict__", {}))

    def undo() -> None:
        if type(thing) is not kind:  # A lazy module has become a real one.
            thing.__class__ = kind
        undo_vars()
        for name, value in slots.items():
            if getattr(thing, name, None) is not value:
                object.__setattr__(thing, name, value)

    return undo


def _tensor(tensor: Tensor) -> Undo:
    """A parameter may be moved, frozen, or given its shape, and it gets gradients."""
    if not tensor.is_leaf:
        return lambda: None
    kind, data, trainable, gradient = type(tensor), tensor.data, tensor.requires_grad, tensor.grad
    kept = None if gradient is None else gradient.clone()

    def undo() -> None:
        tensor.grad = None
        if not is_sharded(tensor) and not tensor.is_inference():
            tensor.data = data
        if tensor.requires_grad != trainable:
            tensor.requires_grad = trainable
        if gradient is not None and kept is not None:
            tensor.grad = gradient.detach().copy_(kept)
        tensor.__class__ = kind

    return undo if not nn.parameter.is_lazy(tensor) else functools.partial(_make_lazy, tensor, kind, data)


def _make_lazy(tensor: Tensor, kind: type, data: Tensor) -> None:
    tensor.grad = None
    tensor.data, tensor.__class__ = data, kind


def _values(things: list[Any]) -> Iterator[Undo]:
    """Copies, on the host, of all weights and optimizer state, and of as many other arrays as there is room for."""
    needed: set[int] = set()
    for thing in things:
        if isinstance(thing, nn.Module):
            needed.update(map(id, (*vars(thing).values(), *thing._parameters.values(), *thing._buffers.values())))
        elif isinstance(thing, Optimizer):
            needed.update(map(id, references.reachable([thing.state, thing.param_groups])))
    room = _SPARE_BYTES
    for array in sorted(filter(_has_values, things), key=lambda array: array.nbytes):
        if id(array) not in needed:
            room -= array.nbytes
        if room >= 0 or id(array) in needed:
            yield _tensor_values(array) if isinstance(array, Tensor) else _array_values(array)


def _has_values(thing: Any) -> bool:
    if isinstance(thing, Tensor):
        return not (nn.parameter.is_lazy(thing) or thing.is_meta or thing.is_nested) and thing.layout is torch.strided
    return type(thing).__name__ == "ndarray" and thing.flags.writeable


def _tensor_values(tensor: Tensor) -> Undo:
    data = local(tensor.data)
    kept = data.to("cpu", copy=True)

    def undo() -> None:
        expanded = any(size > 1 and not stride for size, stride in zip(data.shape, data.stride(), strict=True))
        if not expanded and not torch.equal(data.cpu(), kept):
            with torch.inference_mode(data.is_inference()):
                data.copy_(kept)

    return undo


def _array_values(array: Any) -> Undo:
    return functools.partial(array.__setitem__, ..., array.copy())
