"""After a signal the save waits for no tracker, and the exit only for a while. The trackers here never answer."""

import os
import signal
import threading
import warnings

import pytest

import torchsteps as ts
from tests.common import quiet
from tests.forking import alone, on_ranks
from tests.resuming import outcome, simple, unbroken
from tests.writers import logs
from torchsteps.engine.context import signals
from torchsteps.writers import sender
from torchsteps.writers.writer import reads_only_its_entry

pytestmark = pytest.mark.slow


def saved_steps(folder):
    return [int(path.name.rpartition("-")[2]) for path in sorted(folder.glob("checkpoint-*"))]


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def hang():
    while True:
        try:
            threading.Event().wait()
        except Exception:  # As a client that tries again.
            continue


class SignalAt(ts.Op):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def between_batches(self):
        if self.context.step == self.at and self.context.rank == self.context.world_size - 1:
            terminate()


class Server(ts.writers.Writer):
    def has_server(self):
        return True

    @reads_only_its_entry
    def write(self, entry):
        hang()


class StuckInWrite(ts.writers.Writer):
    def write(self, entry):
        threading.Timer(0.05, terminate).start()
        hang()


class StuckInClose(ts.writers.Writer):
    def write(self, entry):
        pass

    def close(self):
        hang()


class Witness(ts.Op):
    """As a piece that closes a tracker of its own."""

    def __init__(self, folder, seen):
        super().__init__()
        self.look = lambda: seen.append(saved_steps(folder))

    def teardown(self):
        self.look()


def stopped(folder, kinds, at, writers_first):
    signals.LAST_SECONDS, signals._CALL_SECONDS, sender._MOST_WAITING, sender._LAST_SECONDS = 0.2, 0.2, 1, 1e9
    seen, saver = [], [ts.Checkpoint(folder, each_epoch=False)]
    writers = [Witness(folder, seen), *(kind() for kind in kinds), ts.writers.CSV(folder / "log.csv")]
    ops = [*writers, *saver] if writers_first else [*saver, *writers]
    with warnings.catch_warnings(record=True) as caught, pytest.raises(SystemExit) as ended:
        warnings.simplefilter("always")
        quiet(ts.pipe(simple(epochs=3)[0], SignalAt(at), *ops))
    return ended.value.code, seen, sum("may be incomplete" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("kinds", "at", "writers_first"),
    [([Server, Server, StuckInClose], 14, True), ([Server], 14, False), ([StuckInWrite], None, True)],
)
def test_the_save_is_complete_before_any_teardown(kinds, at, writers_first, tmp_path):
    assert alone(stopped, tmp_path, kinds, at, writers_first, seconds=60) == (143, [[at or 6]], len(kinds))
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 1 + (at or 6) // 6
    run, model = simple(epochs=3)
    assert outcome(quiet(run | ts.Checkpoint(tmp_path)), model) == unbroken(lambda: simple(epochs=3))[0]


def test_a_signal_to_another_rank_does_the_same(tmp_path):
    first, second = on_ranks(2, stopped, tmp_path, [Server], 4, True, seconds=60)
    assert first == (143, [saved_steps(tmp_path)], 1) and second == (143, [saved_steps(tmp_path)], 0)
    assert len(saved_steps(tmp_path)) == 1


def finished(folder):
    class WaitsForTheSave(Server):
        @reads_only_its_entry
        def write(self, entry):
            while not saved_steps(folder):
                threading.Event().wait(0.01)
            terminate()
            hang()

    signals.LAST_SECONDS, sender._LAST_SECONDS = 0.2, 1e9
    with pytest.warns(UserWarning, match="may be incomplete"):
        quiet(simple()[0] | WaitsForTheSave() | ts.Checkpoint(folder, each_epoch=False))


def test_a_run_that_has_finished_saves_before_it_waits_for_a_server(tmp_path):
    alone(finished, tmp_path, seconds=60)
    assert saved_steps(tmp_path) == [12]


def slow_and_healthy(folder):
    class Slow(Server):
        @reads_only_its_entry
        def write(self, entry):
            threading.Event().wait(0.4)

        def close(self):
            (folder / "closed").touch()

    signals.LAST_SECONDS = 4.0
    with pytest.warns(UserWarning, match="too slow"), pytest.raises(SystemExit):
        quiet(simple(epochs=30)[0] | SignalAt(150) | Slow() | ts.Checkpoint(folder, each_epoch=False))


def test_a_slow_server_loses_records_and_is_still_told_of_the_end(tmp_path):
    assert alone(slow_and_healthy, tmp_path) is None and (tmp_path / "closed").exists()


def preempted(folder):
    os.environ.update({f"WANDB_{name}_DIR": str(folder / "home") for name in ("CACHE", "CONFIG", "DATA")})
    signals.LAST_SECONDS = signals._CALL_SECONDS = 60
    with pytest.raises(SystemExit):
        quiet(simple()[0] | SignalAt(8) | logs.writer("WandB", folder) | ts.Checkpoint(folder / "run"))
    return [record for record in logs.wandb_records(folder) if record["type"] in ("preempting", "exit")]


def test_wandb_learns_of_a_preemption(tmp_path):
    preempting, end = alone(preempted, tmp_path)
    assert preempting["type"] == "preempting" and end["exit"]["exit_code"] == 143
