"""Data that reads ahead in a thread resumes with the plain loop's batches, however far that thread has got."""

import collections
import functools
import os
import queue
import random
import signal
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata import nodes

from tests.data import kinds, threaded
from tests.data.kinds import Loads
from tests.data.threaded import WRAPPERS, noted_batches, plain_batches
from tests.forking import alone, on_ranks
from torchsteps.data import reading
from torchsteps.data.iterator_memory import IteratorMemory
from torchsteps.support import randomness

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create", "ignore:'set_vital'")
SAMPLES = 40
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class Drawing(kinds.Rows):
    def draws(self):
        return torch.rand(()), random.random()


def data_of(wrapper, folder, kind=Drawing, **options):
    def loader(**own):
        return DataLoader(kind(SAMPLES, Loads(folder)), 2, shuffle=True, **options, **own)

    return functools.partial(WRAPPERS[wrapper], loader)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_with_persistent_workers(wrapper, tmp_path):
    make = data_of(wrapper, tmp_path, **PERSISTENT)
    assert noted_batches(make, tmp_path / "run", [8, 9]) == plain_batches(make)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_with_no_workers(wrapper, tmp_path):
    make = data_of(wrapper, tmp_path, kinds.Rows if wrapper == "side by side" else Drawing)
    assert noted_batches(make, tmp_path / "run", [2, 7, 8]) == plain_batches(make)


@pytest.mark.parametrize("wrapper", ["a subclass", "one that augments", "a pool", "one that counts"])
def test_only_what_was_read_ahead_is_loaded_again(wrapper, tmp_path):
    noted_batches(data_of(wrapper, tmp_path), tmp_path / "run", [12], epochs=1)
    assert len(Loads(tmp_path).take()) <= SAMPLES + 2 * (threaded.AHEAD + 2)


@pytest.mark.parametrize("length", ["batches", "limit"])
def test_an_epoch_that_leaves_its_thread_in_mid_pass(length, tmp_path):
    make = data_of("a slow one", tmp_path)
    assert noted_batches(make, tmp_path / "run", [5, 2, 3], **{length: 7}) == plain_batches(make, **{length: 7})


@pytest.mark.parametrize("stop", [6, 12])
def test_the_thread_that_shows_whether_an_iterator_is_made_anew_leaves_no_trace(stop, tmp_path):
    make = functools.partial(threaded.SlowTokens, 15)
    assert noted_batches(make, tmp_path, [stop], 3, limit=5) == plain_batches(make, 3, limit=5)


def test_a_wrapper_that_draws_from_the_steps_generator_around_one_with_a_thread(tmp_path):
    def make():
        return threaded.Noisy(data_of("a subclass", tmp_path, num_workers=1)())

    assert noted_batches(make, tmp_path / "run", [12], epochs=1) == plain_batches(make, epochs=1)


def test_a_thread_that_has_been_started_before_the_run(tmp_path):
    def make():
        loader = DataLoader(Drawing(SAMPLES, Loads(tmp_path)), 2, shuffle=True)
        return threaded.Background(kinds.laps(loader)(), pause=0.01)

    assert noted_batches(make, tmp_path / "run", [22], batches=15) == plain_batches(make, batches=15)


@pytest.mark.parametrize("options", [{}, PERSISTENT])
@pytest.mark.parametrize("wrapper", threaded.LASTING)
def test_a_thread_that_serves_all_cycles(wrapper, options, tmp_path):
    def make():
        return threaded.LASTING[wrapper](DataLoader(Drawing(14, Loads(tmp_path)), 2, shuffle=True, **options))

    assert noted_batches(make, tmp_path / "run", [8, 10], epochs=4) == plain_batches(make, epochs=4)
    time.sleep(0.3)  # The plain loop's thread draws as it fills its queue.


def test_batches_that_are_left_in_a_queue_come_in_the_next_cycle(tmp_path):
    make = data_of("the same, keeping its queue", tmp_path)
    unbroken = noted_batches(make, tmp_path / "unbroken", [], epochs=3, limit=5)
    assert unbroken[5:8] == plain_batches(make, epochs=1)[5:8]
    assert noted_batches(make, tmp_path / "run", [6, 8], epochs=3, limit=5) == unbroken


