"""The learning rate schedulers of timm and Hugging Face."""

from typing import Any

_PACKAGES = ("torch", "transformers", "diffusers", "timm")


def is_library_factory(function: Any) -> bool:
    """Whether it comes from a library, where an argument after the optimizer need not be the number of steps."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in _PACKAGES


def steps_by_update_too(scheduler: Any) -> bool:
    """timm's have ``step(epoch)`` and ``step_update(num_updates)``. They act on one call, and ignore the other."""
    return hasattr(scheduler, "step_update")


def step_update(scheduler: Any, updates: int) -> None:
    scheduler.step_update(updates)


def acts_on_epochs(scheduler: Any) -> bool:
    """For a scheduler whose ``step`` takes the epoch."""
    return bool(getattr(scheduler, "t_in_epochs", not steps_by_update_too(scheduler)))


def how_to_count_updates(scheduler: Any) -> str:
    """A sentence to add to an error, if there is a way."""
    return " Or build it with t_in_epochs=False." if hasattr(scheduler, "t_in_epochs") else ""
