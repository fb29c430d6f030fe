"""Walks over the pieces in a piece."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ...support import torch_private
from .attached_state import stateful_attributes
from .piece import Piece
from .slot import role_of, slot_of


def parts(piece: Piece) -> list[Piece]:
    """The children of a piece that arranges others, in order."""
    return list(torch_private.children(piece).values())


def branches(piece: Piece) -> dict[str, Piece]:
    """Those of a dict, by name. Empty for any other piece."""
    names = slot_of(piece).branches
    return dict(zip(names, parts(piece), strict=True)) if names else {}


def inside(piece: Piece) -> Iterator[tuple[str, Piece]]:
    """The pieces that this one holds, by name."""
    for name, item, _ in stateful_attributes(piece):
        yield from pieces_in(name, item)


def pieces_in(name: str, item: Any) -> Iterator[tuple[str, Piece]]:
    if isinstance(item, Piece):
        yield name, item
    elif isinstance(item, (nn.ModuleList, nn.ModuleDict)):
        for key, child in item.named_children():
            yield from pieces_in(f"{name}/{key}", child)


def all_pieces(piece: Piece) -> Iterator[Piece]:
    """This piece and all inside it."""
    yield piece
    for _, child in inside(piece):
        yield from all_pieces(child)


def arranged(piece: Piece) -> Iterator[Piece]:
    """The pieces that are in the pipe here, without those that a step or an op holds for itself."""
    if role_of(piece).arranges:
        for child in parts(piece):
            yield from arranged(child)
    else:
        yield piece
