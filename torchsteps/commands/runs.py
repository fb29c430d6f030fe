"""What a run's folder says of the run. No weights are loaded, and nothing is written or locked."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..checkpoint.disk import lock
from ..ranks.group import Ranks
from ..results.run_state import RunState
from ..storage import store, url_folder
from ..storage.own_files import saved_config, saved_starts
from ..support import keys, secrets
from ..support.errors import CheckpointError
from ..support.keys import Manifest, Setting, State

_OF_A_FOLDER = re.compile(r"(^|[._])((run_|exp_|experiment_)(name|id)|run|out|output|dir|folder)$|^name$")
_PLUMBING = {"folder", "resume", "verbose", "trackers", "callbacks", "keep"}  # of a TrainConfig


class Run:
    """As of its newest checkpoint that can be read.

    Attributes:
        saved: That checkpoint, or None if the run has none yet.
        starts: The records of its starts, the latest last.
    """

    def __init__(self, folder: str) -> None:
        self.path, self._mirror = store.to_read(folder)
        self.name = url_folder.shown(self.path)
        self.folder = self.path.parent if store.serial_of(self.path) else self.path
        starts = saved_starts(self.folder)[1]
        self.saved, self.state = self._read()
        if self.saved is None and not starts and not store.names_in(self.path):
            inside = sorted(x.name for x in self.path.iterdir() if store.names_in(x)) if self.path.is_dir() else []
            hint = f" The runs in it are: {', '.join(inside)}." * bool(inside)
            raise CheckpointError(f"{store.no_checkpoint(self.path)}{hint}")
        self.manifest = self.saved.manifest if self.saved else {}
        self.run_id = self.manifest.get(Manifest.RUN_ID) or (starts[-1][Manifest.RUN_ID] if starts else None)
        self.starts = [start for start in starts if start[Manifest.RUN_ID] == self.run_id]

    def _read(self) -> tuple[store.Saved | None, RunState]:
        state = RunState()
        for name in store.names_in(self.path):
            try:
                (saved := store.Saved.open(self.path / name)).verify(Ranks(), with_weights=False)
                state.load_state_dict(saved.run_state(saved.peek(State.RUN)))
                return saved, state
            except (store.Damaged, OSError, RuntimeError) as error:
                if not (self.path / name).exists():  # A live run has pruned it.
                    return self._read()
                if not isinstance(error, store.Damaged):
                    raise
        return None, state

    def status(self) -> str:
        is_live = None if self._mirror else lock.is_held(self.folder)
        if self.folder != self.path or store.is_checkpoint(self.path):
            return "one checkpoint"
        if is_live:
            return "running"
        if self.saved is None and store.names_in(self.path):
            return "damaged"
        is_reopened = bool(self.starts) and self.starts[-1][Manifest.STEP] >= self.state.step
        if not is_reopened and (reason := self.manifest.get(Manifest.STOP_REASON)):
            return f"{'finished' if self.state.ended else 'stopped'} ({secrets.masked(reason)})"
        if not is_reopened and self.manifest.get(Manifest.FINISHED):
            return "finished"
        if self.saved is not None and Manifest.FINISHED not in self.manifest:  # Release 0.1.0 did not say.
            return "unknown" if is_live is None else "not running"
        return "running or interrupted" if is_live is None else "interrupted"

    def values(self) -> dict[str, dict[str, Any]]:
        history, found = self.state.history, {}
        for (name, values), steps in zip(history.read("values").items(), history.read("steps").values(), strict=True):
            pairs = [pair for pair in zip(values, steps, strict=True) if pair[0] == pair[0]] or [(math.nan, None)]
            (low, low_step), (high, high_step) = min(pairs, key=_first), max(pairs, key=_first)
            found[name] = {"last": values[-1], "last_step": steps[-1], "min": low, "min_step": low_step}
            found[name] |= {"max": high, "max_step": high_step}
        return found

    def best(self) -> dict[str, Any] | None:
        """By the value that the run's ``Checkpoint`` watches."""
        if not self.manifest.get(Manifest.BEST):
            return None
        name, mode, value = keys.BEST.unpack(self.manifest[Manifest.BEST])
        return {"name": name, "mode": mode, "value": float(value)}

    def checkpoints(self) -> Iterator[dict[str, Any]]:
        """The newest first. On a disk every file is held against its checksum, and at a URL against its size."""
        has_best = False
        for path in [self.path / name for name in store.names_in(self.path)]:
            entry: dict[str, Any] = {"name": path.name, "step": None, "bytes": None, "format": None, "tags": []}
            try:
                saved = store.Saved.open(path)
                manifest = saved.manifest
                sizes = {name: keys.FILE_ENTRY.unpack(x)[0] for name, x in manifest[Manifest.FILES].items()}
                is_best = manifest[Manifest.IS_BEST] and not has_best and store.best_of(saved) == self._watched()
                has_best |= bool(is_best)
                tags = {"best": is_best, "milestone": Manifest.MILESTONE in manifest}
                tags["no frozen weights"] = Manifest.FROZEN in manifest
                entry |= {"step": manifest[Manifest.STEP], "bytes": sum(sizes.values())}
                entry |= {"format": manifest[Manifest.FORMAT], "tags": [tag for tag, is_so in tags.items() if is_so]}
                entry["health"] = self._health(saved, sizes)
            except store.Damaged as fault:
                entry["health"] = f"damaged: {fault}"
            if path.exists():
                yield entry

    def _watched(self) -> Any:
        return self.saved and store.best_of(self.saved)

    def _health(self, saved: store.Saved, sizes: dict[str, int]) -> str:
        if self._mirror is None:
            saved.verify(Ranks())
        else:
            found = self._mirror.sizes(saved.path)
            if wrong := [name for name, size in sizes.items() if found.get(name) != size]:
                raise store.Damaged(f"{', '.join(wrong)} is missing or has another size")
        return "weights not finite" if not saved.manifest[Manifest.FINITE] else "sizes ok" if self._mirror else "ok"

    def seed(self) -> int | None:
        return self.manifest.get(Manifest.SEED) if self.state.seed is None else self.state.seed

    def settings(self) -> dict[str, Any]:
        """Flat, and without what only tells this run's folder from another's."""
        start = dict(zip(keys.START.names, keys.START.unpack(self.starts[-1]), strict=True)) if self.starts else {}
        config = {key: x for key, x in saved_config(self.folder)[1].items() if key not in _PLUMBING}
        found = dict(_flat(secrets.masked_values({**config, **(start.get("config") or {})})))
        found |= {name: count for name, count in start.get("length", {}).items() if count and name not in found}
        found |= start.get("pieces", {})
        found["commit"] = start.get("git") and keys.GIT.unpack(start["git"])[0][:10]
        for name, traits in self.manifest.get(Manifest.EXPERIMENT, {}).items():
            if name in self.manifest[Manifest.MODULES]:
                shapes = (re.findall(r"\d+", trait.partition(")")[0]) for trait in traits.values())
                found[f"{name}: parameters"] = sum(math.prod(map(int, shape)) for shape in shapes)
            else:
                shown = secrets.masked_values(traits)
                found |= {f"{name}: {key}": value for key, value in shown.items() if key != Setting.TENSORS}
        for name, schedule in self.manifest.get(Manifest.SCHEDULES, {}).items():
            found[f"{name}: rates"] = f"{sum(keys.SCHEDULE.unpack(schedule)[3]):.6g}"  # Their weighted sum.
        if parent := self.manifest.get(Manifest.PARENT):
            folder, _, _, step, _ = keys.PARENT.unpack(parent)
            found["branched from"] = f"{Path(folder).name} at step {step}"
        found |= {"ranks": self.manifest.get(Manifest.RANKS), "seed": found.get("seed", self.seed())}
        own = Path(self.name).name if self._mirror else self.folder.resolve().name
        return {name: x for name, x in found.items() if not _names_the_folder(name, x, own)}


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
