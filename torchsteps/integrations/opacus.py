"""Opacus's optimizers for several ranks."""

from typing import Any


def exchanges_gradients(optimizer: Any) -> bool:
    """Whether its ``step`` adds up the ranks' clipped gradients. A weight on a rank's loss would change those."""
    own_classes = (base for base in type(optimizer).__mro__ if base.__module__.startswith("opacus."))
    return any("reduce_gradients" in vars(base) for base in own_classes)
