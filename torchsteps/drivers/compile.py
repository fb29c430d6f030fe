"""Compiling a step."""

import types
from collections.abc import Callable
from typing import Any

import torch

from ..engine.pieces.slot import role
from ..support.argument_checks import check_options
from ..support.errors import refusing
from .autocast import AroundStep

# The compiler would take each value of these counts for a constant, and compile again for the next.
_COUNTS = r".*context\._run\.(state|loop)\..*"


@role(takes_idle_turns=True, same_on_ranks=None)
class Compile(AroundStep):
    """Compiles the step on its left, loss included, with ``torch.compile``.

    The step may read ``self.context`` and log: that causes no graph break, and no recompilation as counts grow.

    Args:
        **options: Arguments of ``torch.compile``.

    >>> stage = Learn(criterion) | ts.Compile(backend="eager") | ts.Optimize(optimizer) | ts.Iteration(model, loader)
    >>> stage.run(verbose=False).progress["train"].total_batches_processed
    4
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = check_options(torch.compile, options, first=1)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the compiled step."""
        return self._entry()(self.body, *args, **kwargs)

    def _entry(self) -> Any:
        if "_compiled" not in vars(self):
            with refusing(f"{self!r} cannot work", "See the arguments of torch.compile"):
                vars(self)["_compiled"] = torch.compile(_new_entry(), **self.options)
        return vars(self)["_compiled"]

    def setup(self) -> None:
        """Tell the compiler that the run's counts change."""
        self._entry()  # Made in a batch, it would be state that a checkpoint cannot hold.
        config = torch.compiler.config
        if _COUNTS not in config.dynamic_sources:
            config.dynamic_sources = ",".join(filter(None, [config.dynamic_sources, _COUNTS]))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_compiled"}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def _enter(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return body(*args, **kwargs)


def _new_entry() -> Callable[..., Any]:
    """A function with a code object of its own. torch keeps at most eight graphs for each, and then gives up."""
    return types.FunctionType(_enter.__code__.replace(), globals())
