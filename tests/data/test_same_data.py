"""A resume on another split of the data is refused."""

import uuid

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import torchsteps as ts
from tests.data import kinds
from tests.resuming import StopAt

pytestmark = pytest.mark.filterwarnings("error")
VALUES = torch.linspace(0, 1, 40)


class Files(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return VALUES[index]


class Holding(Dataset):
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return torch.zeros(())


def table():
    return datasets.Dataset(pyarrow.table({"id": list(range(40))}), fingerprint="rows")


CHOSEN = {
    "Subset": lambda rows: DataLoader(Subset(Files(), rows), 4),
    "a Subset among others": lambda rows: DataLoader(ConcatDataset([Files(), Subset(Files(), np.array(rows))]), 4),
    "behind a wrapper": lambda rows: kinds.Prefetch(DataLoader(Subset(Files(), rows), 4)),
    "in a function": lambda rows: kinds.laps(DataLoader(Subset(Files(), rows), 4)),
    "a sampler": lambda rows: DataLoader(Files(), 4, sampler=SubsetRandomSampler(rows)),
    "Hugging Face": lambda rows: DataLoader(table().select(rows), 4),
    "tensors": lambda rows: DataLoader(TensorDataset(VALUES[rows]), 4, collate_fn=lambda rows: rows[0][0][None]),
    "Batches": lambda rows: ts.Batches(VALUES[rows], batch_size=4),
    "a list of batches": lambda rows: list(VALUES[rows].split(4)),
    "an array": lambda rows: DataLoader(Holding(VALUES[rows].numpy()), 4),
    "labels": lambda rows: DataLoader(Holding([row % 3 for row in rows]), 4),
    "paths": lambda rows: DataLoader(Holding([(f"{uuid.uuid4()}/{row}.jpg", 0) for row in rows]), 4),
    "dicts": lambda rows: DataLoader(Holding([{"image": VALUES[row], "label": 0} for row in rows]), 4),
    "a list as the dataset": lambda rows: DataLoader(list(VALUES[rows]), 4),
    "weights": lambda rows: DataLoader(Files(), 4, sampler=WeightedRandomSampler([n in rows for n in range(40)], 32)),
    "a new table of Hugging Face's": lambda rows: DataLoader(table().select(rows).flatten_indices(), 4),
    "a table": lambda rows: DataLoader(
        Holding(pd.DataFrame({"path": list(map(str, range(40)))}).iloc[rows].reset_index(drop=True)), 4
    ),
}


def fold(number):
    return [row for row in range(39, -1, -1) if row // 8 != number]


def start(folder, train, valid=None, stop=2, **options):
    model = nn.Linear(1, 1)
    stages = {"train": kinds.Note() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))}
    stages["train"] |= ts.Iteration(model, train, batches=9)
    if valid is not None:
        stages["valid"] = Look() | ts.Iteration(model, valid)
    return (stages | ts.Epoch(2) | StopAt(stop) | ts.Checkpoint(folder, **options)).run(verbose=False)


class Look(ts.steps.Eval):
    def forward(self, module, batch):
        return batch.mean()


@pytest.mark.parametrize("kind", CHOSEN)
def test_one_fold_in_the_folder_of_another_is_refused(kind, tmp_path):
    start(tmp_path, CHOSEN[kind](fold(0)))
    with pytest.raises(
        ts.CheckpointError, match=r"(?s)on other data.*stage 'train': data.* has other.*a folder of its own"
    ):
        start(tmp_path, CHOSEN[kind](fold(1)))
    assert len(start(tmp_path, CHOSEN[kind](fold(0))).state_loss_map) == 4
    with pytest.warns(UserWarning, match="has other"):
        assert len(start(tmp_path, CHOSEN[kind](fold(1)), resume="force").state_loss_map) == 6


def test_other_indices_in_a_validation_are_refused(tmp_path):
    start(tmp_path, [VALUES], CHOSEN["Subset"](fold(0)))
    with pytest.raises(ts.CheckpointError, match=r"stage 'valid': data\.dataset has other indices"):
        start(tmp_path, [VALUES], CHOSEN["Subset"](fold(1)))


def test_data_that_another_machine_has_rounded_otherwise_is_the_same(tmp_path):
    start(tmp_path, ts.Batches(VALUES, batch_size=4))
    assert start(tmp_path, ts.Batches(VALUES.nextafter(VALUES + 1), batch_size=4)).resumed_from


def test_a_buffer_that_the_run_fills_may_begin_with_anything(tmp_path):
    class Fill(ts.steps.Eval):
        def forward(self, module, batch):
            buffer.copy_(VALUES)

    for garbage in range(2):
        buffer, model = torch.full((40,), float(garbage)), nn.Linear(1, 1)
        train = kinds.Note() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
        stages = {"fill": Fill() | ts.Iteration(model, None, batches=1)}
        stages["train"] = train | ts.Iteration(model, ts.Batches(buffer, batch_size=4))
        report = (stages | ts.Epoch(2) | StopAt(4) | ts.Checkpoint(tmp_path)).run(verbose=False)
    assert report.resumed_from
