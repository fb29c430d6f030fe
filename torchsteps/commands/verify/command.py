"""Starting the script again and again, and saying what came of it."""

import dataclasses
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...engine.trials.shadow import Shadow
from ...ranks import launch
from ...support import rehearsal
from ...support.terminal import message, say
from .comparing import Comparison, listed
from .trace import Moment, Order, Trace

EXACT, DIFFERS, UNKNOWN = 0, 1, 2
LEAST_STEPS = 4
_LEAST_STOPS, _OUTPUT_LINES = 4, 25
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Verdict(Exception):
    def __init__(self, status: int, headline: str, lines: Iterable[str] = (), output: str = "") -> None:
        self.status, self.headline, self.lines, self.output = status, headline, list(lines), output


def verify(script: str, arguments: list[str], steps: int) -> int:
    """Print the findings, and return the exit status."""
    with tempfile.TemporaryDirectory(prefix="torchsteps-verify-", ignore_cleanup_errors=True) as scratch:
        trial = _Trial(Order(script, arguments, steps, Path(scratch), Shadow(scratch)))
        try:
            verdict = trial.judge()
        except Verdict as early:
            verdict = early
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
    parts = ["", verdict.headline, *map(_indented, verdict.lines)]
    if verdict.output:
        parts.append(textwrap.indent(_COLOUR.sub("", verdict.output).expandtabs(), "  | ", lambda line: True))
    for title, lines in (("The runs have warned", trial.warnings), ("Notes", trial.notes)):
        if lines:
            parts += ["", f"{title}:", *map(_indented, dict.fromkeys(lines))]
    say(message("\n".join(parts)))
    return verdict.status


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")


