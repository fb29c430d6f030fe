"""Map-style loaders resume with the plain loop's batches, whatever their workers and wrappers are."""

import functools
import gc
import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, get_worker_info
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import torchsteps as ts
from tests.data import kinds
from tests.data.kinds import Augmented, Loads, noted_batches, plain_batches
from tests.forking import alone
from tests.resuming import StopAt

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create", "ignore:'set_vital'")
SAMPLES = 60


def loader_of(folder, kind=Augmented, cls=DataLoader, **options):
    options = {"shuffle": True, "num_workers": 2, "persistent_workers": options.get("num_workers", 2) > 0} | options
    return cls(kind(SAMPLES, Loads(folder)), 2, **options)


def loaded_twice(make, folder, stops=(25, 32), **options):
    """The batches, beyond the plain loop's, that a run with stops loads. It must get the same."""
    expected = plain_batches(make, **options)
    once = len(Loads(folder).take())
    assert noted_batches(make, folder / "run", stops, **options) == expected
    return (len(Loads(folder).take()) - once) / 2 / len(stops)


def test_only_what_was_being_prefetched_is_loaded_again_and_the_loader_stays_as_it_was(tmp_path):
    loaders = []

    def make():
        loaders.append((loader := loader_of(tmp_path), dict(vars(loader))))
        return loader

    assert loaded_twice(make, tmp_path, stops=(3, 20, 14)) <= 4
    for loader, attributes in loaders[1:]:
        assert vars(loader) == attributes


def test_a_run_that_is_not_saved_reads_the_loader_itself(tmp_path):
    loader = loader_of(tmp_path)
    noted_batches(lambda: loader, epochs=1)
    assert loader._iterator is not None


def in_spawned_workers(folder):
    def make():
        options = {"multiprocessing_context": "spawn", "worker_init_fn": kinds.seed_transforms, "num_workers": 1}
        return loader_of(folder, kinds.WithTransforms, **options)

    return noted_batches(make, folder / "run", [40]) == plain_batches(make)


@pytest.mark.slow
def test_spawned_workers(tmp_path):
    assert in_spawned_workers(tmp_path)


class OfItsWorker(kinds.Rows):
    def draws(self):
        info = get_worker_info()
        assert info.dataset is self
        return info.seed % 97 / 97, info.id / 3


class WithEpoch(kinds.Rows):
    """Persistent workers are never told a later epoch."""

    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def draws(self):
        return ((self.epoch + 1) / 7,)


OF_THE_MODULE = np.random.default_rng(0)


class OfTheScript(kinds.Rows):
    def draws(self):
        return (OF_THE_MODULE.random(),)


class Opening(kinds.Rows):
    """It opens a file, and makes a generator, once in each process."""

    is_open = False

    def draws(self):
        if not self.is_open:
            self.is_open, self.file, self.generator = True, open(__file__), random.Random(0)  # noqa: SIM115
        return self.file.tell(), self.generator.random()


class Touchy:
    """As pydantic has, inside the transforms of albumentations."""

    __slots__ = ()

    def __getattr__(self, name):
        raise RuntimeError(name)


class WithTouchy(Augmented):
    def draws(self):
        self.touchy = self.held
        return super().draws()

    held = Touchy()


@pytest.mark.parametrize("kind", [WithTouchy, OfItsWorker, WithEpoch, OfTheScript, Opening])
def test_what_a_persistent_worker_knows_comes_back(kind, tmp_path):
    assert loaded_twice(lambda: loader_of(tmp_path, kind), tmp_path, stops=(30, 5), epochs=2) <= 6


class Mixing(kinds.Rows):
    """It remembers what cannot be carried."""

    def draws(self):
        self.pool = [*getattr(self, "pool", [])[-3:], torch.rand(2)]
        return (sum(self.pool).sum(),)


def test_a_worker_whose_state_cannot_be_carried_is_found_out_and_loads_its_cycle_again(tmp_path):
    assert loaded_twice(lambda: loader_of(tmp_path, Mixing, persistent_workers=False), tmp_path) > 10
    with pytest.warns(UserWarning, match="is not the batch that the run had"):
        noted_batches(lambda: loader_of(tmp_path, Mixing), tmp_path / "persistent", [32])


