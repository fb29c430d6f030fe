"""A pipe as text, laid out as it would be written."""

import textwrap
from typing import Any

from ...support import terminal
from ..pieces import tree
from ..pieces.slot import label_of, role_of, slot_of
from ..protocols import PrintsAsCall

_WIDTH = 100


def layout(piece: Any, room: int = _WIDTH) -> str:
    """The piece on one line if it fits into ``room`` characters, else on several."""
    if branches := {f"{name!r}: ": branch for name, branch in tree.branches(piece).items()}:
        entries = [head + _enclosed(branch, room - 4, len(head)) for head, branch in branches.items()]
        return _fitted("{" + ", ".join(entries) + "}", room) or _block("{", ",\n".join(entries) + ",", "}")
    if is_row(piece):
        parts = [layout(part, room - 2) for part in tree.parts(piece)]
        return _fitted(" | ".join(parts), room) or "\n| ".join(parts)
    if role_of(piece).arranges:
        return _call(label_of(piece), piece.printed_arguments(), room)
    return terminal.message(repr(piece))


def is_row(piece: Any) -> bool:
    """Whether it is a pipeline. The others that arrange pieces are dicts, or print as a call with arguments."""
    return role_of(piece).arranges and not slot_of(piece).branches and not isinstance(piece, PrintsAsCall)


def _call(name: str, arguments: list[Any], room: int) -> str:
    """A piece that takes another among its arguments."""
    texts = [item if isinstance(item, str) else layout(item, room - 5) for item in arguments]
    return _fitted(f"{name}({', '.join(texts)})", room) or _block(f"{name}(", ",\n".join(texts) + ",", ")")


def _enclosed(piece: Any, room: int, used: int) -> str:
    text = layout(piece, room - used)
    return _block("(", layout(piece, room - 4), ")") if "\n" in text and is_row(piece) else text


def _fitted(line: str, room: int) -> str | None:
    return line if len(line) <= room and "\n" not in line else None


def _block(opening: str, body: str, closing: str) -> str:
    return f"{opening}\n{textwrap.indent(body, '    ')}\n{closing}"
