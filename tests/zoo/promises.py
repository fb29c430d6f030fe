"""The columns of the table. Each check gives what is broken, as a list of sentences."""

import re
from collections import Counter
from functools import cached_property

import numpy as np

from tests.zoo import running
from tests.zoo.by_hand import in_turns

# What counts as rounding: a share of the way that a tensor has come in the run, or this much in each of its numbers.
RELATIVE, ABSOLUTE = 1e-3, 1e-7


class Trial:
    """The runs of one script. Each is made once, when a check first needs it."""

    def __init__(self, row, script, folder):
        self.row, self.script, self.folder = row, script, folder

    @cached_property
    def plain(self):
        ending = running.plain(self.script, self.folder)
        assert set(unequal(ending.state, ending.start)) & set(ending.start), "The plain loop changes nothing."
        return ending

    @cached_property
    def unbroken(self):
        return running.pipe(self.script, self.folder)

    @cached_property
    def stopped(self):
        return running.with_stops(self.script, self.folder, self.row.stops or three_places(self.unbroken.boundaries))

    @cached_property
    def ranks(self):
        """The endings of each rank, and what kept them from ending."""
        try:
            return running.on_two_ranks(self.script, self.folder), None
        except running.ProgramFailed as failure:
            return [], failure

    @cached_property
    def captured(self):
        return running.pipe(self.script, self.folder, capture=True)


def three_places(epochs):
    """Given the epoch of each batch boundary: early in the first epoch, at its end, and within the last."""
    last = [number for number, epoch in enumerate(epochs[:-1]) if epoch == epochs[-2]]
    places = [1, epochs.index(1), last[len(last) // 2]]
    assert places == sorted(set(places)), f"The run is too short for three stops: {epochs}"
    return places


def plain_loop(trial):
    ours, theirs = trial.unbroken, trial.plain
    paths = far_apart(ours.state, theirs, trial.row.noise) if trial.row.rounds else unequal(ours.state, theirs.state)
    return _state_differs(paths) + _history_differs(ours, theirs, 1e-5 if trial.row.rounds else 1e-6)


def resume(trial):
    return _runs_differ(trial.stopped[-1], trial.unbroken)


def two_ranks(trial):
    endings, failure = trial.ranks
    if failure:
        return [f"It fails: {failure}"]
    by_rank, alone = [ours.passes for ours, _ in endings], trial.plain.passes
    problems = _own_batches_lost(by_rank, alone) if alone[0][0] is None else _samples_differ(by_rank, alone)
    if len({ours.generator for ours, _ in endings}) == 1:
        problems.append("The ranks draw the same random numbers.")
    for ours, theirs in endings:
        problems += _state_differs(far_apart(ours.state, theirs, trial.row.noise))
        problems += _history_differs(ours, theirs, 1e-4)
    return problems


def capture(trial):
    problems = _runs_differ(trial.captured, trial.unbroken)
    if bool(trial.captured.replayed) != trial.row.replays:
        problems.append(f"Capture has replayed {trial.captured.replayed} batches. It said: {trial.captured.warnings}")
    return problems


def no_warning(trial):
    """A library may warn in any loop. And ``Capture`` is right to say that it cannot replay a step."""
    endings, allowed = [trial.unbroken, *trial.stopped], set(trial.plain.warnings)
    if trial.row.has_ranks:
        for ours, theirs in trial.ranks[0]:
            endings.append(ours)
            allowed.update(theirs.warnings)
    messages = {message for ending in endings for message in ending.warnings}
    messages |= {message for message in trial.captured.warnings if "That is right, but no faster" not in message}
    return [f"It warns: {message}" for message in sorted(messages - allowed)]


PROMISES = {check.__name__: check for check in (plain_loop, resume, two_ranks, capture, no_warning)}


def unequal(ours, theirs):
    """The paths at which two flat states differ in any bit."""
    return [path for path in {**theirs, **ours} if _bits(ours, path) != _bits(theirs, path)]


def far_apart(ours, plain, noise):
    """The paths at which a state differs from the plain loop's by more than rounding."""
    paths = []
    for path in unequal(ours, plain.state):
        if noise and re.search(noise, path):
            continue
        one, other = ours.get(path), plain.state.get(path)
        if not (_is_floating(one) and _is_floating(other) and one.shape == other.shape):
            paths.append(path)
            continue
        way = np.linalg.norm(other - plain.start.get(path, 0))
        if not (np.linalg.norm(one - other) <= RELATIVE * way or np.abs(one - other).max() <= ABSOLUTE):
            paths.append(path)
    return paths


def _is_floating(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _bits(state, path):
    value = state.get(path, "missing")
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def _state_differs(paths):
    return [f"The state differs in {len(paths)} places, such as {paths[:8]}."] if paths else []


def _runs_differ(ours, theirs):
    problems = _state_differs(unequal(ours.state, theirs.state))
    if paths := unequal(ours.report, theirs.report):
        problems.append(f"The report differs in {len(paths)} places, such as {paths[:8]}.")
    return problems


def _history_differs(ours, theirs, tolerance):
    problems = []
    for name in {**theirs.history, **ours.history}:
        one, other = ours.history.get(name, []), theirs.history.get(name, [])
        if len(one) != len(other) or not np.allclose(one, other, rtol=tolerance, atol=0):
            problems.append(f"The history of {name} is {one}, not {other}.")
    return problems


def _own_batches_lost(by_rank, alone):
    """A rank that makes data of its own has as many batches as one process."""
    counts, expected = [list(map(len, passes)) for passes in by_rank], list(map(len, alone))
    return [] if counts == [expected, expected] else [f"The ranks use {counts} of their own {expected} batches."]


def _samples_differ(by_rank, alone):
    """The first pass has the batches of one process, in turns. Later ones are shuffled with other random numbers."""
    shared = [in_turns(batches) for batches in zip(*by_rank, strict=True)]
    problems = [] if shared[0] == alone[0] else [f"The first pass has the batches {shared[0]}, not {alone[0]}."]
    for number, (ours, theirs) in enumerate(zip(shared, alone, strict=True)):
        if _counted(ours) != _counted(theirs):
            problems.append(f"Pass {number} has the samples {ours}, not those of {theirs}.")
    return problems


def _counted(batches):
    return Counter(repr(sample) for batch in batches for sample in batch)