class KeepsTheLatest(Augmented):
    """As HiFi-GAN's dataset keeps the recording that it has read last."""

    def __getitem__(self, index):
        self.latest = np.arange(index + 1)
        return super().__getitem__(int(self.latest[-1]))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_that_only_keeps_its_latest_sample_loads_one_batch_again(persistent, tmp_path):
    prefetched, workers = 4, 2
    twice = loaded_twice(lambda: loader_of(tmp_path, KeepsTheLatest, persistent_workers=persistent), tmp_path)
    assert twice <= prefetched + workers


@pytest.mark.parametrize("kind", [kinds.WithTransforms, kinds.Remembering])
def test_workers_that_the_script_has_started_go_on_as_in_the_plain_loop(kind, tmp_path):
    def make():
        loader = loader_of(tmp_path, kind, worker_init_fn=kinds.seed_transforms)
        next(iter(loader))
        return loader

    assert noted_batches(make, tmp_path / "run", [7, 30]) == plain_batches(make)


def test_two_stages_share_the_persistent_workers_of_their_loader(tmp_path):
    def seen(stops):
        for stop in stops:
            ts.seed(0)
            model, loader, steps = torch.nn.Linear(1, 1), loader_of(tmp_path), [kinds.Note(), kinds.Note()]
            optimizers = [ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) for _ in steps]
            stages = {f"{n}": steps[n] | optimizers[n] | ts.Iteration(model, loader) for n in range(2)}
            (stages | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(tmp_path / "run")).run(verbose=False)
        return steps[0].seen + steps[1].seen

    assert seen([10, 30, None]) == plain_batches(lambda: loader_of(tmp_path))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_keeps_the_random_state_of_its_workers(workers, tmp_path):
    assert loaded_twice(lambda: loader_of(tmp_path, cls=StatefulDataLoader, num_workers=workers), tmp_path) <= 4


def test_a_loader_of_nodes_at_every_batch(tmp_path):
    def make():
        rows = Augmented(6, Loads(tmp_path))
        keys = nodes.SamplerWrapper(BatchSampler(RandomSampler(rows), 2, drop_last=False))
        return nodes.Loader(nodes.Mapper(keys, lambda key: torch.stack([rows[index] for index in key])))

    for stop in range(1, 8):
        assert loaded_twice(make, tmp_path, stops=(stop,)) == 0
        (tmp_path / "run").rename(tmp_path / f"run {stop}")


class Keeping(kinds.Wrapper):
    def __iter__(self):
        self.batches = iter(self.loader)
        return kinds.Converting(self.batches)


def in_pairs(loader):
    def pairs():
        batches = iter(loader)
        for first in batches:
            yield torch.cat([first, next(batches)])

    return pairs


def in_halves(loader):
    return lambda: (half for batch in loader for half in batch.split(1))


