"""The command line."""

import argparse
import signal
import sys
from collections.abc import Sequence

from .verify.command import LEAST_STEPS, verify


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < LEAST_STEPS:
        raise argparse.ArgumentTypeError(f"it must be a whole number of {LEAST_STEPS} or more, not {text!r}")
    return int(text)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchsteps")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "verify",
        help="find out whether a script resumes exactly",
        description="Runs a script for a few steps in fresh processes: twice unbroken, and then stopped and resumed "
        "at several places. Its checkpoints go to a scratch folder, and the code after run() does not execute.",
        epilog="The exit status is 0 if the resumes are exact, 1 for a difference, and 2 if that could not be told.",
    )
    command.add_argument("--steps", type=_steps, default=36, help="optimizer steps in each run (default: %(default)s)")
    command.add_argument("script", help="a Python file that calls run(), or trains with a Trainer")
    command.add_argument("arguments", nargs=argparse.REMAINDER, help="all that follows the script is its own")
    given = parser.parse_args(words)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the script is ended too
    return verify(given.script, given.arguments, given.steps)


if __name__ == "__main__":
    sys.exit(main())
