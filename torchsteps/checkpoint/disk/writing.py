"""Writing a checkpoint in the background: write, sync, commit, and only then prune."""

import dataclasses
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...ranks.group import Ranks
from ...storage import file_names, shard_writing, weight_files
from ...storage.journal import Journal
from ...storage.manifest import FileEntry, Manifest
from ...storage.store import Saved, Store
from ...storage.syncing import sync
from ...support.errors import CheckpointError, warn
from ..staging import Staged
from .pruning import Pruner

T = TypeVar("T")


class _Written(NamedTuple):
    """What a rank tells the others of its part."""

    files: dict[str, FileEntry]
    shards: shard_writing.Listing
    is_finite: bool
    other_weights: list[str]
    losses: list[Any]


class CheckpointWriter:
    """Writes one checkpoint at a time. With several ranks each writes its own files, and rank 0 commits it.

    Attributes:
        losses: On rank 0, what the other ranks cannot save.
        joined: Set once all ranks have begun the save.
        done: Set once it has ended on this rank.
    """

    def __init__(self, store: Store, pruner: Pruner, ranks: Ranks, latest: Saved | None) -> None:
        self._store = store
        self._pruner = pruner
        self._ranks = ranks
        self._latest = latest
        self._journal = Journal()
        self._may_go_on = threading.Event()  # The save reads no live tensor any more.
        self._is_cut_short = False  # The training thread has gone on before that.
        self.error: BaseException | None = None
        self.warnings: list[str] = []
        self.losses: list[Any] = []
        self.joined = threading.Event()
        self.done = threading.Event()
        self.joined.set()
        self.done.set()

    @property
    def journal(self) -> Journal:
        """For the next save, while nothing is being written."""
        if not self._journal.is_intact():
            self._journal = Journal()
        return self._journal

    def start(self, name: str, staged: Staged) -> None:
        """Returns once the run's tensors may change. If it is interrupted before that, the save fails."""
        self._may_go_on.clear()
        self._is_cut_short = False
        try:
            self._start_thread(name, staged)
            if staged.has_live_chunks:
                _wait_for(self._may_go_on)
        except BaseException:
            self._is_cut_short = staged.has_live_chunks
            raise

    def _start_thread(self, name: str, staged: Staged) -> None:
        self.joined.clear()
        self.done.clear()
        try:
            threading.Thread(target=self._work, args=(name, staged), name="torchsteps-checkpoint").start()
        except RuntimeError:
            self.done.set()
            raise

    def wait_until_done(self) -> None:
        _wait_for(self.done)

    def wait(self) -> None:
        """Wait for the write that is under way. Give its warnings, and raise if it failed."""
        self.wait_until_done()
        while self.warnings:
            warn(self.warnings.pop(0))
        error, self.error = self.error, None
        if error is not None:
            is_wrapped = isinstance(error.__context__, OSError) and not error.__suppress_context__
            cause = error.__context__ if is_wrapped else error
            cure = "Fix the cause, such as a full disk, and run again." if isinstance(cause, OSError) else "Run again."
            raise CheckpointError(
                f"A checkpoint could not be written to {self._store.shown()}: {str(cause).rstrip('.')}. "
                f"{self._store.what_is_left()} {cure}"
            ) from error

    def _work(self, name: str, staged: Staged) -> None:
        try:
            self._save(name, staged)
        except BaseException as error:
            self.error = error
            if self._ranks.rank == 0:
                try:
                    self._store.discard(name)
                except CheckpointError as true_cause:
                    self.error = true_cause
        finally:
            self.joined.set()
            self._may_go_on.set()
            self.done.set()

    def _save(self, name: str, staged: Staged) -> None:
        store = self._store

        def prepare() -> list[shard_writing.ChunkName]:
            self.warnings.extend(store.prepare(name))
            return shard_writing.names_of(staged.chunks or {})

        chunks = self._on_all_ranks(prepare)
        self.joined.set()
        parts = self._on_all_ranks(lambda: self._write_part(name, staged, chunks))
        own = parts[self._ranks.rank].files
        if self._ranks.rank == 0:
            self.losses += [loss for part in parts[1:] for loss in part.losses]
        files = {file: entry for part in parts for file, entry in part.files.items()}

        def reserve() -> None:
            if staged.chunks is not None:
                shard_writing.write_index(store.draft(name), [part.shards for part in parts])
                files[file_names.SHARDS_INDEX] = own[file_names.SHARDS_INDEX] = _finish(
                    store.draft(name) / file_names.SHARDS_INDEX
                )
            store.reserve(name, files)

        self._on_first_rank(reserve)
        self._on_all_ranks(lambda: store.upload(name, own))
        manifest = dataclasses.replace(
            staged.manifest,
            files=files,
            finite=all(part.is_finite for part in parts),
            other_weights=sorted({kind for part in parts for kind in part.other_weights}),
        )
        self._on_first_rank(lambda: self._commit(name, manifest))  # No rank leaves run() before it can be read.

    def _on_all_ranks(self, action: Callable[[], T]) -> list[T]:
        """If it fails on one, all raise. So every rank makes the same exchanges."""
        result = failure = None
        try:
            result = action()
        except Exception as error:
            self.error = error
            failure = f"rank {self._ranks.rank}: {error}"
        results, failures = zip(*self._ranks.in_background().gather((result, failure)), strict=True)
        if any(failures):
            raise self.error or OSError(next(filter(None, failures)))
        return list(results)

    def _on_first_rank(self, action: Callable[[], None]) -> None:
        self._on_all_ranks(action if self._ranks.rank == 0 else lambda: None)

    def _write_part(self, name: str, staged: Staged, chunks: list[list[shard_writing.ChunkName]]) -> _Written:
        draft, rank = self._store.draft(name), self._ranks.rank
        if rank:
            draft.mkdir(exist_ok=True)
        states = {file_names.RANK.format(rank) if rank else file_names.STATE: staged.state}
        if staged.part:
            states[file_names.PART.format(rank)] = staged.part
        shard_files = shard_writing.sort_into_files(staged.chunks or {}, rank, chunks)
        shards = shard_writing.write(draft, shard_files, rank, live=True)
        is_finite = _is_finite(staged)
        self._let_training_go_on()
        shards += shard_writing.write(draft, shard_files, rank, live=False)
        for state_file, state in states.items():
            with (draft / state_file).open("wb") as file:
                torch.save(state, file)
        for weights, tensors in staged.weights.items():
            weight_files.write(draft / weights, tensors)
        written = dict.fromkeys([*states, *staged.weights, *(shard_file for _, shard_file, _, _ in shards)])
        files = self._write_history(name, staged) | {file: _finish(draft / file) for file in written}
        return _Written(files, shards, is_finite, staged.other_weights, staged.losses)

    def _let_training_go_on(self) -> None:
        if self._is_cut_short:
            raise InterruptedError("the run was interrupted while its tensors were being read")
        self._may_go_on.set()

    def _write_history(self, name: str, staged: Staged) -> dict[str, FileEntry]:
        if not staged.blocks and staged.journal is None:
            return {}
        draft = self._store.draft(name)
        (draft / file_names.HISTORY).mkdir(exist_ok=True)
        files = {}
        for key, block in staged.blocks.items():
            file = f"{file_names.HISTORY}/{key}.safetensors"
            if (entry := self._link(file, draft)) is None:
                weight_files.write(draft / file, {key: block})
                entry = _finish(draft / file)
            files[file] = entry
        if staged.journal is not None:
            files[file_names.JOURNAL] = self._journal.write(draft, self._store.path / name, *staged.journal)
            sync(draft / file_names.JOURNAL)
        return files

    def _link(self, file: str, draft: Path) -> FileEntry | None:
        """Take over an unchanged file from the latest checkpoint, so that a long history costs no more to save."""
        if self._latest is None or file not in self._latest.manifest.files:
            return None
        try:
            os.link((self._latest.path / file).resolve(), draft / file)
        except OSError:
            return None
        return self._latest.manifest.files[file]

    def _commit(self, name: str, manifest: Manifest) -> None:
        store = self._store
        text = json.dumps(manifest.to_json(), indent=1)
        (store.draft(name) / file_names.MANIFEST).write_text(f"{text}\n", encoding="utf-8")
        store.commit(name)
        self._latest = Saved(store, name, manifest, store.shown(name))
        try:
            store.name_run(manifest.run_id, is_saved=True)
            self.warnings += self._pruner.prune(self._latest)
            store.tidy()
        except CheckpointError as error:
            self.warnings.append(f"{name} is saved, but Checkpoint could not prune. {error}")


def _wait_for(event: threading.Event) -> None:
    """In short waits, as a signal that comes just before one begins does not end it."""
    while not event.wait(0.1):
        pass


def _finish(path: Path) -> FileEntry:
    sync(path)
    return FileEntry.of(path)


def _is_finite(staged: Staged) -> bool:
    return all(map(torch.isfinite, _bounds(staged.finite))) and not any(map(torch.isnan, _bounds(staged.not_nan)))


def _bounds(tensors: list[Tensor]) -> list[Tensor]:
    """The least and the greatest number of each, which show NaN and infinities without a mask of the tensor's size."""
    real = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
    floats = [tensor for tensor in real if tensor.is_floating_point() and tensor.element_size() > 1]
    dense = [tensor for tensor in floats if tensor.layout is torch.strided and tensor.numel()]
    return [bound for tensor in dense for bound in tensor.aminmax()]
