"""Text on its way to a terminal, which would take an escape code in a name for a command."""

import re
import sys
from typing import TextIO

from . import secrets

# Control characters, line separators, the marks that reverse text, and halves of a character.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """As one line, with control characters spelt as Python spells them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def message(text: str) -> str:
    """Lines that are printable and hold no secret."""
    return "\n".join(map(printable, secrets.masked(text).split("\n")))


def say(text: str, stream: TextIO | None = None) -> None:
    """Print lines, also where the encoding lacks one of their letters."""
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    lines = "\n".join(map(printable, text.split("\n")))
    print(lines.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
