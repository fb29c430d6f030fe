"""The collators of transformers that take a ``seed``."""

import os
from typing import Any


def claim_generator(part: Any) -> None:
    """One that finds its generator made by another process would start it again from its seed."""
    if vars(part).get("_generator_pid") is not None:
        vars(part)["_generator_pid"] = os.getpid()
