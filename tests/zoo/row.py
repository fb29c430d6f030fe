"""What the table says of a program."""

import re
from dataclasses import dataclass, field

from tests.zoo.running import Script


@dataclass(frozen=True)
class Fault:
    """A promise that torchsteps does not keep yet. Its test must fail, and only in this way.

    Attributes:
        reason: The fault, in words for the manual.
        sign: A pattern that each of the problems found must match.
        without: Arguments that take the cause out of the program. With them, the promise must hold.
    """

    reason: str
    sign: str
    without: dict | None = None

    def explains(self, problem):
        return bool(re.search(self.sign, problem, re.DOTALL))


@dataclass(frozen=True)
class DoesNotApply:
    reason: str


@dataclass(frozen=True)
class Row:
    """A line of the table.

    Attributes:
        function: What builds the program, as ``"module.function"`` in ``programs/``.
        title: What it is, for the manual.
        variants: Arguments for the function, by name. Each variant is tested, and all share the line.
        cells: The promises, by the names of their checks, that have a ``Fault`` or do not apply.
        stops: The batch boundaries at which to stop, where some are of special interest.
        replays: Whether ``Capture`` replays any batch.
        rounds: Whether the pipe equals the plain loop only up to rounding.
        noise: A pattern for weights that have no effect, such as a bias before a norm. Their gradients are rounding
            errors, which Adam makes into full steps. So they are compared only where all bits must be the same.
    """

    function: str
    title: str
    variants: dict = field(default_factory=lambda: {"": {}})
    cells: dict = field(default_factory=dict)
    stops: tuple = ()
    replays: bool = True
    rounds: bool = False
    noise: str | None = None

    @property
    def has_ranks(self):
        return not isinstance(self.cells.get("two_ranks"), DoesNotApply)

    def scripts(self):
        return {
            f"{self.function}-{name}".rstrip("-"): Script(self.function, options)
            for name, options in self.variants.items()
        }
