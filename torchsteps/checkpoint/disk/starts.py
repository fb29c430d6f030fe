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
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...engine.context.context import running
from ...engine.context.place import Level
from ...engine.pieces.attached_state import has_extra_state
from ...engine.pieces.inventory import free_name
from ...engine.pieces.piece import Piece
from ...engine.pieces.slot import role_of, slot_of
from ...engine.protocols import HasHyperparameters
from ...results.values import join
from ...storage.own_files import Start
from ...storage.store import Store
from ...support import devices, secrets
from ...support.argument_checks import as_builtin
from ...support.errors import PipeError, warn
from ...support.scalars import to_python
from ...support.tensors import describe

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
    if (fields := _fields(value)) is not None:
        return {str(key): _plain(item, depth + 1) for key, item in fields.items()}
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=str)
    if isinstance(value, (list, tuple)):
        return [_plain(item, depth + 1) for item in value]
    return _text(value)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a value that has names for them."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return vars(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return value if isinstance(value, Mapping) else None


def _text(value: Any) -> str:
    """With no address in it, which would make the settings of any two runs differ."""
    if callable(value) or " at 0x" in str(value):
        return getattr(value, "__name__", type(value).__name__)
    return str(value)


@functools.cache  # The code is that which the process began with.
def _git() -> dict[str, Any] | None:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_own = script is not None and "site-packages" not in Path(script).parts  # and not a launcher's
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        place = Path(str(script)).absolute().parent if is_own else None
        lines = subprocess.run(command, cwd=place, capture_output=True, check=True, timeout=20).stdout.splitlines()
    except subprocess.TimeoutExpired:
        return {"commit": "unknown, as git did not answer", "dirty": None}
    except (OSError, subprocess.CalledProcessError):
        return None
    commit = next(line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid"))
    return {"commit": commit, "dirty": any(not line.startswith(b"#") for line in lines)}


def _pieces() -> dict[str, str]:
    """How those print that have a say in the training, and no settings in the manifest."""
    found: dict[str, str] = {}
    for place in running.run.places:
        piece, scope = place.piece, place.scope
        is_described = type(piece).resume_settings is not Piece.resume_settings
        if place.owner or is_described or role_of(piece).arranges or role_of(piece).accumulates:
            continue
        trains = scope.level is Level.STEP and scope.loop is not None and scope.loop.trains
        if trains or has_extra_state(piece):
            found[free_name(join(*scope.path, slot_of(piece).label), found)] = secrets.masked(repr(piece))
    return found


def _hyperparameters() -> dict[str, Any]:
    """Those that the writers were given."""
    found: dict[str, Any] = {}
    for place in running.run.places:
        if isinstance(place.piece, HasHyperparameters):
            found |= place.piece.hyperparameters
    return found


def _versions() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES.split()}
    return {"python": platform.python_version(), **{name: str(version) for name, version in loaded.items() if version}}


def record(store: Store, config: dict[str, Any] | None) -> None:
    """With no config, the writers' hyperparameters are taken for it."""
    run = running.run
    start = Start(
        run_id=run.state.run_id,
        time=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        step=run.state.step,
        length={"epochs": run.stops.epochs, "steps": run.stops.steps},
        command=secrets.masked_arguments(sys.orig_argv),
        git=_git(),
        versions=_versions(),
        device=devices.name_of(run.between_stages.device),
        ranks=run.mesh.world.size,
        pieces=_pieces(),
        config=check_config(_hyperparameters()) if config is None else config,
    )
    try:
        store.add_start(start)
    except OSError as error:  # There may be room again by the first save.
        warn(f"This start could not be recorded in {store.shown()}: {error}.")
