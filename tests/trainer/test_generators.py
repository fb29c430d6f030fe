"""What a Trainer does with the global generators."""

import copy
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchsteps as ts
from tests.common import assert_same, classifier, dataset, quiet, weights

criterion = nn.CrossEntropyLoss()


def trainer(**settings):
    return ts.Trainer(ts.descent.SGD(0.1, fused=False), "cpu", config=ts.TrainConfig(verbose=False, **settings))


def seed_by_hand(n):
    random.seed(n), np.random.seed(n), torch.manual_seed(n)


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


class Noisy(Dataset):
    """Draws from each of the three generators."""

    def __init__(self):
        self.clean = dataset(8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        inputs, label = self.clean[index]
        return inputs + sum(draws()), label


def plain_epoch(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, labels in DataLoader(Noisy(), 4, shuffle=True):
        optimizer.zero_grad()
        criterion(model(inputs), labels).backward()
        optimizer.step()


def fail(*args):
    raise OSError(draws())


CALLS = {
    "fit": lambda mine, model: mine.fit(model, criterion, Noisy(), Noisy()),
    "train": lambda mine, model: mine.train(model, criterion, Noisy(), 4),
    "validate": lambda mine, model: mine.validate(model, criterion, dataset()),
    "test": lambda mine, model: mine.test(model, criterion, DataLoader(dataset(), 4)),
    "predict": lambda mine, model: mine.predict(model, list(dataset())),
}


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("method", CALLS)
def test_the_script_draws_what_it_would_have_drawn(method, seed):
    model = classifier()
    seed_by_hand(1)
    expected = [draws(), draws()]
    seed_by_hand(1)
    CALLS[method](trainer(seed=seed), model)
    assert draws() == expected[0]
    model.register_forward_hook(fail)
    with pytest.raises(OSError):
        CALLS[method](trainer(seed=seed), model)
    assert draws() == expected[1]


def test_a_seeded_pipeline_and_a_resume_leave_them_too(tmp_path):
    model, again = classifier(), classifier()
    seed_by_hand(1)
    expected = draws()
    seed_by_hand(1)
    quiet(trainer(seed=7, folder=tmp_path).pipeline(model, criterion, Noisy()))
    assert trainer(seed=7, folder=tmp_path, epochs=2).fit(again, criterion, Noisy()).resumed_from
    assert draws() == expected


@pytest.mark.parametrize("seed", [3, 2**40])
def test_under_the_scripts_seed_two_fits_are_two_epochs_of_the_plain_loop(seed):
    def start():
        seed_by_hand(3), torch.manual_seed(seed)
        return classifier()

    plain = start()
    plain_epoch(plain), plain_epoch(plain)
    model = start()
    first = copy.deepcopy(model.state_dict())
    for _ in range(2):
        trainer().train(model, criterion, Noisy(), 4), trainer().train(model, criterion, Noisy(), 4)
        assert_same(weights(model), weights(plain))
        model.load_state_dict(first)  # The same start gives the same run.


def test_a_model_that_draws_gives_other_predictions_in_each_call_as_in_the_plain_loop():
    class Sampler(nn.Module):
        def forward(self, inputs):
            return inputs + torch.rand_like(inputs)

    inputs = torch.zeros(6, 2)
    torch.manual_seed(0)
    expected = [torch.cat([Sampler()(batch) for batch in DataLoader(inputs, 64)]) for _ in range(2)]
    torch.manual_seed(0)
    assert_same([trainer().predict(Sampler(), inputs) for _ in range(2)], expected)


def test_a_seed_in_the_config_is_another_experiment_than_the_scripts(tmp_path):
    torch.manual_seed(5)
    assert trainer(folder=tmp_path).fit(classifier(), criterion, dataset()).seed is None
    with pytest.raises(ts.CheckpointError, match="seed was None, and is now 5"):
        trainer(folder=tmp_path, seed=5).fit(classifier(), criterion, dataset())


UNSEEDED = """
import copy, torch, torchsteps as ts
base, data = torch.nn.Linear(1, 1), (torch.randn(64, 1), torch.randn(64, 1))
def fit(seed=None):
    trainer = ts.Trainer(config=ts.TrainConfig(seed=seed, verbose=False))
    return trainer.train(copy.deepcopy(base), torch.nn.MSELoss(), data, 8)
before = torch.get_rng_state()
first, second = fit(), fit()
assert fit(first.seed).state_loss_map == first.state_loss_map != second.state_loss_map
assert torch.equal(torch.get_rng_state(), before)
"""


@pytest.mark.slow
def test_with_no_seed_at_all_each_fit_draws_one_that_repeats_it():
    subprocess.run([sys.executable, "-c", UNSEEDED], check=True)
