"""OmegaConf's lists and dicts, which Hydra hands to a script."""

import sys
from typing import Any


def is_config(value: Any) -> bool:
    """Whether this is a list or a dict of OmegaConf."""
    return isinstance(value, getattr(sys.modules.get("omegaconf"), "Container", ()))


def resolved(config: Any) -> Any:
    """As Python's lists and dicts. Raises if an interpolation has no value."""
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=True)
