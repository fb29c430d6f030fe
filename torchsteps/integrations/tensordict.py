"""TensorDict, which looks like a mapping and behaves like a batch."""

import sys
from collections.abc import Mapping
from typing import Any


def is_tensordict(value: Any) -> bool:
    """A TensorDict or a tensorclass. Its length and its iteration go by samples, and it has no truth value."""
    library = sys.modules.get("tensordict")
    return library is not None and not isinstance(value, type) and bool(library.is_tensor_collection(value))


def is_tensordict_class(cls: type) -> bool:
    library = sys.modules.get("tensordict")
    return library is not None and bool(library.is_tensor_collection(cls))


def load_state(thing: Any, state: Any) -> None:
    """``thing.load_state_dict(state)``. That of a TensorDict refuses a state with other keys, which a run may add."""
    if not (is_tensordict(thing) and isinstance(thing, Mapping)):
        thing.load_state_dict(state)
        return
    live: Any = thing
    is_flat = set(state) != set(live.keys())  # Nested keys are joined with dots.
    saved = sys.modules["tensordict"].TensorDict()
    saved.load_state_dict(state, strict=False, assign=True, from_flatten=is_flat)
    for key, value in list(live.items(include_nested=True, leaves_only=True)):
        if getattr(saved.get(key, None), "shape", None) != value.shape:
            del live[key]
    live.load_state_dict(state, strict=False, from_flatten=is_flat)
