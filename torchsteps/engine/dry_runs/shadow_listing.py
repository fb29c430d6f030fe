"""What ``os.scandir`` gives for a folder that a trial has changed."""

import os
from collections.abc import Iterator
from typing import Any, Self


class ShadowEntry:
    """An ``os.DirEntry`` that goes by the shadow."""

    def __init__(self, name: Any, path: Any, folder: str) -> None:
        self.name, self.path = name, path
        self._whole = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._whole).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole)

    def is_junction(self) -> bool:
        return False


class ShadowListing(Iterator[ShadowEntry]):
    """What ``os.scandir`` returns."""

    def __init__(self, entries: list[ShadowEntry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> ShadowEntry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
