"""Where no loss says otherwise, a batch counts as many as it has samples."""

import dataclasses
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

import torchsteps as ts
from tests.common import eval_step, quiet
from tests.forking import on_ranks
from tests.resuming import assert_exact_at_every_stop


def images(sizes):
    return [torch.zeros(3, 8 + size, 9) for size in sizes]


def boxes(sizes):
    return [{"boxes": torch.zeros(size % 4, 4), "labels": torch.zeros(size % 4)} for size in sizes]


def tokens(sizes):
    return [torch.ones(size, dtype=torch.long) for size in sizes]


def clips(sizes):
    return [torch.zeros(10 * size) for size in sizes]


def padded(sizes):
    return pad_sequence(tokens(sizes), batch_first=True)


def labels(sizes):
    return torch.tensor(sizes)


@dataclasses.dataclass
class Fields:
    inputs: torch.Tensor
    name: str


class Masked:
    def __init__(self, sizes):
        self.tensors, self.mask = torch.zeros(len(sizes), 3, 4, 4), torch.zeros(len(sizes), 4, 4)


class Graphs:
    def __init__(self, sizes):
        self.x, self.edge_index, self.num_graphs = torch.zeros(sum(sizes), 3), torch.zeros(2, 9), len(sizes)


class Sized:
    def __init__(self, sizes):
        self.sizes = len(sizes)

    def __len__(self):
        return self.sizes


# Each makes a batch from one size for each sample. The batch alone shows how many those are.
COMMON = {
    "a pair": lambda s: (padded(s), labels(s)),
    "a dict": lambda s: {"input_ids": padded(s), "labels": labels(s), "task": "one", "shape": (4, 4)},
    "arrays": lambda s: (padded(s).numpy(), np.array(s)),
    "texts": lambda s: (["text"] * len(s), list(s)),
    "names first": lambda s: (["name"] * len(s), padded(s)),
    "two views": lambda s: ([torch.zeros(len(s), 3, 4, 4)] * 2, labels(s)),
    "crops": lambda s: [torch.zeros(len(s), 3, side, side) for side in (8, 8, 4, 4, 4)],
    "many crops": lambda s: [torch.zeros(len(s), 3, 4, 4)] * 18,
    "many crops and labels": lambda s: ([torch.zeros(len(s), 3, 4, 4)] * 18, labels(s)),
    "crops of sounds and labels": lambda s: ([torch.zeros(len(s), 2, time) for time in (8, 8, 4, 4)], labels(s)),
    "two loaders": lambda s: ({"x": padded(s), "y": labels(s)}, {"x": padded(s), "y": labels(s)}),
    "detection": lambda s: (images(s), boxes(s)),
    "detection in tuples": lambda s: (tuple(images(s)), tuple(boxes(s))),
    "detection with a mask": lambda s: (Masked(s), boxes(s)),
    "joined boxes": lambda s: (torch.zeros(len(s), 3, 4, 4), torch.zeros(sum(s), 6), ("path",) * len(s)),
    "clips": lambda s: (clips(s), labels(s)),
    "clips and transcripts": lambda s: (clips(s), ["words"] * len(s)),
    "CTC": lambda s: (pad_sequence(clips(s), True), torch.cat(tokens(s)), labels(s), labels(s)),
    "bags": lambda s: (labels(s), torch.cat(tokens(s)), labels(s).cumsum(0)),
    "packed": lambda s: (pack_sequence(tokens(s), enforce_sorted=False), torch.cat(tokens(s))),
    "time first": lambda s: (torch.zeros(20 + max(s), len(s), 5), labels(s)),
    "a mask for broadcasting": lambda s: (padded(s), torch.zeros(1, 9, 9)),
    "a nested tensor": lambda s: torch.nested.nested_tensor(clips(s), layout=torch.jagged),
    "nothing found in an image": lambda s: (torch.zeros(0, 4), padded(s)),
    "mixup": lambda s: (padded(s), labels(s), torch.ones(1)),
    "a nominal batch size": lambda s: types.SimpleNamespace(inputs=padded(s), batch_size=7),
    "graphs": Graphs,
    "a dataclass": lambda s: Fields(padded(s), "name"),
    "an object with a length": Sized,
}
# These take a loader to be sure of.
OTHERS = {
    "images": images,
    "a list of clips": clips,
    "samples": lambda s: list(zip(images(s), s, strict=True)),
    "dicts": lambda s: [{"input_ids": item, "label": 1} for item in tokens(s)],
    "translation": lambda s: (pad_sequence(tokens(s)), torch.ones(1 + s[0], len(s), dtype=torch.long)),
    "images and joined boxes": lambda s: (torch.zeros(len(s), 3, 4, 4), torch.zeros(sum(s) % 7, 6)),
    "a graph in parts": lambda s: (torch.zeros(sum(s), 3), torch.zeros(2, 40), torch.zeros(sum(s)), labels(s)),
    "points": lambda s: (*[torch.zeros(sum(s), 3)] * 3, labels(s)),
    "crops of sounds": lambda s: [torch.zeros(len(s), 2, time) for time in (8, 8, 4, 4)],
    "joined crops and labels": lambda s: (torch.zeros(2 * len(s), 3, 4, 4), labels(s)),
    "clips and their tokens": lambda s: (clips(s), tokens(s)),
}


