"""What tells a stage's samples from others of the same number: the indices of its split, and the values it holds."""

import itertools
import numbers
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, WeightedRandomSampler

from ..integrations import hf_datasets, pandas_tables
from ..integrations.numpy import as_python, is_array
from ..state import kinds
from ..support.tensors import is_dense, spread
from . import components, fingerprints, inspection
from .batches import Batches, tensors_of

_ELEMENTS, _RECORDS, _FIELDS = 4096, 256, 16
_FEWEST_NUMBERS = 8  # in a list that is taken for labels or indices, and not for a setting
_MOST_PARTS = 64
_ROUNDING = 1e-5  # Another machine may round otherwise as it prepares the same data.
Contents = dict[str, Any]  # by a name for each part: a checksum of indices, or three sums of values


def chosen_indices(part: Any) -> Any:
    """Those of the samples that it takes from a larger dataset, or None."""
    if isinstance(part, (Subset, SubsetRandomSampler)):
        indices = vars(part).get("indices")
        return indices if inspection.is_sequence(indices) or isinstance(indices, Tensor) or is_array(indices) else None
    if isinstance(part, WeightedRandomSampler):
        return part.weights.nonzero().flatten()
    if isinstance(part, DataLoader) and (inspection.is_sequence(part.sampler) or is_array(part.sampler)):
        return part.sampler
    return hf_datasets.chosen_rows(part)


def contents_of(parts: Mapping[str, Any]) -> Contents:
    """``parts`` are from :func:`parts_with_samples`. No code of the user's runs."""
    contents: Contents = {}
    for name, part in parts.items():
        if (indices := chosen_indices(part)) is not None:
            contents[name] = _checksum_of(indices)
            continue
        for key, values in _values_in(part):
            if (sample := _sample_of(values)) is not None:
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
        if isinstance(root, DataLoader) and inspection.is_sequence(root.dataset):
            parts[id(root.dataset)] = f"{root_name}.dataset", root.dataset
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
        yield "items", _numbers_of(map(part.__getitem__, _places_in(part, _FIELDS)))
        leaves = fingerprints.leaves_of([*part[:1], *part[-1:]])
        yield from enumerate(leaf for leaf in leaves if isinstance(leaf, Tensor) or is_array(leaf))
    elif hf_datasets.is_dataset(part):
        yield "rows", _numbers_of(hf_datasets.stored_rows(part, _places_in(part, _FIELDS)))
    else:
        for key, value in kinds.attributes(part).items():
            yield from _values_of_attribute(key, value)


def _values_of_attribute(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is tuple and value and isinstance(value[0], Tensor):
        yield from ((f"{key}.{number}", tensor) for number, tensor in enumerate(value))
    elif pandas_tables.is_table(value):
        yield key, _numbers_of(pandas_tables.rows_of(value, _places_in(value)))
    elif type(value) in (list, tuple) and len(value) >= _FEWEST_NUMBERS:
        yield key, _numbers_of(map(value.__getitem__, _places_in(value)))
    else:
        yield key, value


def _places_in(records: Any, most: int = _RECORDS) -> range:
    return range(0, len(records), len(records) // most + 1)


def _numbers_of(records: Iterable[Any]) -> Tensor:
    found = [number_of(leaf) for record in records for leaf in leaves_of_record(record)]
    return torch.tensor(found, dtype=torch.float64, device="cpu")


def leaves_of_record(record: Any) -> list[Any]:
    """Those of a label, a path, or a tuple or dict of such things. An object of another class has none."""
    if isinstance(record, os.PathLike):
        return [os.fspath(record)]
    if isinstance(record, (str, bytes, numbers.Real, Tensor)) or is_array(record):
        return [record]
    items = record.values() if type(record) is dict else record if isinstance(record, (list, tuple)) else ()
    return [leaf for item in itertools.islice(items, _FIELDS) for leaf in leaves_of_record(item)]


def number_of(leaf: Any) -> float:
    """A path goes by its last part, as the data may be moved."""
    if isinstance(leaf, str):
        leaf = leaf.replace("\\", "/").rpartition("/")[2].encode(errors="replace")
    if isinstance(leaf, bytes):
        return zlib.crc32(leaf[:_ELEMENTS]) / 2**32
    if isinstance(leaf, numbers.Real):
        return float(leaf)
    sample = _sample_of(leaf, most=_FIELDS)
    return 0.0 if sample is None else float(sample.sum())


def _sample_of(values: Any, most: int = _ELEMENTS) -> Tensor | None:
    """Numbers from all over, if it is a tensor or an array of them."""
    if isinstance(values, Tensor) and is_dense(values) and not values.is_complex():
        sample = spread(values, most).cpu().double()
    elif is_array(values) and values.dtype.kind in "biuf":
        some = values.flat[:: values.size // most + 1].tolist()
        sample = torch.tensor([item or 0 for item in some], dtype=torch.float64, device="cpu")  # A masked one is None.
    elif is_array(values) and values.dtype.kind in "OSU" and values.ndim:
        sample = _numbers_of(values.flat[:: values.size // min(most, _RECORDS) + 1].tolist())
    else:
        return None
    return sample.nan_to_num(0, 0, 0).clamp(-1e100, 1e100)


def _checksum_of(indices: Any) -> int:
    some = indices[:: len(indices) // _ELEMENTS + 1]
    words = some.tolist() if hasattr(some, "tolist") else [as_python(index) for index in some]
    return zlib.crc32(str((len(indices), words)).encode())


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
