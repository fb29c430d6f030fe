"""The lock of a run's folder."""

import itertools
import multiprocessing
import os
import threading
import time
from pathlib import Path

import filelock
import pytest

import torchsteps as ts
from tests.forking import alone
from torchsteps.storage.folder_lock import FolderLock, is_held


def test_a_look_at_the_lock_changes_nothing(tmp_path):
    assert is_held(tmp_path) is False and not list(tmp_path.iterdir())
    lock = FolderLock(tmp_path)
    assert is_held(tmp_path) is True and lock.is_ours()
    with pytest.raises(ts.CheckpointError, match="Another live run"):
        FolderLock(tmp_path)
    lock.release()
    assert is_held(tmp_path) is False


def test_a_start_is_not_refused_because_someone_looks_just_then(monkeypatch, tmp_path):
    with (tmp_path / ".lock").open("wb") as looking:
        assert filelock.lock_descriptor(looking.fileno(), blocking=False)
        monkeypatch.setattr("time.sleep", lambda seconds: looking.close())
        FolderLock(tmp_path).release()
        assert looking.closed


@pytest.mark.parametrize("interrupted_write", [0, 1], ids=["as it is taken", "as it is given back"])
def test_a_ctrl_c_during_a_wait_for_the_disk_leaves_the_folder_free(interrupted_write, monkeypatch, tmp_path):
    writes = itertools.count()

    def fsync(descriptor):
        if next(writes) == interrupted_write:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(KeyboardInterrupt):
        FolderLock(tmp_path).release()
    assert is_held(tmp_path) is False


def outlive_the_lock(folder):
    """A thread forks while the file is open, and not yet known to be. Returns whether the child has kept the lock."""
    opened, children, plain_open = threading.Event(), [], Path.open

    def slow_open(path, mode="r", **options):
        file = plain_open(path, mode, **options)
        if mode == "ab":
            opened.set()
            time.sleep(0.2)
        return file

    def fork():
        opened.wait()
        children.append(multiprocessing.Process(target=lambda: (started.set(), time.sleep(60)), daemon=True))
        children[0].start()

    Path.open, started, thread = slow_open, multiprocessing.Event(), threading.Thread(target=fork)
    thread.start()
    lock = FolderLock(folder)
    thread.join()
    started.wait()
    lock.release()
    return is_held(folder)


@pytest.mark.slow
def test_a_worker_that_a_thread_starts_as_the_lock_is_taken_does_not_keep_it(tmp_path):
    assert alone(outlive_the_lock, tmp_path) is False
