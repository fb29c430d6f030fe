"""The loaders that Accelerate has prepared."""

from typing import Any


def lacks_state(thing: Any) -> bool:
    """Each has a ``state_dict``, which raises unless the script has asked for one that keeps its place."""
    return type(thing).__module__.startswith("accelerate.") and vars(thing).get("use_stateful_dataloader") is False
