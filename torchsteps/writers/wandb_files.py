"""The files that tell a resumed run what W&B has, and what it lost in a kill."""

import base64
import io
import json
import os
import struct
import zlib
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..support import keys
from .entry import Entry, Histogram, png

_BLOCK, _HEADER = 32768, 7  # An offline run is a LevelDB log, behind a header of its own.
_FULL, _LAST = 1, 4


class Journal:
    """A copy of the text, images and histograms on their way to W&B, for the run's history holds only numbers."""

    def __init__(self, path: Path, lacking: range) -> None:
        self._path = path
        self._lost: dict[int, list[Any]] = {}
        with suppress(FileNotFoundError), path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # a torn line
                    index, *row = keys.WANDB_ROW.unpack(json.loads(line))
                    if index in lacking:
                        self._lost[index] = row

    def keep(self, entry: Entry) -> None:
        if entry.texts or entry.images or entry.histograms:
            images = {name: base64.b64encode(png(image)).decode() for name, image in entry.images.items()}
            row = keys.WANDB_ROW.pack(entry.index, entry.epoch, entry.step, entry.texts, entry.histograms, images)
            with self._path.open("a", encoding="ascii") as file:
                file.write(f"\n{json.dumps(row)}")  # The break comes first, in case the line before is torn.

    def recover(self, until: int) -> Iterator[Entry]:
        """The lost records up to that number, in order, and without their numbers."""
        from PIL import Image

        for index in sorted(index for index in self._lost if index <= until):
            epoch, step, texts, histograms, images = self._lost[index]
            entry = Entry(texts, epoch, step, index)
            entry.images = {name: Image.open(io.BytesIO(base64.b64decode(x))) for name, x in images.items()}
            entry.histograms = {name: Histogram(*fields) for name, fields in histograms.items()}
            yield entry
            del self._lost[index]

    def discard(self) -> None:
        if not self._lost:
            self._path.unlink(missing_ok=True)


def steps(path: Path) -> Iterator[int]:
    """The ``_step`` of each row of history in an offline run's file."""
    return (row.step.num for row in _rows(path))


def values_of(path: Path, names: Container[str]) -> Iterator[dict[str, Any]]:
    """What each row of history in an offline run's file has under these names."""
    for row in _rows(path):
        items = ((item.key or ".".join(item.nested_key), item.value_json) for item in row.item)
        yield {name: json.loads(text) for name, text in items if name in names}


def _rows(path: Path) -> Iterator[Any]:
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    for data in _messages(path):
        record = Record.FromString(data)
        if record.HasField("history"):
            yield record.history


def _messages(path: Path) -> Iterator[bytes]:
    """The messages in the file, up to the first that is torn. wandb has no public reader."""
    with path.open("rb") as file:
        file.seek(_HEADER)
        parts = []
        while True:
            if (left := -file.tell() % _BLOCK) < _HEADER:
                file.seek(left, os.SEEK_CUR)
            if len(header := file.read(_HEADER)) < _HEADER:
                return
            checksum, length, kind = struct.unpack("<IHB", header)
            parts.append(file.read(length))
            if zlib.crc32(bytes([kind]) + parts[-1]) != checksum:
                return
            if kind in (_FULL, _LAST):
                yield b"".join(parts)
                parts = []
