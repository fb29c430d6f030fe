"""The parts of a user's data are found by what they are."""

import collections
import functools
import os

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset

import torchsteps as ts
from tests.forking import on_ranks
from tests.state.trials import Fit, pairs, run_of
from torchsteps.data import components


class Told:
    def __init__(self):
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


class Samples:
    """Map-style, with no base class."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.ones(4), torch.ones(2)


class Based(Samples, Dataset):
    pass


class Compose:
    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, sample):
        return sample


HOLDERS = {
    "an attribute": lambda told: Based(augment=told),
    "a dataset with no base class": lambda told: Samples(augment=told),
    "a dict of datasets": lambda told: Based(tasks={"a": Based(), "b": Based(augment=told)}),
    "many datasets": lambda told: ConcatDataset([Based() for _ in range(110)] + [Based(augment=told)]),
    "after a partial": lambda told: Based(augment=Compose(functools.partial(torch.mul, other=2), told)),
    "after a built-in": lambda told: Based(augment=Compose(torch.as_tensor, Compose(told))),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_is_told_the_epoch(holder):
    told = Told()
    run_of(Fit(), data=DataLoader(HOLDERS[holder](told), 500))[0].run(verbose=False)
    assert told.epochs == [0, 1, 2]


def test_a_model_that_the_dataset_holds_is_not():
    class Model(nn.Linear):
        epoch = 50

        def set_epoch(self, epoch):
            self.epoch = epoch

    model = Model(4, 2)
    run_of(Fit(), model, DataLoader(Based(miner=model), 2))[0].run(verbose=False)
    assert model.epoch == 50


def test_samples_are_no_parts():
    dataset = Based(graphs=[Compose() for _ in range(500)], index=collections.OrderedDict(a=1))
    assert [name for name, _ in components.parts_of(dataset)] == ["data"]


class Prefetcher:
    def __init__(self, loader, device):
        self.loader, self.device = loader, device

    def __iter__(self):
        return iter(self.loader)


def device_after_a_run():
    data = Prefetcher(ts.Batches(*pairs(8), batch_size=2), int(os.environ["RANK"]))
    run_of(Fit(), data=data)[0].run(verbose=False)
    return data.device


@pytest.mark.slow
def test_a_wrapper_keeps_the_numbers_of_its_rank():
    assert on_ranks(2, device_after_a_run) == [0, 1]
