"""Batches cut from tensors in memory."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ..integrations.tensordict import is_tensordict
from ..ranks.group import Ranks
from ..support.argument_checks import check_count, check_flag
from ..support.errors import PipeError
from ..support.tensors import describe
from ..support.transfers import upload


class Batches:
    """Batches of tensors that fit in memory, on any device, with no Python for each sample.

    It yields what a ``DataLoader`` with the same arguments would, and draws the same random numbers, so that
    swapping one for the other changes no result. The data is not copied; each batch is.

    Args:
        *tensors: Tensors of one length (a batch is a list), one tensor (a batch is a tensor), a dict of tensors
            (a batch is a dict), a ``TensorDict`` with a batch size (a batch is one too), or a ``TensorDataset``.
        batch_size: The samples in a batch.
        shuffle: Whether each pass takes a new order.
        drop_last: Whether a short last batch is left out.
        generator: Where the order comes from, in place of torch's global generator.

    >>> data = ts.Batches(torch.arange(5), torch.arange(5) * 10, batch_size=3)
    >>> [[tensor.tolist() for tensor in batch] for batch in data]
    [[[0, 1, 2], [0, 10, 20]], [[3, 4], [30, 40]]]
    """

    def __init__(
        self,
        *tensors: Tensor | Mapping[str, Tensor] | TensorDataset,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        self.batch_size = check_count("batch_size", batch_size)
        self.shuffle = check_flag("shuffle", shuffle)
        self.drop_last = check_flag("drop_last", drop_last)
        if not isinstance(generator, torch.Generator | None):
            raise PipeError(f"generator must be one such as torch.Generator().manual_seed(0), not {generator!r}.")
        self.generator = generator
        only = tensors[0] if len(tensors) == 1 else None
        self._names = list(only.keys()) if isinstance(only, Mapping) else None
        self._bare = isinstance(only, Tensor)
        self._whole: Any = only if _is_batched_tensordict(only) else None
        self._tensors = _tensors_in(tensors)
        lengths = [len(tensor) for tensor in self._tensors]
        if len(set(lengths)) > 1:
            raise PipeError(f"The tensors of Batches must have the same number of rows, but they have {lengths}.")
        self._samples = lengths[0]
        self._one_device = len({tensor.device for tensor in self._tensors}) == 1

    def __len__(self) -> int:
        return (self._samples + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Iterator[Any]:
        draw_seed(self.generator)  # A DataLoader draws one here for its workers.
        return map(self._take, self._rows())

    def __repr__(self) -> str:
        return f"Batches({self._samples} samples, batch_size={self.batch_size}, shuffle={self.shuffle})"

    def _order(self) -> Tensor:
        if not self.shuffle:
            return torch.arange(self._samples, device="cpu")
        generator = self.generator or torch.Generator().manual_seed(draw_seed(None))
        return torch.randperm(self._samples, generator=generator, device="cpu")

    def _rows(self, order: Tensor | None = None, start: int = 0) -> Iterator[Tensor]:
        """The rows of each batch from number ``start`` on. As in a DataLoader, the shuffle waits for the first."""
        order, size = self._order() if order is None else order, self.batch_size
        if self._one_device:
            order = upload(order, self._tensors[0].device)
        for first in range(start * size, len(self) * size, 256 * size):
            yield from order[first : min(first + 256 * size, len(self) * size)].split(size)
        if self.shuffle and self.generator is not None and start <= len(self):
            self._order()  # A sampler with a generator of its own shuffles once more as it runs out.

    def _take(self, rows: Tensor) -> Any:
        if self._whole is not None:
            return self._whole[rows]
        parts = [tensor.index_select(0, rows) if self._one_device else tensor[rows] for tensor in self._tensors]
        if self._names is not None:
            return dict(zip(self._names, parts, strict=True))
        return parts[0] if self._bare else parts


def _is_batched_tensordict(value: Any) -> bool:
    return is_tensordict(value) and bool(value.batch_size)


def _tensors_in(given: tuple[Any, ...]) -> list[Tensor]:
    only: Any = given[0] if len(given) == 1 else None
    if _is_batched_tensordict(only):
        tensors = [leaf for leaf in only.values(include_nested=True) if isinstance(leaf, Tensor)]
    elif isinstance(only, Mapping):
        tensors = list(only.values())
    elif isinstance(only, TensorDataset):
        if not is_plain_tensor_dataset(only):
            raise PipeError(
                f"{type(only).__name__} makes its samples itself, which Batches would skip. Use a DataLoader."
            )
        tensors = list(only.tensors)
    else:
        tensors = list(given)
    for tensor in tensors or [only]:
        if not isinstance(tensor, Tensor) or tensor.ndim == 0:
            raise PipeError(
                f"Batches takes tensors with one row for each sample, a dict of them or a TensorDataset, not "
                f"{describe(tensor)}. Convert arrays with torch.as_tensor, and give other datasets to a DataLoader."
            )
    return tensors


def sample_count(batches: Batches) -> int:
    return batches._samples


def tensors_of(batches: Batches) -> list[Tensor]:
    return batches._tensors


def share_of(batches: Batches, start: int, ranks: Ranks, deal: Callable[..., Iterator[Tensor]]) -> Iterator[Any]:
    """The batches from number ``start`` on that ``deal`` gives this rank. No other is cut from the tensors."""
    with ranks.in_unison():
        draw_seed(batches.generator)
        order = batches._order()
    return map(batches._take, deal(batches._rows(order, start), ranks, batches.drop_last))


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw a seed just as a DataLoader and its sampler do."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def is_plain_tensor_dataset(dataset: Any) -> bool:
    has_plain_items = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    return has_plain_items and not hasattr(dataset, "__getitems__")
