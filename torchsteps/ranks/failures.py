"""After an error on one rank: freeing the others, and telling them the cause."""

import datetime
import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from ..support import torch_private_ranks
from . import sockets
from .group import Ranks

EVERY_RANK = "Every rank must call run(), or the Trainer's method. To do that on one rank alone, pass alone=True."
GRACE_SECONDS = 10.0  # A rank that is only busy gets to our next message by itself.
SECONDS_TO_JOIN = 2.0  # For so long a failed rank waits for the others to begin its save, before it tells them.

_LOOK_SECONDS = 0.5
_NEVER_SENT = 0x7570  # the tag of a message
_OF_GLOO = re.compile(r"gloo/transport|pair closure")
_TIMED_OUT = re.compile(r"timed out|wait timeout", re.IGNORECASE)


class Lookout:
    """Frees a rank that waits for a failed one where our messages do not reach it: on its device, or in the script's
    own process groups. Those would time out only after half an hour.
    """

    def __init__(self, world: Ranks, scripts_groups: Iterable[Any]) -> None:
        self._world = world
        self._groups = list(scripts_groups)
        self._ended = threading.Event()
        self._has_cut = False
        if self._groups or world.device:
            threading.Thread(target=self._look_out, name="torchsteps-lookout", daemon=True).start()

    def end(self) -> bool:
        """Returns whether it has closed those connections."""
        self._ended.set()
        return self._has_cut

    def _look_out(self) -> None:
        while not _has_lost_a_rank(self._world):
            if self._ended.wait(_LOOK_SECONDS):
                return
        if self._ended.wait(GRACE_SECONDS):
            return
        self._has_cut = True
        for group in [*self._groups, *(ranks.group for ranks in self._world.with_subgroups())]:
            _cut(group)


def abandon(world: Ranks, error: BaseException, was_freed: bool, has_begun: bool) -> str | None:
    """Close our connections, so that no rank waits for this one. Returns a note for the error, if its cause is known.

    Only the training thread may call this. ``saving`` stays open for a checkpoint that is being written.

    Args:
        was_freed: Whether a ``Lookout`` has ended this rank's wait.
        has_begun: Whether all ranks have been seen in this run.
    """
    if world.control is None:
        return None
    key = f"torchsteps/failure/{world.control.group_name}"
    is_lost = _is_loss_of_a_rank(error, world, was_freed)
    own = "" if is_lost else f"rank {world.rank} failed with {type(error).__name__}: {error}"
    first = ""  # the failure that was reported first
    store = None
    with suppress(RuntimeError):  # The store is gone if the process that held it is.
        store = torch_private_ranks.shared_store()
        store.set(f"{key}/{world.rank}", "alive")
        first = store.compare_set(key, "", own).decode()
    for ranks in world.with_subgroups():
        control, group = ranks.control, ranks.group
        ranks.control = ranks.group = None
        _close(control)
        _close(group)
    if not is_lost:
        return f"another rank has not come. {EVERY_RANK}" if is_timeout(error) and not has_begun else None
    if first:
        return f"this followed from an error elsewhere: {first}"
    if has_begun:
        return f"this followed from an error elsewhere: {_missing(world, store, key)} has died or was killed"
    return f"{_missing(world, store, key)} has ended before this run began. {EVERY_RANK}"


def abandon_saving(world: Ranks) -> None:
    saving, world.saving = world.saving, None
    _close(saving)


def is_timeout(error: BaseException) -> bool:
    return any(_is_of_connections(cause) and _TIMED_OUT.search(str(cause)) for cause in _causes(error))


def _is_loss_of_a_rank(error: BaseException, world: Ranks, was_freed: bool) -> bool:
    """A device's library raises alike for faults of its own rank. Then the connections to the others still stand."""
    causes = _causes(error)
    if was_freed and causes:
        return True
    if is_timeout(error):
        return False
    if any(_OF_GLOO.search(str(cause)) for cause in causes):
        return True
    return any(map(_is_of_connections, causes)) and _has_lost_a_rank(world)


def _causes(error: BaseException | None) -> list[RuntimeError]:
    found = []
    while error is not None:
        if isinstance(error, RuntimeError):
            found.append(error)
        error = error.__cause__
    return found


def _is_of_connections(error: RuntimeError) -> bool:
    return isinstance(error, dist.DistError) or _OF_GLOO.search(str(error)) is not None


def _has_lost_a_rank(world: Ranks) -> bool:
    return not all(map(sockets.is_open, world.sockets))


def _missing(world: Ranks, store: Any, key: str) -> str:
    """Who has not reported by now. Those that live notice the closed connections, and do."""
    missing = [rank for rank in range(world.size) if rank != world.rank]
    deadline = time.monotonic() + 1
    with suppress(RuntimeError):
        while len(missing) > 1 and store is not None and time.monotonic() < deadline:
            time.sleep(0.02)
            missing = [rank for rank in missing if not store.check([f"{key}/{rank}"])]
    return f"rank {' or '.join(map(str, missing))}" if missing else "another rank"


def _close(group: Any) -> None:
    if group is not None:
        _cut(group)
        with suppress(RuntimeError, ValueError):
            dist.destroy_process_group(group)


def _cut(group: Any) -> None:
    """gloo has no call that closes its connections, but closes them all when a receive times out.

    A receive from a rank that has gone fails at once and closes nothing, so every rank is tried.
    """
    if group is None:
        return
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError, ValueError):
                group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(datetime.timedelta(milliseconds=1))
    with suppress(RuntimeError, ValueError):
        group.abort()
