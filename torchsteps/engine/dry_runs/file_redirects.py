"""Leading the functions that touch files through a ``Shadow``, for as long as the user's code is only being tried."""

import functools
import importlib
import os
import stat
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...integrations import file_functions
from ...integrations.file_functions import FileFunction
from ...support.errors import PipeError
from .replacements import Replacements
from .shadow import Shadow
from .shadow_listing import ShadowEntry, ShadowListing

_OS_READERS = ("stat", "lstat", "access", "readlink", "listxattr", "getxattr")
_OS_EDITORS = ("chmod", "chown", "utime", "truncate", "setxattr")
_LIBRARIES = {function.module for function in (*file_functions.READERS, *file_functions.WRITERS)}
_PACKAGES = {name.partition(".")[0] for name in _LIBRARIES}
_CHANGES = {"open": 1, "os.remove": 1, "os.rename": 2, "os.truncate": 1}  # audit events, and their numbers of paths
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_installed: dict["Detours", None] = {}


@contextmanager
def files_shadowed() -> Iterator[None]:
    """Inside, this thread and those that it starts see their own changes to files. Nobody else ever does."""
    with tempfile.TemporaryDirectory(prefix="torchsteps-shadow-", ignore_cleanup_errors=True) as scratch:
        shadow = Shadow(scratch)
        detours = Detours(shadow)
        try:
            detours.install()
            yield
        finally:
            detours.uninstall()
            shadow.clear()
            detours.hand_over_logs()


