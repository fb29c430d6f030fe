"""The global random generators at the start and the end of a run."""

from typing import Any

from ...results.run_state import SavedRandom
from ...support import devices, randomness
from ..context.active_run import ActiveRun


class RunRandom:
    """With several ranks, each place in the data group draws from a stream of its own during a run.

    If the script has seeded those streams, they stay as they are. If not, they follow from one shared stream, which all
    ranks go on with after the run.
    """

    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._at_start: SavedRandom | None = None  # only with several ranks
        self._are_the_scripts = False
        self._must_move_on = False

    def take_over(self) -> None:
        """Go on where a stop has left the generators, or else from their present states."""
        run, ranks = self._run, self._run.mesh.data
        saved = SavedRandom(own={}, shared={}, ranks=0)
        if run.state.interrupted and run.state.random:
            saved = SavedRandom(**run.state.random)
        goes_on = saved.ranks == ranks.size
        randomness.restore(saved.own if goes_on else saved.shared or saved.own)
        if run.mesh.model.size > 1 and not goes_on:
            self._share_in_model_group()
        if ranks.size > 1:
            seeds = ranks.gather(randomness.chosen_seed())
            self._are_the_scripts = None not in seeds and len(set(seeds)) == ranks.size
            ranks.shared_random = saved.shared if goes_on else ranks.first(randomness.capture(devices=False))
            if not (goes_on or self._are_the_scripts):
                self._split_among_ranks()
            self._at_start = run.random_now()
        run.owns_random = True

    def _share_in_model_group(self) -> None:
        """The host's generators decide the batches. A device's decide dropout, which other parts need not share."""
        mesh = self._run.mesh
        of_all = mesh.model.gather((mesh.part, randomness.capture(), randomness.capture(devices=False)))
        randomness.restore(next(states for part, states, _ in of_all if part == mesh.part))
        randomness.restore(of_all[0][2])

    def _split_among_ranks(self) -> None:
        """One stream for the shuffle, as one process would have it, and one of its own for each rank."""
        mesh = self._run.mesh
        seed = randomness.derive(_of_torch(mesh.data.shared_random).tolist(), mesh.data.rank)
        randomness.seed_host(seed)
        if mesh.world.device or self._run.between_stages.device.type != "cpu":
            devices.seed(randomness.derive(seed, mesh.part) if mesh.part else seed)

    def compare_with_start(self) -> None:
        """Find out whether the next run would draw the same numbers again. All ranks call this."""
        if self._at_start is None:
            return
        ranks = self._run.mesh.data
        has_shuffled = not randomness.same(_of_torch(self._at_start.shared), _of_torch(ranks.shared_random))
        if self._are_the_scripts:  # Its shared stream follows from the first rank's own.
            self._must_move_on = has_shuffled
            return
        has_drawn = not randomness.same(self._at_start.own, randomness.capture())
        if not self._run.streaming:  # A loop by hand may end on one rank.
            has_drawn = any(ranks.gather(has_drawn))
        self._must_move_on = has_drawn and not has_shuffled  # Its seeds follow from the shared stream.

    def hand_back(self) -> None:
        if self._at_start is None:
            return
        if not self._are_the_scripts:
            randomness.restore(self._run.mesh.data.shared_random)
        if self._must_move_on:
            randomness.move_on()


def _of_torch(states: dict[str, Any]) -> Any:
    return states[randomness.TORCH]
