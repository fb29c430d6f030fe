"""Behind a wrapper the ranks together get the samples of one process, and load only their own where that is right."""

import collections
import itertools
import os
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

import torchsteps as ts
from tests.data import kinds
from tests.data.kinds import Loads, noted_batches
from tests.forking import on_ranks

pytestmark = pytest.mark.slow
SAMPLES, EPOCHS = 21, 3  # in 11 batches, so that the ranks get unequally many


class ByLength(kinds.Wrapper):
    def __iter__(self):
        batches = iter(self.loader)
        for _ in range(len(self)):
            yield next(batches)


class KeepsTheLength:
    def __init__(self, loader):
        self.loader, self.length = loader, len(loader)

    def __len__(self):
        return self.length

    def __iter__(self):
        batches, done = iter(self.loader), 0
        while done < self.length:
            done += 1
            yield next(batches)


class StartsAgain(kinds.Wrapper):
    batches = None

    def __iter__(self):
        for _ in range(len(self)):
            batch = None if self.batches is None else next(self.batches, None)
            if batch is None:
                self.batches = iter(self.loader)
                batch = next(self.batches)
            yield batch


class GoesOn(kinds.Wrapper):
    """Any error has it begin another pass."""

    def __init__(self, loader):
        super().__init__(loader)
        self.batches = (batch for batch in loader)

    def __iter__(self):
        for _ in range(len(self)):
            try:
                yield next(self.batches)
            except Exception:
                self.batches = (batch for batch in self.loader)
                yield next(self.batches)


class OnDevice(kinds.Prefetch):
    def __init__(self, loader):
        super().__init__(loader)
        self.device = f"cpu:{os.environ.get('RANK')}"


class LongAsItsSamples(kinds.Counting):
    def __len__(self):
        return len(self.loader.dataset)


class Capped(DataLoader):
    most = 7

    def __len__(self):
        return self.most

    def __iter__(self):
        for number, batch in enumerate(super().__iter__(), 1):
            yield batch
            if number == self.most:
                return


class EndsEarly(kinds.Wrapper):
    def __iter__(self):
        for number, batch in enumerate(self.loader):
            if number == 7:
                return
            yield batch


class CountsInAnAttribute(kinds.Wrapper):
    def __iter__(self):
        self.given = 0
        for batch in self.loader:
            yield batch
            self.given += 1
            if self.given == 3:
                return


class InARow:
    """As Lightning's CombinedLoader in its sequential mode."""

    def __init__(self, loader):
        parts = range(5), range(5, 11), range(11, SAMPLES)
        self.loaders = [DataLoader(Subset(loader.dataset, part), 2, shuffle=True) for part in parts]

    def __len__(self):
        return sum(map(len, self.loaders))

    def __iter__(self):
        for loader in self.loaders:
            yield from itertools.islice(loader, len(loader))


def numbered(loader):
    return lambda: (batch for _, batch in enumerate(loader))


def in_laps(loader, laps, most=None):
    def batches():
        for _ in range(laps):
            yield from itertools.islice(loader, most) if most else loader

    return batches


def as_loader(cls, **options):
    return lambda loader: cls(loader.dataset, 2, True, **options)


# With the number of samples that a rank may load once, to find out what the wrapper does.
LOAD_THEIR_OWN = {
    "counting": (kinds.Counting, 4),
    "by length": (ByLength, 4),
    "starts again": (StartsAgain, 4),
    "one long pass": (as_loader(kinds.OneLongPass), 4),
    "the same, prefetched": (lambda loader: kinds.Prefetch(as_loader(kinds.OneLongPass)(loader)), 6),
    "the same, behind one that was reset": (lambda loader: kinds.ResetAsMade(as_loader(kinds.OneLongPass)(loader)), 4),
    "begun at once": (as_loader(kinds.BegunAtOnce), 4),
    "its own iterator": (kinds.BeginsAnew, 0),
    "one that holds another": (kinds.Generating, 0),
    "the same, reset as it is made": (kinds.ResetAsMade, 4),
    "on a device": (OnDevice, 4),
    "with no length": (numbered, 4),
    "as long as its samples": (LongAsItsSamples, 4),
    "with a bar": (kinds.with_bar, 4),
    "several in a row": (InARow, 8),
    "two laps": (lambda loader: in_laps(loader, 2), 4),
}
SEE_ALL = {
    "the first few": lambda loader: lambda: itertools.islice(loader, 7),
    "all but the first": lambda loader: lambda: itertools.islice(loader, 2, None),
    "all but each fifth": lambda loader: lambda: (batch for n, batch in enumerate(loader) if n % 5),
    "laps of all but the last": lambda loader: in_laps(loader, 3, most=10),
    "made into a list": lambda loader: lambda: list(loader),
    "keeps the length": KeepsTheLength,
    "keeps only the pass": kinds.KeepsOnlyThePass,
    "capped": as_loader(Capped),
    "ends before its length": EndsEarly,
    "the same, by an attribute": CountsInAnAttribute,
}
WRAPPERS = {name: wrap for name, (wrap, _) in LOAD_THEIR_OWN.items()} | SEE_ALL
TO_SEE_IF_IT_READS_ON = 4  # samples of each loader, once on each rank, as loading moves this dataset's generators


