"""TensorDict, which looks like a mapping and behaves like a batch."""

import sys
from typing import Any


def is_tensordict(value: Any) -> bool:
    """A TensorDict or a tensorclass. Its length and its iteration go by samples, and it has no truth value."""
    library = sys.modules.get("tensordict")
    return library is not None and not isinstance(value, type) and bool(library.is_tensor_collection(value))
