"""The command line."""

import argparse
import functools
import signal
import sys
from collections.abc import Sequence

from .commands import compare, show
from .commands.export import export
from .commands.printing import as_json
from .commands.runs import Run
from .commands.verify.command import LEAST_STEPS, verify
from .support.errors import CheckpointError
from .support.terminal import message, say


def _count(text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"it must be a whole number of {least} or more, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchsteps")
    commands = parser.add_subparsers(dest="command", required=True)

    one = commands.add_parser("show", help="print a run's state, values, checkpoints and origin")
    one.add_argument("folder", help="the folder or URL that a run's Checkpoint has written to")

    several = commands.add_parser("compare", help="print a table of runs, with the settings that differ")
    several.add_argument("folders", nargs="+", metavar="folder", help="the folders or URLs of the runs")
    several.add_argument("--value", action="append", default=[], metavar="NAME", help="only this one; may be repeated")
    several.add_argument("--plot", metavar="FILE", help="also draw the curves into this file, such as runs.png")
    for command in (one, several):
        command.add_argument("--json", action="store_true", help="print JSON in place of tables")

    out = commands.add_parser("export", help="write a run's weights as whole safetensors files with an index")
    out.add_argument("run", help="the folder or URL of a run, or of one checkpoint")
    out.add_argument("folder", help="where to write them")
    out.add_argument("--best", action="store_true", help="take the weights that gave the best value")
    out.add_argument("--stage", help="the stage whose module to take, such as one that has an average")
    out.add_argument("--module", help="its key or index, if Iteration was given several")

    command = commands.add_parser(
        "verify",
        help="find out whether a script resumes exactly",
        description="Runs a script for a few steps in fresh processes: twice unbroken, and then stopped and resumed "
        "at several places. Its checkpoints go to a scratch folder, and the code after run() does not execute.",
        epilog="The exit status is 0 if the resumes are exact, 1 for a difference, and 2 if that could not be told.",
    )
    steps, ranks = functools.partial(_count, least=LEAST_STEPS), functools.partial(_count, least=1)
    command.add_argument("--steps", type=steps, default=36, help="optimizer steps in each run (default: %(default)s)")
    command.add_argument("--ranks", type=ranks, metavar="N", help="start it with torchrun, as N ranks on this machine")
    command.add_argument("script", help="a Python file that calls run(), or trains with a Trainer")
    command.add_argument("arguments", nargs=argparse.REMAINDER, help="all that follows the script is its own")
    return parser


def _look(given: argparse.Namespace) -> str:
    if given.command == "export":
        return export(given.run, given.folder, given.best, given.stage, given.module)
    if given.command == "show":
        found = show.facts(Run(given.folder))
        return as_json(found) if given.json else show.text(found)
    runs = list(map(Run, given.folders))
    found = compare.facts(runs, given.value)
    if given.plot:
        compare.plot(runs, found["values"], given.plot)
    return as_json(found) if given.json else compare.text(found)


def main(words: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(words)
    if given.command == "verify":
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the script is ended too
        return verify(given.script, given.arguments, given.steps, given.ranks)
    try:
        say(_look(given))
    except (CheckpointError, ImportError, OSError, ValueError) as error:
        say(message(f"torchsteps {given.command}: {error}"), sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
