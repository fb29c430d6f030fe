"""How far the earlier starts of an offline W&B run have come. There is no server to ask, so W&B reads their files."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

RUN_ID = "torchsteps/run_id"  # These two mark our rows in a shared run.
RECORD = "torchsteps/record"


class OfflineStart(NamedTuple):
    """What one start has logged."""

    size: int  # of W&B's file, when it was read
    next_step: int  # W&B's own
    records: dict[str, int]  # in a shared run: how many of each of our runs, by its id


def earlier_starts(run: Any) -> list[OfflineStart]:
    """Those of this W&B run, in any order."""
    own = Path(run.settings.sync_file)
    files = own.parents[1].glob(f"offline-run-*/{own.name}")
    return [_remembered(file) for file in files if file != own]


def _remembered(file: Path) -> OfflineStart:
    """Asking W&B takes a second, so the answer is kept beside its file."""
    note = file.with_name("torchsteps.json")
    with suppress(OSError, ValueError, TypeError):
        start = OfflineStart(**json.loads(note.read_bytes()))
        if start.size == file.stat().st_size:
            return start
    start = _read(file)
    with suppress(OSError):
        note.unlink(missing_ok=True)  # It may be a link.
        note.write_text(json.dumps(start._asdict()), encoding="ascii")
    return start


def _read(file: Path) -> OfflineStart:
    size = file.stat().st_size
    next_step = 0
    records = {}
    for row in _rows(file):
        next_step = max(next_step, row.get("_step", -1) + 1)
        if RUN_ID in row:
            records[row[RUN_ID]] = int(row[RECORD]) + 1
    return OfflineStart(size, next_step, records)


def _rows(file: Path) -> Iterator[dict[str, Any]]:
    """The rows of history that W&B can read, and so would upload."""
    command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", str(file)]
    # Offline, the command sends no telemetry.
    variables = {"WANDB_MODE": "offline", "WANDB_DIR": str(file.parents[2]), "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | variables) as process:
            for line in process.stdout or ():
                record = json.loads(line)
                if record["type"] == "history":
                    yield record["history"].get("item", {})
        errors.seek(0)
        message = errors.read().decode(errors="replace").strip()
    if process.returncode and "bad header" not in message:  # A power cut can leave a file that holds nothing.
        raise RuntimeError(
            f"`wandb leet inspect` cannot read {file}: {message[-200:]} To continue an offline run, install wandb 0.31 "
            "or later"
        )
