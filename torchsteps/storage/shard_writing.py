"""Writing the tensors that are spread over ranks: safetensors files, by ``torch.distributed.checkpoint``."""

import collections
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .file_names import SHARDS, SHARDS_INDEX

# The library makes a file's bytes in memory before they are written, so a rank's part is cut into several.
_FILES, _LEAST_BYTES = 32, 2**20

Offsets = tuple[int, ...]
ChunkName = tuple[str, Offsets]  # its tensor's key, and its place in that
Listing = list[tuple[str, str, Offsets, tuple[int, ...]]]  # the key, file, offsets and sizes of each chunk


class Chunk(NamedTuple):
    """This rank's part of a tensor, in host memory."""

    values: Tensor
    offsets: Offsets
    shape: tuple[int, ...]  # of the whole
    is_weight: bool


def names_of(chunks: Mapping[str, Chunk]) -> list[ChunkName]:
    return [(key, chunk.offsets) for key, chunk in chunks.items() if chunk.values.numel()]


def write(draft: Path, chunks: Mapping[str, Chunk], rank: int, of_all: Sequence[list[ChunkName]]) -> Listing:
    """Write those that no earlier rank has. ``of_all`` is what :func:`names_of` gives on each rank."""
    holders: dict[ChunkName, list[int]] = collections.defaultdict(list)
    for other, names in enumerate(of_all):
        for name in names:
            holders[name].append(other)
    # What is in one file is wanted by the same ranks, so that none has to fetch more than it needs.
    groups: dict[Any, dict[str, Chunk]] = collections.defaultdict(dict)
    for key, offsets in of_all[rank]:
        if holders[key, offsets][0] == rank:
            groups[chunks[key].is_weight, *holders[key, offsets]][key] = chunks[key]
    (draft / SHARDS).mkdir(exist_ok=True)
    files = _write_files(draft / SHARDS, chunks, _numbered(list(groups.values())), rank)
    return [(key, f"{SHARDS}/{file}", chunks[key].offsets, tuple(chunks[key].values.shape)) for key, file in files]


def write_index(draft: Path, listings: Sequence[Listing]) -> None:
    index = collections.defaultdict(list)
    for listing in listings:
        for key, file, offsets, sizes in listing:
            index[key].append({"file": file, "offsets": offsets, "sizes": sizes})
    (draft / SHARDS_INDEX).write_text(json.dumps(index), encoding="utf-8")


def _numbered(groups: list[dict[str, Chunk]]) -> dict[str, int]:
    """The number of each key's file."""
    most = max(_LEAST_BYTES, sum(chunk.values.nbytes for group in groups for chunk in group.values()) // _FILES)
    numbers, number = {}, 0
    for group in groups:
        room = 0
        for key, chunk in group.items():
            if chunk.values.nbytes > room:
                number, room = number + 1, most
            room -= chunk.values.nbytes
            numbers[key] = number
    return numbers


class _Planner:
    """All that torch's writer asks of one."""

    def __init__(self, chunks: Mapping[str, Chunk]) -> None:
        self._chunks = chunks
        self._given: set[int] = set()

    def resolve_data(self, item: Any) -> Tensor:
        values = self._chunks[item.index.fqn].values
        is_repeated = id(values) in self._given  # The library refuses tensors that share their memory.
        self._given.add(id(values))
        return values.clone(memory_format=torch.contiguous_format) if is_repeated else values.contiguous()


def _write_files(
    folder: Path, chunks: Mapping[str, Chunk], numbers: dict[str, int], rank: int
) -> list[tuple[str, str]]:
    # These are slow to import, and some builds of torch lack them.
    from torch.distributed.checkpoint import metadata, planner
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter

    items = []
    for key in numbers:
        values, offsets, shape, _ = chunks[key]
        place = metadata.ChunkStorageMetadata(torch.Size(offsets), values.shape)
        data = planner.TensorWriteData(place, metadata.TensorProperties(values.dtype), torch.Size(shape))
        items.append(planner.WriteItem(metadata.MetadataIndex(key, offsets), planner.WriteItemType.SHARD, None, data))
    writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
    writer.per_thread_copy_ahead = 0  # Or it would ask for a stream, in a thread whose device is the first.
    writer.sync_files = False  # We do that.
    plan = planner.SavePlan(items, {"fqn_to_index_mapping": numbers, "shard_index": rank + 1})
    results = writer.write_data(plan, _Planner(chunks)).wait()  # type: ignore[arg-type]
    return [(result.index.fqn, result.storage_data.relative_path) for result in results]