def choose_stops(moments: list[Moment]) -> list[Moment]:
    """Early in the first pass, in a pass that does not train, around the first epoch's end, and in a later epoch."""
    # A finished run has one moment more than boundaries, and nothing is left to do after its last boundary.
    inner = moments[1 : -2 if moments and len(moments[-1].key) > len(moments[0].key) else -1]
    training = [moment for moment in inner if moment.stage and moment.trains]
    first, later = ([moment for moment in training if bool(moment.epoch) is flag] for flag in (False, True))
    wanted = [
        [moment for moment in first if not moment.stepped and moment.step] or first[2:],
        [moment for moment in inner if moment.stage and not moment.trains and moment.step] or first[-1:],
        [moment for moment in inner if not moment.stage and moment.epoch],
        later[len(later) // 3 :],
    ]
    chosen = {found[0].key for found in wanted if found}
    for part in (2, 3, 1, 4, 0):
        if inner and len(chosen) < _LEAST_STOPS:
            chosen.add(inner[len(inner) * part // 5].key)
    return [moment for moment in inner if moment.key in chosen]


def run_child(environment: dict[str, str], output: Path) -> int:
    with output.open("w") as file:
        command = [sys.executable, "-m", f"{__package__}.child"]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    try:
        return process.wait()
    finally:
        with suppress(ProcessLookupError, PermissionError):  # The loader's workers go too.
            os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
        process.wait()


class _Trial:
    def __init__(self, order: Order) -> None:
        self._order = order
        self.warnings: list[str] = []
        self.notes: list[str] = []
        if any(word.partition("=")[0] == "--steps" for word in order.arguments):
            self.notes.append("--steps after the script's name is the script's own. That of verify goes before it.")

    def judge(self) -> Verdict:
        if not os.path.isfile(self._order.script):
            return Verdict(UNKNOWN, f"COULD NOT TELL: there is no file {self._order.script}.")
        if launch.launched()[1] > 1:
            return Verdict(UNKNOWN, "COULD NOT TELL: verify runs in one process. Start it without a launcher.")
        try:
            return self._compare()
        finally:
            self._order.shadow.clear()
            if files := list(filter(os.path.isfile, self._order.shadow.kept)):
                shown = ", ".join(map(os.path.relpath, files[:5])) + f" and {len(files) - 5} more" * (len(files) > 5)
                self.notes.append(
                    f"The script's own code has made these files before run(), which are still there: {shown}."
                )

    def _compare(self) -> Verdict:
        first = self._unbroken("Unbroken run")
        self._order.folder = first.folder
        if first.has_read_folder:
            first = self._unbroken("Unbroken run, without the real run's checkpoints")
        stops, end = choose_stops(first.moments), first.moments[-1] if first.moments else None
        if end is None or not any(0 < stop.step < end.step for stop in stops):
            raise Verdict(
                UNKNOWN, f"COULD NOT TELL: the run at {first.line} is too short to be stopped between two steps."
            )
        comparison, second = Comparison(first), self._unbroken("Second unbroken run")
        if second.folder != first.folder:
            self.notes.append("The script chooses another folder each time, so by itself it never resumes.")
        if lines := comparison.repeat(second):
            return Verdict(DIFFERS, "DIFFERENT: the script does not repeat. Two unbroken runs are not the same.", lines)
        if left_out := comparison.left_out():
            self.notes.append(f"These differ between unbroken runs too, and were left out: {listed(left_out)}.")
        leg, headline = Trace(), "DIFFERENT: the script repeats, but a resume loses something."
        for before, stop in zip([None, *stops], [*stops, None], strict=True):
            order = dataclasses.replace(self._order, stop=stop.key if stop else None, steps_in_pass=leg.steps_in_pass)
            leg, output = self._start(f"{'Resumed' if before else 'New'} run, up to {stop or end}", order)
            if leg.failed and before:
                return Verdict(DIFFERS, f"DIFFERENT: the script repeats, but its resume at {before} fails.", (), output)
            if leg.failed:
                return Verdict(UNKNOWN, "COULD NOT TELL: the script has failed.", (), output)
            if lines := comparison.resumed(leg):
                if before is None:
                    headline, lines = "DIFFERENT: the script does not repeat. A third run is not the same.", lines[1:2]
                return Verdict(DIFFERS, headline, lines)
        if lines := comparison.at_the_end(leg):
            return Verdict(DIFFERS, headline, lines)
        self._note_gaps(first)
        if logs := comparison.lost_logs():
            self.notes.append(f"These were taken for logs, and start empty after a resume: {listed(logs)}.")
        return Verdict(
            EXACT,
            f"EXACT: after {len(stops)} stop{'s' * (len(stops) > 1)}, the run at {first.line} has the weights, state "
            f"and history of an unbroken one, through step {end.step}.",
        )

    def _note_gaps(self, trace: Trace) -> None:
        if trace.cut:
            self.notes.append(
                f"Passes were cut short in: {', '.join(sorted(trace.cut))}. More --steps go further into them."
            )
        if idle := [stage for stage in trace.stages if all(moment.stage != stage for moment in trace.moments)]:
            self.notes.append(f"These stages had no turn, and were not tested: {', '.join(idle)}. Try more --steps.")

    def _unbroken(self, title: str) -> Trace:
        trace, output = self._start(title, self._order)
        shutil.rmtree(self._order.run_folder, ignore_errors=True)
        self._order.shadow.clear()
        if trace.failed and not (trace.has_read_folder and self._order.folder is None):
            cut = ["Its passes were cut short. If it cannot do with that, give more --steps."] * bool(trace.cut)
            raise Verdict(UNKNOWN, "COULD NOT TELL: the script has failed.", cut, output)
        return trace

    def _start(self, title: str, order: Order) -> tuple[Trace, str]:
        """What one process has seen, and the end of its output."""
        say(title)
        (order_file := order.scratch / "order").write_bytes(pickle.dumps(order))
        order.trace_file.unlink(missing_ok=True)
        environment = {"WANDB_MODE": "disabled", **os.environ, rehearsal.VARIABLE: str(order_file)}
        status = run_child(environment, output_file := order.scratch / "output")
        output = "\n".join(output_file.read_text(errors="replace").splitlines()[-_OUTPUT_LINES:])
        if not order.trace_file.exists():
            raise Verdict(UNKNOWN, f"COULD NOT TELL: the script has ended with status {status}.", (), output)
        trace: Trace = pickle.loads(order.trace_file.read_bytes())
        self.notes += trace.notes
        self.warnings += trace.warnings
        self._order.shadow = trace.shadow or order.shadow
        if trace.obstacle:
            raise Verdict(UNKNOWN, "COULD NOT TELL.", [trace.obstacle], output)
        return trace, output
