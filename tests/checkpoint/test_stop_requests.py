"""Wherever a signal lands, it ends in a save, an exact resume and the right exit status."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torchsteps as ts
from tests.common import quiet
from tests.forking import alone, on_ranks
from tests.resuming import Check, Learn, Noisy, StopAt, loader, network, outcome, simple, tensors, unbroken
from torchsteps.engine.context import signals
from torchsteps.storage.folder_lock import FolderLock, is_held


class Armed(Noisy):
    """The worker that loads the nth sample, counted over all processes of a rank, signals its whole group."""

    def __init__(self, folder, countdown, draws=True):
        super().__init__(22)
        self.counter, self.countdown, self.draws = folder / f"loaded-{os.getpgid(0)}", countdown, draws

    def __getitem__(self, index):
        with self.counter.open("ab") as file:
            file.write(b".")
            file.flush()
            if file.tell() == self.countdown:
                time.sleep(0.3)  # Until training waits for this batch.
                os.killpg(0, signal.SIGTERM)
                time.sleep(60)
        return super().__getitem__(index) if self.draws else (self.inputs[index], self.labels[index])


def endless(batches):
    while True:
        yield from batches


KINDS = {
    "workers": lambda rows: (DataLoader(rows(), 4, shuffle=True, num_workers=1), {}),
    "own generator": lambda rows: (DataLoader(rows(), 4, True, num_workers=1, generator=torch.Generator()), {}),
    "persistent": lambda rows: (
        DataLoader(rows(), 4, True, num_workers=1, persistent_workers=True),
        {"seed_batches": True},
    ),
    "in a generator": lambda rows: (
        lambda: endless(DataLoader(rows(), 4, shuffle=True, num_workers=1)),
        {"batches": 4},
    ),
    "stateful": lambda rows: (StatefulDataLoader(rows(False), 4, shuffle=True, num_workers=1), {}),
}


class InOrder(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(self.rows.__getitem__, range(len(self.rows)))


READ_AGAIN = {"stream": lambda rows: (DataLoader(InOrder(rows()), 4, num_workers=1), {})}


def job(kind, folder, countdown=0, armed_rank=0, after_epoch=False):
    warnings.simplefilter("ignore")
    countdown *= int(os.environ.get("RANK", 0)) == armed_rank
    ts.seed(0)
    model = network()
    data, options = (KINDS | READ_AGAIN)[kind](lambda *draws: Armed(folder.parent, countdown, *draws))
    learn = Learn() | ts.Optimize(torch.optim.Adam(model.parameters(), 0.01))
    if after_epoch:
        run = (
            learn
            | ts.Iteration(model, loader())
            | ts.Epoch(3)
            | {"test": ts.Every(1, Check() | ts.Iteration(model, data))}
        )
    else:
        run = learn | ts.Iteration(model, data, **options) | ts.Epoch(3)
    return outcome(quiet(run | ts.Checkpoint(folder)), model)


def saved_step(folder):
    return len(ts.Report.load(folder).state_loss_map)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("countdown", "step"), [(1, 0), (23, 6), (31, 8)], ids=["first", "first of a pass", "midway"])
def test_sigterm_to_the_group_while_waiting_for_workers(kind, countdown, step, tmp_path):
    assert alone(job, kind, tmp_path / "run", countdown).code == 143
    assert saved_step(tmp_path / "run") == step
    assert alone(job, kind, tmp_path / "run") == alone(job, kind, tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "countdown"), [("workers", 1), ("workers", 15), ("in a generator", 31), ("stateful", 11)]
)
def test_the_workers_of_one_rank_die_while_the_other_has_its_batch(kind, countdown, tmp_path):
    assert [raised.code for raised in on_ranks(2, job, kind, tmp_path / "run", countdown, 1)] == [143, 143]
    assert on_ranks(2, job, kind, tmp_path / "run") == on_ranks(2, job, kind, tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_sigterm_while_a_resume_looks_for_its_place(size, tmp_path):
    assert {raised.code for raised in on_ranks(size, job, "stream", tmp_path / "run", 41)} == {143}
    before = sorted((tmp_path / "run").glob("checkpoint-*"))
    assert {raised.code for raised in on_ranks(size, job, "stream", tmp_path / "run", 2)} == {143}
    assert sorted((tmp_path / "run").glob("checkpoint-*")) == before
    assert on_ranks(size, job, "stream", tmp_path / "run") == on_ranks(size, job, "stream", tmp_path / "unbroken")


@pytest.mark.slow
def test_a_stage_after_epoch_gets_new_workers_and_ends_its_record(tmp_path):
    assert alone(job, "workers", tmp_path / "run", 10, 0, True).code == 143
    assert len(ts.Report.load(tmp_path / "run").history["test/loss"]) == 1
    assert alone(job, "workers", tmp_path / "run", 0, 0, True) == alone(
        job, "workers", tmp_path / "unbroken", 0, 0, True
    )


def job_with_two_loaders(folder, where, has_workers, is_armed):
    """The signal comes as the second stage opens its data, and kills the workers of the first."""

    def data():
        if is_armed and not signalled:
            signalled.append(os.system("kill -TERM 0"))  # A worker takes its parent's SIGTERM for a regular end.
            time.sleep(0.5)
        return DataLoader(Noisy(8), 4, num_workers=int(has_workers))

    ts.seed(0)
    model, signalled = network(), []
    rows = DataLoader(Noisy(22), 4, num_workers=1, persistent_workers=True)
    train = Learn() | ts.Optimize(torch.optim.Adam(model.parameters(), 0.01))
    train |= ts.Iteration(model, rows, seed_batches=True)
    check = {"check": ts.Every(2, Check() | ts.Iteration(model, data))}
    run = ts.pipe(train, check, ts.Epoch(3)) if where == "nested" else ts.pipe(train, ts.Epoch(3), check)
    return outcome(quiet(run | ts.Checkpoint(folder)), model)


@pytest.mark.slow
@pytest.mark.parametrize("has_workers", [False, True])
@pytest.mark.parametrize(("where", "step"), [("nested", 2), ("after Epoch", 12)])
def test_the_dead_workers_of_one_stage_are_no_error_in_another(where, step, has_workers, tmp_path):
    assert alone(job_with_two_loaders, tmp_path / "run", where, has_workers, True).code == 143
    assert saved_step(tmp_path / "run") == step
    resumed, expected = (
        alone(job_with_two_loaders, tmp_path / name, where, has_workers, False) for name in ("run", "b")
    )
    assert resumed == expected


class SignalsItsParent(Noisy):
    def __getitem__(self, index):
        time.sleep(0.1)  # Until training waits for this batch.
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)


def worker_dies_in_the_handler(folder, function, line):
    """As that line of the function is about to run, counted from 0. Returns the exit status, and whether it has."""
    lines, killed = itertools.count(), []

    def on_each_line(frame, event, argument):
        if event == "line" and next(lines) == line:
            (worker,) = multiprocessing.active_children()
            killed.append(os.kill(worker.pid, signal.SIGKILL))
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        return on_each_line

    sys.settrace(lambda frame, *_: on_each_line if frame.f_code is function.__code__ else None)
    with pytest.raises(SystemExit) as raised:
        quiet(simple(lambda: DataLoader(SignalsItsParent(8), 4, num_workers=1))[0] | ts.Checkpoint(folder))
    return raised.value.code, bool(killed)


@pytest.mark.slow
@pytest.mark.parametrize("function", [signals.Signals._handle, signals._unlock])
@pytest.mark.parametrize("line", range(6))
def test_a_worker_may_die_while_the_signal_is_handled(function, line, tmp_path):
    assert alone(worker_dies_in_the_handler, tmp_path, function, line, seconds=30) == (143, True)
    assert saved_step(tmp_path) == 0


class Broken(Noisy):
    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGKILL)


def workers_crash(folder):
    quiet(simple(lambda: DataLoader(Broken(8), 4, num_workers=1))[0] | ts.Checkpoint(folder))


@pytest.mark.slow
def test_workers_that_die_with_no_signal_to_us_are_still_an_error(tmp_path):
    assert "DataLoader worker" in alone(workers_crash, tmp_path).text


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]


def forks(folder):
    def fork(record):
        child = multiprocessing.Process(target=lambda: os._exit(handlers() != before))
        sleeper = multiprocessing.Process(target=time.sleep, args=(30,))
        for process in (child, sleeper):
            process.start()
        sleeper.terminate()
        for process in (child, sleeper):
            process.join()
            statuses.append(process.exitcode)

    signal.signal(signal.SIGUSR1, lambda *_: None)
    before, statuses = handlers(), []
    quiet(simple(epochs=10)[0] | fork | ts.Checkpoint(folder))
    return statuses


@pytest.mark.slow
def test_a_child_has_the_handlers_that_it_would_have_had_without_us(tmp_path):
    assert alone(forks, tmp_path) == [0, -signal.SIGTERM] * 10


class Fails(ts.Op):
    def __init__(self, method, step):
        super().__init__()
        self.method, self.step = method, step

    def between_batches(self):
        assert (self.method, self.step) != ("between_batches", self.context.step)

    def teardown(self):
        assert self.method != "teardown"


@pytest.mark.parametrize(
    ("method", "stop", "every"), [("teardown", 4, None), ("between_batches", 4, None), ("between_batches", None, 4)]
)
def test_an_error_in_another_piece_discards_no_save_that_is_due(method, stop, every, tmp_path):
    with pytest.raises(AssertionError):
        quiet(simple()[0] | StopAt(stop) | Fails(method, 4) | ts.Checkpoint(tmp_path, every=every))
    assert saved_step(tmp_path) == 4
    run, model = simple()
    assert outcome(quiet(run | ts.Checkpoint(tmp_path)), model) == unbroken(simple)[0]


def two_ctrl_cs(folder, seeds):
    """Press Ctrl-C at two lines of Python, wherever those are. Returns how many runs that has ended."""

    def build(name):
        run, model = simple(lambda: ts.Batches(*tensors(8), batch_size=4, shuffle=True))
        tail = ts.writers.CSV(folder / name / "log.csv") | ts.Logger(callbacks=[ts.Callback(len, "batch_start")])
        return run | tail | ts.Checkpoint(folder / name, every=1), model

    def run_with(run, moments):
        lines = itertools.count()

        def trace(frame, event, argument):
            if event == "line" and next(lines) in moments:
                os.kill(os.getpid(), signal.SIGINT)
            return trace

        def trace_ours(frame, event, argument):
            name = frame.f_globals["__name__"]
            is_held = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
            return (
                trace
                if is_held and name.startswith(("torchsteps", "tests", "contextlib")) and "signals" not in name
                else None
            )

        sys.settrace(trace_ours)
        try:
            return run.run(), next(lines)
        finally:
            sys.settrace(None)

    warnings.simplefilter("ignore")
    before, ended = handlers(), 0
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        build("first")[0].run()  # It fills caches, and so has many more lines.
        run, model = build("unbroken")
        report, total = run_with(run, ())
        expected = outcome(report, model)
        for seed in seeds:
            rng, (run, model) = random.Random(seed), build(str(seed))
            first = rng.randrange(total)
            try:
                run_with(run, {first, first + int(2 ** rng.uniform(0, 13))})
            except KeyboardInterrupt:
                ended += 1
            assert handlers() == before and ts.Op().context.root is None and model.training, seed
            was_saved = any((folder / str(seed)).glob("checkpoint-*"))
            assert outcome(run.run(), model) == expected or not was_saved, seed
    return ended


@pytest.mark.slow
def test_after_two_ctrl_cs_at_any_moment_the_pipe_runs_again(tmp_path):
    ended = alone(two_ctrl_cs, tmp_path, range(60), seconds=250)
    assert isinstance(ended, int) and ended > 50, ended


def two_ctrl_cs_in_a_debugger(folder):
    """They come as our code is entered to give the folder back, and so as the debugger's own function runs."""

    def on_each_call(frame, event, argument):
        if frame.f_code is FolderLock.release.__code__ and not pressed:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    pressed = []
    sys.settrace(on_each_call)
    with contextlib.suppress(KeyboardInterrupt):
        quiet(simple(epochs=1)[0] | ts.Checkpoint(folder))
    return pressed, is_held(folder)


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_take_a_debugger_for_the_users_code(tmp_path):
    assert alone(two_ctrl_cs_in_a_debugger, tmp_path) == ([True], False)


