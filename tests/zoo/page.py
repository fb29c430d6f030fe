"""The table as the manual shows it. ``python -m tests.zoo.page`` writes it into docs/works-with.md."""

import textwrap
from pathlib import Path

from tests.zoo.promises import PROMISES
from tests.zoo.row import DoesNotApply, Fault
from tests.zoo.table import GROUPS

PAGE = Path(__file__).parents[2] / "docs" / "works-with.md"
PINS = Path(__file__).with_name("constraints.txt")
BEGIN, END = "<!-- From here, python -m tests.zoo.page writes this page. -->\n", "<!-- It ends here. -->\n"


def with_table(page):
    before, rest = page.split(BEGIN)
    _, after = rest.split(END)
    parts = [_group(title, rows) for title, rows in GROUPS.items()]
    versions = [line.replace("==", " ") for line in PINS.read_text().splitlines() if not line.startswith("#")]
    parts.append("### Versions\n\n" + _wrapped(f"The table is tested with {', '.join(versions)}."))
    return before + BEGIN + "\n" + "\n\n".join(parts) + "\n\n" + END + after


def _group(title, rows):
    lines = [
        f"### {title}",
        "",
        "| program | plain loop | resume | two ranks | `Capture` | no warning |",
        "|---" * 6 + "|",
    ]
    reasons = []
    for row in rows:
        lines.append(f"| {row.title} | " + " | ".join(_cell(row, promise, reasons) for promise in PROMISES) + " |")
    if reasons:
        lines += ["", *(_wrapped(f"{number}. {reason}", "   ") for number, reason in enumerate(reasons, 1))]
    return "\n".join(lines)


def _cell(row, promise, reasons):
    cell = row.cells.get(promise)
    if isinstance(cell, (Fault, DoesNotApply)):
        reasons.append(cell.reason)
        return f"**no** ({len(reasons)})" if isinstance(cell, Fault) else f"does not apply ({len(reasons)})"
    if promise == "plain_loop" and row.rounds:
        return "up to rounding"
    if promise == "capture" and not row.replays:
        return "no faster"
    return "yes"


def _wrapped(text, indent=""):
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
