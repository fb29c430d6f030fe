"""Leading the functions that touch files through a ``Shadow``, for as long as the user's code is only being tried."""

import functools
import importlib
import operator
import os
import stat
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from ...support.errors import PipeError
from .shadow import Shadow

# Functions that take one path: for each module, their names, and the path's position and keywords.
_READERS = {
    "os": dict.fromkeys(("stat", "lstat", "access", "readlink", "listxattr", "getxattr"), (0, "path")),
    "torch": {"load": (0, "f"), "jit.load": (0, "f"), "PyTorchFileReader.__init__": (1, "")},
    "numpy": dict.fromkeys(("loadtxt", "genfromtxt"), (0, "fname")),
    "safetensors": {"safe_open": (0, "filename")},
    "torchvision.io": {"read_file": (0, "path"), "decode_image": (0, "input")},
    "pyarrow.parquet": {"read_table": (0, "source")},
    "pandas": {"read_parquet": (0, "path")},
    "cv2": {"imread": (0, "filename")},
}
_EDITORS = {"os": dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr"), (0, "path"))}
_WRITERS = {  # These write from compiled code, or keep an open of their own.
    "torch": {
        "PyTorchFileWriter.__init__": (1, ""),
        "ScriptModule.save": (1, "filename"),
        "ScriptFunction.save": (1, "filename"),
    },
    "numpy": {"savetxt": (0, "fname")},
    "safetensors": {"serialize_file": (1, "filename")},
    "torchvision.io": {"write_file": (0, "filename")},
    "pyarrow.parquet": {"ParquetWriter.__init__": (1, "where")},
    "pandas": {"DataFrame.to_parquet": (1, "path")},
    "h5py.h5f": {"create": (0, "name")},
    "cv2": {"imwrite": (0, "filename")},
}
_LIBRARIES = {*_READERS, *_WRITERS}
_PACKAGES = {name.partition(".")[0] for name in _LIBRARIES}
_CHANGES = {"open": 1, "os.remove": 1, "os.rename": 2, "os.truncate": 1}  # audit events, and their numbers of paths
_OF_THE_IMPORT_SYSTEM = ("posix", "nt", "_io", __name__)
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_installed: dict["Detours", None] = {}


@contextmanager
def files_shadowed() -> Iterator[None]:
    """Inside, this thread and those that it starts see their own changes to files. Nobody else ever does."""
    with tempfile.TemporaryDirectory(prefix="torchsteps-shadow-", ignore_cleanup_errors=True) as scratch:
        detours = Detours(shadow := Shadow(scratch))
        try:
            detours.install()
            yield
        finally:
            detours.uninstall()
            shadow.clear()
            detours.hand_over_logs()


class Detours:
    """Replaces functions under every name that a module has for them, as after ``from os import remove``."""

    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow
        self._others, self._process = set(threading.enumerate()) - {threading.current_thread()}, os.getpid()
        self._busy = threading.local()
        self._detours: dict[int, _Detour] = {}  # by the id of the real function
        self._methods: dict[tuple[type, str], Any] = {}
        self._folders: dict[int, str] = {}  # by descriptor
        self._logs: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def applies(self) -> bool:
        if self not in _installed or vars(self._busy) or threading.current_thread() in self._others:
            return False
        with self.aside():  # A loader's worker may outlive the scratch folder.
            return os.getpid() == self._process or os.path.isdir(self.shadow.scratch)

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Follow a library that is imported late, and refuse a change that goes past the detours."""
        if event == "import":
            package = args[0].partition(".")[0]
            is_new = args[0] in _LIBRARIES or (package in _PACKAGES and package not in sys.modules)
            if is_new and args[1] is None and self.applies():  # With a file, it is being loaded already.
                importlib.import_module(args[0])
                self.install()
            return
        is_change = event != "open" or args[2] & _WRITES
        for file in args[: _CHANGES[event]]:
            if is_change and self.applies() and self._is_users(file):
                raise PipeError(
                    f"This run is only a trial, and its code was about to change {file} in a way that cannot be led to "
                    "a scratch folder. In a piece, leave that out when self.context.dry is true."
                )

    def _is_users(self, file: Any) -> bool:
        with self.aside():
            path = self._path(file, follow=True)
            return path is not None and not self.shadow.is_ours(path) and os.path.isfile(path)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Inside, this thread sees the real disk."""
        self._busy.is_so = True
        try:
            yield
        finally:
            del self._busy.is_so

    def install(self) -> None:
        own: dict[str, Callable[..., Any]]
        own = {"open": self._os_open, "listdir": self._listdir, "scandir": self._scandir, "mkdir": self._mkdir}
        own |= {"remove": self._remove, "unlink": self._remove, "rmdir": self._rmdir, "symlink": self._symlink}
        own |= {"rename": self._move, "replace": self._move, "link": self._link}
        for name, handler in own.items():
            self._add("os", name, handler)
        self._add("io", "open", self._open)
        self._add("h5py.h5f", "open", self._open_hdf5)
        overwrite = functools.partial(self.shadow.to_write, keeps_content=False)
        for table, locate in ((_READERS, self.shadow.to_read), (_EDITORS, self.shadow.to_write), (_WRITERS, overwrite)):
            for module, functions in table.items():
                for name, (position, keyword) in functions.items():
                    self._add(module, name, functools.partial(self._with_path, locate, position, keyword))
        _rebind(self._detours)
        _listen()
        _installed[self] = None

    def uninstall(self) -> None:
        _installed.pop(self, None)
        _rebind({id(detour): detour.real for detour in self._detours.values()})
        for (owner, name), real in self._methods.items():
            setattr(owner, name, real)

    def hand_over_logs(self) -> None:
        """A log that was opened inside and is still open continues in the real file, so no later line is lost."""
        for file, path in list(self._logs.items()):
            if not file.closed:
                file.flush()
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "a+b") as real:
                    os.dup2(real.fileno(), file.fileno(), inheritable=False)

    def _add(self, module: str, name: str, handler: Callable[..., Any]) -> None:
        try:
            real = operator.attrgetter(name)(sys.modules[module])
        except (KeyError, AttributeError):  # It is not imported, or not on this system.
            return
        path, _, last = name.rpartition(".")
        owner = operator.attrgetter(path)(sys.modules[module]) if path else None
        if not isinstance(owner, type):
            if not (isinstance(real, _Detour) and real.detours is self):
                self._detours.setdefault(id(real), _Detour(self, handler, real))
        elif (owner, last) not in self._methods:
            self._methods[owner, last], detour = vars(owner)[last], _Detour(self, handler, real)
            setattr(owner, last, lambda *args, **kwargs: detour(*args, **kwargs))

    def _path(self, given: Any, folder: int | None = None, follow: bool = False) -> str | None:
        """None for what is no path, such as an open file."""
        if not isinstance(given, str | bytes | os.PathLike) or not (text := os.fsdecode(given)) or "://" in text:
            return None
        start = "" if os.path.isabs(text) else os.getcwd() if folder is None else self._folders.get(folder)
        return None if start is None else self.shadow.resolve(os.path.join(start, text), follow)

    def _with_path(
        self, locate: Callable[[str], str], position: int, keyword: str, real: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        given: Any = args[position] if position < len(args) else kwargs.get(keyword)
        if isinstance(given, str):
            given = os.path.expanduser(given)  # as pandas does
        follow = kwargs.get("follow_symlinks", getattr(real, "__name__", "") not in ("lstat", "readlink"))
        with self.aside():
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
        with self.aside():
            opened = real(file, mode, *args, **kwargs)
            is_log = "a" in mode or ("w" in mode and "b" not in mode)
            path = self._path(file, follow=True) if is_log else None
            if path is not None and (path in self.shadow.made or self.shadow.to_read(path) != path):
                self._logs[opened] = path
        return opened

    def _open_hdf5(self, real: Any, /, name: bytes, flags: int = 1, *args: Any, **kwargs: Any) -> Any:
        locate = self.shadow.to_write if flags & 1 else self.shadow.to_read  # 1 is ACC_RDWR.
        return self._with_path(locate, 0, "", real, name, flags, *args, **kwargs)

    def _os_open(self, real: Any, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        with self.aside():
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
        with self.aside():
            path = self._folders.get(given) if isinstance(given, int) else self._path(given or ".", follow=True)
        is_changed = path is not None and (path in self.shadow.stand_ins or self.shadow.to_read(path) != path)
        return path if is_changed else None

    def _listdir(self, real: Any, /, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return real(path)
        with self.aside():
            names = self.shadow.names_in(folder)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def _scandir(self, real: Any, /, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return real(path)
        start = "" if isinstance(path, int) else os.fspath(path or ".")
        return _Listing([_Entry(name, os.path.join(start, name), folder) for name in self._listdir(os.listdir, path)])

    def _mkdir(self, real: Any, /, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        with self.aside():
            found = self._path(path, dir_fd)
            real(self.shadow.to_create(found, is_private=mode == 0o700) if found else path, mode, dir_fd=dir_fd)

    def _remove(self, real: Any, /, path: Any, *, dir_fd: int | None = None) -> None:
        with self.aside():
            found = self._path(path, dir_fd)
            self.shadow.remove(found) if found else real(path, dir_fd=dir_fd)

    def _rmdir(self, real: Any, /, path: Any, *, dir_fd: int | None = None) -> None:
        with self.aside():
            found = self._path(path, dir_fd)
            self.shadow.remove_folder(found) if found else real(path, dir_fd=dir_fd)

    def _move(self, real: Any, /, src: Any, dst: Any, **folders: Any) -> None:
        with self.aside():
            source, target = self._path(src, folders.get("src_dir_fd")), self._path(dst, folders.get("dst_dir_fd"))
            self.shadow.move(source, target) if source and target else real(src, dst, **folders)

    def _symlink(self, real: Any, /, src: Any, dst: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        with self.aside():
            found = self._path(dst, dir_fd)
            real(src, self.shadow.to_write(found) if found else dst, *args, dir_fd=dir_fd, **kwargs)

    def _link(self, real: Any, /, src: Any, dst: Any, **options: Any) -> None:
        with self.aside():
            source = self._path(src, options.get("src_dir_fd"), follow=True)
            target = self._path(dst, options.get("dst_dir_fd"))
            self.shadow.link(source, target) if source and target else real(src, dst, **options)


class _Detour:
    """Stands for a function. Like a built-in one, it does not become a method in a class."""

    def __init__(self, detours: Detours, handler: Callable[..., Any], real: Any) -> None:
        self.detours, self._handler, self.real = detours, handler, real
        functools.update_wrapper(self, real, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.detours.applies():
            return self._handler(self.real, *args, **kwargs)
        return self.real(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.real == other)  # for sets such as os.supports_dir_fd

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> str:
        return str(self.real.__name__)


class _Entry:
    """An ``os.DirEntry`` that goes by the shadow."""

    def __init__(self, name: Any, path: Any, folder: str) -> None:
        self.name, self.path, self._whole = name, path, os.path.join(folder, os.fsdecode(name))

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


class _Listing(Iterator[_Entry]):
    """What ``os.scandir`` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


@functools.cache
def _listen() -> None:
    """Once, as Python takes no audit hook away."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _installed and (event in _CHANGES or event == "import") and sys._getframe(1).f_globals is not globals():
            for detours in list(_installed):
                detours.audit(event, args)

    sys.addaudithook(hook)


def _rebind(new: dict[int, Any]) -> None:
    """In all modules, replace the objects that have these ids."""
    for name, module in list(sys.modules.items()):
        if name in _OF_THE_IMPORT_SYSTEM or not issubclass(type(module), types.ModuleType):
            continue
        variables = object.__getattribute__(module, "__dict__")  # This sets off no lazy import.
        if not new.keys().isdisjoint(map(id, list(variables.values()))):
            variables.update({key: new[id(value)] for key, value in list(variables.items()) if id(value) in new})
