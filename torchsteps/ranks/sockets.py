"""The sockets of our process groups."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

Socket = tuple[int, int]  # its descriptor and its inode

_ours: set[Socket] = set()


@contextmanager
def noting() -> Iterator[set[Socket]]:
    """Those that are opened inside are ours. The set has them afterwards."""
    before = _all_open()
    new: set[Socket] = set()
    yield new
    new.update(_all_open() - before)
    _ours.update(new)


def is_open(socket: Socket) -> bool:
    """gloo closes its end as soon as the other rank has, whether or not a message is under way."""
    return _socket_at(socket[0]) == socket


def _socket_at(descriptor: int) -> Socket | None:
    with suppress(OSError):
        status = os.fstat(descriptor)
        if stat.S_ISSOCK(status.st_mode):
            return descriptor, status.st_ino
    return None


def _all_open() -> set[Socket]:
    if not os.path.isdir("/dev/fd"):
        return set()
    return set(filter(None, (_socket_at(int(name)) for name in os.listdir("/dev/fd"))))


def _let_go_in_child() -> None:
    """A loader's workers would hold our connections open, and no other rank would notice that this one has ended."""
    for descriptor, _ in filter(is_open, _ours):
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, descriptor)
        os.close(nothing)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
