"""Keeping a ``Trainer``'s use of the global generators from the script around it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from ..data import inspection
from ..ranks import launch
from ..ranks.group import Ranks
from ..support import randomness
from ..support.randomness import RandomState
from ..support.tensors import checksum, is_dense


class _Fit(NamedTuple):
    found: RandomState
    reached: RandomState
    weights: list[int]  # checksums of what it left


_latest: "weakref.WeakKeyDictionary[nn.Module, _Fit]" = weakref.WeakKeyDictionary()


@contextmanager
def borrowed_for_training(model: nn.Module) -> Iterator[None]:
    """Inside, the generators are as a plain loop would find them. Afterwards they are as the script has left them.

    So a fit that goes on with a model goes on with its random numbers, and does not shuffle as the last one did.
    """
    with randomness.preserved():
        found, latest = randomness.capture(), _latest.pop(model, None)
        if latest is not None and latest.weights == _checksums(model):
            unused = [key for key in found.keys() & latest.found if randomness.same(found[key], latest.found[key])]
            randomness.restore({key: latest.reached[key] for key in unused})
        yield
        _latest[model] = _Fit(found, randomness.capture(), _checksums(model))


def _checksums(model: nn.Module) -> list[int]:
    return [checksum(parameter) for parameter in model.parameters() if is_dense(parameter)]


@contextmanager
def borrowed_for_evaluation(data: Any, alone: bool) -> Iterator[None]:
    """Undo the draw with which a loader begins, unless the script's own code has drawn too, or may have in workers.

    Such draws stay, as in a plain loop. If not, each call would give the same dropout or augmentation.
    """
    ranks = Ranks() if alone else launch.join()
    is_alone = ranks.size == 1
    found = randomness.capture()
    randomness.move_on()
    after_the_loader = randomness.capture(devices=is_alone)
    randomness.restore(found)
    try:
        yield
    except BaseException:
        randomness.restore(found)
        raise
    now = randomness.capture(devices=is_alone)
    is_unused = randomness.same(now, found) or randomness.same(now, after_the_loader)
    if ranks.first(is_unused and not inspection.workers_of(data)):
        randomness.restore(found)
    elif not is_alone:  # The run has given each rank other generators than it had.
        randomness.restore(found)
        randomness.move_on()
