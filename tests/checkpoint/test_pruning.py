"""Pruning deletes only what the manifest lists, at whatever moment another file comes."""

import itertools
import os
import shutil

import pytest

import torchsteps as ts
from tests.checkpoint.meddling import Watched, before_each_operation, files_at
from tests.common import quiet
from tests.resuming import simple

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FIRST = "checkpoint-000001-step-6"


def train(folder, epochs):
    return quiet(simple(epochs=epochs)[0] | ts.Checkpoint(folder, keep=1))


@pytest.mark.last
def test_a_file_that_comes_at_any_moment_of_a_prune_stays(tmp_path):
    def prune_with_a_file_at(moment, run):
        """The file comes through the open folder, as from a shell that is in it."""
        folder, moments, written = os.open(run / FIRST, os.O_RDONLY), itertools.count(), []

        def put(event, path):
            if event in ("os.rename", "os.remove", "os.rmdir") and FIRST in path and next(moments) == moment:
                os.close(os.open("sample.png", os.O_CREAT, dir_fd=folder))
                written.append(event)

        with before_each_operation(put):
            train(run, 2)
        os.close(folder)
        return written

    train(tmp_path / "original", 1)
    seen = []
    for moment in itertools.count():
        run = shutil.copytree(tmp_path / "original", tmp_path / str(moment))
        if not (written := prune_with_a_file_at(moment, run)):
            break
        seen += written
        assert os.listdir(run / f"left-in-{FIRST}") == ["sample.png"] and not list(run.glob(".partial*"))
    assert seen == ["os.rename", *["os.remove"] * 3, "os.rmdir"] and not list(run.glob("left-in-*"))


def test_a_start_completes_a_prune_that_a_kill_has_cut(tmp_path):
    train(tmp_path, 1)
    cut = shutil.copytree(tmp_path / FIRST, tmp_path / f".partial-{FIRST}")
    (cut / "state.pt").unlink()
    (cut / "sample.png").write_text("picture")
    train(tmp_path, 2)
    assert os.listdir(tmp_path / f"left-in-{FIRST}") == ["sample.png"] and not list(tmp_path.glob(".partial*"))


@pytest.mark.last
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_file_in_a_checkpoint_at_a_url_outlives_the_prune_and_later_starts(is_cut, tmp_path):
    def cut(event, path):
        if event == "delete" and path.endswith(f"{FIRST}/state.pt"):
            raise PermissionError(path)

    train(url := f"watched://{tmp_path.name}", 1)
    Watched().pipe_file(f"{url}/{FIRST}/export.safetensors", b"mine")
    if is_cut:
        with before_each_operation(cut), pytest.warns(UserWarning, match="could not prune"):
            train(url, 2)
    else:
        train(url, 2)
    train(url, 3)
    last = [f"checkpoint-000003-step-18/{name}" for name in ("manifest.json", "module.safetensors", "state.pt")]
    assert files_at(url) == [".lock", f"{FIRST}/export.safetensors", *last, "run.json", "starts.json"]
