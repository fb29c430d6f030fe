"""The sockets of our process groups."""

import os
import socket
import stat
from collections.abc import Callable, Iterator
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


def to_other_ranks(candidates: set[Socket], gather: Callable[[set[int]], list[set[int]]]) -> set[Socket]:
    """Those of a new group that lead to one of its ranks. Another thread may have opened some of its own meanwhile."""
    ports = {one: _ports(one) for one in candidates}
    listening = set[int]().union(*gather({own for own, peer in ports.values() if own and peer is None}))
    return {one for one, (own, peer) in ports.items() if peer is not None and listening & {own, peer}}


def _ports(one: Socket) -> tuple[int, int | None]:
    """Its own and its peer's, or None for that if it listens. 0 if it has no such thing."""
    with suppress(OSError), socket.socket(fileno=os.dup(one[0])) as opened:
        if opened.family in (socket.AF_INET, socket.AF_INET6):
            listens = opened.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            return opened.getsockname()[1], None if listens else opened.getpeername()[1]
    return 0, 0


def is_open(one: Socket) -> bool:
    """gloo closes its end as soon as the other rank has, whether or not a message is under way."""
    return _socket_at(one[0]) == one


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
