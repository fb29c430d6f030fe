"""Starting the script again and again, and saying what came of it."""

import dataclasses
import os
import re
import shutil
import signal
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path

from ...engine.dry_runs.shadow import Shadow
from ...ranks import launch
from ...support.terminal import message, say
from . import processes
from .comparing import Comparison, first_few, listed
from .copies import unequal_copies
from .outcome import StartOutcome, read_outcome
from .stop_places import choose_stops
from .trace import Moment, Order, ProcessTrace

EXACT, DIFFERS, UNKNOWN = 0, 1, 2
LEAST_STEPS = 4
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Verdict(Exception):
    def __init__(self, status: int, headline: str, lines: Iterable[str] = (), output: str = "") -> None:
        self.status = status
        self.headline = headline
        self.lines = list(lines)
        self.output = output  # the end of what the script has printed


def verify(script: str, arguments: list[str], steps: int, ranks: int | None = None) -> int:
    """Print the findings, and return the exit status. With ``ranks``, torchrun starts the script."""
    with tempfile.TemporaryDirectory(prefix="torchsteps-verify-", ignore_cleanup_errors=True) as scratch:
        verification = _Verification(Order(script, arguments, steps, Path(scratch), ranks))
        try:
            verdict = verification.judge()
        except Verdict as early:
            verdict = early
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
    parts = ["", verdict.headline, *map(_indented, verdict.lines)]
    if verdict.output:
        parts.append(textwrap.indent(_COLOUR.sub("", verdict.output).expandtabs(), "  | ", lambda line: True))
    for title, lines in (("The runs have warned", verification.warnings), ("Notes", verification.notes)):
        if lines:
            parts += ["", f"{title}:", *map(_indented, dict.fromkeys(lines))]
    say(message("\n".join(parts)))
    return verdict.status


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")


def _require_equal_copies(trace: ProcessTrace) -> None:
    if lines := unequal_copies(trace):
        raise Verdict(DIFFERS, "DIFFERENT: ranks that should hold the same weights do not.", lines)


def _failure(outcome: StartOutcome) -> Verdict:
    lines = []
    if outcome.trace.cut:
        lines.append("Its passes were cut short. If it cannot do with that, give more --steps.")
    if outcome.trace.lacks_launcher:
        lines.append("It seems to need a launcher. To have torchrun start it, write verify --ranks 2 before its name.")
    return Verdict(UNKNOWN, f"COULD NOT TELL: the script has failed{outcome.where}.", lines, outcome.output)


