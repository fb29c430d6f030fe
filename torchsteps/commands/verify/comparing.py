"""Where two runs of a script part, and what is likely to be the cause."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .trace import Moment, ProcessTrace, Sort, ValueName

Names = set[ValueName]
_RESULTS = {Sort.WEIGHTS: "the weights", Sort.LOSSES: "the losses of a stage", Sort.HISTORY: "the history"}
_CURE = (
    "Keep it in plain values, or in an object with state_dict and load_state_dict. If it does not matter, name it in "
    "Checkpoint(..., ignore=)."
)


class Gap(NamedTuple):
    """What differs at one moment."""

    moment: Moment
    names: Names
    is_astray: bool = False  # The unbroken run never comes to this moment.


def first_few(texts: list[str], count: int) -> str:
    shown = ", ".join(texts[:count])
    return f"{shown} and {len(texts) - count} more" if len(texts) > count else shown


def listed(names: Iterable[ValueName]) -> str:
    ranks_of: dict[str, set[int]] = {}
    for name in sorted(names):
        ranks = ranks_of.setdefault(name.text, set())
        if name.rank is not None:
            ranks.add(name.rank)
    texts = list(ranks_of)
    if len(set(map(frozenset, ranks_of.values()))) > 1:
        return first_few([f"{text} on {ranks_in_words(ranks_of[text])}" for text in texts], 3)
    if texts and ranks_of[texts[0]]:
        return f"{first_few(texts, 3)} on {ranks_in_words(ranks_of[texts[0]])}"
    return first_few(texts, 3)


def ranks_in_words(ranks: Iterable[int]) -> str:
    *others, last = sorted(ranks)
    if not others:
        return f"rank {last}"
    if len(others) > 1 and last - others[0] == len(others):
        return f"ranks {others[0]} to {last}"
    return f"ranks {', '.join(map(str, others))} and {last}"


class Comparison:
    """Holds other runs against the first unbroken one.

    What differs between unbroken runs while their training agrees, such as a time, is *unsteady*. It is left out when
    a resumed run is compared.
    """

    def __init__(self, unbroken: ProcessTrace) -> None:
        self._unbroken = unbroken
        self._moments = {moment.key: moment for moment in unbroken.moments}
        self._unsteady: Names = set()
        self._legs: list[list[Gap]] = []  # of each resumed process

    def repeat(self, other: ProcessTrace) -> list[str]:
        """Why another run from the start is not the same, if it is not."""
        seen: Names = set()
        for gap in self._gaps(other):
            seen |= gap.names
            results = _of(gap.names, Sort.WEIGHTS, Sort.LOSSES)
            # With the same batches and random numbers, a logged value that differs is a measurement.
            if _of(seen, Sort.BATCHES) or self._unseeded(seen):
                results |= _of(gap.names, Sort.HISTORY)
            if results or gap.is_astray:
                return [_parting(gap._replace(names=results)), self._why_unsteady(seen, gap.moment is other.moments[0])]
        self._unsteady |= seen
        return []

    def left_out(self) -> Names:
        """Of the unsteady values, those that would have counted."""
        return set(filter(self._moves, _of(self._unsteady, Sort.STATE, Sort.GENERATOR, Sort.HISTORY)))

    def resumed(self, leg: ProcessTrace) -> list[str]:
        """Why the results of the next process of the stopped run differ, if they do."""
        # An earlier process has had some of the losses since the last moment, so the history must tell of them.
        gaps = [gap._replace(names=gap.names - self._unsteady - _of(gap.names, Sort.LOSSES)) for gap in self._gaps(leg)]
        self._legs.append(gaps)
        for number, gap in enumerate(gaps):
            if gap.is_astray or _of(gap.names, *_RESULTS):
                parting = _parting(gap._replace(moment=self._moments.get(gap.moment.key, gap.moment)))
                return [f"It was resumed at {self._stop(gaps)}.", parting, _why_lost(gaps[: number + 1])]
        return []

    def ends_elsewhere(self, other: ProcessTrace) -> list[str]:
        ours, theirs = self._unbroken.moments[-1], other.moments[-1]
        return [] if ours.key == theirs.key else [f"One ends at {ours}, and the other at {theirs}."]

    def lost_state(self) -> list[str]:
        """State that still differs at the end, though it has not changed the results in so few steps."""
        lost = _of(self._legs[-1][-1].names, Sort.STATE, Sort.GENERATOR)
        for leg in self._legs:
            for gap in leg:
                if lost & gap.names:
                    return [
                        f"It was resumed at {self._stop(leg)}.",
                        f"They part at {gap.moment}, in state that has not yet changed the weights or the history.",
                        f"Likely cause: {listed(lost)} does not come back. {_CURE}",
                    ]
        return []

    def _gaps(self, other: ProcessTrace) -> Iterator[Gap]:
        for moment in other.moments:
            same = self._moments.get(moment.key)
            if same is None:
                yield Gap(moment, set(), is_astray=True)
                continue
            names = {*same.values, *moment.values}
            if moment is other.moments[0]:  # Another process has had the batches, and added to the history.
                names -= _of(names, Sort.BATCHES)
                names -= {name for name in _of(names, Sort.HISTORY) if name.rank}
            yield Gap(moment, {name for name in names if self._unbroken.value(same, name) != other.value(moment, name)})

    def _moves(self, name: ValueName) -> bool:
        return len({self._unbroken.value(moment, name) for moment in self._unbroken.moments}) > 1

    def _unseeded(self, differing: Names) -> Names:
        """The generators among these that the run draws from."""
        return set(filter(self._moves, _of(differing, Sort.GENERATOR)))

    def _why_unsteady(self, names: Names, at_start: bool) -> str:
        generators = self._unseeded(names)
        if at_start or generators:
            cause = "the weights start from other values" if at_start else f"{listed(generators)} has no seed"
            return f"Likely cause: {cause}. Call ts.seed(0) before you make the model, and seed generators of your own."
        if batches := _of(names, Sort.BATCHES):
            return (
                f"Likely cause: the batches of stage {listed(batches)} are not the same{_nor(_of(names, Sort.DATA))}. "
                "Look for a generator with no seed, or the order of a set or of a folder's files."
            )
        # A time differs as well, so no state can be called the cause.
        state = _of(names, Sort.STATE, Sort.IGNORED) & set(self._unbroken.first)
        also = f" These differ too: {listed(state)}." if state else ""
        return (
            f"The batches and the global generators are the same.{also} Look for a generator with no seed, a use of "
            "the clock, or kernels that are not deterministic: torch.use_deterministic_algorithms(True)."
        )

    def _stop(self, leg: list[Gap]) -> Moment:
        return self._moments.get(leg[0].moment.key, leg[0].moment)


def _of(names: Names, *sorts: Sort) -> Names:
    return {name for name in names if name.sort in sorts}


def _parting(gap: Gap) -> str:
    if gap.is_astray:
        return f"They part at or before {gap.moment}, where only one of them arrives."
    parts = [f"{words} ({listed(names)})" for sort, words in _RESULTS.items() if (names := _of(gap.names, sort))]
    return f"They part at {gap.moment}, in {' and '.join(parts)}."


def _why_lost(leg: list[Gap]) -> str:
    """``leg`` ends with the first gap in the results."""
    at_once = leg[0].names
    later = {name for gap in leg for name in gap.names}
    if lost := _of(at_once, Sort.WEIGHTS, Sort.STATE, Sort.GENERATOR):
        return f"Likely cause: {listed(lost)} does not come back. {_CURE}"
    if batches := _of(later, Sort.BATCHES):
        return (
            f"Likely cause: the batches of stage {listed(batches)} are not the same after the resume"
            f"{_nor(_of(later, Sort.DATA) | _of(at_once, Sort.IGNORED))}. Give the data a state_dict and a "
            "load_state_dict, or make its batches follow from the saved random generators."
        )
    if ignored := _of(at_once, Sort.IGNORED):
        return f"Likely cause: {listed(ignored)}, which ignore= keeps from being saved. Take it out of there."
    if buffers := _of(at_once, Sort.BUFFER):
        return (
            f"Likely cause: {listed(buffers)}. Between two updates each rank has its own values in a buffer, and a "
            "resume gives it those of the first rank."
        )
    sooner = {name for gap in leg[1:-1] for name in _of(gap.names, Sort.STATE, Sort.GENERATOR)}
    first = f", and {listed(sooner)} differed first" if sooner else ""
    return (
        f"All state that can be read came back{first}. Likely cause: state in an iterator, a compiled library or a "
        "file; or code that runs once in each process."
    )


def _nor(names: Names) -> str:
    return f", nor is {listed(names)}" if names else ""