def test_what_a_failed_attempt_has_left_in_a_queue_does_not_come_out(tmp_path):
    class Running(threaded.Polling):
        """Copies of one batch lead to another sum."""

        def __iter__(self):
            total = 0
            for batch in super().__iter__():
                total = total + batch
                yield total

    def make():
        return Running(DataLoader(Drawing(SAMPLES, Loads(tmp_path)), 2, shuffle=True))

    assert noted_batches(make, tmp_path / "run", [8]) == plain_batches(make)


def test_a_queue_that_others_fill_is_not_emptied_as_a_batch_is_loaded_again(tmp_path):
    class Rollouts:
        def __init__(self):
            self.ready = queue.Queue()

        def __iter__(self):
            yield torch.zeros(1)
            self.ready.put("from an actor")
            raise OSError("once")

    data = Rollouts()
    with pytest.raises(OSError, match="once"):
        noted_batches(lambda: data, tmp_path, [])
    assert data.ready.get_nowait() == "from an actor"


def test_an_error_of_the_datasets_that_ends_the_thread_is_no_death_of_workers(tmp_path, monkeypatch):
    class Remote(Drawing):
        def __getitem__(self, index):
            if index == 9:
                raise ConnectionError("no answer")
            return super().__getitem__(index)

    def make():
        return threaded.Polling(DataLoader(Remote(SAMPLES, Loads(tmp_path)), 2))

    monkeypatch.setattr(threading, "excepthook", lambda error: None)
    assert noted_batches(make, tmp_path / "run", []) == plain_batches(make)


def prefetcher_of(rows):
    samples = nodes.Mapper(nodes.SamplerWrapper(DistributedSampler(rows, 1, 0)), rows.__getitem__)
    return nodes.Loader(nodes.Prefetcher(nodes.Mapper(nodes.Batcher(samples, 2), torch.stack), threaded.AHEAD))


def test_a_save_tells_of_a_long_way_back_behind_a_thread_that_draws(tmp_path, monkeypatch):
    class Slow(Drawing):
        def draws(self):
            time.sleep(0.01)
            return super().draws()

    monkeypatch.setattr(reading, "LONG_SECONDS", 0.05)
    with pytest.warns(UserWarning, match="has to be read again from the start"):
        noted_batches(lambda: prefetcher_of(Slow(SAMPLES, Loads(tmp_path))), tmp_path / "run", [18], epochs=1)


@pytest.mark.parametrize("kind", [kinds.Rows, Drawing])
def test_the_prefetcher_of_torchdata_is_read_again_only_if_its_thread_draws(kind, tmp_path):
    def make():
        return prefetcher_of(kind(SAMPLES, Loads(tmp_path)))

    found = noted_batches(make, tmp_path / "run", [35])
    assert (len(Loads(tmp_path).take()) > 2.5 * SAMPLES) == (kind is Drawing)
    assert found == plain_batches(make)
    assert noted_batches(make, tmp_path / "other", [1, 21, 3, 20], epochs=3) == plain_batches(make, epochs=3)


ON_RANKS = {  # the number of workers, how often each sample comes, and whether a rank loads only its own
    "a subclass": (1, 1, True),
    "one that augments": (0, 1, True),
    "a function that starts it": (0, 1, True),
    "side by side": (0, 2, True),
    "its own iterator": (0, 1, True),
    "the same, keeping its queue": (0, 1, True),
    "one that counts": (0, 1, True),
    "pairs": (0, 1, False),
}


def batches_on_ranks(folder):
    found = {}
    for wrapper, (workers, _, _) in ON_RANKS.items():
        make = data_of(wrapper, folder, kinds.Rows if wrapper == "side by side" else Drawing, num_workers=workers)
        Loads(folder).take()
        whole = noted_batches(make, folder / f"whole {wrapper}", [])
        found[wrapper] = len(Loads(folder).take()), whole, noted_batches(make, folder / wrapper, [3, 4])
    return found


@pytest.mark.slow
def test_on_two_ranks_each_sample_goes_to_one(tmp_path):
    ranks = on_ranks(2, batches_on_ranks, tmp_path)
    for name, (_, times, loads_its_own) in ON_RANKS.items():
        loads, whole, resumed = zip(*(found[name] for found in ranks), strict=True)
        assert resumed == whole, name
        samples = collections.Counter(int(value) for batches in whole for batch in batches for value in batch)
        assert samples == dict.fromkeys(range(SAMPLES), 2 * times), name
        assert (max(loads) < 2 * times * SAMPLES) == loads_its_own, name


