"""``ts.Shuffled``, and streams that resume from their place."""

import itertools
import random
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import torchsteps as ts
from tests.common import quiet, train_step
from tests.data import kinds
from tests.data.kinds import Loads, noted_batches, plain_batches
from tests.forking import on_ranks
from tests.resuming import StopAt
from torchsteps.data import draws, reading

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create", "ignore:'set_vital'")


@pytest.mark.parametrize("seed", range(20))
def test_each_sample_comes_once_and_a_pass_goes_on_from_any_state(seed):
    chance = random.Random(seed)
    length, buffer = chance.randrange(60), chance.choice([1, 2, 3, 4, 7, 16, 100])
    stream = chance.choice([range(length), lambda: iter(range(length))])
    shuffled = ts.Shuffled(stream, buffer)
    samples, states = iter(shuffled), []
    given = [states.append(samples.state_dict()) or next(samples) for _ in range(length)]
    assert sorted(given) == list(range(length)) and not list(samples)
    assert all(abs(sample - place) <= max(buffer, 1) for place, sample in enumerate(given))
    for done, state in enumerate(states):
        (again := iter(shuffled)).load_state_dict(state)
        assert list(again) == given[done:]


def test_each_pass_has_another_order_that_follows_from_the_seed():
    shuffled = ts.Shuffled(range(1000), buffer=100)
    ts.seed(0)
    first, second = list(shuffled), list(shuffled)
    ts.seed(0)
    assert list(shuffled) == first != second
    assert sum(abs(sample - place) for place, sample in enumerate(first)) / 1000 > 20


class Whole(IterableDataset):
    """It knows nothing of workers, and has an order of its own."""

    def __iter__(self):
        return iter(random.sample(range(50), 50))


class FromTo(IterableDataset):
    start, end = 0, 50

    def __iter__(self):
        return iter(range(self.start, self.end))


def split_by_hand(worker):
    stream = get_worker_info().dataset.stream
    stream.start, stream.end = 25 * worker, 25 * worker + 25


def own_part():
    return range(get_worker_info().id, 50, 2)


@pytest.mark.parametrize(
    ("stream", "init"), [(range(50), None), (Whole(), None), (own_part, None), (FromTo(), split_by_hand)]
)
def test_workers_give_each_sample_once(stream, init):
    loader = DataLoader(ts.Shuffled(stream, 8), 4, num_workers=2, persistent_workers=True, worker_init_fn=init)
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


@pytest.mark.parametrize(
    ("stream", "words"),
    [(iter([1]), "only once"), (3, "not a int"), ("text", "not a str"), (lambda n: [n], "argument")],
)
def test_what_is_no_stream_is_named(stream, words):
    with pytest.raises(ts.PipeError, match=words):
        ts.Shuffled(stream)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("kind", ["Hugging Face", "Shuffled Hugging Face"])
def test_a_resume_late_in_a_stream_reads_little_again(kind, cls, workers, tmp_path):
    def make():
        return cls(kinds.STREAMS[kind](200, Loads(tmp_path)), 4, num_workers=workers)

    expected = plain_batches(make, epochs=1)
    assert len(Loads(tmp_path).take()) == 200
    assert noted_batches(make, tmp_path / "run", [40], epochs=1) == expected
    assert len(Loads(tmp_path).take()) <= 200 + max(1, workers) * (4 * 4 + 2 * 8)


@pytest.mark.parametrize("is_function", [True, False])
def test_random_windows_beside_dropout_resume_however_long_they_have_run(is_function, tmp_path, monkeypatch):
    def windows():
        while True:
            start = random.randrange(99)
            Loads(tmp_path).note(start)
            yield start + torch.rand(2)

    def make():
        return windows if is_function else windows()

    monkeypatch.setattr(draws, "LIMIT", 20)
    expected = plain_batches(make, batches=30)
    assert noted_batches(make, tmp_path / "run", [25, 20], batches=30) == expected
    assert len(Loads(tmp_path).take()) == 60 + 60 + 2


