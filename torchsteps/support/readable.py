"""Numbers and times as people read them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from . import secrets
from .scalars import to_python
from .terminal import printable


def format_value(value: Any, name: object = "") -> str:
    value = to_python(value)
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or 1e-2 <= abs(value) < 1e4 else f"{value:.3e}"
    if isinstance(value, complex):
        return f"{format_value(value.real)}{'-' if value.imag < 0 else '+'}{format_value(abs(value.imag))}j"
    if isinstance(value, Tensor):
        return f"tensor{tuple(value.shape)}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(format_value, value))})" if len(value) <= 8 else f"{len(value)} items"
    if isinstance(value, str):
        return printable(secrets.masked_text(str(name), value))
    return str(value) if isinstance(value, int) else type(value).__name__


def format_values(values: Mapping[Any, Any]) -> str:
    return "  ".join(f"{printable(str(name))} {format_value(value, name)}" for name, value in values.items())


def format_seconds(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"
