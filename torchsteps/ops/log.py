"""Writing values to the standard ``logging``."""

import logging
from collections.abc import Mapping
from typing import Any

from ..engine.pieces.piece import Op
from ..engine.pieces.slot import role
from ..results.values import by_key
from ..support.argument_checks import check_choice, check_count
from ..support.errors import PipeError
from ..support.readable import format_value, format_values
from ..support.terminal import printable


@role(takes_16_bits=True)
class Log(Op):
    """Writes what passes to a logger, on rank 0, and passes it on.

    Args:
        logger: A logger or its name.
        level: The level, as a number or a name.

    >>> import logging, sys
    >>> logger = logging.Logger("demo")
    >>> logger.addHandler(logging.StreamHandler(sys.stdout))
    >>> report = (train | {"samples": ts.Select(2) | ts.pipe(len) | ts.Sum()} | ts.Epoch(1) | ts.Log(logger)).run(
    ...     verbose=False
    ... )
    epoch 1, step 4: samples 32
    """

    def __init__(self, logger: logging.Logger | str = "torchsteps", level: int | str = logging.INFO) -> None:
        super().__init__()
        self.logger = logging.getLogger(logger) if isinstance(logger, str) else logger
        if not all(hasattr(self.logger, name) for name in ("isEnabledFor", "log")):
            raise PipeError(f"logger must be a logging.Logger or the name of one, not {logger!r}.")
        if isinstance(level, str):
            check_choice("level", level.upper(), logging.getLevelNamesMapping())
            level = logging.getLevelNamesMapping()[level.upper()]
        self.level = check_count("level", level, least=0)

    def forward(self, /, *args: Any, **kwargs: Any) -> None:
        """Log the input. Nothing is read from the device unless the level is enabled."""
        context = self.context
        if context.rank == 0 and not context.dry and self.logger.isEnabledFor(self.level):
            value = by_key(args, kwargs) if kwargs else args[0] if len(args) == 1 else args
            text = format_values(value) if isinstance(value, Mapping) else format_value(value)
            stage = f"{printable(context.stage)}, " if context.stage else ""
            self.logger.log(self.level, "%sepoch %d, step %d: %s", stage, context.epoch + 1, context.step, text)
