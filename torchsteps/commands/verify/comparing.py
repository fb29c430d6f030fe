"""Where two runs of a script part, and what is likely to be the cause."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .trace import Moment, Name, Sort, Trace

_RESULTS = (Sort.WEIGHTS, Sort.HISTORY)
_MEASURES = re.compile(
    r"time|sec|elapsed|duration|latency|speed|throughput|per_s|mem|(^|[^a-z])(s|ms|sps|fps|eta|[mg]i?b)$", re.IGNORECASE
)
_SHOWN = 3


class Gap(NamedTuple):
    """What differs at one moment. With None, only the second run has come there."""

    moment: Moment
    names: set[Name] | None


def gaps(unbroken: Trace, other: Trace) -> Iterator[Gap]:
    known = {moment.key: moment for moment in unbroken.moments}
    for moment in other.moments:
        if (same := known.get(moment.key)) is None:
            yield Gap(moment, None)
        else:
            names = {*same.values, *moment.values}
            names -= _of(names, Sort.BATCHES) if moment is other.moments[0] else set()  # Another process has had them.
            yield Gap(moment, {name for name in names if unbroken.value(same, name) != other.value(moment, name)})


def listed(names: Iterable[Name]) -> str:
    texts = list(dict.fromkeys(name.text for name in sorted(names)))
    return ", ".join(texts[:_SHOWN]) + f" and {len(texts) - _SHOWN} more" * (len(texts) > _SHOWN)


def _of(names: set[Name] | None, *sorts: Sort) -> set[Name]:
    return {name for name in names or () if name.sort in sorts}


def _parting(gap: Gap) -> str:
    if gap.names is None:
        return f"They part at or before {gap.moment}, where only one of them arrives."
    weights, history = _of(gap.names, Sort.WEIGHTS), _of(gap.names, Sort.HISTORY)
    parts = [f"the weights ({listed(weights)})"] * bool(weights) + [f"the history ({listed(history)})"] * bool(history)
    return f"They part at {gap.moment}, in {' and '.join(parts)}."


class Comparison:
    """Holds other runs against the first unbroken one.

    Attributes:
        unsteady: What differs between two unbroken runs without changing their results, such as a time.
    """

    def __init__(self, unbroken: Trace) -> None:
        self._unbroken = unbroken
        self.unsteady: set[Name] = set()
        self._legs: list[list[Gap]] = []

    def _moves(self, name: Name) -> bool:
        return len({self._unbroken.value(moment, name) for moment in self._unbroken.moments}) > 1

    def left_out(self) -> set[Name]:
        """Of the unsteady values, those that would have counted."""
        return {name for name in _of(self.unsteady, Sort.STATE, Sort.GENERATOR, Sort.HISTORY) if self._moves(name)}

    def lost_logs(self) -> set[Name]:
        return _of(self._legs[-1][-1].names, Sort.LOG)

    def repeat(self, second: Trace) -> list[str]:
        """Why a second unbroken run is not the same, if it is not."""
        seen: set[Name] = set()
        for gap in gaps(self._unbroken, second):
            seen |= gap.names or set()
            # With the same weights, batches and random numbers, a logged value has most likely come from a clock.
            has_cause = _of(seen, Sort.BATCHES) or any(map(self._moves, _of(seen, Sort.GENERATOR)))
            names = {name for name in _of(gap.names, *_RESULTS) if not _is_measure(name)}
            if gap.names is None or any(
                has_cause or name.sort is Sort.WEIGHTS or "loss" in name.text for name in names
            ):
                return [
                    _parting(Gap(gap.moment, gap.names and names)),
                    self._why_unsteady(seen, gap.moment is second.moments[0]),
                ]
        self.unsteady = seen
        return self._ends_elsewhere(second)

    def _why_unsteady(self, names: set[Name], at_start: bool) -> str:
        generators = {name for name in _of(names, Sort.GENERATOR) if self._moves(name)}
        if at_start or generators:
            cause = "the weights start from other values" if at_start else f"{listed(generators)} has no seed"
            return f"Likely cause: {cause}. Call ts.seed(0) before you make the model, and seed generators of your own."
        if batches := _of(names, Sort.BATCHES):
            return (
                f"Likely cause: the batches of stage {listed(batches)} are not the same"
                f"{_with(_of(names, Sort.DATA))}. Look for a generator with no seed, or the order of a set or of a "
                "folder's files."
            )
        if state := {name for name in _of(names, Sort.STATE, Sort.IGNORED) if not _is_measure(name)}:
            if own := {name for name in state if name in self._unbroken.first}:
                return f"Likely cause: {listed(own)}. Look for a generator with no seed, or a use of the clock."
        return (
            "The batches and the global generators are the same. Look for a generator with no seed, a use of the "
            "clock, or kernels that are not deterministic: torch.use_deterministic_algorithms(True)."
        )

    def resumed(self, leg: Trace) -> list[str]:
        """Why the results of the next process of the stopped run differ, if they do."""
        found = [Gap(gap.moment, gap.names and gap.names - self.unsteady) for gap in gaps(self._unbroken, leg)]
        self._legs.append(found)
        for number, gap in enumerate(found):
            if gap.names is None or _of(gap.names, *_RESULTS):
                return [f"It was resumed at {self._stop(found)}.", _parting(gap), self._why_lost(found[: number + 1])]
        return []

    def at_the_end(self, last: Trace) -> list[str]:
        """State that is lost, but has not changed the results in so few steps."""
        if lines := self._ends_elsewhere(last):
            return lines
        lost = _of(self._legs[-1][-1].names, Sort.STATE, Sort.GENERATOR)
        for leg in self._legs:
            if gap := next((gap for gap in leg if lost & (gap.names or set())), None):
                return [
                    f"It was resumed at {self._stop(leg)}.",
                    f"They part at {gap.moment}, in state that has not yet changed the weights or the history.",
                    f"Likely cause: {listed(lost)} does not come back. {_CURE}",
                ]
        return []

    def _ends_elsewhere(self, other: Trace) -> list[str]:
        ours, theirs = self._unbroken.moments[-1], other.moments[-1]
        return [f"One ends at {ours}, and the other at {theirs}."] * (ours.key != theirs.key)

    def _stop(self, leg: list[Gap]) -> Moment:
        return next((moment for moment in self._unbroken.moments if moment.key == leg[0].moment.key), leg[0].moment)

    def _why_lost(self, leg: list[Gap]) -> str:
        at_once, later = leg[0].names, {name for gap in leg for name in gap.names or ()}
        batches = _of(later, Sort.BATCHES)
        if lost := _of(at_once, Sort.WEIGHTS, Sort.STATE, Sort.GENERATOR):
            return f"Likely cause: {listed(lost)} does not come back. {_CURE}"
        if batches:
            return (
                f"Likely cause: the batches of stage {listed(batches)} are not the same after the resume"
                f"{_with(_of(later, Sort.DATA) | _of(at_once, Sort.IGNORED))}. Give the data a state_dict and a "
                "load_state_dict, or make its batches follow from the saved random generators."
            )
        if ignored := _of(at_once, Sort.IGNORED):
            return f"Likely cause: {listed(ignored)}, which ignore= keeps from being saved. Take it out of there."
        if logs := _of(at_once, Sort.LOG):
            return f"Likely cause: {listed(logs)}, which was taken for a log. Name it in Checkpoint(..., also=)."
        sooner = {name for gap in leg[1:-1] for name in _of(gap.names, Sort.STATE, Sort.GENERATOR)}
        return (
            f"All state that can be read came back{f', and {listed(sooner)} differed first' * bool(sooner)}. Likely "
            "cause: state in an iterator, a compiled library or a file; or code that runs once in each process."
        )


_CURE = (
    "Keep it in an attribute of a step or an op, or name it in Checkpoint(..., also=). If it does not matter, name it "
    "in ignore=."
)


def _with(names: set[Name]) -> str:
    return f", nor is {listed(names)}" * bool(names)


def _is_measure(name: Name) -> bool:
    """Whether it is likely to tell of time or memory."""
    return name.sort is not Sort.WEIGHTS and _MEASURES.search(name.text.rpartition("/")[2]) is not None