def threads_left(folder):
    noted_batches(lambda: threaded.NoDaemon(DataLoader(Drawing(SAMPLES, Loads(folder)), 2)), folder / "run", [])
    time.sleep(0.2)
    return [thread.name for thread in threading.enumerate() if not thread.daemon]


@pytest.mark.slow
def test_finding_out_what_a_wrapper_does_leaves_no_thread_that_keeps_the_process(tmp_path):
    assert on_ranks(2, threads_left, tmp_path, seconds=30) == [["MainThread"]] * 2


class Killing(Drawing):
    """Its load number 9 in a worker is slow, and then a signal comes. The step is waiting for that batch."""

    def __getitem__(self, index):
        self.loaded = getattr(self, "loaded", 0) + 1
        if self.loaded == 9 and "KILL" in os.environ:
            time.sleep(0.3)
            if os.environ["KILL"] == "all":
                os.killpg(0, signal.SIGTERM)
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


def killed_in_a_load(folder, whom, wrapper="a subclass"):
    os.environ["KILL"] = whom
    threading.excepthook = lambda error: None
    return noted_batches(data_of(wrapper, folder, Killing, num_workers=2), folder / "run", [])


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["a subclass", "one that polls"])
def test_a_signal_kills_the_workers_while_the_step_waits_for_their_thread(wrapper, tmp_path):
    assert alone(killed_in_a_load, tmp_path, "all", wrapper, seconds=40).code == 143
    assert [path.name[-6:] for path in (tmp_path / "run").glob("checkpoint*")] == ["step-8"]
    make = data_of(wrapper, tmp_path, Killing, num_workers=2)
    assert noted_batches(make, tmp_path / "run", []) == plain_batches(make)


@pytest.mark.slow
def test_the_death_of_a_worker_is_an_error_as_in_the_plain_loop(tmp_path):
    assert "killed by signal" in alone(killed_in_a_load, tmp_path, "itself", seconds=40).text


def states_in_two_threads():
    def read_states():
        kept = []
        for _ in range(20_000):
            garbage = [torch.zeros(1)]
            garbage.append(garbage)
            kept.append(randomness.get_state(torch.default_generator))
            del kept[:-2000]
        return kept[-1]

    (thread := threading.Thread(target=read_states)).start()
    state = read_states()
    thread.join()
    return torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_two_threads_may_read_the_state_of_one_generator_as_garbage_is_collected():
    assert alone(states_in_two_threads, seconds=30) is True


class Churning:
    """An iterator whose thread keeps changing all that it holds."""

    def __init__(self):
        self.waiting, self.by_number, self.is_done = collections.deque(range(50)), dict.fromkeys(range(50)), False
        self.thread = threading.Thread(target=self.churn, daemon=True)

    def __iter__(self):
        return self

    def __next__(self):
        return 0

    def churn(self):
        while not self.is_done:
            self.reader = (number for number in range(2))
            for number in self.reader:
                self.waiting.rotate()
                self.by_number[-1 - number] = None
            del self.by_number[-1], self.by_number[-2]


def looks_at_a_churning_iterator():
    sys.setswitchinterval(1e-6)
    iterator = Churning()
    iterator.thread.start()
    found = {IteratorMemory(iterator, known=()).is_fed for _ in range(10_000)}
    iterator.is_done = True
    return found


@pytest.mark.slow
def test_a_thread_may_change_an_iterator_while_that_is_looked_at():
    assert alone(looks_at_a_churning_iterator) == {True}


def looks_at_a_generator_that_goes_on():
    """As if its thread got a turn whenever Python is asked for its frame."""
    reader = (number for number in range(1))
    sys.addaudithook(lambda event, of: event == "object.__getattr__" and of[0] is reader and next(reader, None))
    return IteratorMemory(reader, known=()).is_fed


@pytest.mark.slow
def test_a_generator_may_end_while_it_is_looked_at():
    assert alone(looks_at_a_generator_that_goes_on) is False
