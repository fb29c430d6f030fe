"""A long history, in one file that only grows. Each checkpoint links to it, and knows how much of it is its own."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..support.tensors import raw_bytes
from .file_names import JOURNAL
from .manifest import FileEntry

COLUMNS = ("values", "steps", "epochs", "records")  # of each name in a history
_FIELDS = 1 + len(COLUMNS)  # float64 numbers in a row: the number of the name, and one for each column


class Journal:
    """The file of one ``run()``. No later one adds to it, so a copy or a link elsewhere never changes."""

    def __init__(self) -> None:
        self.counts: list[int] = []  # for each name, how many values have been handed over
        self._path: Path | None = None
        self._size = 0
        self._hash = hashlib.sha256()

    def is_intact(self) -> bool:
        """Whether the file is as we left it, so that only new values need be handed over."""
        with suppress(OSError):
            return self._path is not None and self._path.stat().st_size == self._size
        return False

    def write(self, draft: Path, final: Path, counts: list[int], columns: list[Tensor]) -> FileEntry:
        """Put the file into a checkpoint's draft, with so many more values of each name. Returns its entry."""
        path = draft / JOURNAL
        earlier, self._path = self._path, None  # It is not intact until this has succeeded.
        if earlier is not None:
            try:
                os.link(earlier, path)
            except OSError:  # Not every file system has links.
                shutil.copyfile(earlier, path)
        numbers = torch.repeat_interleave(torch.tensor(counts, device="cpu")).double()
        rows = torch.stack([numbers, *columns], dim=1)
        content = raw_bytes(rows) if len(rows) else b""
        with path.open("ab") as file:
            file.write(content)
        self._hash.update(content)
        self._size += len(content)
        self._path = final / JOURNAL
        return FileEntry(self._size, self._hash.hexdigest())


def read(path: Path, size: int, names: int) -> dict[str, Tensor]:
    """The columns in the first ``size`` bytes, under the names that a history's state gives them."""
    rows = torch.empty(size // 8 // _FIELDS, _FIELDS, dtype=torch.float64, device="cpu")
    with path.open("rb") as file:
        file.readinto(raw_bytes(rows))
    numbers = rows[:, 0].long()
    parts = rows[numbers.argsort(stable=True)].split(numbers.bincount(minlength=names).tolist())
    return {
        f"{column}{number}": part[:, index]
        for number, part in enumerate(parts)
        for index, column in enumerate(COLUMNS, 1)
    }
