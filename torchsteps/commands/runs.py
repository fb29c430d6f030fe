"""What a run's folder says of the run. No weights are loaded, and nothing is written."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..ranks.group import Ranks
from ..results.run_state import RunState
from ..storage import file_names, opening
from ..storage.folder_store import FolderStore
from ..storage.manifest import Damaged, Manifest
from ..storage.own_files import Start, saved_config
from ..storage.store import Saved
from ..support import secrets
from ..support.errors import CheckpointError

_OF_A_FOLDER = re.compile(r"(^|[._])((run_|exp_|experiment_)(name|id)|run|out|output|dir|folder)$|^name$")
_PLUMBING = {"folder", "resume", "verbose", "trackers", "callbacks", "keep"}  # of a TrainConfig


class Run:
    """As of its newest checkpoint that can be read.

    Attributes:
        saved: That checkpoint, or None if the run has none yet.
        manifest: Its manifest, or an empty one.
        starts: The records of its starts, the latest last.
    """

    def __init__(self, folder: str) -> None:
        self._store = store = opening.store_to_read(folder)
        self.name = store.shown()
        # A checkpoint that is given alone has its run's small files beside it.
        self._folder = FolderStore(store.path.parent) if file_names.serial_of(store.path) else store
        starts = self._folder.starts()
        self.saved, self.state = self._read()
        if not starts and not store.names():
            raise CheckpointError(f"{store.no_checkpoint()}{_runs_inside(store.path)}")
        self.manifest = self.saved.manifest if self.saved else Manifest()
        self.run_id = self.manifest.run_id or (starts[-1].run_id if starts else None)
        self.starts = [start for start in starts if start.run_id == self.run_id]

    def _read(self) -> tuple[Saved | None, RunState]:
        state = RunState()
        for name in self._store.names():
            try:
                saved = self._store.open(name)
                saved.verify(Ranks(), with_weights=False)
                state.load_state_dict(saved.run_state(saved.peek("run")))
                return saved, state
            except (Damaged, OSError, RuntimeError) as error:
                if not (self._store.path / name).exists():  # A live run has pruned it.
                    return self._read()
                if not isinstance(error, Damaged):
                    raise
        return None, state

    def status(self) -> str:
        if self._store.is_checkpoint():
            return "one checkpoint"
        if is_live := self._store.is_in_use():
            return "running"
        if self.saved is None and self._store.names():
            return "damaged"
        if ending := self._ending():
            return ending
        if self.saved is not None and self.manifest.finished is None:
            return "unknown" if is_live is None else "not running"
        return "running or interrupted" if is_live is None else "interrupted"

    def _ending(self) -> str | None:
        """How the latest start has ended, if the newest checkpoint tells."""
        if self.starts and self.starts[-1].step >= self.state.step:  # That start has saved nothing.
            return None
        if reason := self.manifest.stop_reason:
            return f"finished ({reason})" if self.state.ended else f"stopped ({reason})"
        return "finished" if self.manifest.finished else None

    def values(self) -> dict[str, dict[str, Any]]:
        steps = self.state.history.read("steps")
        return {name: _extremes(values, steps[name]) for name, values in self.state.history.read("values").items()}

    def best(self) -> dict[str, Any] | None:
        """By the value that the run's ``Checkpoint`` watches."""
        best = self.manifest.best
        return None if best is None else {"name": best.name, "mode": best.mode, "value": float(best.value)}

    def checkpoints(self) -> Iterator[dict[str, Any]]:
        """The newest first. On a disk every file is held against its checksum, and at a URL against its size."""
        has_best = False
        for name in self._store.names():
            path = self._store.path / name
            entry: dict[str, Any] = {"name": path.name, "step": None, "bytes": None, "format": None, "tags": []}
            try:
                saved = self._store.open(name)
                manifest = saved.manifest
                is_best = manifest.is_best and not has_best and manifest.watched == self.manifest.watched
                has_best |= is_best
                entry |= _description(manifest, is_best)
                health = self._store.health(saved)
                entry["health"] = health if manifest.finite else "weights not finite"
            except Damaged as fault:
                entry["health"] = f"damaged: {fault}"
            if path.exists():  # If not, a live run has pruned it.
                yield entry

    def seed(self) -> int | None:
        return self.manifest.seed if self.state.seed is None else self.state.seed

    def settings(self) -> dict[str, Any]:
        """Flat, and without what only tells this run's folder from another's."""
        found = self._given_settings(self.starts[-1] if self.starts else None) | _saved_settings(self.manifest)
        found["ranks"] = self.manifest.ranks if self.saved else None
        found.setdefault("seed", self.seed())
        own = Path(self._folder.shown()).resolve().name
        return {name: value for name, value in found.items() if not _names_the_folder(name, value, own)}

    def _given_settings(self, start: Start | None) -> dict[str, Any]:
        config = {key: value for key, value in saved_config(self._folder.path)[1].items() if key not in _PLUMBING}
        if start is None:
            return {**dict(_flat(secrets.masked_values(config))), "commit": None}
        found = dict(_flat(secrets.masked_values(config | (start.config or {}))))
        found |= {name: count for name, count in start.length.items() if count and name not in found}
        return {**found, **start.pieces, "commit": start.git["commit"][:10] if start.git else None}


def _runs_inside(folder: Path) -> str:
    if not folder.is_dir():
        return ""
    names = sorted(path.name for path in folder.iterdir() if FolderStore(path).names())
    return f" The runs in it are: {', '.join(names)}." if names else ""


def _extremes(values: list[Any], steps: list[Any]) -> dict[str, Any]:
    pairs = [(value, step) for value, step in zip(values, steps, strict=True) if value == value] or [(math.nan, None)]
    low, low_step = min(pairs, key=_first)
    high, high_step = max(pairs, key=_first)
    return {
        "last": values[-1],
        "last_step": steps[-1],
        "min": low,
        "min_step": low_step,
        "max": high,
        "max_step": high_step,
    }


def _description(manifest: Manifest, is_best: bool) -> dict[str, Any]:
    tags = {"best": is_best, "milestone": manifest.milestone, "no frozen weights": bool(manifest.frozen)}
    return {
        "step": manifest.step,
        "bytes": sum(entry.bytes for entry in manifest.files.values()),
        "format": manifest.format,
        "tags": [tag for tag, is_so in tags.items() if is_so],
    }


def _saved_settings(manifest: Manifest) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, traits in manifest.experiment.items():
        if name in manifest.modules:
            shapes = (re.findall(r"\d+", trait.partition(")")[0]) for trait in traits.values())
            found[f"{name}: parameters"] = sum(math.prod(map(int, shape)) for shape in shapes)
        else:
            shown = secrets.masked_values(traits)
            found |= {f"{name}: {key}": value for key, value in shown.items() if key != "tensors"}
    for name, schedule in manifest.schedules.items():
        found[f"{name}: rates"] = f"{sum(schedule['sums']):.6g}"  # Their weighted sum.
    if parent := manifest.parent:
        found["branched from"] = f"{Path(parent.folder).name} at step {parent.step}"
    return found


def _names_the_folder(name: str, value: Any, folder: str) -> bool:
    """A folder may also be named after a setting, such as a data set."""
    parts = Path(value).parts if isinstance(value, str) else ()
    return folder in parts and (len(parts) > 1 or _OF_A_FOLDER.search(name) is not None)


def _first(pair: tuple[Any, Any]) -> Any:
    return pair[0]


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
