"""The record of each start of a run: when, by which command, with which code and on what."""

import argparse
import dataclasses
import datetime
import functools
import math
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...engine.context.context import running
from ...engine.context.place import Level
from ...engine.pieces.attached_state import has_extra_state
from ...engine.pieces.inventory import free_name
from ...engine.pieces.piece import Piece
from ...engine.pieces.slot import slot_of
from ...results.values import join
from ...storage.own_files import saved_starts
from ...support import devices, keys, secrets
from ...support.errors import PipeError, as_builtin, warn
from ...support.tensors import describe, to_python
from . import folder

_LIBRARIES = "torchsteps torch numpy torchmetrics transformers peft datasets timm torchvision"
_MOST_DEPTH = 12


def check_config(config: Any) -> dict[str, Any] | None:
    """The user's settings as they are now, as JSON data with no secret in it."""
    if config is os.environ:
        raise PipeError("config would put the environment's variables into the run's folder. Pick those that matter.")
    found = _plain(config)
    if not isinstance(found, dict | None):
        raise PipeError(f"config must be a dict, a dataclass, argparse's or Hydra's settings, not {describe(config)}.")
    return secrets.masked_values(found)  # type: ignore[no-any-return]


def _plain(value: Any, depth: int = 0) -> Any:
    value = to_python(as_builtin(value))
    if value is None or isinstance(value, (bool, int, str)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if value is os.environ or depth > _MOST_DEPTH:
        return secrets.MASK
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace) or type(value).__name__ == "SimpleNamespace":
        value = vars(value)
    elif hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        items = value if isinstance(value, (list, tuple)) else sorted(value, key=str)
        return [_plain(item, depth + 1) for item in items]
    # An address would make the settings of any two runs differ.
    has_address = callable(value) or " at 0x" in str(value)
    return getattr(value, "__name__", type(value).__name__) if has_address else str(value)


@functools.cache  # The code is that which the process began with.
def _git() -> dict[str, Any] | None:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_own = script is not None and "site-packages" not in Path(script).parts
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        place = Path(str(script)).absolute().parent if is_own else None
        lines = subprocess.run(command, cwd=place, capture_output=True, check=True, timeout=20).stdout.splitlines()
    except subprocess.TimeoutExpired:
        return keys.GIT.pack("unknown, as git did not answer", None)
    except (OSError, subprocess.CalledProcessError):
        return None
    commit = next(line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid"))
    return keys.GIT.pack(commit, any(not line.startswith(b"#") for line in lines))


def _pieces() -> dict[str, str]:
    """How those print that have a say in the training, and no settings in the manifest."""
    found: dict[str, str] = {}
    for piece, scope in ((place.piece, place.scope) for place in running.run.places if not place.owner):
        slot, trains = slot_of(piece), scope.level is Level.STEP and scope.loop is not None and scope.loop.trains
        is_described = type(piece).resume_settings is not Piece.resume_settings
        if (trains or has_extra_state(piece)) and not (slot.arranges or slot.accumulates or is_described):
            found[free_name(join(*scope.path, slot.label), found)] = secrets.masked(repr(piece))
    return found


def record(path: Path, config: dict[str, Any] | None) -> None:
    """With no config, the writers' hyperparameters are taken for it."""
    run = running.run
    if config is None:
        given = (vars(place.piece).get("hyperparameters") for place in run.places)
        config = check_config({name: value for one in given if isinstance(one, dict) for name, value in one.items()})
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES.split()}
    start = keys.START.pack(
        run.state.run_id,
        datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        run.state.step,
        keys.LENGTH.pack(run.stops.epochs, run.stops.steps),
        secrets.masked_arguments(sys.orig_argv),
        _git(),
        {"python": platform.python_version(), **{name: str(version) for name, version in loaded.items() if version}},
        devices.name_of(run.between_stages.device),
        run.ranks.size,
        _pieces(),
        config,
    )
    file, earlier = saved_starts(path)
    try:
        folder.write_json(file, keys.STARTS.pack(1, [*earlier, start]), indent=1)
    except OSError as error:  # There may be room again by the first save.
        folder.partial(file).unlink(missing_ok=True)
        warn(f"This start could not be recorded in {file}: {error}.")
