"""The global random generators at the start and the end of a run."""

from typing import Any

from ...results.run_state import SavedRandom
from ...support import devices, randomness
from ..context.active_run import ActiveRun


class RunRandom:
    """With several ranks, each draws from a stream of its own during a run, and all from one stream outside it."""

    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._at_start: SavedRandom | None = None  # only with several ranks
        self._must_move_on = False

    def take_over(self) -> None:
        """Go on where a stop has left the generators, or else from their present states."""
        run, ranks = self._run, self._run.ranks
        saved = SavedRandom(own={}, shared={}, ranks=0)
        if run.state.interrupted and run.state.random:
            saved = SavedRandom(**run.state.random)
        if saved.ranks == ranks.size:
            randomness.restore(saved.own)
            ranks.shared_random = saved.shared
        else:
            randomness.restore(saved.shared or saved.own)
            if ranks.size > 1:
                self._split_among_ranks()
        run.owns_random = True
        if ranks.size > 1:
            self._at_start = run.random_now()

    def _split_among_ranks(self) -> None:
        """One stream for the shuffle, as one process would have it, and one of its own for each rank."""
        ranks = self._run.ranks
        ranks.shared_random = ranks.first(randomness.capture(devices=False))
        seed = randomness.derive(_of_torch(ranks.shared_random).tolist(), ranks.rank)
        randomness.seed_host(seed)
        if ranks.device or self._run.between_stages.device.type != "cpu":
            devices.seed(seed)

    def compare_with_start(self) -> None:
        """Find out whether the ranks have drawn only from their own streams. All ranks call this.

        Their seeds follow from the shared stream, so the next run would then draw the same numbers.
        """
        if self._at_start is None:
            return
        ranks = self._run.ranks
        has_drawn = not randomness.same(self._at_start.own, randomness.capture())
        if not self._run.streaming:  # A loop by hand may end on one rank.
            has_drawn = any(ranks.gather(has_drawn))
        if has_drawn:
            self._must_move_on = randomness.same(_of_torch(self._at_start.shared), _of_torch(ranks.shared_random))

    def hand_back(self) -> None:
        """Leave all ranks with the shared stream."""
        if self._at_start is not None:
            randomness.restore(self._run.ranks.shared_random)
            if self._must_move_on:
                randomness.move_on()


def _of_torch(states: dict[str, Any]) -> Any:
    return states[randomness.TORCH]
