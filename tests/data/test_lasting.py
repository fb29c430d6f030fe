"""Data that goes on with an iterator from cycle to cycle resumes with the plain loop's batches."""

import functools
import gc
import itertools
import os
import random
import signal
import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import torchsteps as ts
from tests.data import kinds, lasting
from tests.data.kinds import Loads, noted_batches, plain_batches
from tests.forking import alone, on_ranks
from tests.resuming import StopAt
from torchsteps.data import draws, reading

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create")
PERSISTENT = {"num_workers": 1, "persistent_workers": True}
BOUNDARIES = lasting.CYCLE + 1  # in a cycle, at which a run can stop


@pytest.fixture(autouse=True)
def end_the_workers():
    yield
    gc.collect()


def maker(name, folder, kind=kinds.Augmented, **options):
    return lambda: lasting.ALL[name](DataLoader(kind(20, Loads(folder)), 2, shuffle=True, **options))


@pytest.mark.parametrize("name", lasting.ALL)
def test_stops_anywhere_in_many_cycles(name, tmp_path):
    chance = random.Random(name)
    stops = [BOUNDARIES, *(chance.randint(1, 11) for _ in range(4))]
    make = maker(name, tmp_path, **(PERSISTENT if "stream" in name or chance.random() < 0.4 else {}))
    assert noted_batches(make, tmp_path / "run", stops, epochs=7) == plain_batches(make, epochs=7)


@pytest.mark.parametrize("name", lasting.FORGETFUL)
@pytest.mark.parametrize("stop", [5 * BOUNDARIES, 5 * BOUNDARIES + 4])
def test_one_that_remembers_little_loads_only_its_latest_batches_again(name, stop, tmp_path):
    make, loads = maker(name, tmp_path), Loads(tmp_path)
    plain, loaded = plain_batches(make, epochs=7), len(loads.take())
    assert noted_batches(make, tmp_path / "run", [stop], epochs=7) == plain
    assert len(loads.take()) - loaded <= 3 * 2


@pytest.mark.parametrize("stop", [2 * BOUNDARIES, 2 * BOUNDARIES + 4, 3 * BOUNDARIES, 3 * BOUNDARIES + 4])
def test_one_that_is_made_anew_at_first_and_kept_later(stop, tmp_path):
    make = maker("kept only later", tmp_path)
    assert noted_batches(make, tmp_path / "run", [stop], epochs=5) == plain_batches(make, epochs=5)


@pytest.mark.parametrize("wrap", [lasting.MadeAnew, lasting.anew_in_a_variable])
@pytest.mark.parametrize("cycles, batches", [(1, 0), (4, 0), (4, 3)])
def test_no_earlier_cycle_is_read_again_for_one_that_is_made_anew(wrap, cycles, batches, tmp_path):
    def make():
        return wrap(DataLoader(kinds.Augmented(20, loads), 2, shuffle=True))

    loads = Loads(tmp_path)
    plain, loaded = plain_batches(make, epochs=5), len(loads.take())
    assert noted_batches(make, tmp_path / "run", [cycles * BOUNDARIES + batches], epochs=5) == plain
    assert len(loads.take()) - loaded <= 2 * (batches + 3)


@pytest.mark.parametrize("options", [{"limit": 4}, {"batches": 5}])
@pytest.mark.parametrize("name", ["one that is a batch ahead", "made in the first cycle, and sums"])
def test_with_another_length_of_an_epoch(name, options, tmp_path):
    make = maker(name, tmp_path)
    assert noted_batches(make, tmp_path / "run", [5, 8, 7], 6, **options) == plain_batches(make, 6, **options)


def test_the_workers_of_a_loader_that_a_quick_way_has_passed_over_go_on(tmp_path):
    def make():
        loaders = [DataLoader(kinds.Augmented(6, Loads(tmp_path)), 2, shuffle=True, **PERSISTENT) for _ in range(2)]
        others = lasting.forever(DataLoader(kinds.Rows(6, Loads(tmp_path)), 2))
        return lambda: map(torch.cat, zip(itertools.chain(*loaders), others, strict=False))

    assert noted_batches(make, tmp_path / "run", [19], epochs=4) == plain_batches(make, epochs=4)


