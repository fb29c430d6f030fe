"""Refusing ranks that have split their data in different ways, so that one trains on what another validates on."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from ...integrations import pandas_tables
from ...integrations.numpy import is_plain_array
from ...ranks.group import Ranks
from ...state import kinds
from ...support.errors import PipeError
from ...support.tensors import is_dense, spread
from .. import contents, fingerprints, inspection
from ..batches import Batches, is_plain_tensor_dataset, tensors_of
from ..rewinder import Rewinder
from . import probes

_COLUMNS, _MOST_SHOWN = 64, 4096
_MOST_BY_CHANCE = 0.25  # Different samples may have the same values.


def require_apart(stages: tuple[str, str], training: Rewinder, validation: Rewinder, ranks: Ranks) -> None:
    """All ranks must call this. A rank whose own two sets overlap is taken to mean it."""
    held = [contents.contents_of(x.parts_with_samples()) for x in (training, validation)]
    if all(own == held for own in ranks.gather(held)):
        return
    (trained_on, train_base), (shown, base) = _identities(training), _identities(validation)
    bases = ranks.gather((train_base, base))
    if not train_base or not base or train_base[0] != base[0] or any(own != bases[0] for own in bases):
        return
    of_all = ranks.gather(spread(shown, _MOST_SHOWN))
    shares = ranks.gather([float(torch.isin(own, trained_on).float().mean().nan_to_num()) for own in of_all])
    by_chance = 0 if base[0] else _MOST_BY_CHANCE
    for trainer, row in enumerate(shares):
        for rank, share in enumerate(row):
            if share > by_chance and shares[rank][rank] <= share * by_chance:
                raise PipeError(
                    f"The ranks have split their data in different ways: {share:.0%} of the samples of stage "
                    f"{stages[1]!r} on rank {rank} are in stage {stages[0]!r} on rank {trainer}, so the run would "
                    "validate on what it trains on. Give every rank the same split: call ts.seed(0) before it is "
                    "made, or pass generator=torch.Generator().manual_seed(0) to random_split."
                )


def _identities(rewinder: Rewinder) -> tuple[Tensor, tuple[int, int] | None]:
    """A number for each sample, and the length and a fingerprint of the dataset that those are indices in.

    The length is 0 if the numbers follow from the samples' values.
    """
    data = rewinder.loaders[0] if len(rewinder.loaders) == 1 else rewinder.data
    rows: Any = None
    while isinstance(data, (DataLoader, Subset)):
        indices = contents.chosen_indices(data.sampler) if isinstance(data, DataLoader) else None
        rows = _within(contents.chosen_indices(data) if indices is None else indices, rows)
        data = data.dataset
    if (own := contents.chosen_indices(data)) is not None:  # It is a view of a table.
        return _within(own, rows), (-1, 0)
    tensors = _tensors_of(data)
    if tensors and (rows is None or is_plain_tensor_dataset(data)):
        numbers = torch.cat([_numbers_of_rows(group) for group in tensors])
        return numbers if rows is None else numbers[rows], (0, 0)
    if rows is None:
        return torch.empty(0), None
    return rows, (inspection.length_of(data) or -1, probes.holdings_of([data])[0])


def _within(indices: Any, rows: Tensor | None) -> Any:
    if indices is None:
        return rows
    chosen = indices.cpu() if isinstance(indices, Tensor) else torch.tensor(list(indices), device="cpu")
    return chosen.long() if rows is None else chosen.long()[rows]


def _tensors_of(data: Any) -> list[list[Tensor]]:
    """For each group of samples, the tensors with a row for each."""
    if isinstance(data, Batches):
        groups = [_with_rows(tensors_of(data))]
    elif inspection.is_sequence(data):
        groups = [_with_rows(fingerprints.leaves_of(batch)) for batch in data]
    elif inspection.is_map_style(data):
        leaves = fingerprints.leaves_of(list(kinds.attributes(data).values()))
        records = map(_numbers_of_records, kinds.attributes(data).values())
        groups = [_with_rows([*map(_as_tensor, leaves), *records], inspection.length_of(data))]
    else:
        groups = []
    return list(filter(None, groups))


def _with_rows(leaves: Iterable[Any], rows: int | None = None) -> list[Tensor]:
    """The tensors with so many, or with as many as the first."""
    tensors = [x for x in leaves if isinstance(x, Tensor) and is_dense(x) and x.ndim and not x.is_complex()]
    return [tensor for tensor in tensors if len(tensor) == (rows or len(tensors[0]))]


def _numbers_of_records(value: Any) -> Tensor | None:
    """One for each row of a table, or for each item of a list of paths, labels or the like."""
    if pandas_tables.is_table(value):
        value = pandas_tables.rows_of(value, range(len(value)))
    if type(value) is not list:
        return None
    marks = [hash(tuple(map(contents.number_of, contents.leaves_of_record(record)))) % 2**24 for record in value]
    return torch.tensor(marks, device="cpu")


def _as_tensor(leaf: Any) -> Tensor | None:
    if is_plain_array(leaf) and leaf.flags.writeable and leaf.flags.c_contiguous:
        return torch.from_numpy(leaf)
    return leaf if isinstance(leaf, Tensor) else None


def _numbers_of_rows(tensors: list[Tensor]) -> Tensor:
    numbers = torch.zeros(len(tensors[0]), dtype=torch.int64, device="cpu")
    for tensor in tensors:
        rows = tensor.detach().reshape(len(tensor), tensor[:1].numel())
        for column in rows[:, :: rows.shape[1] // _COLUMNS + 1].float().cpu().T:
            numbers = numbers * 1_000_003 + column.contiguous().view(torch.int32)
    return numbers
