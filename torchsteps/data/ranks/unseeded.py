"""Ranks that take turns at one stream must see one order, also if it makes a generator with no seed as it goes."""

import mmap
import random
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import get_worker_info

from ...integrations import numpy
from ...support import randomness
from ...support.patching import StandIn, standing_in


class _InForce(threading.local):
    seeds: "CommonSeeds | None" = None


_current = _InForce()


class CommonSeeds:
    """For one pass. ``seed`` is the same on all ranks. A worker that is forked inside :meth:`in_force` stays inside."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._given = Counter[Any]()  # for each place in the code, as some library may ask on one rank only
        self._flags = mmap.mmap(-1, 2)  # which forked workers share: whether one was given, and whether it is over

    @property
    def has_given_one(self) -> bool:
        return bool(self._flags[0])

    def end(self) -> None:
        self._flags[1] = True

    @contextmanager
    def in_force(self) -> Iterator[None]:
        outer, _current.seeds = _current.seeds, self
        try:
            with standing_in(_STAND_INS):
                yield
        finally:
            _current.seeds = outer

    def next_for(self, place: Any) -> int | None:
        if self._flags[1]:
            return None
        self._flags[0] = True
        self._given[place] += 1
        worker = get_worker_info()
        return randomness.derive(self._seed, worker and worker.id, place, self._given[place])


def _common_seed() -> int | None:
    if _current.seeds is None:
        return None
    caller = sys._getframe(2)
    while caller.f_globals is vars(random) and caller.f_back is not None:
        caller = caller.f_back
    return _current.seeds.next_for((caller.f_globals.get("__name__"), caller.f_lineno))


def _stand_ins() -> Iterator[StandIn]:
    seed = random.Random.seed

    def seed_of_python(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seed(generator, _common_seed() if a is None else a, version)

    yield StandIn(random.Random, "seed", seed, seed_of_python)
    if (source := numpy.source_of_seeds()) is not None:
        draw = getattr(*source)

        def seed_of_numpy(bits: int) -> Any:
            return _common_seed() or draw(bits)

        yield StandIn(*source, draw, seed_of_numpy)


_STAND_INS = list(_stand_ins())
