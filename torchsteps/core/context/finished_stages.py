"""What a resume skips."""

from collections.abc import Callable
from typing import Any

from ...base.errors import warn
from ...base.keys import Stage
from ..results.state import RunState


class FinishedStages:
    """Keeps the results of this epoch's finished stages, each under the names of the calls that led to it.

    A resume calls the epoch again from the top, and these stages then return their results without running.
    """

    def __init__(self, state: RunState) -> None:
        self._state, self._key = state, ""

    def run_or_recall(self, name: str, call: Callable[[], Any]) -> Any:
        results, outer = self._state.finished_stages, self._key
        key = self._key = f"{outer}\n{name}"
        try:
            if key not in results:
                value = call()
                self.forget_inner()
                results[key] = value
            elif lost := results.pop(Stage.LOST.format(key), None):
                warn(
                    f"The stage {name!r} had finished before this resume, and its {', '.join(map(repr, lost))} could "
                    "not be saved, so this epoch's record lacks that. To keep it, return tensors, arrays, numbers or "
                    "text from the stage, and make any figure or object from those after Epoch."
                )
            return results[key]
        finally:
            self._key = outer

    def forget_inner(self) -> None:
        """Drop the results of the stages inside the call that is running. Between epochs that is all of them."""
        results = self._state.finished_stages
        for key in [key for key in results if key.startswith(f"{self._key}\n")]:
            del results[key]
