"""Data that is drawn at random gives the plain loop's batches across any stops, and little is loaded twice."""

import dataclasses
import os
import random
import warnings

import pytest
from torch.utils.data import DataLoader

from tests.data import kinds
from tests.forking import on_ranks

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create")
SAMPLES, SIZE, EPOCHS = 71, 2, 3
FIRST, COUNT = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 0))


@dataclasses.dataclass
class Case:
    kind: str
    workers: int
    persistent: bool
    has_init: bool
    sampler: str
    wrapper: str
    length: dict
    stops: list

    @classmethod
    def drawn(cls, seed, ranks=1):
        chance = random.Random(seed)
        kind = chance.choice([*kinds.MAPS, *kinds.MAPS, *kinds.STREAMS])
        workers = chance.choice([0, 1, 2, 2, 3][: 5 if ranks == 1 else 3])
        wrapper = chance.choice(["none", "none", *kinds.WRAPPERS])
        if wrapper == "timed" and kind in kinds.STREAMS:  # It asks for the length.
            wrapper = "function"
        lengths = [{"batches": chance.randrange(20, 45) // ranks}]
        if kind != "Rewinding":  # It would go on where it was left, which ranks that read ahead leave elsewhere.
            # Once one worker's stream has ended, it is down to timing how far torch has the others read ahead.
            lengths.append({"limit": chance.randrange(20, 40 if kind in kinds.MAPS else 21) // ranks})
        length = chance.choice(lengths if kind == "Windows" or wrapper == "laps" else [{}, {}, *lengths])
        stops = [chance.choice([1, 2, 36 // ranks, *range(18 // ranks, 40 // ranks, 3)]) for _ in range(3)]
        persistent, has_init = workers > 0 and chance.random() < 0.6, chance.random() < 0.3
        return cls(kind, workers, persistent, has_init, chance.choice(list(kinds.SAMPLERS)), wrapper, length, stops)

    def data(self, loads):
        is_map = self.kind in kinds.MAPS
        options = kinds.SAMPLERS[self.sampler if is_map else "in order"](SAMPLES, SIZE)
        options |= {"num_workers": self.workers, "persistent_workers": self.persistent}
        options["worker_init_fn"] = kinds.seed_transforms if self.has_init else None
        loader = DataLoader((kinds.MAPS | kinds.STREAMS)[self.kind](SAMPLES, loads), **options)
        return kinds.WRAPPERS[self.wrapper](loader)

    def most_loaded_to_find_out(self):
        """On a rank, in each process: a first attempt and two rehearsals, each of one batch and the prefetch."""
        return 3 * (1 + 2 * self.workers) * SIZE if self.wrapper == "timed" else 0

    def most_loaded_twice(self):
        """At one stop, in samples. None if nothing but reading again is exact."""
        is_stream = self.kind in kinds.STREAMS
        if self.kind in ("Stream", "Shuffled stream") or (is_stream and not self.workers and self.wrapper != "none"):
            return None
        batches = 2 * self.workers  # the prefetch
        if self.wrapper != "none":
            batches += 2 + (self.wrapper in ("counting", "timed"))  # It makes its latest batch again.
        if is_stream or self.kind in ("LateGenerator", "Caching"):
            batches += 2 * max(1, self.workers)  # So does each worker, and one more if it has things to make first.
        buffers = max(1, self.workers) if "Shuffled" in self.kind else 0
        if self.kind == "Shuffled Hugging Face":  # It is one that has things to make, and that load fills a buffer.
            buffers += self.workers
        return batches * SIZE + 8 * buffers


def trial(case, folder):
    """The batches and the loads of an unbroken run that is not saved, and of one with stops."""
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loads, outcomes = kinds.Loads(folder), []
    for saving in (), (folder / "run", case.stops):
        batches = kinds.noted_batches(lambda: case.data(loads), *saving, epochs=EPOCHS, **case.length)
        outcomes += batches, loads.take()
    return outcomes


def assert_little_is_loaded_twice(case, once, with_stops, at_each_start=0):
    if (most := case.most_loaded_twice()) is not None:
        # A pass that is left may or may not load these.
        in_flight = EPOCHS * 2 * case.workers * SIZE * bool(case.length)
        assert len(with_stops) - len(once) <= len(case.stops) * (most + at_each_start) + in_flight, case


@pytest.mark.parametrize("seed", range(FIRST, FIRST + (COUNT or 20)))
def test_in_one_process(seed, tmp_path):
    case = Case.drawn(seed)
    expected = kinds.plain_batches(lambda: case.data(kinds.Loads(tmp_path)), EPOCHS, **case.length)
    kinds.Loads(tmp_path).take()
    unbroken, once, resumed, with_stops = trial(case, tmp_path)
    assert unbroken == expected, case
    assert resumed == expected, case
    assert_little_is_loaded_twice(case, once, with_stops)


def numbers(batches):
    return [[int(value) for value in batch] for batch in batches]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + (COUNT or 5)))
def test_on_two_ranks(seed, tmp_path):
    case = Case.drawn(seed, ranks=2)
    outcomes = on_ranks(2, trial, case, tmp_path)
    assert all(isinstance(outcome, list) for outcome in outcomes), (case, outcomes)
    for unbroken, once, resumed, with_stops in outcomes:
        assert resumed == unbroken, case
        assert_little_is_loaded_twice(case, once, with_stops, case.most_loaded_to_find_out())

    # The ranks take the batches of the plain loop's first cycle in turns. Each draws other numbers to augment them.
    in_turns = [batch for pair in zip(outcomes[0][0], outcomes[1][0], strict=False) for batch in pair][:18]
    (tmp_path / "plain").mkdir()
    expected = kinds.plain_batches(lambda: case.data(kinds.Loads(tmp_path / "plain")), 1, limit=18)
    if case.kind in kinds.MAPS and case.sampler != "draws as it goes":
        assert numbers(in_turns) == numbers(expected), case
    elif case.kind != "Windows":
        samples = [number for batch in numbers(in_turns) for number in batch]
        assert len(set(samples)) == len(samples), case
    if case.kind in kinds.MAPS and not case.length:
        extra = len(outcomes[0][1]) + len(outcomes[1][1]) - EPOCHS * SAMPLES
        assert 0 <= extra <= 2 * case.most_loaded_to_find_out(), case
