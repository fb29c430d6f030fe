"""The names of the files in a run's folder and in a checkpoint. ``docs/format.md`` says what they hold."""

import os
import re
from pathlib import Path

# In a run's folder
RUN = "run.json"
STARTS = "starts.json"
CONFIG = "config.json"
IF_TAKEN = "torchsteps-{}"  # for one of those three, if the user has a file of that name
LOCK = ".lock"
UNANNOUNCED = ".on-save"
PARTIAL = ".partial-"
CHECKPOINT = re.compile(r"checkpoint-(\d+)-step-\d+")

# In a checkpoint
MANIFEST = "manifest.json"
STATE = "state.pt"
RANK = "rank-{}.pt"
PART = "part-{}.pt"
HISTORY = "history"
JOURNAL = f"{HISTORY}/journal.f64"
SHARDS = "shards"
SHARDS_INDEX = f"{SHARDS}/index.json"
PICKLED_SHARDS_INDEX = f"{SHARDS}/.metadata"
_OF_A_RANK = re.compile(rf"(?:rank|part)-(\d+)\.pt|{SHARDS}/shard-(\d+)-.*")  # torch counts from 1.


def checkpoint_name(serial: int, step: int) -> str:
    return f"checkpoint-{serial:06d}-step-{step}"


def serial_of(path: str | os.PathLike[str]) -> int:
    """The serial number in a checkpoint's name, or 0 for any other name."""
    match = CHECKPOINT.fullmatch(os.path.basename(path))
    return int(match[1]) if match else 0


def writer_of(file: str) -> int | None:
    """The rank whose own file in a checkpoint that is, or None for one that all ranks need."""
    match = _OF_A_RANK.fullmatch(file)
    if match is None:
        return None
    return int(match[1]) if match[1] else int(match[2]) - 1


def partial(path: Path) -> Path:
    """Where a checkpoint or a file is while it is being written or removed."""
    return path.with_name(PARTIAL + path.name)