class Detours:
    """While it is installed, Python's and some libraries' file functions go by the shadow."""

    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow
        self._older_threads = set(threading.enumerate()) - {threading.current_thread()}
        self._process = os.getpid()
        self._busy = threading.local()  # It has an attribute while a thread needs the real disk.
        self._replacements = Replacements(self._applies)
        self._folders: dict[int, str] = {}  # by descriptor
        self._logs: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        """Call it again to cover the libraries that have been imported since."""
        add, shadow = self._replacements.add, self.shadow
        add("io", "open", self._open)
        add("os", "open", self._os_open)
        add("os", "listdir", self._listdir)
        add("os", "scandir", self._scandir)
        add("os", "mkdir", self._mkdir)
        add("os", "remove", self._remove)
        add("os", "unlink", self._remove)
        add("os", "rmdir", self._rmdir)
        add("os", "rename", self._move)
        add("os", "replace", self._move)
        add("os", "symlink", self._symlink)
        add("os", "link", self._link)
        add(file_functions.HDF5_OPEN.module, file_functions.HDF5_OPEN.name, self._open_hdf5)
        self._redirect([FileFunction("os", name, 0, "path") for name in _OS_READERS], shadow.to_read)
        self._redirect([FileFunction("os", name, 0, "path") for name in _OS_EDITORS], shadow.to_write)
        self._redirect(file_functions.READERS, shadow.to_read)
        self._redirect(file_functions.WRITERS, functools.partial(shadow.to_write, keeps_content=False))
        self._replacements.install()
        _listen()
        _installed[self] = None

    def _redirect(self, functions: list[FileFunction], locate: Callable[[str], str]) -> None:
        for function in functions:
            self._replacements.add(function.module, function.name, functools.partial(self._with_path, locate, function))

    def uninstall(self) -> None:
        _installed.pop(self, None)
        self._replacements.uninstall()

    def hand_over_logs(self) -> None:
        """A log that was opened inside and is still open continues in the real file, so no later line is lost."""
        for file, path in list(self._logs.items()):
            if not file.closed:
                file.flush()
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "a+b") as real:
                    os.dup2(real.fileno(), file.fileno(), inheritable=False)

    def _applies(self) -> bool:
        if self not in _installed or vars(self._busy) or threading.current_thread() in self._older_threads:
            return False
        with self._real_disk():  # A loader's worker may outlive the scratch folder.
            return os.getpid() == self._process or os.path.isdir(self.shadow.scratch)

    @contextmanager
    def _real_disk(self) -> Iterator[None]:
        """Inside, this thread takes no detour."""
        self._busy.is_so = True
        try:
            yield
        finally:
            del self._busy.is_so

    # What Python's audit events show

    def follow_import(self, module: str) -> None:
        """Cover a library that is imported late, before its importer takes names from it."""
        package = module.partition(".")[0]
        is_new = module in _LIBRARIES or (package in _PACKAGES and package not in sys.modules)
        if is_new and self._applies():
            importlib.import_module(module)
            self.install()

    def refuse_change(self, file: Any) -> None:
        """Raise if a change that has gone past the detours is about to reach a user's file."""
        if not self._applies():
            return
        with self._real_disk():
            path = self._path(file, follow=True)
            if path is not None and not self.shadow.is_ours(path) and os.path.isfile(path):
                raise PipeError(
                    f"This run is only a trial, and its code was about to change {file} in a way that cannot be led to "
                    "a scratch folder. In a piece, leave that out when self.context.dry is true."
                )

    # The handlers, each of which takes the real function first

    def _path(self, given: Any, folder: int | None = None, follow: bool = False) -> str | None:
        """None for what is no path, such as an open file."""
        if not isinstance(given, str | bytes | os.PathLike):
            return None
        path = os.fsdecode(given)
        if not path or "://" in path:
            return None
        if not os.path.isabs(path):
            start = os.getcwd() if folder is None else self._folders.get(folder)
            if start is None:
                return None
            path = os.path.join(start, path)
        self.shadow.catch_up()
        return self.shadow.resolve(path, follow)

    def _with_path(
        self, locate: Callable[[str], str], function: FileFunction, real: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        position, keyword = function.position, function.keyword
        given: Any = args[position] if position < len(args) else kwargs.get(keyword)
        if isinstance(given, str):
            given = os.path.expanduser(given)  # as pandas does
        follow = kwargs.get("follow_symlinks", function.name not in ("lstat", "readlink"))
        with self._real_disk():
            path = self._path(given, kwargs.get("dir_fd"), follow)
            place = path and locate(path)
        if place is None or place == os.path.abspath(os.fsdecode(given)):
            return real(*args, **kwargs)
        new = os.fsencode(place) if isinstance(given, bytes) else place
        if position < len(args):
            return real(*args[:position], new, *args[position + 1 :], **kwargs)
        return real(*args, **{**kwargs, keyword: new})

    def _open(self, real: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int) or len(args) > 5 or kwargs.get("opener"):  # An opener comes to os.open by itself.
            return real(file, mode, *args, **kwargs)
        kwargs["opener"] = lambda path, flags: os.open(self._place(path, flags), flags, 0o666)
        with self._real_disk():
            opened = real(file, mode, *args, **kwargs)
            is_log = "a" in mode or ("w" in mode and "b" not in mode)
            path = self._path(file, follow=True) if is_log else None
            if path is not None and (path in self.shadow.made or self.shadow.to_read(path) != path):
                self._logs[opened] = path
        return opened

    def _open_hdf5(
        self, real: Any, /, name: bytes, flags: int = file_functions.HDF5_READ_WRITE, *args: Any, **kwargs: Any
    ) -> Any:
        locate = self.shadow.to_write if flags & file_functions.HDF5_READ_WRITE else self.shadow.to_read
        return self._with_path(locate, file_functions.HDF5_OPEN, real, name, flags, *args, **kwargs)

    def _os_open(self, real: Any, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        with self._real_disk():
            descriptor: int = real(self._place(path, flags, dir_fd), flags, mode, dir_fd=dir_fd)
            self._folders.pop(descriptor, None)
            if stat.S_ISDIR(os.fstat(descriptor).st_mode) and (folder := self._path(path, dir_fd, follow=True)):
                self._folders[descriptor] = folder
        return descriptor

    def _place(self, given: Any, flags: int, folder: int | None = None) -> Any:
        is_new = bool(flags & os.O_EXCL and flags & os.O_CREAT)
        path = self._path(given, folder, follow=not is_new and not flags & getattr(os, "O_NOFOLLOW", 0))
        if path is None:
            return given
        if is_new:
            return self.shadow.to_create(path, is_private=True)
        if flags & _WRITES:
            return self.shadow.to_write(path, keeps_content=not flags & os.O_TRUNC)
        return self.shadow.to_read(path)

    def _changed_folder(self, given: Any) -> str | None:
        """The folder's path, unless it is as the system shows it."""
        with self._real_disk():
            self.shadow.catch_up()
            path = self._folders.get(given) if isinstance(given, int) else self._path(given or ".", follow=True)
        is_changed = path is not None and (path in self.shadow.stand_ins or self.shadow.to_read(path) != path)
        return path if is_changed else None

    def _listdir(self, real: Any, /, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return real(path)
        with self._real_disk():
            names = self.shadow.names_in(folder)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def _scandir(self, real: Any, /, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return real(path)
        start = "" if isinstance(path, int) else os.fspath(path or ".")
        names = self._listdir(os.listdir, path)
        return ShadowListing([ShadowEntry(name, os.path.join(start, name), folder) for name in names])

    def _mkdir(self, real: Any, /, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        with self._real_disk():
            found = self._path(path, dir_fd)
            real(self.shadow.to_create(found, is_private=mode == 0o700) if found else path, mode, dir_fd=dir_fd)

    def _remove(self, real: Any, /, path: Any, *, dir_fd: int | None = None) -> None:
        with self._real_disk():
            if found := self._path(path, dir_fd):
                self.shadow.remove(found)
            else:
                real(path, dir_fd=dir_fd)

    def _rmdir(self, real: Any, /, path: Any, *, dir_fd: int | None = None) -> None:
        with self._real_disk():
            if found := self._path(path, dir_fd):
                self.shadow.remove_folder(found)
            else:
                real(path, dir_fd=dir_fd)

    def _move(self, real: Any, /, src: Any, dst: Any, **folders: Any) -> None:
        with self._real_disk():
            source = self._path(src, folders.get("src_dir_fd"))
            target = self._path(dst, folders.get("dst_dir_fd"))
            if source and target:
                self.shadow.move(source, target)
            else:
                real(src, dst, **folders)

    def _symlink(self, real: Any, /, src: Any, dst: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        with self._real_disk():
            found = self._path(dst, dir_fd)
            real(src, self.shadow.to_write(found) if found else dst, *args, dir_fd=dir_fd, **kwargs)

    def _link(self, real: Any, /, src: Any, dst: Any, **options: Any) -> None:
        with self._real_disk():
            source = self._path(src, options.get("src_dir_fd"), follow=True)
            target = self._path(dst, options.get("dst_dir_fd"))
            if source and target:
                self.shadow.link(source, target)
            else:
                real(src, dst, **options)


@functools.cache
def _listen() -> None:
    """Once, as Python takes no audit hook away."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if not _installed or not (event == "import" or event in _CHANGES):
            return
        if sys._getframe(1).f_globals is globals():  # A handler is calling the real function.
            return
        for detours in list(_installed):
            if event == "import":
                if args[1] is None:  # With a file, it is being loaded already.
                    detours.follow_import(args[0])
            elif event != "open" or args[2] & _WRITES:
                for file in args[: _CHANGES[event]]:
                    detours.refuse_change(file)

    sys.addaudithook(hook)
