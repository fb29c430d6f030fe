"""The plain function calls that a piece comes to during a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

Call = Callable[..., Any]


@dataclass(eq=False, slots=True)
class Wire:
    """The calls of one piece or row.

    ``call`` is made in each turn, ``finish`` at the end of a pass, and ``nested`` once a turn is over, for the
    passes of other iterations that are then due.
    """

    piece: nn.Module
    call: Call
    finish: Call | None = None
    nested: Call | None = None
    takes_raw_input: bool = False  # it takes NOTHING and Args as they are
    none_is_nothing: bool = False  # and not "pass the input on"
    accumulates: bool = False
    detached: bool = False  # its output has no autograd graph
    shows_loss: bool = False  # it has put the loss on the loop
