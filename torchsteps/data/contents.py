"""What tells a stage's samples from others of the same number: the indices of its split, and the values it holds."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler

from ..integrations import hf_datasets, pandas_tables
from ..integrations.numpy import is_array, is_real_number
from ..state import kinds
from ..support.tensors import is_dense, spread
from . import components, fingerprints, inspection
from .batches import Batches, tensors_of

_ELEMENTS = 4096
_FEWEST_NUMBERS = 8  # in a list that is taken for labels or indices, and not for a setting
_MOST_PARTS = 64
_ROUNDING = 1e-5  # Another machine may round otherwise as it prepares the same data.
Contents = dict[str, Any]  # by a name for each part: a checksum of indices, or three sums of values


def chosen_indices(part: Any) -> Any:
    """Those of the samples that it takes from a larger dataset, or None."""
    if isinstance(part, (Subset, SubsetRandomSampler)):
        return part.indices
    if isinstance(part, DataLoader) and (inspection.is_sequence(part.sampler) or is_array(part.sampler)):
        return part.sampler
    return hf_datasets.chosen_rows(part)


def contents_of(parts: Mapping[str, Any]) -> Contents:
    """``parts`` are from :func:`parts_with_samples`. No code of the user's runs."""
    contents: Contents = {}
    for name, part in parts.items():
        indices = chosen_indices(part)
        if (sample := _sample_of(indices, least=0)) is not None:
            contents[name] = zlib.crc32(str((len(indices), sample.tolist())).encode())
            continue
        for key, values in _values_in(part):
            if (sample := _sample_of(values, _FEWEST_NUMBERS)) is not None:
                weights = torch.arange(len(sample), dtype=torch.float64, device="cpu").sin()
                contents[f"{name}.{key}"] = [float(x.sum()) for x in (sample, sample * weights, sample.abs())]
    return contents


def parts_with_samples(data: Any, loaders: list[DataLoader[Any]]) -> dict[str, Any]:
    """A wrapper has no say in the names, so that one may be added."""
    roots = {f"loader {number + 1}" if number else components.ROOT: loader for number, loader in enumerate(loaders)}
    if inspection.is_sequence(data):
        return {components.ROOT: data}
    parts: dict[int, tuple[str, Any]] = {}
    for root_name, root in (roots or {components.ROOT: data}).items():
        for name, part in components.parts_of(root):
            if (
                inspection.is_map_style(part)
                or isinstance(part, (Dataset, Batches))
                or chosen_indices(part) is not None
            ):
                parts.setdefault(id(part), (root_name + name.removeprefix(components.ROOT), part))
    return dict(list(parts.values())[:_MOST_PARTS])


def _values_in(part: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(part, Batches):
        yield from enumerate(tensors_of(part))
    elif inspection.is_sequence(part):
        leaves = fingerprints.leaves_of([*part[:1], *part[-1:]])
        yield from enumerate(leaf for leaf in leaves if isinstance(leaf, Tensor) or is_array(leaf))
    else:
        for key, value in kinds.attributes(part).items():
            yield from _values_of_attribute(key, value)


def _values_of_attribute(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    first = value[0] if type(value) in (tuple, list) and value else None
    if type(value) is tuple and isinstance(first, Tensor):
        yield from ((f"{key}.{number}", tensor) for number, tensor in enumerate(value))
    elif isinstance(first, (tuple, Tensor)):
        yield from ((f"{key}.{number}", values) for number, values in _values_in(value))
    else:
        yield key, value.index.to_numpy() if pandas_tables.is_table(value) else value


def _sample_of(values: Any, least: int) -> Tensor | None:
    """Numbers from all over, if it is a tensor, an array or a list of numbers."""
    if isinstance(values, Tensor):
        if not is_dense(values) or values.is_complex():
            return None
        sample = spread(values, _ELEMENTS).cpu().double()
    elif is_array(values) and values.dtype.kind in "biuf":
        some = values.flat[:: values.size // _ELEMENTS + 1].tolist()
        sample = torch.tensor([item or 0 for item in some], dtype=torch.float64, device="cpu")  # A masked one is None.
    elif isinstance(values, (list, tuple, range)) and len(values) >= least:
        some = values[:: len(values) // _ELEMENTS + 1]
        if not all(type(item) in (int, float, bool) or is_real_number(item) for item in some):
            return None
        sample = torch.tensor(list(map(float, some)), dtype=torch.float64, device="cpu")
    else:
        return None
    return sample.nan_to_num(0, 0, 0).clamp(-1e100, 1e100)


def differences(saved: Contents, now: Contents, only_indices: bool) -> list[str]:
    """What is other in the parts that both have."""
    found = []
    for name, new in now.items():
        old: Any = saved.get(name, new)
        if type(old) is int and type(new) is int:
            if old != new:
                found.append(f"{name} has other indices")
        elif type(old) is type(new) and not only_indices:
            if any(abs(a - b) > _ROUNDING * old[-1] for a, b in zip(old, new, strict=True)):
                found.append(f"{name} has other values")
    return found
