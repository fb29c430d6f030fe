"""Putting objects back, in place, as they were."""

import collections
import functools
import math
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..integrations import pandas_tables
from ..support import randomness
from ..support.errors import warn
from ..support.tensors import copy_into, hooks_on, is_array, is_dense, is_sharded, local
from . import walk
from .marks import mark

Undo: TypeAlias = Callable[[], Any]

_SPARE_BYTES = 2**28  # for copies of the tensors and arrays that no module or optimizer holds, which may be data


@contextmanager
def undone(root: Any, who: str, *, values: bool = True) -> Iterator[None]:
    """Whatever happens inside to the random generators, and to all that ``root`` leads to, is undone afterwards.

    What is too large to copy is only watched, and if it has changed, a warning names ``who`` as the cause. Without
    ``values``, the contents of tensors and arrays are neither copied nor watched.
    """
    found = list(walk.reachable(root))
    if hooks := [hook for item in found if isinstance(item.thing, nn.Parameter) for hook in hooks_on(item.thing)]:
        found = list(walk.reachable([root, hooks]))
    copied, watched = _sort_arrays(found) if values else ([], [])
    with ExitStack() as stack:
        stack.enter_context(randomness.preserved())
        for item in watched:
            stack.callback(_watch(item, who))
        for array in copied:
            stack.callback(_values(array))
        for undo in [undo for item in found for undo in _structure(item)]:
            stack.callback(undo)
        for item in found:
            if isinstance(item.thing, DataLoader):
                vars(item.thing).update(dict.fromkeys(walk.running_workers(item.thing)))  # They have a random state.
        yield


def _structure(found: walk.Found) -> Iterator[Undo]:
    thing = found.thing
    if randomness.is_generator(thing):
        yield functools.partial(randomness.set_state, thing, randomness.get_state(thing))
    elif isinstance(thing, Tensor):
        if type(thing) is not Tensor or thing.requires_grad:
            yield _tensor(thing)
    elif isinstance(thing, types.FunctionType):
        yield functools.partial(thing.__globals__.update, walk.globals_of(thing))
        yield _container(vars(thing))
    elif isinstance(thing, types.CellType):
        if thing != types.CellType():
            yield functools.partial(setattr, thing, "cell_contents", thing.cell_contents)
    elif isinstance(thing, (dict, list, set, collections.deque)):
        yield _container(thing)
        if hasattr(thing, "__dict__") and type(thing) is not collections.OrderedDict:
            yield _attributes(thing)
    elif found.entered and not isinstance(thing, walk.WRAPPERS):
        yield _class_attributes(thing) if isinstance(thing, type) else _attributes(thing)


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
    kind, own = type(thing), getattr(thing, "__dict__", {})
    slots, undo_vars = {k: v for k, v in walk.attributes(thing).items() if k not in own}, _container(own)

    def undo() -> None:
        if type(thing) is not kind:  # A lazy module has become a real one.
            thing.__class__ = kind
        undo_vars()
        for name, value in slots.items():
            if getattr(thing, name, None) is not value:
                object.__setattr__(thing, name, value)

    return undo


def _class_attributes(kind: type) -> Undo:
    before = dict(vars(kind))

    def undo() -> None:
        for name in [name for name in {**before, **vars(kind)} if not name.startswith("__")]:
            if name not in before:
                delattr(kind, name)
            elif vars(kind).get(name, kind) is not before[name]:
                setattr(kind, name, before[name])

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


def _sort_arrays(found: list[walk.Found]) -> tuple[list[Any], list[walk.Found]]:
    """What to copy: all weights and optimizer state, and as many other arrays as there is room for. And the rest."""
    needed: set[int] = set()
    for thing in (item.thing for item in found):
        if isinstance(thing, nn.Module):
            needed.update(map(id, (*vars(thing).values(), *thing.parameters(False), *thing.buffers(False))))
        elif isinstance(thing, Optimizer):
            needed.update(id(item.thing) for item in walk.reachable([thing.state, thing.param_groups], long=math.inf))
    room, copied, watched = _SPARE_BYTES, [], [item for item in found if item.is_plain_data]
    for item in sorted((item for item in found if _has_values(item.thing)), key=lambda item: _size(item.thing)):
        if id(item.thing) not in needed:
            room -= _size(item.thing)
        if room >= 0 or id(item.thing) in needed:
            copied.append(item.thing)
        else:
            watched.append(item)
    return copied, watched


def _watch(found: walk.Found, who: str) -> Undo:
    def compare() -> None:
        if mark(found.thing) != before:
            warn(
                f"{who} has changed something in {found.where()}, which is too large to put back. Build it again "
                "before the real run, or have your code change a copy."
            )

    before = mark(found.thing)
    return compare


def _has_values(thing: Any) -> bool:
    if isinstance(thing, Tensor):
        return is_dense(thing)
    return pandas_tables.is_table(thing) or (is_array(thing) and thing.flags.writeable)


def _size(thing: Any) -> int:
    return int(
        sum(column.nbytes for column in pandas_tables.columns_of(thing))
        if pandas_tables.is_table(thing)
        else thing.nbytes
    )


def _values(thing: Any) -> Undo:
    if isinstance(thing, Tensor):
        return _tensor_values(thing)
    kept = thing.copy()
    if is_array(thing):
        return functools.partial(thing.__setitem__, ..., kept)
    addresses = pandas_tables.addresses(thing)

    def undo() -> None:
        in_place = [
            bool(old) and old == now for old, now in zip(addresses, pandas_tables.addresses(thing), strict=False)
        ]
        if not thing.equals(kept):
            pandas_tables.fill(thing, kept, in_place)

    return undo


def _tensor_values(tensor: Tensor) -> Undo:
    data = local(tensor.data)
    kept = data.to("cpu", copy=True)
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    def undo() -> None:
        if not is_sharded(tensor) and (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) != layout:
            tensor.data = data  # It was resized in place, or given other data.
        if not torch.equal(data.cpu(), kept):
            with torch.inference_mode(data.is_inference()):
                copy_into(data, kept)

    return undo
