"""Work on the tensors inside batches and outputs, whatever holds them."""

import copy
import dataclasses
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..integrations.tensordict import is_tensordict

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def rebuild(original: Any, items: Any) -> Any:
    """A container of the type of ``original`` that holds ``items`` (a list, or a dict for named items)."""
    if isinstance(original, tuple) and hasattr(original, "_fields"):
        return type(original)(*items)
    if isinstance(original, (tuple, list)):
        return type(original)(items)
    if isinstance(original, Mapping) and not isinstance(original, MutableMapping):
        return type(original)(items)  # type: ignore[call-arg]
    # A copy keeps what the constructor would lose, such as a BatchEncoding's encodings.
    result = copy.copy(original)
    for key, item in items.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def named_items(value: Any) -> Mapping[Any, Any] | None:
    """The items of a mapping or the fields of a dataclass."""
    if isinstance(value, Mapping):
        return value if type(value) is dict or not is_tensordict(value) else dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to tensors and unknown objects. A container in which nothing changed is not copied."""
    if isinstance(value, Tensor):
        return function(value)
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([function(item) if type(item) is Tensor else map_leaves(function, item) for item in value])
    if kind in _ATOMS:
        return value
    if kind is PackedSequence:
        return function(value)
    if isinstance(value, (tuple, list)):
        return _map_subclass(function, value)
    items = named_items(value)
    if items is None:
        return function(value)
    named = {key: map_leaves(function, item) for key, item in items.items()}
    return value if all(named[key] is item for key, item in items.items()) else rebuild(value, named)


def _map_subclass(function: Callable[[Any], Any], sequence: Sequence[Any]) -> Any:
    mapped = [map_leaves(function, item) for item in sequence]
    is_same = all(new is old for new, old in zip(mapped, sequence, strict=True))
    return sequence if is_same else rebuild(sequence, mapped)


def _detach_leaf(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    if isinstance(value, PackedSequence):
        return value._replace(data=value.data.detach())
    if isinstance(value, (nn.Module, type)) or not hasattr(value, "__dict__"):
        return value
    attached = {key: item.detach() for key, item in vars(value).items() if isinstance(item, Tensor) and item.grad_fn}
    return rebuild(value, attached) if attached else value


def detach(value: Any) -> Any:
    """``value`` without its autograd graph."""
    if type(value) is tuple:  # The usual output, in few calls.
        items = []
        for item in value:
            items.append((item.detach() if item.requires_grad else item) if type(item) is Tensor else detach(item))
        return tuple(items)
    if type(value) in _ATOMS:
        return value
    if type(value) is Tensor:
        return value.detach() if value.requires_grad else value
    return map_leaves(_detach_leaf, value)


def going_on(iterator: Iterator[Any]) -> Iterator[Any]:
    """For ``islice`` and the like, which call ``iter`` on it. One of the user's may take that to begin anew."""
    is_builtin = isinstance(getattr(type(iterator), "__iter__", None), types.WrapperDescriptorType)
    return iterator if is_builtin else map(next, itertools.repeat(iterator))


def after_the_first(items: Iterator[Any], action: Callable[[], None]) -> Iterator[Any]:
    """``items``. The action comes between reading the first and giving it."""
    items = going_on(items)

    def first() -> Iterator[Any]:
        found = list(itertools.islice(items, 1))
        action()
        while found:
            yield found.pop()

    return itertools.chain(first(), items)
