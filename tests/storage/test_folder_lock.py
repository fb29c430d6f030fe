"""The lock of a run's folder."""

import filelock
import pytest

import torchsteps as ts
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
