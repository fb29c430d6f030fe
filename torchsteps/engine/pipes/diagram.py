"""A pipe as a picture, for Jupyter.

Styles are inline, as notebooks drop style sheets from output that is not trusted. Text takes the page's colour and
all else is a translucent tint, so one picture suits light and dark themes.
"""

from html import escape
from typing import Any

from ...support import terminal
from ..pieces import tree
from ..pieces.piece import Piece
from ..pieces.slot import PieceKind, kind_of, label_of, role_of
from .pipe_text import is_row

_STEP, _DRIVER, _OP, _ACCUMULATOR, _GREY = "59,130,246", "234,138,20", "34,170,110", "160,100,235", "128,128,128"
_TINTS = {PieceKind.STEP: _STEP, PieceKind.DRIVER: _DRIVER}
_ROW = "display:flex;flex-wrap:wrap;align-items:center;gap:6px;min-width:0"


def diagram(piece: Piece) -> str:
    style = "font:13px/1.35 system-ui,sans-serif;display:flex;overflow-x:auto;padding:4px 0"
    # Two of the classes keep MathJax from reading a name with dollar signs as a formula.
    return f'<div class="torchsteps-pipe tex2jax_ignore mathjax_ignore" style="{style}">{_draw(piece)}</div>'


def _box(style: str, *content: str) -> str:
    return f'<div style="{style}">{"".join(content)}</div>'


def _draw(piece: Any) -> str:
    if branches := tree.branches(piece):
        return _branches(branches)
    if is_row(piece):
        return _pipeline(tree.parts(piece))
    if role_of(piece).arranges:
        options = ", ".join(item for item in piece.printed_arguments() if isinstance(item, str))
        inner = [_draw(item) for item in piece.printed_arguments() if not isinstance(item, str)]
        return _frame(label_of(piece), options, inner, f"dashed rgba({_GREY},.8)")
    return _chip(piece)


def _pipeline(pieces: list[Piece]) -> str:
    row: list[str] = []
    for piece in pieces:
        if row and role_of(piece).makes is not None:  # A loop encloses what it repeats.
            row = [_frame(f"↻ {label_of(piece)}", piece.extra_repr(), row, f"solid rgba({_DRIVER},.7)")]
        else:
            row.append(_draw(piece))
    return _row(row)


def _row(parts: list[str]) -> str:
    # An arrow stays with the piece that it points at, when the row wraps.
    arrow = '<span style="opacity:.6">→</span>'
    return _box(_ROW, parts[0], *(_box(f"{_ROW};flex-wrap:nowrap", arrow, part) for part in parts[1:]))


def _branches(branches: dict[str, Piece]) -> str:
    style = "display:grid;grid-template-columns:auto minmax(0,1fr);align-items:center;justify-items:start;gap:6px 8px"
    bracket = f"border-left:2px solid rgba({_GREY},.7);border-radius:6px;padding:3px 0 3px 8px"
    cells = (_box("font-style:italic", escape(name)) + _draw(branch) for name, branch in branches.items())
    return _box(f"{style};{bracket}", *cells)


def _frame(name: str, detail: str, row: list[str], border: str) -> str:
    title = _box("margin-bottom:5px", f'<b>{escape(name)}</b> <span style="opacity:.75">{escape(detail)}</span>')
    style = f"border:1px {border};border-radius:8px;padding:5px 8px 8px;background:rgba({_GREY},.05)"
    return _box(style, title, _row(row))


def _chip(piece: Piece) -> str:
    name, text = label_of(piece), terminal.message(repr(piece))
    detail = text[len(name) + 1 : -1] if text.startswith(f"{name}(") else ""
    tint = _ACCUMULATOR if role_of(piece).accumulates else _TINTS.get(kind_of(piece), _OP)
    style = f"border:1px solid rgba({tint},.7);background:rgba({tint},.15);border-radius:6px;padding:3px 8px"
    small = _box("font-size:11px;opacity:.8;max-width:220px;overflow-wrap:break-word", escape(detail)) if detail else ""
    return _box(style, f"<b>{escape(name)}</b>", small)