class _Verification:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._shadow = Shadow(str(order.scratch), is_shared=True)
        self.warnings: list[str] = []
        self.notes: list[str] = []
        for option in ("--steps", "--ranks"):
            if any(word.partition("=")[0] == option for word in order.arguments):
                self.notes.append(
                    f"{option} after the script's name is the script's own. That of verify goes before it."
                )

    def judge(self) -> Verdict:
        if not os.path.isfile(self._order.script):
            return Verdict(UNKNOWN, f"COULD NOT TELL: there is no file {self._order.script}.")
        if (size := launch.launched()[1]) > 1:
            cure = f"Start it without a launcher, as verify --ranks {size}."
            return Verdict(UNKNOWN, f"COULD NOT TELL: verify starts the ranks by itself. {cure}")
        try:
            return self._compare()
        finally:
            self._shadow.clear()
            if files := list(filter(os.path.isfile, self._shadow.kept)):
                shown = first_few([os.path.relpath(file) for file in files], 5)
                self.notes.append(
                    f"The script's own code has made these files before run(), which are still there: {shown}."
                )

    def _compare(self) -> Verdict:
        first = self._unbroken("Unbroken run")
        self._order.folder = first.folder
        if first.has_read_folder:
            first = self._unbroken("Unbroken run, without the real run's checkpoints")
        _require_equal_copies(first)
        stops = choose_stops(first.moments)
        if not any(0 < stop.step < first.moments[-1].step for stop in stops):
            raise Verdict(
                UNKNOWN, f"COULD NOT TELL: the run at {first.line} is too short to be stopped between two steps."
            )
        comparison = Comparison(first)
        second = self._unbroken("Second unbroken run")
        if second.folder != first.folder:
            self.notes.append("The script chooses another folder each time, so by itself it never resumes.")
        if lines := comparison.repeat(second) or comparison.ends_elsewhere(second):
            return Verdict(DIFFERS, "DIFFERENT: the script does not repeat. Two unbroken runs are not the same.", lines)
        leg = self._up_to_first_stop(comparison, stops[0])
        if left_out := comparison.left_out():
            self.notes.append(f"These differ between unbroken runs too, and were left out: {listed(left_out)}.")
        end = first.moments[-1]
        self._resume_at_each(comparison, stops, end, leg)
        self._note_gaps(first)
        count = "1 stop" if len(stops) == 1 else f"{len(stops)} stops"
        where = f" on each of {self._order.ranks} ranks" if (self._order.ranks or 1) > 1 else ""
        return Verdict(
            EXACT,
            f"EXACT: after {count}, the run at {first.line} has the weights, state and history of an unbroken one"
            f"{where}, through step {end.step}.",
        )

    def _up_to_first_stop(self, comparison: Comparison, stop: Moment) -> ProcessTrace:
        outcome = self._start(f"New run, up to {stop}", dataclasses.replace(self._order, stop=stop.key))
        leg = outcome.trace
        if leg.failed:
            raise _failure(outcome)
        if lines := comparison.repeat(leg):
            raise Verdict(DIFFERS, "DIFFERENT: the script does not repeat. A third run is not the same.", lines)
        return leg

    def _resume_at_each(self, comparison: Comparison, stops: list[Moment], end: Moment, leg: ProcessTrace) -> None:
        """Each process runs from one stop to the next, and the last one to the end."""
        headline = "DIFFERENT: the script repeats, but a resume loses something."
        for before, stop in zip(stops, [*stops[1:], None], strict=True):
            order = dataclasses.replace(self._order, stop=stop.key if stop else None, steps_in_pass=leg.steps_in_pass)
            outcome = self._start(f"Resumed run, up to {stop or end}", order)
            leg = outcome.trace
            if leg.failed:
                fails = f"DIFFERENT: the script repeats, but its resume at {before} fails{outcome.where}."
                raise Verdict(DIFFERS, fails, (), outcome.output)
            if lines := comparison.resumed(leg):
                raise Verdict(DIFFERS, headline, lines)
            _require_equal_copies(leg)
        if lines := comparison.ends_elsewhere(leg) or comparison.lost_state():
            raise Verdict(DIFFERS, headline, lines)

    def _note_gaps(self, trace: ProcessTrace) -> None:
        if trace.cut:
            self.notes.append(
                f"Passes were cut short in: {', '.join(sorted(trace.cut))}. More --steps go further into them."
            )
        if idle := [stage for stage in trace.stages if all(moment.stage != stage for moment in trace.moments)]:
            self.notes.append(f"These stages had no turn, and were not tested: {', '.join(idle)}. Try more --steps.")

    def _unbroken(self, title: str) -> ProcessTrace:
        outcome = self._start(title, self._order)
        shutil.rmtree(self._order.run_folder, ignore_errors=True)
        self._shadow.clear()
        if outcome.trace.failed and not (outcome.trace.has_read_folder and self._order.folder is None):
            _require_equal_copies(outcome.trace)  # The error may follow from that.
            raise _failure(outcome)
        return outcome.trace

    def _start(self, title: str, order: Order) -> StartOutcome:
        say(title)
        outcome = read_outcome(order, processes.run_script(order))
        self.notes += outcome.trace.notes
        self.warnings += outcome.trace.warnings
        if outcome.status is not None:
            headline = f"COULD NOT TELL: the script has ended with status {outcome.status}{outcome.where}."
            raise Verdict(UNKNOWN, headline, (), outcome.output)
        if outcome.trace.obstacle:
            raise Verdict(UNKNOWN, f"COULD NOT TELL{outcome.where}.", [outcome.trace.obstacle], outcome.output)
        return outcome
