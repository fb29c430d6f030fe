"""Doing something at an exact moment of a save, on a disk and at a URL."""

import functools
import sys
from contextlib import contextmanager

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

_listeners = []
_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def _tell(event, path):
    for listener in list(_listeners):
        listener(event, str(path))


@functools.cache
def _start_listening():
    """Python takes no audit hook away, and calls it for each id(). So conftest.py runs the tests that need it last."""
    sys.addaudithook(lambda event, arguments: _listeners and event in _EVENTS and _tell(event, arguments[0]))


@contextmanager
def before_each_operation(listener):
    """The listener gets the name of each operation on a file, and its path. It does not hear its own."""

    def listen(event, path):
        _listeners.remove(listen)
        try:
            listener(event, path)
        finally:
            _listeners.append(listen)

    _start_listening()
    _listeners.append(listen)
    try:
        yield
    finally:
        _listeners.remove(listen)


class Watched(MemoryFileSystem):
    """``watched://``: storage in memory that tells the listeners of its requests."""

    protocol = "watched"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("watched://"))

    def put_file(self, lpath, rpath, **options):
        _tell("put", rpath)
        super().put_file(lpath, rpath, **options)

    def pipe_file(self, path, value, **options):
        _tell("put", path)
        super().pipe_file(path, value, **options)

    def rm_file(self, path):
        _tell("delete", path)
        if not self.exists(path):
            raise LookupError(path)  # As for hf://, this is no FileNotFoundError.
        super().rm_file(path)


fsspec.register_implementation("watched", Watched)


def files_at(url):
    system, root = fsspec.core.url_to_fs(url)
    return [name.removeprefix(f"{root}/") for name in system.find(root)]