WRAPPED = {
    "a thread": lambda make: kinds.Threaded(make()),
    "an iterator that it keeps": lambda make: Keeping(make()),
    "its own iterator": lambda make: kinds.BeginsAnew(make()),
    "one that is reset as it is made": lambda make: kinds.ResetAsMade(make(num_workers=0)),
    "a sampler that is its own iterator": lambda make: DataLoader(
        make().dataset, batch_sampler=kinds.OwnIterator(SAMPLES), num_workers=2
    ),
    "two in an iterator of its own": lambda make: kinds.Combined(make(), make()),
    "pairs": lambda make: in_pairs(make()),
    "halves": lambda make: in_halves(make()),
    "zip": lambda make: functools.partial(lambda a, b: map(torch.cat, zip(a, b, strict=True)), make(), make()),
    "chain": lambda make: functools.partial(itertools.chain, make(), make()),
    "a new loader in each cycle": lambda make: lambda: kinds.Prefetch(make()),
    "one pass for all cycles": lambda make: make(cls=kinds.OneLongPass, persistent_workers=False),
    "one that is begun at once": lambda make: make(
        kind=kinds.Remembering, cls=kinds.BegunAtOnce, persistent_workers=False
    ),
    "the same with no workers": lambda make: make(cls=kinds.BegunAtOnce, num_workers=0, generator=torch.Generator()),
    "a stateful loader": lambda make: kinds.Prefetch(make(cls=StatefulDataLoader)),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_loader_inside_a_wrapper(wrapper, tmp_path):
    def make():
        return WRAPPED[wrapper](functools.partial(loader_of, tmp_path))

    most = 20 if wrapper in ("zip", "two in an iterator of its own") else 16
    assert loaded_twice(make, tmp_path, stops=(2, 25, 3, 29), epochs=3) <= most


@pytest.mark.parametrize("wrapper", [kinds.BeginsAnew, kinds.Generating])
def test_a_limit_starts_a_wrapper_again_that_is_its_own_iterator(wrapper, tmp_path):
    def make():
        return wrapper(loader_of(tmp_path, num_workers=0))

    assert kinds.noted_batches(make, tmp_path / "run", [7, 3], 3, limit=7) == kinds.plain_batches(make, 3, limit=7)


class Lazily(kinds.Forever):
    def __init__(self, loader):
        self.loader, self.batches = loader, None

    def __next__(self):
        self.batches = self.batches or iter(self.loader)
        return super().__next__()


@pytest.mark.parametrize(("cls", "seed"), [(kinds.Forever, 0), (kinds.Forever, 1), (kinds.Forever, 2), (Lazily, 3)])
def test_a_wrapper_that_chooses_among_passes_that_last(cls, seed, tmp_path):
    def make():
        sources = [cls(DataLoader(Augmented(length, Loads(tmp_path)), 2, True)) for length in (10, 14, 8)]
        return lambda: (next(random.choices(sources, [4, 2, 1])[0]) for _ in range(5))

    stops = random.Random(seed).choices(range(1, 8), k=7)
    assert noted_batches(make, tmp_path / "run", stops, 10) == plain_batches(make, 10)


def test_a_pass_that_the_script_has_begun_waits_for_cycles_with_its_persistent_workers(tmp_path):
    def make():
        first, second = (kinds.Forever(loader_of(tmp_path, num_workers=1)) for _ in range(2))
        order, place = [first, second, *[first] * 8, *[second] * 5], [-1]

        def batches():
            for _ in range(3):
                place[0] += 1
                yield next(order[place[0]])

        return batches

    assert noted_batches(make, tmp_path / "run", [4], 5) == plain_batches(make, 5)


def test_no_attempt_uses_up_generators_that_the_script_has_made(tmp_path):
    def make():
        sources = [kinds.Forever(kinds.Prefetch(loader_of(tmp_path, num_workers=0))) for _ in range(2)]
        return lambda: (next(random.choice(sources)) for _ in range(20))

    assert noted_batches(make, tmp_path / "run", [6, 7], 1, batches=19) == plain_batches(make, 1, batches=19)


def test_a_second_stop_in_one_cycle_of_a_dataset_that_makes_its_generator(tmp_path):
    def make():
        return kinds.Counting(loader_of(tmp_path, kinds.LateGenerator, num_workers=0))

    assert loaded_twice(make, tmp_path, stops=(33, 18)) <= 3


def test_a_loader_that_answers_none_for_any_attribute(tmp_path):
    class Answering(DataLoader):
        """As Catalyst's wrappers."""

        def __init__(self, origin):
            self.origin = origin

        def __getattr__(self, name):
            return vars(self.origin).get(name)

        def __len__(self):
            return len(self.origin)

        def __iter__(self):
            return map(kinds.erased, self.origin)

    def make():
        return Answering(loader_of(tmp_path, num_workers=0))

    assert noted_batches(make, tmp_path / "run", [25, 12]) == plain_batches(make)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_wrapper_may_skip_the_batches_that_fail(workers, tmp_path):
    class Damaged(Augmented):
        def __getitem__(self, index):
            if index % 13 == 5:
                raise OSError("truncated")
            return super().__getitem__(index)

    class Skipping(kinds.Wrapper):
        def __iter__(self):
            batches = iter(self.loader)
            while True:
                try:
                    yield next(batches)
                except StopIteration:
                    return
                except OSError:
                    continue

    def make():
        return Skipping(loader_of(tmp_path, Damaged, num_workers=workers))

    assert loaded_twice(make, tmp_path, stops=(20, 9, 11)) <= 10


def prepared(folder):
    return loaded_twice(lambda: Accelerator(cpu=True).prepare(loader_of(folder)), folder)


def test_a_loader_that_accelerate_has_prepared(tmp_path):
    assert alone(prepared, tmp_path) in [number / 4 for number in range(14 * 4)]


def test_a_generator_object_that_goes_through_a_loader(tmp_path):
    assert loaded_twice(lambda: kinds.laps(loader_of(tmp_path))(), tmp_path, stops=(25, 40), batches=50) <= 8


def test_a_wrapper_that_keeps_batches_gets_the_real_ones(tmp_path):
    def make():
        loader = loader_of(tmp_path)

        def twice():
            kept = []
            for batch in loader:
                kept.append(batch + 0)
                yield batch
            yield from kept

        return twice

    assert loaded_twice(make, tmp_path, stops=(20,), epochs=1) >= 20


def test_a_sampler_that_goes_by_the_losses_resumes_exactly_and_in_silence(tmp_path):
    class ByLoss:
        def __init__(self):
            self.weights = torch.ones(SAMPLES)

        def __iter__(self):
            return (int(torch.multinomial(self.weights, 1)) for _ in range(SAMPLES))

    def seen(folder, stops):
        for stop in stops:
            ts.seed(0)
            model, sampler, step = torch.nn.Linear(1, 1), ByLoss(), kinds.Note()

            def weigh(loss, sampler=sampler, step=step):
                sampler.weights[int(step.seen[-1][0])] += 9

            data = loader_of(tmp_path, sampler=sampler, shuffle=False)
            stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, data) | weigh
            (stage | ts.Epoch(2) | StopAt(stop) | ts.Checkpoint(folder)).run(verbose=False)
        return step.seen

    assert seen(tmp_path / "broken", [9, 30, None]) == seen(tmp_path / "whole", [None])


