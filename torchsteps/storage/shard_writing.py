"""Writing the tensors that are spread over ranks: safetensors files, by ``torch.distributed.checkpoint``."""

import collections
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .file_names import SHARDS, SHARDS_INDEX

# The library makes up to three copies of a file in memory. So a rank's part is cut into many.
_FILES, _LEAST_BYTES = 64, 2**20

Offsets = tuple[int, ...]
ChunkName = tuple[str, Offsets]  # its tensor's key, and its place in that
Listing = list[tuple[str, str, Offsets, tuple[int, ...]]]  # the key, file, offsets and sizes of each chunk


class Chunk(NamedTuple):
    """This rank's part of a tensor, in host memory."""

    values: Tensor
    offsets: Offsets
    shape: tuple[int, ...]  # of the whole
    is_weight: bool
    is_live: bool = False  # Its values are no copy, so training must wait until they are written.


Contents = dict[str, Chunk]  # of one file


def names_of(chunks: Mapping[str, Chunk]) -> list[ChunkName]:
    return [(key, chunk.offsets) for key, chunk in chunks.items() if chunk.values.numel()]


def sort_into_files(chunks: Mapping[str, Chunk], rank: int, of_all: Sequence[list[ChunkName]]) -> list[Contents]:
    """Those that no earlier rank has. ``of_all`` is what :func:`names_of` gives on each rank."""
    holders: dict[ChunkName, list[int]] = collections.defaultdict(list)
    for other, names in enumerate(of_all):
        for name in names:
            holders[name].append(other)
    # What is in one file is wanted by the same ranks, so that none has to fetch more than it needs.
    groups: dict[Any, Contents] = collections.defaultdict(dict)
    for key, offsets in of_all[rank]:
        if holders[key, offsets][0] == rank:
            chunk = chunks[key]
            groups[chunk.is_weight, chunk.is_live, *holders[key, offsets]][key] = chunk
    size = sum(chunk.values.nbytes for group in groups.values() for chunk in group.values())
    most = max(_LEAST_BYTES, size // _FILES)
    return [contents for group in groups.values() for contents in _in_files(group, most)]


def write(draft: Path, files: Sequence[Contents], rank: int, *, live: bool) -> Listing:
    """Write those of a rank's files that have live chunks, or the others."""
    listing = []
    for number, contents in enumerate(files, 1):
        if any(chunk.is_live for chunk in contents.values()) == live:
            file = f"{SHARDS}/{_write_file(draft / SHARDS, contents, rank, number, len(files))}"
            listing += [(key, file, chunk.offsets, tuple(chunk.values.shape)) for key, chunk in contents.items()]
    return listing


def write_index(draft: Path, listings: Sequence[Listing]) -> None:
    index = collections.defaultdict(list)
    for listing in listings:
        for key, file, offsets, sizes in listing:
            index[key].append({"file": file, "offsets": offsets, "sizes": sizes})
    (draft / SHARDS).mkdir(exist_ok=True)
    (draft / SHARDS_INDEX).write_text(json.dumps(index), encoding="utf-8")


def _in_files(chunks: Mapping[str, Chunk], most: int) -> list[Contents]:
    files: list[Contents] = []
    room = 0
    for key, chunk in chunks.items():
        for block in _blocks(chunk, most):
            if block.values.nbytes > room or key in files[-1]:
                files.append({})
                room = most
            files[-1][key] = block
            room -= block.values.nbytes
    return files


def _blocks(chunk: Chunk, most: int) -> Iterator[Chunk]:
    """Views of it with no more than so many bytes."""
    values = chunk.values
    if values.nbytes <= most:
        yield chunk
        return
    dimension = next(at for at, size in enumerate(values.shape) if size > 1)
    size = values.shape[dimension]
    rows = max(1, most * size // values.nbytes)
    for start in range(0, size, rows):
        offsets = list(chunk.offsets)
        offsets[dimension] += start
        block = values.narrow(dimension, start, min(rows, size - start))
        yield from _blocks(chunk._replace(values=block, offsets=tuple(offsets)), most)


class _Planner:
    """All that torch's writer asks of one."""

    def __init__(self, chunks: Mapping[str, Chunk]) -> None:
        self._chunks = chunks
        self._addresses: set[int] = set()

    def resolve_data(self, item: Any) -> Tensor:
        values = self._chunks[item.index.fqn].values
        is_repeated = values.data_ptr() in self._addresses  # The library refuses tensors that share their memory.
        self._addresses.add(values.data_ptr())
        return values.clone(memory_format=torch.contiguous_format) if is_repeated else values.contiguous()


def _write_file(folder: Path, chunks: Mapping[str, Chunk], rank: int, number: int, count: int) -> str:
    """Returns the name that torch has given it."""
    # These are slow to import, and some builds of torch lack them.
    from torch.distributed.checkpoint import metadata, planner
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter

    items = []
    for key, (values, offsets, shape, *_) in chunks.items():
        place = metadata.ChunkStorageMetadata(torch.Size(offsets), values.shape)
        data = planner.TensorWriteData(place, metadata.TensorProperties(values.dtype), torch.Size(shape))
        items.append(planner.WriteItem(metadata.MetadataIndex(key, offsets), planner.WriteItemType.SHARD, None, data))
    # Older releases warn of their own code. catch_warnings is not for threads.
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module=r"torch\.distributed\.checkpoint\.")
    folder.mkdir(exist_ok=True)
    writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
    writer.per_thread_copy_ahead = 0  # Or it would ask for a stream, in a thread whose device is the first.
    writer.sync_files = False  # We do that.
    numbers = dict.fromkeys(chunks, number) | {"": count}  # The highest goes into the name.
    plan = planner.SavePlan(items, {"fqn_to_index_mapping": numbers, "shard_index": rank + 1})
    results = writer.write_data(plan, _Planner(chunks)).wait()  # type: ignore[arg-type]
    return str(results[0].storage_data.relative_path)
