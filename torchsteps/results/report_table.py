"""A report as a table, in plain text and in HTML."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

from ..progress import LoopProgress
from ..support.readable import format_value
from ..support.terminal import message, printable
from .value_parts import whole_of

_HEAD = ("name", "last", "min", "max", "values")
_WIDEST = 40


@dataclass(repr=False)
class Results:
    """The fields of a ``Report``, which describes them."""

    history: dict[str, list[Any]] = field(default_factory=dict)
    steps: dict[str, list[int]] = field(default_factory=dict)
    epochs: dict[str, list[int]] = field(default_factory=dict)
    last: dict[str, Any] = field(default_factory=dict)
    state_loss_map: Mapping[int, float] = field(default_factory=dict)
    progress: dict[str, LoopProgress] = field(default_factory=dict)
    seed: int | None = None
    stop_reason: str | None = None
    resumed_from: str | None = None
    profile: Mapping[str, float] | None = None
    replayed: dict[str, int] = field(default_factory=dict)
    recoveries: list[dict[str, Any]] = field(default_factory=list)


def text(report: Results) -> str:
    lines = [_title(report)]
    if rows := _rows(report):
        table = [_HEAD, *rows]
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines += ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in table]
    if report.profile:
        lines += ["", repr(report.profile)]
    return "\n".join(lines)


def markup(report: Results) -> str:
    parts = [f"<p>{escape(_title(report))}</p>"]
    if rows := _rows(report):
        body = "".join(_tags("td", row) for row in rows)
        parts.append(f"<table><thead>{_tags('th', _HEAD)}</thead><tbody>{body}</tbody></table>")
    if report.profile:
        parts.append(f"<pre>{escape(repr(report.profile))}</pre>")
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _tags(tag: str, row: tuple[str, ...]) -> str:
    cells = (f'<{tag} style="text-align: {"right" if i else "left"}">{escape(x)}</{tag}>' for i, x in enumerate(row))
    return f"<tr>{''.join(cells)}</tr>"


def _title(report: Results) -> str:
    epochs = max((numbers[-1] + 1 for numbers in report.epochs.values() if numbers), default=0)
    facts = []
    for count, unit in (epochs, "epoch"), (len(report.state_loss_map), "step"):
        if count:
            facts.append(f"1 {unit}" if count == 1 else f"{count} {unit}s")
    named = ("seed", report.seed), ("resumed from", report.resumed_from), ("stopped:", report.stop_reason)
    facts += [f"{words} {value}" for words, value in named if value is not None]
    facts += [f"{count} batches of {stage} replayed" for stage, count in report.replayed.items()]
    if report.recoveries:
        facts.append(f"recoveries: {len(report.recoveries)}")
    return printable(message(f"Report: {', '.join(facts) or 'empty'}"))


def _rows(report: Results) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for name, last in report.last.items():
        if whole_of(name, report.last):
            continue
        values = report.history.get(name, [])
        # NaN and complex numbers have no place in an order.
        ordered = [value for value in values if value == value and not isinstance(value, complex)]
        extremes = (_cell(min(ordered)), _cell(max(ordered))) if ordered else ("", "")
        rows.append((printable(str(name)), _cell(last, name), *extremes, str(len(values) or "")))
    return rows


def _cell(value: Any, name: str = "") -> str:
    words = format_value(value, name)
    return words if len(words) <= _WIDEST else f"{words[: _WIDEST - 3]}..."