def test_a_save_warns_of_an_iterator_in_a_map_style_dataset(tmp_path):
    class Shifted(kinds.Rows):
        def draws(self):
            return (next(self.shifts),)

    dataset = Shifted(4, Loads(tmp_path))
    dataset.shifts = itertools.cycle([0.1, 0.2, 0.3])
    with pytest.warns(UserWarning, match="shifts is an iterator"):
        noted_batches(lambda: DataLoader(dataset, 2), tmp_path / "run")


def test_two_iterators_of_a_loader_with_persistent_workers_are_one(tmp_path):
    def make():
        loader = DataLoader(kinds.Augmented(24, Loads(tmp_path)), 2, shuffle=True, **PERSISTENT)
        return lambda: map(torch.cat, zip(loader, loader, strict=False))

    assert noted_batches(make, tmp_path / "run", [4, 5]) == plain_batches(make)


@pytest.mark.parametrize("join", [zip, lambda a, b: iter(lambda: (next(a), next(b)), None)])
def test_an_iterator_over_two_loaders_that_has_one_attempt(join, tmp_path):
    def make():
        loaders = [DataLoader(kinds.Augmented(length, Loads(tmp_path)), 2, shuffle=True) for length in (6, 8)]
        return map(torch.cat, join(*map(lasting.forever, loaders)))

    assert noted_batches(make, tmp_path / "run", [8, 5], 1, batches=20) == plain_batches(make, 1, batches=20)


@pytest.mark.parametrize("stop", range(50, 56))
def test_a_small_buffer_whose_draws_were_not_kept_warns_at_any_stop(stop, tmp_path, monkeypatch):
    def buffered():
        waiting = []
        for number in range(80):
            waiting.append(torch.tensor([number]))
            if len(waiting) > 20:
                yield waiting.pop(random.randrange(len(waiting)))

    monkeypatch.setattr(draws, "LIMIT", 20)
    with pytest.warns(UserWarning, match="remembers what it has drawn"):
        noted_batches(lambda: buffered, tmp_path, [stop], epochs=1)


def test_data_with_no_iter_is_told_what_it_lacks():
    class Fetcher:
        def __next__(self):
            return torch.zeros(1)

    with pytest.raises(ts.PipeError, match="a __next__ but no __iter__"):
        ts.Iteration(torch.nn.Linear(1, 1), Fetcher(), batches=3)


def pipe_of(data, *more, epochs=4):
    model, step = torch.nn.Linear(1, 1), kinds.Note()
    run = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, data) | ts.Epoch(epochs)
    for op in more:
        run = run | op
    return run, step


@pytest.mark.parametrize("stop", [2 * BOUNDARIES, 2 * BOUNDARIES + 3])
@pytest.mark.parametrize("name", ["one that sums", "one that the script has begun"])
def test_the_same_pipe_runs_again_after_a_stop(name, stop, tmp_path):
    make = maker(name, tmp_path)
    ts.seed(0)
    torch.nn.Linear(1, 1)
    data, state = make(), torch.get_rng_state()
    run, step = pipe_of(data, StopAt(stop), ts.Checkpoint(tmp_path / "run"))
    torch.set_rng_state(state)
    assert run.run(verbose=False).stop_reason == "test"
    run.run(verbose=False)
    assert step.seen == plain_batches(make, epochs=4)


def test_a_run_that_goes_back_to_a_checkpoint_takes_its_iterator_back(tmp_path):
    class Diverging(kinds.Note):
        def forward(self, module, batch):
            calls.append(batch.tolist())
            return super().forward(module, batch) * (float("nan") if len(calls) == 17 else 1)

    calls, make = [], maker("one that sums", tmp_path, kinds.Rows)
    ts.seed(0)
    model = torch.nn.Linear(1, 1)
    run = (
        Diverging() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, make()) | ts.Epoch(3)
    )
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        (run | ts.Recover(patience=1) | ts.Checkpoint(tmp_path / "run", ignore=["calls"])).run(verbose=False)
    assert not any("exact" in str(warning.message) for warning in said)
    assert calls[17:19] == [calls[14], calls[16]]  # It leaves out the one between.


