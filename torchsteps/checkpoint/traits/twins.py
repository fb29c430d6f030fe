"""Pieces of one class in one place. Their names, ``Mean`` and ``Mean#2``, go by their order."""

from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...support import secrets
from .experiment import Changes


def describe(inventory: Inventory) -> dict[str, str]:
    """How each piece that has state prints."""
    named = {inventory.name_of(place.piece): place.piece for place in running.run.places}
    return {name: secrets.masked(repr(piece)) for name, piece in named.items() if name is not None}


def differences(saved: dict[str, str], now: dict[str, str]) -> Changes:
    """The pieces that have moved, and so would get the state of their twin or none."""
    found: Changes = {}
    for name, text in now.items():
        for other, old in saved.items():
            is_twin = other.partition("#")[0] == name.partition("#")[0]
            if is_twin and old == text and text not in (saved.get(name), now.get(other)):
                found[name, "place"] = f"{text} was {other}, and is now {name}: pieces of one class go by their order"
    return found
