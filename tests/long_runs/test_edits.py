"""The edits of a script that resume without ``force``."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchsteps as ts
from tests.long_runs.kit import cosine, go, weights
from tests.resuming import Check, Learn, StopAt, loader, metrics, network, tensors

pytestmark = pytest.mark.filterwarnings("error")


def script(size=4, cadence=4, first=False, extra=False, **options):
    """Its validation draws no random number."""
    ts.seed(0)
    model, criterion = network(), nn.CrossEntropyLoss(torch.ones(3))
    held_out = ts.Batches(*tensors(18), batch_size=size, generator=torch.Generator())
    valid = Check(criterion) | ts.Iteration(model, held_out, **options) | metrics()
    train = Learn(criterion) | ts.Optimize(torch.optim.Adam(model.parameters())) | ts.Iteration(model, loader())
    added = {"test": Check(criterion) | ts.Iteration(model, [tensors(5)]) | metrics()} if first or extra else {}
    stages = {"train": train | {"valid": ts.Every(cadence, valid)}}
    return ({**added, **stages} if first else {**stages, **added}) | ts.Epoch(3), model


@pytest.mark.parametrize("edit", [{"size": 5}, {"cadence": 3}, {"extra": True}, {"first": True}, {"limit": 9}], ids=str)
@pytest.mark.parametrize("stop", [3, 6, 13])
def test_an_edit_of_the_validation_changes_no_weight(edit, stop, tmp_path):
    run, unbroken = script()
    expected = go(run).history["train/valid/accuracy"]
    go(script()[0] | StopAt(stop) | ts.Checkpoint(tmp_path))
    go(script(**edit)[0] | StopAt(9) | ts.Checkpoint(tmp_path))
    run, model = script(**edit)
    found = go(run | ts.Checkpoint(tmp_path)).history["train/valid/accuracy"]
    assert weights(model) == weights(unbroken) == weights(ts.load(tmp_path, network()))
    if "cadence" not in edit:
        assert found == expected
    elif stop > 4:  # The validation that the stop has cut is finished first.
        assert found[0] == expected[0]


def test_another_limit_starts_the_best_value_again(tmp_path):
    go(script(limit=2)[0] | StopAt(9) | ts.Checkpoint(tmp_path, best="train/valid/loss"))
    with pytest.warns(UserWarning, match="best value starts again"):
        go(script(limit=3)[0] | ts.Checkpoint(tmp_path, best="train/valid/loss"))


class Rows(IterableDataset):
    def __iter__(self):
        return iter(TensorDataset(*tensors(44)))


DATA = {
    "loader": lambda size: loader(44, size),
    "Batches": lambda size: ts.Batches(*tensors(44), batch_size=size, shuffle=True),
    "stream": lambda size: DataLoader(Rows(), size),
}


def rebatched(data, size, accumulate, seen):
    ts.seed(0)
    model = nn.Linear(4, 3)
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1), accumulate=accumulate, scheduler=cosine)
    stage = Learn() | optimize | ts.Iteration(model, DATA[data](size))
    return stage | (lambda output: seen.extend(output[2].tolist())) | ts.Epoch(steps=8), model


@pytest.mark.parametrize(("before", "after"), [((8, 2), (4, 4)), ((4, 4), (8, 2)), ((16, 1), (4, 4))])
@pytest.mark.parametrize(("data", "samples"), [*itertools.product(DATA, [16, 40]), ("loader", 44), ("Batches", 44)])
def test_another_batch_size_with_the_same_updates_keeps_the_place(data, before, after, samples, tmp_path):
    expected, seen = [], []
    run, unbroken = rebatched(data, *before, expected)
    go(run)
    for sizes, stop in ((before, -(-samples // before[0])), (after, 2), (after, None)):
        run, model = rebatched(data, *sizes, seen)
        go(run | StopAt(stop) | ts.Checkpoint(tmp_path, ignore=["seen"]))
    assert seen == expected
    torch.testing.assert_close(model.weight, unbroken.weight)


@pytest.mark.parametrize(
    ("data", "after", "stop"), [("loader", (8, 2), 1), ("loader", (2, 4), 4), ("stream", (8, 4), 4)]
)
def test_other_updates_or_half_a_batch_are_refused(data, after, stop, tmp_path):
    go(rebatched(data, 4, 4, [])[0] | StopAt(stop) | ts.Checkpoint(tmp_path, ignore=["seen"]))
    with pytest.raises(ts.CheckpointError, match="batch size was 4"):
        go(rebatched(data, *after, [])[0] | ts.Checkpoint(tmp_path))