def test_a_resume_before_the_iterator_is_made_reads_no_cycle_again(tmp_path):
    class Late(lasting.Lazy):
        cycles = 0

        def __iter__(self):
            self.cycles += 1
            return itertools.islice(self.loader, lasting.CYCLE) if self.cycles == 1 else super().__iter__()

    def make():
        return Late(DataLoader(kinds.Augmented(20, Loads(tmp_path)), 2, shuffle=True), lasting.summing)

    plain, loaded = plain_batches(make, epochs=4), len(Loads(tmp_path).take())
    assert noted_batches(make, tmp_path / "run", [BOUNDARIES], epochs=4) == plain
    assert len(Loads(tmp_path).take()) == loaded


def test_a_save_warns_if_two_stages_take_turns_with_one_iterator(tmp_path):
    class Check(ts.steps.Eval):
        def forward(self, module, batch):
            return batch.mean()

    model, batches = torch.nn.Linear(1, 1), lasting.forever([torch.ones(1)])
    train = kinds.Note() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
    train |= ts.Iteration(model, lambda: itertools.islice(batches, 3))
    check = Check() | ts.Iteration(model, lambda: itertools.islice(batches, 2))
    with pytest.warns(UserWarning, match="batches is an iterator"):
        ({"train": train, "check": check} | ts.Epoch(3) | ts.Checkpoint(tmp_path)).run(verbose=False)


class Slow(kinds.Rows):
    def draws(self):
        time.sleep(0.004)
        return ()