def numbers(batches):
    return [int(value) for batch in batches for value in batch]


def maker(name, loads):
    return lambda: WRAPPERS[name](DataLoader(kinds.WithTransforms(SAMPLES, loads), 2, shuffle=name not in SEE_ALL))


def read_all(folder, names):
    warnings.simplefilter("error")
    found, loads = {}, Loads(folder)
    for name in names:
        unbroken, loaded = noted_batches(maker(name, loads), epochs=EPOCHS), loads.take()
        # Two of the stops are in a turn in which only rank 0 has a batch.
        found[name] = unbroken, noted_batches(maker(name, loads), folder / name, [4, 2, 3, 3], EPOCHS), len(loaded)
        loads.take()
    return found


@pytest.mark.parametrize("quarter", range(4))
def test_the_ranks_get_what_one_process_gets_and_resume_exactly(quarter, tmp_path):
    names = list(WRAPPERS)[quarter::4]
    found = on_ranks(2, read_all, tmp_path, names)
    assert all(isinstance(own, dict) for own in found), found
    for name in names:
        unbroken, resumed, loaded = zip(*(own[name] for own in found), strict=True)
        assert resumed == unbroken, name
        samples, plain = numbers(itertools.chain(*unbroken)), kinds.plain_batches(maker(name, Loads(tmp_path)), EPOCHS)
        if name != "capped":  # It takes others in each cycle.
            assert sorted(samples) == sorted(numbers(plain)), name
        assert sum(map(len, unbroken)) == len(plain), name
        if name in LOAD_THEIR_OWN:
            to_look = LOAD_THEIR_OWN[name][1] + TO_SEE_IF_IT_READS_ON * (3 if WRAPPERS[name] is InARow else 1)
            assert sum(loaded) <= len(samples) + 2 * to_look, name


class Ids(ts.steps.Eval):
    def forward(self, module, batch):
        return batch.long()


def read_by_many(folder):
    warnings.simplefilter("error")
    loader = kinds.BegunAtOnce(kinds.Rows(SAMPLES, Loads(folder)), 2, num_workers=1)
    first, second = (Ids() | ts.Iteration(None, loader) | ts.Collect() for _ in range(2))
    return [first().tolist(), numbers(loader), second().tolist(), first().tolist()]


def test_a_pass_that_lasts_is_whole_and_in_order_for_each_stage_and_for_the_script(tmp_path):
    assert on_ranks(2, read_by_many, tmp_path) == [[list(range(SAMPLES))] * 4] * 2


def cycle(loader, *, scale=1):
    while True:
        for batch in loader:
            yield batch * scale


def of_an_iterator(folder, is_a_generator):
    warnings.simplefilter("error")
    loads = Loads(folder)

    def make():
        loader = DataLoader(kinds.Augmented(20, loads), 2, True)
        return cycle(loader, scale=1.0) if is_a_generator else kinds.Forever(loader)

    unbroken, loaded = noted_batches(make, batches=5), loads.take()
    return unbroken, noted_batches(make, folder / "run", [3, 4], batches=5), len(loaded)


@pytest.mark.parametrize("is_a_generator", [True, False])
def test_an_iterator_that_has_not_been_read_is_a_wrapper_too(is_a_generator, tmp_path):
    unbroken, resumed, loaded = zip(*on_ranks(2, of_an_iterator, tmp_path, is_a_generator), strict=True)
    assert sorted(numbers(itertools.chain(*unbroken))) == sorted([*range(20)] * 2)
    assert resumed == unbroken and max(loaded) <= 20 + 4