def test_a_stream_whose_count_shows_only_now_and_then_is_read_again(tmp_path):
    def stream():
        count = 0
        while True:
            count += 1
            yield torch.rand(1) + (count % 10 == 0)

    assert noted_batches(lambda: stream, tmp_path, [5, 12], batches=15) == plain_batches(lambda: stream, batches=15)


def test_a_state_that_loses_samples_is_found_out_in_workers(tmp_path):
    class Buffering(kinds.StreamWithState):
        def __iter__(self):
            held = []
            for sample in super().__iter__():
                held.append(sample)
                if len(held) > 4:
                    yield held.pop(0)
            yield from held

    def make():
        return DataLoader(Buffering(60, Loads(tmp_path)), 2, num_workers=2)

    assert noted_batches(make, tmp_path / "run", [11]) == plain_batches(make)


def test_a_stream_that_keeps_its_place_in_attributes_reads_one_batch_again(tmp_path):
    class Tokens:
        """As in nanoGPT's lectures."""

        def __init__(self):
            self.shard, self.position, self.tokens = 0, 0, torch.arange(20)

        def next_batch(self):
            if self.position == 20:
                self.shard, self.position = self.shard + 1, 0
                self.tokens = torch.arange(20) + 100 * self.shard
            self.position += 2
            Loads(tmp_path).note(self.position)
            return self.tokens[self.position - 2 : self.position]

    def make():
        tokens = Tokens()
        return lambda: iter(tokens.next_batch, None)

    assert noted_batches(make, tmp_path / "run", [24, 13], batches=25) == plain_batches(make, batches=25)
    assert len(Loads(tmp_path).take()) == 50 + 50 + 2


def test_a_stream_in_workers_that_has_no_seed_is_noticed(tmp_path):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(torch.tensor(random.Random().sample(range(999), 40)))

    with pytest.warns(UserWarning, match="is not the batch that the run had"):
        noted_batches(lambda: DataLoader(Unseeded(), 4, num_workers=1), tmp_path, [5])


def test_a_long_way_back_is_named_as_soon_as_it_is_seen(tmp_path, monkeypatch):
    def slow():
        for number in range(12):
            time.sleep(0.02)
            yield torch.tensor([number])

    monkeypatch.setattr(reading, "LONG_SECONDS", 0.1)
    monkeypatch.setattr(reading, "_SECONDS_TO_JUDGE_BY", 0.01)
    with pytest.warns(UserWarning, match="has to be read again from the start.*ts.Shuffled") as said:
        noted_batches(lambda: slow, tmp_path, [10], epochs=1)
    assert len(said) == 2  # as it is saved, and as it resumes


def test_a_stream_that_is_its_own_iterator_is_begun_once():
    pairs = list(itertools.islice(ts.Shuffled(lambda: kinds.OwnIterator(60), buffer=8), 100))
    assert sorted(itertools.chain(*pairs)) == list(range(60))


class KeepsItsPlace(IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 32:
            self.place += 1
            yield {"x": self.place - 1}
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def of_hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"x": range(32)}).to_iterable_dataset(4)


def samples_trained_on(stream, folder, batch_size, stop):
    ts.seed(0)
    model, seen = torch.nn.Linear(1, 1), []
    step = train_step(lambda module, batch: seen.extend(batch["x"].tolist()) or module(batch["x"][:, None] / 1).mean())
    data = DataLoader(ts.Shuffled(stream(), buffer=8), batch_size)
    stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.01)) | ts.Iteration(model, data)
    quiet(stage | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(folder))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("stream", [KeepsItsPlace, of_hugging_face])
def test_no_sample_is_lost_when_more_ranks_take_smaller_batches(stream, tmp_path):
    before = samples_trained_on(stream, tmp_path, 4, 3)
    first, second = on_ranks(2, samples_trained_on, stream, tmp_path, 2, None)
    assert first[:12] == second[:12] == before  # The resume has restored the list.
    assert sorted(first + second[12:]) == list(range(32))
