"""The outputs of Hugging Face's models, each of which is a mapping and a tuple."""

from typing import Any


def as_tuple(output: Any) -> tuple[Any, ...] | None:
    """Its values by position, or None if this is no such output."""
    return output.to_tuple() if hasattr(output, "to_tuple") else None
