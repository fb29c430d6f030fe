"""Reading a tensor, or this rank's part of it, from files that hold it in other parts."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..support.tensors import is_sharded, local
from . import pickled_shards, weight_files
from .file_names import SHARDS_INDEX
from .store import Saved

Fill = Callable[[str, Tensor], None]  # reads what has that key into a plain tensor or a DTensor
_Place = Mapping[str, Any]  # of a chunk: its "file", "offsets" and "sizes"


def reader_of(saved: Saved) -> Fill:
    """For the tensors among a checkpoint's shards. Nothing is read before it is called."""
    if saved.manifest.has_pickled_shards:
        return pickled_shards.PickledShards(saved).fill

    @functools.cache
    def index() -> Any:
        return json.loads(saved.file(SHARDS_INDEX).read_bytes())

    def fill(key: str, target: Tensor) -> None:
        try:
            _fill(saved, key, index().get(key, []), target)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise saved.refusal(f"{SHARDS_INDEX} cannot be used: {error}") from None

    return fill


def reader_of_file(saved: Saved, file: str) -> Fill:
    """For the whole tensors in a module's file."""

    def fill(key: str, target: Tensor) -> None:
        _fill(saved, key, [{"file": file, "offsets": [0] * target.ndim, "sizes": target.shape}], target)

    return fill


def own_offsets(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a tensor begins."""
    return tuple(tensor.__create_chunk_list__()[0].offsets) if is_sharded(tensor) else (0,) * tensor.ndim


def _fill(saved: Saved, key: str, places: list[_Place], target: Tensor) -> None:
    own = local(target.detach())
    if not own.numel():
        return
    filled = 0
    for item in _overlaps(key, places, target):
        there = _box(item.storage_offsets, item.lengths)
        part = weight_files.read_part(saved.file(places[item.storage_index.index]["file"]), key, there)
        if part.shape != item.lengths:
            raise ValueError(f"{key!r} has another shape in its file")
        own[_box(item.dest_offsets, item.lengths)].copy_(part)
        filled += math.prod(item.lengths)
    if filled != own.numel():
        raise ValueError(f"it has no tensor {key!r} of the shape {tuple(target.shape)}")


def _overlaps(key: str, places: list[_Place], target: Tensor) -> list[Any]:
    # These are slow to import, and some builds of torch lack them.
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    chunks = [ChunkStorageMetadata(torch.Size(place["offsets"]), torch.Size(place["sizes"])) for place in places]
    stored = TensorStorageMetadata(TensorProperties(target.dtype), target.shape, chunks)
    wanted = ChunkStorageMetadata(torch.Size(own_offsets(target)), local(target.detach()).shape)
    return create_read_items_for_chunk_list(key, stored, [wanted])


def _box(offsets: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))