def second_ctrl_c_during_a_slow_write(folder, is_for_the_first):
    """The write is that of the run's end, or the one that the first Ctrl-C has asked for."""

    def slow(descriptor):
        if records and not pressed:
            pressed.append(time.monotonic())
            for _ in range(1 if is_for_the_first else 2):
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(3)

    def note(record):
        records.append(1)
        if is_for_the_first and not pressed:
            signal.raise_signal(signal.SIGINT)

    os.fsync, pressed, records = slow, [], []
    run, model = simple(epochs=1)
    run = run | note | ts.Checkpoint(folder)
    try:
        quiet(run)
    except KeyboardInterrupt:
        waited = time.monotonic() - pressed[0]
    return waited, outcome(quiet(run, epochs=2), model)


@pytest.mark.slow
@pytest.mark.parametrize("is_for_the_first", [False, True])
def test_a_second_ctrl_c_does_not_wait_for_a_write_and_the_next_run_does(tmp_path, is_for_the_first):
    waited, found = alone(second_ctrl_c_during_a_slow_write, tmp_path, is_for_the_first)
    assert waited < 3 and found == unbroken(simple)[0]
    assert [path.name[-7:] for path in sorted(tmp_path.glob("*checkpoint*"))] == ["-step-6", "step-12"]


class KillsAtTheStart(Noisy):
    """Signals the group while the loader starts its workers. One of them is slow to die."""

    def __getitem__(self, index):
        time.sleep(60)

    @staticmethod
    def start(worker):
        if worker == 0:
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), os._exit(1)))
            os.killpg(0, signal.SIGTERM)


class SlowEnd(ts.Op):
    def teardown(self):
        time.sleep(1)


def killed_at_the_start(folder):
    data = DataLoader(KillsAtTheStart(22), 4, num_workers=3, worker_init_fn=KillsAtTheStart.start)
    return quiet(simple(lambda: data)[0] | SlowEnd() | ts.Checkpoint(folder))


@pytest.mark.slow
def test_workers_that_die_one_by_one_as_they_start(tmp_path):
    assert alone(killed_at_the_start, tmp_path).code == 143
