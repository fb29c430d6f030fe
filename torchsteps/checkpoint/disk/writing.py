"""Writing a snapshot in the background: write, sync, rename, and only then prune."""

import concurrent.futures
import json
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import override

from ...ranks.group import Ranks
from ...storage import safetensors, store, url_folder
from ...storage.journal import Journal
from ...storage.manifest import seal
from ...storage.url_folder import Mirror
from ...support.errors import CheckpointError, warn
from ...support.keys import File, Manifest
from ..staging import Snapshot
from . import folder
from .lock import Lock
from .pruning import Pruner

T = TypeVar("T")
Together = Callable[[Callable[[], None]], Any]  # does something on all ranks, and raises on all if one fails


class Writer:
    """Writes one checkpoint at a time. With several ranks each writes its own files, and rank 0 completes it."""

    def __init__(self, path: Path, lock: Lock | None, pruner: Pruner, ranks: Ranks, latest: store.Saved | None) -> None:
        self._folder, self._lock, self._pruner, self._ranks, self._latest = path, lock, pruner, ranks, latest
        self._journal, self._is_named = Journal(), False
        self.error: BaseException | None = None
        self.warnings: list[str] = []
        self.losses: list[Any] = []  # what the other ranks cannot save
        self.joined, self.done = threading.Event(), threading.Event()  # by all ranks; on this rank
        self.joined.set()
        self.done.set()

    @property
    def journal(self) -> Journal:
        """For the next snapshot, while nothing is being written."""
        if not self._journal.is_intact():
            self._journal = Journal()
        return self._journal

    def start(self, name: str, snapshot: Snapshot) -> None:
        path = self._folder / name
        shards = _start_shards(snapshot.shards, folder.partial(path) / File.SHARDS, self._ranks)
        snapshot.shards = {}
        self.joined.clear()
        self.done.clear()
        try:
            threading.Thread(target=self._write, args=(path, snapshot, shards), name="torchsteps-checkpoint").start()
        except RuntimeError:
            self.done.set()
            raise

    def wait(self) -> None:
        """Wait for the write that is under way. Give its warnings, and raise if it failed."""
        self.done.wait()
        while self.warnings:
            warn(self.warnings.pop(0))
        error, self.error = self.error, None
        if error is not None:
            is_wrapped = isinstance(error.__context__, OSError) and not error.__suppress_context__
            cause = error.__context__ if is_wrapped else error
            cure = "Fix the cause, such as a full disk, and run again." if isinstance(cause, OSError) else "Run again."
            raise CheckpointError(
                f"A checkpoint could not be written to {url_folder.shown(self._folder)}: {str(cause).rstrip('.')}. "
                f"{self._what_is_left()} {cure}"
            ) from error

    def _what_is_left(self) -> str:
        for path in store.checkpoints(self._folder):
            with suppress(store.Damaged, CheckpointError, OSError):
                store.Saved.open(path).verify(Ranks())
                return f"{path.name} is still whole."
        return "The folder holds no earlier one that can be read."

    def _write(self, path: Path, snapshot: Snapshot, shards: Any) -> None:
        """Every rank makes the same exchanges, whatever fails on it."""
        draft, ranks = folder.partial(path), self._ranks.in_background()

        def together(action: Callable[[], T]) -> list[T]:
            try:
                own: Any = action(), None
            except Exception as error:
                self.error, own = error, (None, f"rank {ranks.rank}: {error}")
            results, failures = zip(*ranks.gather(own), strict=True)
            if any(failures):
                raise self.error or OSError(next(filter(None, failures)))
            return list(results)

        try:
            if shards is not None:  # Those are written over the same connections.
                self.joined.set()
                concurrent.futures.wait([shards])
            together(lambda: self._keep_folder(draft))
            self.joined.set()
            facts = snapshot.losses, snapshot.needs_format_2
            shares = together(lambda: (self._write_files(path, snapshot, shards), _is_finite(snapshot), *facts))
            entries, finite, losses, needs_2 = zip(*shares, strict=True)
            self.losses += [loss for share in losses[1:] for loss in share] if ranks.rank == 0 else []
            files = {name: entry for share in entries for name, entry in share.items()}
            self._send(path, entries, together)
            content = {**snapshot.manifest, Manifest.FINITE: all(finite), Manifest.FILES: files}
            content = {Manifest.FORMAT: 2 if any(needs_2) else 1, **content}
            # No rank may leave run() before the checkpoint can be read.
            together(lambda: self._complete(path, content) if ranks.rank == 0 else None)
        except BaseException as error:
            self.error = error
            if ranks.rank == 0:
                self._discard(draft)
        finally:
            self.joined.set()
            self.done.set()

    def _discard(self, draft: Path) -> None:
        try:
            self._require_ours()
        except CheckpointError as error:  # That is the true cause, and the draft may be the later start's.
            self.error = error
        except OSError:
            pass  # The next start removes it.
        else:
            shutil.rmtree(draft, ignore_errors=True)

    def _require_ours(self) -> None:
        if self._lock is not None and not self._lock.is_ours():
            raise url_folder.taken_over(self._folder)

    def _keep_folder(self, draft: Path) -> None:
        if self._lock is not None:
            if not self._folder.exists():
                self._folder.mkdir(parents=True)
                self._is_named = False
                self.warnings.append(f"{self._folder} was removed or renamed during the run, and is made again.")
            self._lock.renew()
            draft.mkdir(exist_ok=True)  # Either we now see a later start's token, or that start sees the draft.
            self._require_ours()

    def _write_files(self, path: Path, snapshot: Snapshot, shards: Any) -> dict[str, Any]:
        rank, draft, files = self._ranks.rank, folder.partial(path), {}
        if rank:
            draft.mkdir(exist_ok=True)
        written = [File.STATE if rank == 0 else File.RANK.format(rank), *snapshot.weights]
        if shards is not None:
            shards.result()
            ours = [*(draft / File.SHARDS).glob(f"__{rank}_*"), *[draft / File.SHARDS / ".metadata"] * (rank == 0)]
            written += [file.relative_to(draft).as_posix() for file in ours]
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
        if snapshot.journal is not None:
            (draft / File.HISTORY).mkdir(exist_ok=True)
            files[File.JOURNAL] = self._journal.write(draft, path, *snapshot.journal)
            folder.sync(draft / File.JOURNAL)
        for name in written:
            folder.sync(draft / name)
            files[name] = store.file_entry(draft / name)
        return files

    def _link(self, name: str, draft: Path) -> Any:
        """Take over an unchanged file from the latest checkpoint, so that a long history costs no more to save."""
        if self._latest is None or name not in self._latest.manifest[Manifest.FILES]:
            return None
        try:
            os.link((self._latest.path / name).resolve(), draft / name)
        except OSError:
            return None
        return self._latest.manifest[Manifest.FILES][name]

    def _send(self, path: Path, shares: Sequence[dict[str, Any]], together: Together) -> None:
        """Bring the files of each rank to where the checkpoint will be. On a disk they are there."""

    def _complete(self, path: Path, content: dict[str, Any]) -> None:
        draft, manifest = folder.partial(path), json.loads(json.dumps(content))
        manifest[Manifest.SHA256] = seal(manifest)
        (draft / File.MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        for item in (draft / File.MANIFEST, *(child for child in draft.iterdir() if child.is_dir()), draft):
            folder.sync(item)
        self._publish(draft, path)
        folder.sync(self._folder)
        self._latest = store.Saved.of(path, manifest)
        if not self._is_named:
            folder.name_run(self._folder, manifest[Manifest.RUN_ID], is_saved=True)
            self._is_named = True
        self.warnings += self._pruner.prune(self._latest)

    def _publish(self, draft: Path, path: Path) -> None:
        self._require_ours()
        draft.rename(path)


class Uploader(Writer):
    """Each rank writes into its own mirror, and uploads its own files."""

    def __init__(self, mirror: Mirror, pruner: Pruner, ranks: Ranks, latest: store.Saved | None) -> None:
        super().__init__(mirror.path, None, pruner, ranks, latest)
        self._mirror = mirror

    @override
    def _what_is_left(self) -> str:
        paths = store.checkpoints(self._folder) if self._ranks.rank == 0 else []
        return f"{paths[0].name} is the newest one there." if paths else "What was there before is unchanged."

    @override
    def _keep_folder(self, draft: Path) -> None:
        draft.mkdir(parents=True, exist_ok=True)

    @override
    def _send(self, path: Path, shares: Sequence[dict[str, Any]], together: Together) -> None:
        rank, names = self._ranks.rank, [name for share in shares for name in share]
        together(lambda: self._mirror.begin(path.name, names) if rank == 0 else None)
        together(lambda: self._mirror.upload(path.name, folder.partial(path), shares[rank]))
        if rank:
            shutil.rmtree(folder.partial(path), ignore_errors=True)

    @override
    def _publish(self, draft: Path, path: Path) -> None:
        self._mirror.complete(path.name, draft)
        draft.rename(path)

    @override
    def _complete(self, path: Path, content: dict[str, Any]) -> None:
        super()._complete(path, content)
        for older in store.checkpoints(self._folder)[1:]:  # This disk may have room for no more than two.
            shutil.rmtree(older / File.SHARDS, ignore_errors=True)
            for file in [*older.glob("*.pt"), *older.glob("*.safetensors")]:
                file.unlink()
        try:
            self._mirror.push()
            self._mirror.clear_leftovers()
        except CheckpointError as error:
            self.warnings.append(f"{path.name} is saved, but Checkpoint could not prune. {error}")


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
