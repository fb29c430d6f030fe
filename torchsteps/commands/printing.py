"""Tables and JSON for the terminal."""

import json
import math
from collections.abc import Sequence
from typing import Any

from ..support.readable import format_value
from ..support.terminal import printable


def as_json(content: Any) -> str:
    """Strict JSON: NaN and the infinities are text."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return list(map(strict, value))
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(content), indent=2)


def cell(value: Any) -> str:
    if value is None:
        return "-"
    return printable(value) if isinstance(value, str) else format_value(value)


def table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [list(map(cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def size(count: int | None) -> str | None:
    if count is None:
        return None
    power = min(len(str(count)) - 1, 12) // 3
    return f"{count / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
