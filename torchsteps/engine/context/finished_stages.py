"""What a resume skips."""

from collections.abc import Callable
from typing import Any

from ...results.run_state import RunState
from ...results.stage_results import StageKey, key_of_lost
from ...results.values import Named, as_named, join
from ...support.errors import warn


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
            elif lost := results.pop(key_of_lost(key), None):
                warn(
                    f"The stage {name!r} had finished before this resume, and its {', '.join(map(repr, lost))} could "
                    "not be saved, so this epoch's record lacks that. To keep it, return tensors, arrays, numbers or "
                    "text from the stage, and make any figure or object from those after Epoch."
                )
            return results[key]
        finally:
            self._key = outer

    def has_begun(self, name: str) -> bool:
        """Whether a stop has come inside the call of that name, after something in it had finished."""
        return any(key.startswith(f"{self._key}\n{name}\n") for key in self._state.finished_stages)

    def results_in(self, name: str) -> Named:
        """What has finished inside the unfinished call of that name, under the names of its branches."""
        values, start = Named(), f"\n{name}\n"
        for key, value in self._state.finished_stages.items():
            path = key.removeprefix(start).split("\n")
            is_own = key.startswith(start) and not {StageKey.NESTED, StageKey.LAST, StageKey.LOST} & set(path)
            if is_own and value is not None:
                values.include(join(*(part for part in path if not part.isdecimal())), as_named(value))
        return values

    def forget(self, name: str) -> None:
        self._state.finished_stages.pop(f"{self._key}\n{name}", None)

    def forget_inner(self) -> None:
        """Drop the results of the stages inside the call that is running. Between epochs that is all of them."""
        results = self._state.finished_stages
        for key in [key for key in results if key.startswith(f"{self._key}\n")]:
            del results[key]
