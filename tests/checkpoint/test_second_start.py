"""At whatever moment of a save a second start comes, each checkpoint stays whole, and the result is the same."""

import errno
import itertools
import threading
import warnings

import filelock
import pytest

import torchsteps as ts
from tests.checkpoint.meddling import Watched, before_each_operation, files_at
from tests.common import quiet
from tests.resuming import network, outcome, simple, unbroken

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.last]


def train(folder, epochs, *ops, lr=0.01):
    """With ``on_save`` it waits for each save, so nothing else happens meanwhile."""
    run, model = simple(epochs=epochs, lr=lr)
    return outcome(quiet(ts.pipe(run, *ops, ts.Checkpoint(folder, keep=1, on_save=lambda path, is_best: 0))), model)


def in_a_thread(function):
    """As if it were a process of its own: the run that is under way in this thread does not see it."""
    results = []
    (thread := threading.Thread(target=lambda: results.append(function()))).start()
    thread.join()
    return results[0]


@pytest.fixture
def without_locks(monkeypatch):
    def refuse(descriptor, blocking):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", refuse)


def meet_at(moment, place, is_moment):
    """A run makes its second save, and at that moment of it another start trains to the end. False if there is none."""
    moments, second = itertools.count(), []

    def start_another(event, path):
        if is_moment(event, path) and next(moments) == moment:
            second.append(in_a_thread(lambda: train(place, 3)))

    train(place, 1)
    with before_each_operation(start_another), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(Trying again|could not prune)")
        try:
            train(place, 2)
        except ts.CheckpointError as error:
            assert "has taken it over" in str(error)
    return second


@pytest.mark.parametrize("kind", ["url", "folder"])
@pytest.mark.usefixtures("without_locks")
def test_a_second_start_at_each_moment_of_a_save(kind, tmp_path):
    def is_moment(event, path):
        if kind == "url":
            return event in ("put", "delete") and "checkpoint-" in path
        return (event in ("os.mkdir", "os.rename") and "checkpoint-" in path) or path.endswith("12/state.pt")

    expected = unbroken(lambda: simple(epochs=3))[0]
    for moment in itertools.count():
        place = f"watched://{tmp_path.name}/{moment}" if kind == "url" else str(tmp_path / str(moment))
        if not (second := meet_at(moment, place, is_moment)):
            break
        assert second == [expected], moment
        assert ts.Report.load(place).history == expected["history"], moment
        for name in files_at(place):
            if name.startswith("checkpoint-") and name.endswith("manifest.json"):
                ts.load(f"{place}/{name.partition('/')[0]}", network())
    assert moment >= 5


@pytest.mark.parametrize("prefix", ["", "simplecache::", "filecache::", "blockcache::"])
def test_a_cache_neither_hides_nor_invents_a_takeover(prefix, tmp_path):
    def take_over(record):
        if record.epoch == 3:
            Watched().pipe_file(f"/{tmp_path.name}/.lock", b"another start")

    with pytest.raises(ts.CheckpointError, match="taken it over"):
        train(f"{prefix}watched://{tmp_path.name}", 6, take_over)
    assert {name.partition("/")[0] for name in files_at(f"watched://{tmp_path.name}") if "checkpoint" in name} == {
        "checkpoint-000003-step-18"
    }


@pytest.mark.parametrize("kind", ["url", "folder"])
@pytest.mark.usefixtures("without_locks")
def test_a_start_that_is_refused_does_not_end_the_run(kind, tmp_path):
    def start_another_experiment():
        with pytest.raises(ts.CheckpointError, match="another experiment"):
            train(place, 3, lr=1.0)

    place = f"watched://{tmp_path.name}" if kind == "url" else tmp_path
    train(place, 3, lambda record: in_a_thread(start_another_experiment) if record.epoch == 1 else None)
    assert len(ts.Report.load(place).history["loss"]) == 3
