"""A view of the disk in which changes go to a scratch folder, while the user's files stay as they are."""

import errno
import functools
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from .shadow_changes import Happened, ShadowChange, SharedChanges

_NOT_FILES = re.compile("/(dev(?!/shm)|proc|sys)/")
# Libraries remember what they have put there, and load it from compiled code.
_CACHES = (".cache", ".triton", "__pycache__", "torchinductor_")
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
_MOST_LINKS = 40

Method = TypeVar("Method", bound=Callable[..., Any])


def _in_turn(method: Method) -> Method:
    """Two processes that change one file at the same time must not each give it a stand-in."""

    @functools.wraps(method)
    def call(shadow: "Shadow", *args: Any, **kwargs: Any) -> Any:
        if shadow._shared is None:
            return method(shadow, *args, **kwargs)
        with shadow._shared.turn():
            return method(shadow, *args, **kwargs)

    return cast(Method, call)


@dataclass
class Shadow:
    """Says where each path really leads. Paths are absolute, and as :meth:`resolve` gives them.

    A file that is changed or made gets a stand-in in ``scratch``, and one that is removed gets a stand-in that does
    not exist. New folders are real, with the new files in them, so that other programs find them too.

    Attributes:
        is_shared: Whether all processes with this ``scratch`` see each other's changes, also those of earlier ones.
        keeps_new: Whether new files and folders are real and stay, as a data set that is downloaded should.
        kept: Those.
        stand_ins: By folder and name.
        made: The real files and folders that :meth:`clear` removes.
        exempt: The folders and files that are no user's: caches, and what ``tempfile`` makes.
    """

    scratch: str
    is_shared: bool = False
    keeps_new: bool = False
    kept: dict[str, None] = field(default_factory=dict)
    stand_ins: dict[str, dict[str, str]] = field(default_factory=dict)
    made: set[str] = field(default_factory=set)
    exempt: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.scratch = os.path.realpath(self.scratch)
        self._temporary = os.path.realpath(tempfile.gettempdir())
        self._around_us = {Path.cwd(), *Path.cwd().parents, Path(self._temporary)}  # These are no caches.
        caches = filter(None, [sys.pycache_prefix, *map(os.environ.get, _CACHE_VARIABLES)])
        self.exempt |= {self.scratch, *map(os.path.realpath, caches)}
        self._shared = SharedChanges(os.path.join(self.scratch, "changes"), self._take_in) if self.is_shared else None

    def catch_up(self) -> None:
        """Learn what other processes have changed. The methods that change something do so by themselves."""
        if self._shared is not None:
            self._shared.catch_up()

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        """Like ``os.path.realpath``. Without ``follow``, a link at the end stays."""
        folder, name = os.path.split(path)
        if folder == path or _NOT_FILES.match(path):
            return path
        folder = self.resolve(folder, links=links)
        path = os.path.normpath(os.path.join(folder, name))
        if follow and links < _MOST_LINKS and os.path.islink(self.to_read(path)):
            return self.resolve(os.path.join(folder, os.readlink(self.to_read(path))), links=links + 1)
        return path

    def to_read(self, path: str) -> str:
        folder, name = os.path.split(path)
        return self.stand_ins.get(folder, {}).get(name, path)

    @_in_turn
    def to_write(self, path: str, keeps_content: bool = True) -> str:
        """Where to change or make this file."""
        place, folder = self.to_read(path), os.path.dirname(path)
        if self.is_ours(path):
            return path
        if not os.path.isdir(self.to_read(folder)):
            raise _error(errno.ENOENT, path)
        if place != path:
            return place
        if not os.path.lexists(path):
            is_real = folder in self.made or (self.keeps_new and self.to_read(folder) == folder)
            return self._make(path) if is_real else self._stand_in(path)
        if not os.path.isfile(path) and not os.path.islink(path):  # a folder, a pipe or a device
            return path
        place = self._stand_in(path)
        if keeps_content:
            shutil.copy2(path, place, follow_symlinks=False)
        else:
            Path(place).touch()
        return place

    @_in_turn
    def to_create(self, path: str, is_private: bool = False) -> str:
        """Where to make a folder, or a file that must be new. It cannot be in anybody's way, so it is real."""
        folder = os.path.dirname(path)
        if os.path.lexists(self.to_read(path)):
            return self.to_read(path)  # The caller gets its error there.
        if is_private and folder == self._temporary:
            self._note(ShadowChange(Happened.EXEMPTED, path))
        if self._is_exempt(path) or self.to_read(path) != path or self.to_read(folder) != folder:
            return self.to_write(path)
        return self._make(path)

    def is_ours(self, path: str) -> bool:
        """Whether the real thing may be changed."""
        return path in self.made or path in self.kept or self._is_exempt(path)

    def names_in(self, folder: str) -> list[str]:
        names = dict.fromkeys(os.listdir(self.to_read(folder)))
        for name, place in self.stand_ins.get(folder, {}).items():
            if os.path.lexists(place):
                names[name] = None
            else:
                names.pop(name, None)
        return list(names)

    @_in_turn
    def remove(self, path: str) -> None:
        if not self._is_users(path):
            os.remove(self.to_read(path))
            self._note(ShadowChange(Happened.REMOVED, path))
        elif _is_folder(path):
            raise _error(errno.EISDIR, path)
        elif not os.path.lexists(path):
            raise _error(errno.ENOENT, path)
        else:
            self._stand_in(path)

    @_in_turn
    def remove_folder(self, path: str) -> None:
        if self.names_in(path):
            raise _error(errno.ENOTEMPTY, path)
        if self._is_users(path):
            self._stand_in(path)
        else:
            os.rmdir(self.to_read(path))
            self._note(ShadowChange(Happened.REMOVED, path))

    @_in_turn
    def move(self, source: str, target: str) -> None:
        place = self.to_read(source)
        os.lstat(place)  # It must be there.
        if source == target:
            return
        if self._is_exempt(source) and self._is_exempt(target):
            os.replace(place, target)
        elif _is_folder(place):
            self._move_folder(source, target)
        elif _is_folder(self.to_read(target)):
            raise _error(errno.EISDIR, target)
        else:
            new = self.to_write(target, keeps_content=False)
            with suppress(FileNotFoundError):
                os.remove(new)
            shutil.move(self.to_write(source), new)  # The scratch folder may be on another disk.
            self._note(ShadowChange(Happened.REMOVED, source))

    @_in_turn
    def link(self, source: str, target: str) -> None:
        """A copy serves, as a write through a hard link would reach the user's file."""
        if os.path.lexists(self.to_read(target)):
            raise _error(errno.EEXIST, target)
        if self._is_exempt(source) and self._is_exempt(target):
            os.link(source, target)
        else:
            shutil.copy2(self.to_read(source), self.to_write(target))

    @_in_turn
    def clear(self) -> None:
        """Forget all changes, and remove what was made. A folder stays if others have put something in."""
        for path in sorted(self.made, reverse=True):
            with suppress(OSError):
                if _is_folder(path):
                    os.rmdir(path)
                else:
                    os.remove(path)
        self._note(ShadowChange(Happened.CLEARED))

    def _note(self, change: ShadowChange) -> None:
        if self._shared is not None:
            self._shared.add(change)
        self._take_in(change)

    def _take_in(self, change: ShadowChange) -> None:
        match change.what:
            case Happened.MADE:
                self.made.add(change.path)
            case Happened.REMOVED:
                self.made.discard(change.path)
            case Happened.KEPT:
                self.kept[change.path] = None
            case Happened.EXEMPTED:
                self.exempt.add(change.path)
            case Happened.REPLACED:
                folder, name = os.path.split(change.path)
                self.stand_ins.setdefault(folder, {})[name] = change.stand_in
            case Happened.CLEARED:
                self.made.clear()
                self.stand_ins.clear()

    def _move_folder(self, source: str, target: str) -> None:
        if target.startswith(source + os.sep):
            raise _error(errno.EINVAL, target)
        if os.path.lexists(self.to_read(target)):
            self.remove_folder(target)
        os.mkdir(self.to_create(target))
        for name in self.names_in(source):
            self.move(os.path.join(source, name), os.path.join(target, name))
        self.remove_folder(source)

    def _make(self, path: str) -> str:
        self._note(ShadowChange(Happened.KEPT if self.keeps_new else Happened.MADE, path))
        return path

    def _stand_in(self, path: str) -> str:
        """It has the file's name, which ``torch.save`` writes into the file."""
        home = os.path.join(self.scratch, uuid.uuid4().hex)
        os.mkdir(home)
        place = os.path.join(home, os.path.basename(path))
        self._note(ShadowChange(Happened.REPLACED, path, place))
        return place

    def _is_users(self, path: str) -> bool:
        """Whether the real thing is still in view, and must be left alone."""
        return not self.is_ours(path) and self.to_read(path) == path

    def _is_exempt(self, path: str) -> bool:
        if _NOT_FILES.match(path) or path.endswith(".lock"):  # A lock works only if all see it.
            return True
        places = {Path(path), *Path(path).parents} - self._around_us
        return any(str(place) in self.exempt or place.name.startswith(_CACHES) for place in places)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