def counted(data, **options):
    """The weights, and the warnings."""
    weights = []
    stage = eval_step(lambda module, batch: torch.zeros(())) | ts.Iteration(None, data, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        quiet(stage | (lambda output: weights.append(ts.Op().context.weight)))
    return weights, [str(warning.message) for warning in said]


def draw(seed):
    """The sizes of some samples, and of a batch. The last batch is short."""
    rng = random.Random(seed)
    size = rng.randint(2, 7)
    return [rng.randint(2, 12) for _ in range(size * rng.randint(2, 4) + rng.randint(1, size - 1))], size


def in_batches(samples, size):
    return [samples[start : start + size] for start in range(0, len(samples), size)]


@pytest.mark.parametrize("name", COMMON)
def test_a_common_layout_is_counted_right_with_no_warning(name):
    for seed in range(30):
        groups = in_batches(*draw(seed))
        assert counted(list(map(COMMON[name], groups))) == (list(map(len, groups)), []), seed


@pytest.mark.parametrize("name", COMMON | OTHERS)
def test_with_a_loader_every_layout_is(name):
    for seed in range(30):
        samples, size = draw(seed)
        loader = DataLoader(samples, size, collate_fn=(COMMON | OTHERS)[name])
        assert counted(loader) == (list(map(len, in_batches(samples, size))), []), seed


def test_joined_crops_count_alike_in_each_batch():
    for seed in range(30):
        samples, size = draw(seed)
        weights, _ = counted(DataLoader(samples, size, collate_fn=lambda s: torch.zeros(2 * len(s), 3, 4, 4)))
        assert len({weight / len(group) for weight, group in zip(weights, in_batches(samples, size), strict=True)}) == 1


def test_a_collate_that_drops_samples_is_believed():
    loader = DataLoader(range(10), 4, collate_fn=lambda ids: torch.zeros(len([n for n in ids if n != 5]), 7))
    assert counted(loader) == ([4, 3, 2], [])


def test_parts_that_disagree_by_one_factor_change_nothing():
    data = [(torch.zeros(steps, 5), torch.zeros(steps * 5)) for steps in (9, 9, 4)]
    assert counted(data) == ([9, 9, 4], [])


def test_a_given_weight_wins():
    data = list(map(OTHERS["points"], [[2, 3], [9]]))
    assert counted(data, weight=lambda batch: len(batch[3])) == ([2, 1], [])


def test_what_earlier_batches_have_shown_survives_a_resume(tmp_path):
    def build():
        data = [clips(sizes) for sizes in ([2, 3, 4], [5, 2, 2], [7])]
        stage = eval_step(lambda module, batch: torch.tensor(float(len(batch[0])))) | ts.Iteration(None, data)
        return stage | ts.Epoch(2), torch.nn.Identity()

    assert quiet(build()[0]).last["loss"] == (3 * 20 + 3 * 50 + 70) / 7
    assert_exact_at_every_stop(build, tmp_path)


def test_time_first_in_a_stream():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(10))

    loader = DataLoader(Stream(), 4, collate_fn=lambda ids: (torch.zeros(9 + ids[0], len(ids), 5),) * 2)
    assert counted(loader) == ([4, 4, 2], [])


def test_any_error_of_len_means_no_length():
    class Uneven(list):
        def __len__(self):
            raise ValueError

    assert counted(DataLoader(torch.zeros(4), batch_sampler=Uneven([[0], [1, 2, 3]])))[0] == [1, 3]


def count_lists():
    loader = DataLoader([{"x": torch.zeros(4)}] * 14, 4, collate_fn=list)
    return counted(loader)[0]


@pytest.mark.slow
def test_the_rank_that_gets_the_short_last_batch_knows_it():
    assert on_ranks(2, count_lists) == [[4, 4], [4, 2]]
