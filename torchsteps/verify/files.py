"""Keeping a script that is being verified from changing the user's files, such as the best weights of a real run."""

import builtins
import functools
import importlib
import importlib.util
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_PATHS = {"os.remove": 1, "os.rename": 2, "os.truncate": 1, "shutil.rmtree": 1}  # how many each audit event begins with


class Guard:
    """An old file that the script opens for writing is copied, and it gets the copy. Any other change is refused.

    Args:
        scratch: Where the copies go.
        began: Files that have changed since this time may be removed or replaced, as the script may have made them.
        refuse: Called with the path of an old file that is about to be changed. It does not return.

    Attributes:
        new: The files that the script has made.
    """

    def __init__(self, scratch: Path, began: float, refuse: Callable[[str], None]) -> None:
        self._scratch, self._began, self._refuse = os.path.realpath(scratch), began, refuse
        self._copies: dict[str, str] = {}
        self.new: dict[str, None] = {}

    def install(self) -> None:
        real_open = open

        @functools.wraps(real_open)
        def guarded_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            return real_open(self._redirect(file, mode), mode, *args, **kwargs)

        builtins.open = io.open = guarded_open  # type: ignore[assignment]
        os.replace, os.rename = self._wrap_move(os.replace), self._wrap_move(os.rename)
        # These two write from compiled code.
        torch.save = self._wrap(torch.save, "f")
        if importlib.util.find_spec("safetensors"):
            safetensors: Any = importlib.import_module("safetensors.torch")
            safetensors.save_file = self._wrap(safetensors.save_file, "filename")
        sys.addaudithook(self._audit)

    def _wrap(self, save: Callable[..., Any], argument: str) -> Callable[..., Any]:
        @functools.wraps(save)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if len(args) > 1:
                return save(args[0], self._redirect(args[1], "w"), *args[2:], **kwargs)
            return save(*args, **{key: self._redirect(x, "w") if key == argument else x for key, x in kwargs.items()})

        return guarded

    def _wrap_move(self, move: Callable[..., None]) -> Callable[..., None]:
        """A save that is meant to be atomic ends by moving a new file over an old one."""

        @functools.wraps(move)
        def guarded(src: Any, dst: Any, **options: Any) -> None:
            if options or not (self._users(src) in self.new or self._users(src) in self._copies):
                return move(src, dst, **options)
            source, target = self._redirect(src, "r"), self._redirect(dst, "w")
            if source is src and target is dst:
                return move(src, dst)
            shutil.copyfile(source, target)  # The scratch folder may be on another disk.
            os.remove(source)

        return guarded

    def _users(self, file: Any) -> str | None:
        """The real path, unless the file is one of ours, a device, or a library's cache or lock."""
        if not isinstance(file, (str, bytes, os.PathLike)):
            return None
        path = os.path.realpath(os.fsdecode(file))
        is_cache = (
            {".cache", "__pycache__"} & set(Path(path).parts) or "torchinductor_" in path or path.endswith(".lock")
        )
        return None if is_cache or path.startswith((self._scratch + os.sep, "/dev/", "/proc/")) else path

    def _redirect(self, file: Any, mode: str) -> Any:
        writes = isinstance(mode, str) and not set(mode).isdisjoint("wax+")
        if not (writes or self._copies) or (path := self._users(file)) is None:
            return file
        if writes and path not in self._copies and path not in self.new:
            if not os.path.lexists(path):
                self.new[path] = None
            elif os.path.isfile(path):
                copy = os.path.join(tempfile.mkdtemp(dir=self._scratch), os.path.basename(path))
                if "w" not in mode:
                    shutil.copyfile(path, copy)
                self._copies[path] = copy
        return self._copies.get(path, file)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            files = args[:1] if args[2] & (os.O_TRUNC | os.O_APPEND) else ()
        elif event in _PATHS and not (event == "os.remove" and args[1] != -1):  # With dir_fd, as inside rmtree.
            files = args[: _PATHS[event]]
        else:
            return
        for path in map(self._users, files):
            if path and path not in self.new and self._is_old(path):
                self._refuse(path)

    def _is_old(self, path: str) -> bool:
        inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        paths = inside if os.path.isdir(path) else [path]
        return any(os.path.isfile(file) and os.path.getctime(file) < self._began for file in paths)
