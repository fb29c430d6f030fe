"""Whatever goes wrong while saving or loading, no checkpoint is lost and none is trusted blindly."""

import json
import resource
import signal
import threading

import pytest
import torch

import torchsteps as ts
from tests.resuming import StopAt, network, outcome, simple, unbroken


def names(folder):
    return sorted(path.name.partition("-step-")[2] for path in folder.glob("checkpoint-*"))


def newest(folder):
    return max(folder.glob("checkpoint-*"))


def train(folder, epochs=2, **options):
    run, model = simple(epochs=epochs)
    return outcome((run | ts.Checkpoint(folder, **options)).run(verbose=False), model)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 4
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("harm", [flip, truncate, lambda path: path.unlink()], ids=["flip", "truncate", "remove"])
@pytest.mark.parametrize("file", ["module.safetensors", "state.pt", "manifest.json"])
def test_a_damaged_newest_checkpoint_gives_a_warning_and_the_one_before(harm, file, tmp_path):
    train(tmp_path)
    harm(newest(tmp_path) / file)
    with pytest.warns(UserWarning, match=f"damaged.*{file}.*Using checkpoint-000001-step-6"):
        assert train(tmp_path, epochs=3) == unbroken(lambda: simple(epochs=3))[0]
    assert names(tmp_path) == ["12", "18"]
    assert names(tmp_path / "damaged-1") == ["12"]


def test_if_all_are_damaged_there_is_no_silent_fresh_start(tmp_path):
    train(tmp_path)
    for path in tmp_path.glob("checkpoint-*/state.pt"):
        flip(path)
    with pytest.raises(ts.CheckpointError, match=r"Every checkpoint.*damaged.*resume=False"):
        train(tmp_path)
    assert names(tmp_path) == ["12", "6"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    train(tmp_path)
    path = newest(tmp_path) / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    for attempt in (lambda: train(tmp_path), lambda: ts.load(tmp_path, network())):
        with pytest.raises(ts.CheckpointError, match=r"format 99.*Upgrade torchsteps"):
            attempt()


@pytest.mark.parametrize("room", [100, 20_000])
def test_a_write_that_finds_no_room_is_raised_and_loses_nothing(room, tmp_path):
    train(tmp_path, keep=1)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    run, model = simple(epochs=4)
    run = run | ts.Checkpoint(tmp_path, keep=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ts.CheckpointError, match=r"could not be written.*too large.*step-12 is still whole"):
            run.run(verbose=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert names(tmp_path) == ["12"] and not list(tmp_path.glob(".partial*"))
    assert outcome(run.run(verbose=False), model) == unbroken(lambda: simple(epochs=4))[0]
    assert names(tmp_path) == ["24"]


def test_nan_weights_never_push_out_the_last_finite_checkpoint(tmp_path):
    run, model = simple(epochs=5)

    def poison(record):
        if record.epoch == 1:
            model[0].weight.data[0, 0] = float("nan")

    (run | poison | ts.Checkpoint(tmp_path, keep=1)).run(verbose=False)
    assert names(tmp_path) == ["30", "6"]
    with pytest.warns(UserWarning, match="not finite.*step-6"):
        assert ts.load(tmp_path, network())[0].weight.isfinite().all()


def test_pruning_keeps_the_newest_and_the_best_and_touches_nothing_else(tmp_path):
    (tmp_path / "checkpoint-000099-notes").mkdir()
    (tmp_path / "mine.pt").write_text("mine")
    run, model = simple(epochs=5)
    weights = []

    def score(record):
        weights.append(model[0].weight.detach().clone())
        if record.epoch == 3:
            try:  # It is being pruned about now.
                (tmp_path / "checkpoint-000001-step-6/sample.png").write_text("picture")
            except FileNotFoundError:
                (tmp_path / "sample.png").write_text("picture")
        return {"score": [1, 5, 2, float("nan"), 3][record.epoch]}

    (run | ts.Checkpoint(tmp_path, keep=2, best="score", mode="max") | score).run(verbose=False)
    assert names(tmp_path) == ["", "12", "24", "30"]
    assert (tmp_path / "mine.pt").read_text() == "mine"
    assert [path.read_text() for path in tmp_path.rglob("sample.png")] == ["picture"]
    assert torch.equal(ts.load(tmp_path, network(), best=True)[0].weight, weights[1])
    assert torch.equal(ts.load(tmp_path, network())[0].weight, weights[4])


def test_a_file_that_the_user_put_into_a_checkpoint_outlives_it(tmp_path):
    train(tmp_path, epochs=1)
    (newest(tmp_path) / "sample.png").write_text("picture")
    train(tmp_path, epochs=3)
    assert [path.parent.name for path in tmp_path.rglob("*.png")] == ["left-in-checkpoint-000001-step-6"]


def test_the_best_value_is_remembered_across_a_resume(tmp_path):
    for epochs in (2, 4):
        run, _ = simple(epochs=epochs)
        run = run | (lambda record: {"score": [3, 1, 2, 4][record.epoch]})
        (run | ts.Checkpoint(tmp_path, keep=1, best="score")).run(verbose=False)
    assert names(tmp_path) == ["12", "24"]


def test_a_best_name_that_never_comes_lists_the_names(tmp_path):
    with pytest.raises(ts.PipeError, match=r"'los'.*Did you mean 'loss'"):
        train(tmp_path, best="los")
    assert names(tmp_path) == ["6"]


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    errors = []

    def second(record):
        def attempt():
            with pytest.raises(ts.CheckpointError, match="Another live run") as caught:
                train(tmp_path)
            errors.append(caught.value)

        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()

    (simple(epochs=1)[0] | second | ts.Checkpoint(tmp_path)).run(verbose=False)
    assert len(errors) == 1
    train(tmp_path)


def test_state_that_cannot_be_saved_is_reported_before_the_first_batch(tmp_path):
    class Holds(ts.Op):
        def get_extra_state(self):
            return {"lock": threading.Lock()}

    run, model = simple()
    before = model[0].weight.clone()
    with pytest.raises(ts.CheckpointError, match=r"Holds\['_extra_state'\]\['lock'\] is of type lock.*get_extra_state"):
        (run | Holds() | ts.Checkpoint(tmp_path)).run(verbose=False)
    assert torch.equal(model[0].weight, before)


def test_a_folder_that_cannot_be_made_is_reported_before_the_first_batch(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(ts.CheckpointError, match="cannot use"):
        train(tmp_path / "file" / "run")


def test_it_saves_by_steps_by_time_and_at_a_stop(tmp_path):
    train(tmp_path / "steps", every=4, keep=9)
    assert names(tmp_path / "steps") == ["12", "12", "4", "6", "8"]
    train(tmp_path / "time", epochs=1, minutes=1e-9, keep=99)
    assert set(names(tmp_path / "time")) >= set("123456")
    (simple()[0] | StopAt(3) | ts.Checkpoint(tmp_path / "stop")).run(verbose=False)
    assert names(tmp_path / "stop") == ["3"]


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"keep": 0}, {"minutes": -1}, {"mode": "best"}, {"resume": "yes"}, {"best": True}]
)
def test_bad_arguments_are_refused_and_make_no_folder(options, tmp_path):
    with pytest.raises(ts.PipeError, match=next(iter(options))):
        ts.Checkpoint(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
