"""Races that stay fair on a machine whose speed drifts."""

import gc
import itertools
import random
import statistics
import time

from .settings import is_peer

_LEAST_ROUNDS = 5


def timed(function, *args):
    """The seconds that a call takes, and its result. What earlier calls left is collected first."""
    gc.collect()
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def race(contestants, settings, seconds, *, close=(), rare=is_peer, clock=time.monotonic):
    """Call each contestant once to warm up, and then once a round, in a new order each round.

    Args:
        contestants: Functions that return their time, by name.
        seconds: How long to go on, unless the settings give the rounds.
        close: Names that run next to each other, so that drift has little time to tell them apart.
        rare: Says of a name whether it sits out two rounds in three, which leaves time for the tight comparisons.
        clock: Ranks pass one that they share.

    Returns:
        A dict of times for each round.
    """
    start, order, rounds = clock(), random.Random(0), []
    count = settings.rounds or (2 if settings.quick else None)
    # Or a full collection would walk through every imported library, and charge whoever happened to set it off.
    gc.collect()
    gc.freeze()
    for contestant in contestants.values():
        contestant()
    gc.collect()
    gc.freeze()
    for number in range(count) if count else itertools.count():
        names = [name for name in contestants if count or number % 3 == 0 or not rare(name)]
        order.shuffle(names)
        rest = [name for name in names if name not in close]
        middle = len(rest) // 2
        names = [*rest[:middle], *(name for name in names if name in close), *rest[middle:]]
        rounds.append({name: contestants[name]() for name in names})
        if not count and len(rounds) >= _LEAST_ROUNDS and clock() - start > seconds:
            break
    gc.unfreeze()
    return rounds


def quartiles(values):
    """The lower quartile, the median and the upper quartile."""
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else [values[0]] * 3


def times(rounds, name):
    return [each[name] for each in rounds if name in each]


def ratios(rounds, name, baseline):
    """Each time over the baseline's in the same round."""
    return [each[name] / each[baseline] for each in rounds if name in each and baseline in each]
