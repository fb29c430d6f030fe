"""Data that goes on reading an open file from cycle to cycle resumes at its place in that."""

import gc
import gzip
import io
import itertools
import random
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.data.kinds import Loads, noted_batches, plain_batches
from tests.forking import on_ranks

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # The scripts leave their files open.
CYCLE, EPOCHS, WIDTH = 7, 5, 5
BOUNDARIES = CYCLE + 1


@pytest.fixture(autouse=True)
def close_the_files(tmp_path):
    """Or the collector would warn of them in some later test."""
    yield
    gc.collect()
    for thing in gc.get_objects():
        if type(thing) is io.FileIO and str(thing.name).startswith(str(tmp_path)):
            thing.close()


def write(folder):
    text = "".join(f"{number:04}\n" for number in range(5000))
    (folder / "lines").write_text(text)
    (folder / "lines.gz").write_bytes(gzip.compress(text.encode()))


def with_no_header(folder):
    next(file := (folder / "lines").open())
    return file


OPENERS = {
    "text": lambda folder: (folder / "lines").open(),
    "bytes": lambda folder: (folder / "lines").open("rb"),
    "gzip": lambda folder: gzip.open(folder / "lines.gz", "rt"),  # noqa: SIM115
    "past its header": with_no_header,
}


def by_readline(file):
    return (file.readline() for _ in range(CYCLE))


def in_a_loop(file):
    return itertools.islice(file, CYCLE)


def from_the_start(file):
    file.seek(0)
    return in_a_loop(file)


def at_random(file):
    for _ in range(CYCLE):
        file.seek(WIDTH * random.randrange(5000))
        yield file.readline()


class Lines(IterableDataset):
    def __init__(self, open_file, read, loads, is_lazy=False):
        self.open_file, self.read, self.loads = open_file, read, loads
        self.file = None if is_lazy else open_file()

    def __iter__(self):
        self.file = self.file or self.open_file()
        for line in self.read(self.file):
            self.loads.note(0)
            yield torch.tensor([int(line)])


def named_by_a_function(open_file, read, loads):
    file = open_file()
    return lambda: (torch.tensor([int(line)]) for line in read(file))


HOLDERS = {
    "an attribute": Lines,
    "one that it opens itself": lambda *arguments: Lines(*arguments, is_lazy=True),
    "a stream in a loader": lambda *arguments: DataLoader(Lines(*arguments), None),
    "a variable": named_by_a_function,
}


def maker(folder, holder, opener, read):
    return lambda: HOLDERS[holder](lambda: OPENERS[opener](folder), read, Loads(folder))


@pytest.mark.parametrize("read", [by_readline, in_a_loop])
@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_stops_anywhere(holder, opener, read, tmp_path):
    write(tmp_path)
    make = maker(tmp_path, holder, opener, read)
    assert noted_batches(make, tmp_path / "run", [3, 5, 12, 4], EPOCHS) == plain_batches(make, EPOCHS)


@pytest.mark.parametrize(
    "holder, read, cycles_again",
    [
        ("an attribute", by_readline, 0),
        ("an attribute", at_random, 0),
        ("an attribute", from_the_start, 1),
        ("one that it opens itself", at_random, 1),
    ],
)
def test_the_way_back_does_not_grow_with_the_run(holder, read, cycles_again, tmp_path):
    write(tmp_path)
    make, loads = maker(tmp_path, holder, "text", read), Loads(tmp_path)
    plain, loaded = plain_batches(make, EPOCHS), len(loads.take())
    assert noted_batches(make, tmp_path / "run", [4 * BOUNDARIES], EPOCHS) == plain
    assert len(loads.take()) - loaded == cycles_again * CYCLE


def test_a_quick_way_that_fails_leaves_no_trace_in_the_file(tmp_path):
    def without_end(file):
        while True:
            yield file.readline()

    write(tmp_path)
    for opener in OPENERS:
        make = maker(tmp_path, "a variable", opener, without_end)
        found = noted_batches(make, tmp_path / opener, [5, 9], 3, batches=CYCLE)
        assert found == plain_batches(make, 3, batches=CYCLE), opener


def on_each_rank(folder):
    warnings.simplefilter("error", UserWarning)
    ways = itertools.product(["an attribute", "a variable"], ["text", "past its header"], [by_readline, in_a_loop])
    return {
        (*way[:2], number): noted_batches(maker(folder, *way), folder / str(number), [3, 2, 4, 3], EPOCHS)
        for number, way in enumerate(ways)
    }


@pytest.mark.slow
def test_ranks_get_each_line_once(tmp_path):
    write(tmp_path)
    first, second = on_ranks(2, on_each_rank, tmp_path)
    for way in first:
        start = int(way[1] == "past its header")
        assert sorted(first[way] + second[way]) == [[start + number] for number in range(EPOCHS * CYCLE)], way
