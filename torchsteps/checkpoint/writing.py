"""Writing a snapshot in the background: write, sync, rename, and only then prune."""

import json
import os
import shutil
import threading
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.errors import CheckpointError
from ..base.keys import File, Manifest
from ..base.ranks import Ranks
from ..storage import safetensors, store
from . import folder
from .snapshot import Snapshot


class Writer:
    """Writes one checkpoint at a time. With several ranks each writes its own files, and rank 0 completes it."""

    def __init__(self, path: Path, keep: int, ranks: Ranks, latest: store.Saved | None) -> None:
        self._folder, self._keep, self._ranks, self._latest = path, keep, ranks, latest
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def start(self, name: str, snapshot: Snapshot) -> None:
        path = self._folder / name
        shards = _start_shards(snapshot.shards, folder.partial(path) / File.SHARDS, self._ranks)
        snapshot.shards = {}
        self._thread = threading.Thread(target=self._write, args=(path, snapshot, shards), name="torchsteps-checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Wait for the write that is under way, and raise if it failed."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        error, self.error = self.error, None
        if error is not None:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            safe = f"{self._latest.path.name} is still whole" if self._latest else "there is no earlier one"
            raise CheckpointError(
                f"A checkpoint could not be written to {self._folder}: {cause}. Nothing was removed, and {safe}. "
                "Mend the cause, such as a full disk, and run again."
            ) from error

    def _write(self, path: Path, snapshot: Snapshot, shards: Any) -> None:
        draft, ranks = folder.partial(path), self._ranks.in_background()
        try:
            try:
                draft.mkdir(exist_ok=True)
                own: Any = self._write_files(draft, snapshot, shards), _is_finite(snapshot)
            except Exception as error:
                self.error, own = error, f"rank {ranks.rank}: {error}"
            shares = ranks.gather(own)
            if failures := [share for share in shares if isinstance(share, str)]:
                raise self.error or OSError(failures[0])
            if ranks.rank == 0:
                files = {name: entry for entries, _ in shares for name, entry in entries.items()}
                finite = all(ok for _, ok in shares)
                self._complete(path, {**snapshot.manifest, Manifest.FINITE: finite, Manifest.FILES: files})
            ranks.gather(None)  # So that no rank leaves run() before the checkpoint can be read.
        except BaseException as error:
            self.error = error
            if ranks.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
            if ranks.size > 1:
                self._ranks.abandon(error)

    def _write_files(self, draft: Path, snapshot: Snapshot, shards: Any) -> dict[str, Any]:
        rank, files = self._ranks.rank, {}
        written = [File.STATE if rank == 0 else File.RANK.format(rank), *snapshot.weights]
        if shards is not None:
            shards.result()
            ours = [*(draft / File.SHARDS).glob(f"__{rank}_*"), *[draft / File.SHARDS / ".metadata"] * (rank == 0)]
            written += [path.relative_to(draft).as_posix() for path in ours]
        with (draft / written[0]).open("wb") as file:
            torch.save(snapshot.state, file)
        for name, tensors in snapshot.weights.items():
            safetensors.write(draft / name, tensors)
        for key, block in snapshot.blocks.items():
            name = f"{File.HISTORY}/{key}.safetensors"
            (draft / File.HISTORY).mkdir(exist_ok=True)
            if entry := self._link(name, draft):
                files[name] = entry
            else:
                safetensors.write(draft / name, {key: block})
                written.append(name)
        for name in written:
            folder.sync(draft / name)
            files[name] = store.file_entry(draft / name)
        return files

    def _link(self, name: str, draft: Path) -> Any:
        """Take over an unchanged file from the latest checkpoint, so that a long history costs no more to save."""
        if self._latest is None or name not in self._latest.manifest[Manifest.FILES]:
            return None
        try:
            os.link(self._latest.path / name, draft / name)
        except OSError:
            return None
        return self._latest.manifest[Manifest.FILES][name]

    def _complete(self, path: Path, content: dict[str, Any]) -> None:
        draft, manifest = folder.partial(path), json.loads(json.dumps({Manifest.FORMAT: store.FORMAT, **content}))
        manifest[Manifest.SHA256] = store.seal(manifest)
        (draft / File.MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        for item in (draft / File.MANIFEST, *(child for child in draft.iterdir() if child.is_dir()), draft):
            folder.sync(item)
        draft.rename(path)
        folder.sync(self._folder)
        self._latest = store.Saved(path, manifest)
        folder.prune(self._folder, self._keep, manifest[Manifest.RUN_ID])


def _start_shards(shards: dict[str, Tensor], path: Path, ranks: Ranks) -> Any:
    if not shards:
        return None
    from torch.distributed.checkpoint.state_dict_saver import async_save

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It tells of its own deprecations.
        return async_save(shards, checkpoint_id=path, process_group=ranks.saving)


def _is_finite(snapshot: Snapshot) -> bool:
    def bounds(tensors: list[Tensor]) -> list[Tensor]:
        real = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
        checkable = [t for t in real if t.is_floating_point() and t.numel() and t.element_size() > 1]
        return [bound for tensor in checkable if tensor.layout is torch.strided for bound in tensor.aminmax()]

    return all(map(torch.isfinite, bounds(snapshot.finite))) and not any(map(torch.isnan, bounds(snapshot.not_nan)))