def test_a_long_way_through_all_cycles_is_told_once_with_its_cure(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LONG_SECONDS", 0.15)
    with pytest.warns(UserWarning, match="keeps an iterator from cycle to cycle.*batches=") as said:
        noted_batches(maker("one that the script has begun", tmp_path, Slow), tmp_path / "run", epochs=6)
    assert len(said) == 1


def test_a_resume_that_is_told_not_to_read_again_begins_the_iterator_anew(tmp_path):
    def make():
        return lasting.in_slices(torch.tensor([number]) for number in range(99))

    found = noted_batches(make, tmp_path, [2 * BOUNDARIES], epochs=3, reread=False)
    assert found == [[number] for number in [*range(14), *range(7)]]


def test_a_checkpoint_keeps_only_so_many_states_of_generators(tmp_path, monkeypatch):
    def make():
        return lasting.in_slices(torch.tensor([number]) for number in range(999))

    def size_after(epochs):
        folder = tmp_path / str(epochs)
        assert noted_batches(make, folder, [epochs * BOUNDARIES], epochs + 1) == plain_batches(make, epochs + 1)
        return max(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    monkeypatch.setattr(draws, "LIMIT", 5)
    assert size_after(30) < 1.2 * size_after(10)


def stopped_on_its_way_back(folder):
    class Stopping(kinds.Augmented):
        def __getitem__(self, index):
            if (folder / "stop").exists():
                (folder / "stop").unlink()
                os.kill(os.getpid(), signal.SIGTERM)
            return super().__getitem__(index)

    warnings.simplefilter("error")
    make = maker("one that sums", folder, Stopping)
    with pytest.raises(SystemExit):
        noted_batches(make, folder / "run", [3 * BOUNDARIES], 5, each_start=(folder / "stop").touch)
    return noted_batches(make, folder / "run", epochs=5) == plain_batches(make, epochs=5)


@pytest.mark.slow
def test_a_signal_on_the_way_back_loses_nothing(tmp_path):
    assert alone(stopped_on_its_way_back, tmp_path) is True


def stopped_with_its_workers(folder):
    class Stopping(kinds.Augmented):
        def __getitem__(self, index):
            with (folder / "count").open("a") as count:
                if count.write(".") and count.tell() == 71:
                    time.sleep(0.5)  # until the run waits for this batch
                    os.killpg(0, signal.SIGTERM)
            return super().__getitem__(index)

    warnings.simplefilter("error")
    make, loads = maker("slices of a generator", folder, Stopping, **PERSISTENT), Loads(folder)
    with pytest.raises(SystemExit):
        noted_batches(make, folder / "run", epochs=7)
    loads.take()
    found, loaded = noted_batches(make, folder / "run", epochs=7), len(loads.take())
    return found == plain_batches(make, epochs=7), loaded


@pytest.mark.slow
def test_a_signal_that_kills_the_workers_and_so_ends_the_generator(tmp_path):
    is_exact, loaded = alone(stopped_with_its_workers, tmp_path)
    assert is_exact and loaded <= 2 * (7 * lasting.CYCLE - 35 + 2 * lasting.CYCLE)


def on_each_rank(folder, names):
    warnings.simplefilter("error")
    makers = {name: maker(name, folder, kinds.Rows) for name in names}
    return {
        name: (noted_batches(make, epochs=5), noted_batches(make, folder / name, [5, 7, 4], epochs=5))
        for name, make in makers.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("third", range(3))
def test_ranks_share_as_many_batches_as_one_process_gets_and_resume_exactly(third, tmp_path):
    names = list(lasting.ALL)[third::3]
    first, second = on_ranks(2, on_each_rank, tmp_path, names)
    for name in names:
        unbroken, resumed = zip(first[name], second[name], strict=True)
        assert resumed == unbroken, name
        assert sum(map(len, unbroken)) == len(plain_batches(maker(name, tmp_path), epochs=5)), name


def counted(folder, epochs, is_split=False):
    def numbers():
        first, step = (int(os.environ["RANK"]), 2) if is_split and "RANK" in os.environ else (0, 1)
        for number in itertools.count(first, step):
            yield torch.tensor([number])

    return noted_batches(lambda: lasting.in_slices(numbers()), folder, epochs=epochs)


@pytest.mark.slow
def test_a_shared_stream_goes_on_on_another_number_of_ranks(tmp_path):
    on_ranks(2, counted, tmp_path, 3)
    assert alone(counted, tmp_path, 4)[-8:] == [[number] for number in range(20, 28)]
    assert [own[-3:] for own in on_ranks(2, counted, tmp_path, 5)] == [[[30], [32], [34]], [[29], [31], [33]]]


@pytest.mark.slow
def test_one_that_the_script_splits_is_refused_on_another_number_of_ranks(tmp_path):
    on_ranks(2, counted, tmp_path, 2, True)
    assert "The script splits the stream" in repr(alone(counted, tmp_path, 3, True))


class Drawing:
    """A sampler that goes on with an iterator of the script's."""

    def __init__(self, indices):
        self.indices = indices

    def __len__(self):
        return 8

    def __iter__(self):
        return itertools.islice(self.indices, len(self))


def indices_of(number):
    """The first is split by the script. The last is the sampler itself."""
    own = itertools.islice(itertools.count(), int(os.environ["RANK"]), None, 2)
    return [Drawing(own), Drawing(itertools.count()), Drawing(x for x in range(999)), iter(range(999))][number]


def with_each_sampler(folder, batch_size):
    def make(number):
        rows = kinds.Rows(999, Loads(folder))
        return DataLoader(rows, batch_size, sampler=indices_of(number), collate_fn=lambda x: torch.tensor([x]).ravel())

    warnings.simplefilter("error")
    makers = [functools.partial(make, number) for number in range(4)]
    return [noted_batches(make, folder / str(n), [2, 4], epochs=3, batches=2) for n, make in enumerate(makers)]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [2, None])
def test_ranks_lose_no_index_as_they_compare_samplers_that_hold_an_iterator(batch_size, tmp_path):
    of_ranks = on_ranks(2, with_each_sampler, tmp_path, batch_size)
    assert all(isinstance(own, list) for own in of_ranks), of_ranks
    for number, found in enumerate(zip(*of_ranks, strict=True)):
        samples = sorted(int(value) for batch in itertools.chain(*found) for value in batch)
        assert samples == list(range(len(samples))) and len(samples) >= 12, number