def workers_left(folder):
    noted_batches(lambda: kinds.Prefetch(loader_of(folder)), folder / "run", [5, 30])
    gc.collect()
    gc.collect()
    return len(multiprocessing.active_children())


def test_no_worker_outlives_its_pipe(tmp_path):
    assert alone(workers_left, tmp_path) == 0


class SoMany:
    """A cycle has a number of batches of its own, as in domain adaptation."""

    def __init__(self, loader, count, how):
        self.loader, self.count, self.how = loader, count, how
        self.batches = iter(loader) if how == "begun at once" else None

    def __iter__(self):
        if self.batches is None or self.how == "anew in each cycle":
            self.batches = iter(self.loader)
        for _ in range(self.count):
            try:
                yield next(self.batches)
            except StopIteration:
                self.batches = iter(self.loader)
                yield next(self.batches)


@pytest.mark.parametrize("how", ["begun at once", "begun late", "anew in each cycle"])
@pytest.mark.parametrize(("count", "workers"), [(3, 0), (5, 0), (7, 0), (3, 1)])
def test_a_pass_that_a_wrapper_has_kept_goes_on_after_a_cycle_only_if_it_would_have(how, count, workers, tmp_path):
    def make():
        dataset = kinds.Augmented(10, kinds.Loads(tmp_path))
        return SoMany(DataLoader(dataset, 2, True, num_workers=workers, persistent_workers=bool(workers)), count, how)

    stops = [count, count + 1, count - 1, count]
    assert kinds.noted_batches(make, tmp_path / "run", stops, epochs=5) == kinds.plain_batches(make, epochs=5)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [kinds.with_bar, kinds.timed, kinds.KeepsOnlyThePass])
def test_a_wrapper_may_look_at_the_clock_or_keep_only_its_pass(wrap, workers, tmp_path):
    loads = kinds.Loads(tmp_path)

    def make():
        return wrap(DataLoader(kinds.WithTransforms(80, loads), 2, True, num_workers=workers))

    expected, once = kinds.plain_batches(make), len(loads.take())
    assert kinds.noted_batches(make, tmp_path / "run", [35, 5, 30]) == expected
    assert len(loads.take()) - once <= 3 * (4 + 12 * workers)


def restarting(loader):
    batches = iter(loader)
    while True:
        try:
            yield next(batches)
        except StopIteration:
            batches = iter(loader)
            yield next(batches)


def from_two(loader):
    first, second = kinds.Forever(loader), kinds.Forever(DataLoader(loader.dataset, 5, True))

    def batches():
        while True:
            yield torch.cat([next(first), next(second)])

    return batches()


@pytest.mark.parametrize("wrap", [restarting, kinds.Forever, from_two])
def test_an_iterator_that_starts_its_loader_again_resumes_after_many_laps(wrap, tmp_path):
    loads = kinds.Loads(tmp_path)

    def make():
        return wrap(DataLoader(kinds.Augmented(10, loads), 2, True))

    expected, once = kinds.plain_batches(make, batches=21), len(loads.take())
    assert kinds.noted_batches(make, tmp_path / "run", [18, 2, 13], batches=21) == expected
    assert len(loads.take()) - once <= 3 * 25