def of_a_pass_that_is_read_late(folder):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This DataLoader will create")

    def make():
        loaders = [DataLoader(kinds.Augmented(20, Loads(folder)), 2, True, num_workers=1) for _ in range(2)]
        sources = list(map(kinds.Forever, loaders))
        return lambda: (next(sources[number // 4]) for number in range(8))

    return noted_batches(make, epochs=1), noted_batches(make, folder / "run", [1], epochs=1)


def test_a_resume_drops_a_begun_pass_that_the_saved_run_had_not_got_to(tmp_path):
    for unbroken, resumed in on_ranks(2, of_a_pass_that_is_read_late, tmp_path):
        assert resumed == unbroken


class Endless:
    """As the InfiniteSampler of StyleGAN."""

    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(range(19, -1, -1)))


def begun_under_other_seeds(folder):
    def loader():
        torch.manual_seed(int(os.environ["RANK"]))
        return DataLoader(kinds.Augmented(20, Loads(folder)), 2, sampler=Endless(), num_workers=1)

    def kept():
        torch.manual_seed(int(os.environ["RANK"]))
        return kinds.KeepsOnlyThePass(DataLoader(kinds.Augmented(20, Loads(folder)), 2, num_workers=1))

    makers = lambda: iter(loader()), lambda: map(torch.clone, loader()), kept
    return [numbers(noted_batches(make, epochs=1, batches=5)) for make in makers]


def test_passes_that_the_script_has_begun_are_shared_though_their_workers_augment_differently(tmp_path):
    for first, second in zip(*on_ranks(2, begun_under_other_seeds, tmp_path), strict=True):
        assert sorted(first + second) == list(range(20))


class Refilling:
    """As the iterators of Transformer-XL."""

    def __iter__(self):
        batch = {"id": torch.zeros(2)}
        for number in range(0, 10, 2):
            batch["id"].copy_(torch.arange(number, number + 2))
            yield batch
        batch["id"].fill_(-1)


class RefillingSampler:
    def __iter__(self):
        key = []
        for number in range(0, 10, 2):
            key[:] = number, number + 1
            yield key


def of_things_that_are_filled_again(folder):
    makers = Refilling, lambda: DataLoader(kinds.Rows(10, Loads(folder)), batch_sampler=RefillingSampler())
    return [numbers(noted_batches(make, epochs=1)) for make in makers]


def test_data_may_fill_the_same_tensor_or_list_for_each_batch(tmp_path):
    assert on_ranks(2, of_things_that_are_filled_again, tmp_path) == [[[0, 1, 4, 5, 8, 9]] * 2, [[2, 3, 6, 7]] * 2]


def of_few_batches(folder):
    warnings.simplefilter("error")
    loader = DataLoader(kinds.Rows(2, Loads(folder)), 2)
    padded = DataLoader(loader.dataset, 2, sampler=DistributedSampler(range(2), 2, int(os.environ["RANK"]), False))
    found = [(Ids() | ts.Iteration(None, kinds.timed(x)) | ts.Collect())().tolist() for x in (loader, padded)]
    return found, len(noted_batches(lambda: lambda: cycle(loader), batches=2))


def test_a_wrapper_never_gets_an_empty_loader(tmp_path):
    assert on_ranks(2, of_few_batches, tmp_path) == [([[0, 1], [0, 1]], 4)] * 2


class Restarts:
    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)

    def take(self):
        if (batch := next(self.batches, None)) is None:
            self.batches = iter(self.loader)
            batch = next(self.batches)
        return batch


def of_passes_across_cycles(folder):
    warnings.simplefilter("error")

    def make(count):
        source = Restarts(DataLoader(kinds.Rows(14, Loads(folder)), 2, True))
        return lambda: (source.take() for _ in range(count))

    runs = [(lambda n=n: make(n), way) for n in (4, 10) for way in ((), (folder / str(n), [2, 10, 3]))]
    return [noted_batches(data, *way, epochs=7) for data, way in runs]


def test_the_ranks_have_one_shuffle_in_a_pass_that_begins_in_one_cycle_and_ends_in_another(tmp_path):
    first, second = on_ranks(2, of_passes_across_cycles, tmp_path)
    assert first[::2] == first[1::2] and second[::2] == second[1::2]
    for own, other in zip(first, second, strict=True):
        assert len(set(collections.Counter(numbers(own + other)).values())) == 1


def of_the_scripts_iterator(folder):
    return noted_batches(lambda: GoesOn(DataLoader(kinds.Rows(SAMPLES, Loads(folder)), 2)), epochs=1)


def test_no_batch_is_lost_of_an_iterator_that_the_script_has_begun(tmp_path):
    assert sorted(numbers(itertools.chain(*on_ranks(2, of_the_scripts_iterator, tmp_path)))) == list(range(SAMPLES))


def with_workers(folder):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This DataLoader will create")

    def first_few():
        loader = DataLoader(kinds.WithTransforms(16, Loads(folder)), 2, num_workers=1, persistent_workers=True)
        return lambda: itertools.islice(loader, 4)

    def one_batch_each():
        return kinds.OneLongPass(kinds.Augmented(4, Loads(folder)), 2, True, num_workers=2)

    ways = [(make, way) for make in (first_few, one_batch_each) for way in ((), (folder / make.__name__, [1, 1]))]
    return [noted_batches(make, *way, batches=2) for make, way in ways]


def test_workers_that_last_draw_other_numbers_in_each_cycle_and_the_same_with_a_checkpoint(tmp_path):
    for first_few, resumed, one_batch_each, also_resumed in on_ranks(2, with_workers, tmp_path):
        assert first_few[:2] != first_few[2:] and numbers(first_few[:2]) == numbers(first_few[2:])
        assert (resumed, also_resumed) == (first_few, one_batch_each)


def steps_with_too_long_a_length(folder):
    return len(noted_batches(maker("as long as its samples", Loads(folder)), batches=10))


def test_no_turn_is_made_for_batches_that_only_the_length_promises(tmp_path):
    assert on_ranks(2, steps_with_too_long_a_length, tmp_path) == [20, 17]  # Rank 1 has none in each sixth.
