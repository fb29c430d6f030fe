"""A list of samples, and a list of batches."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchsteps as ts
from tests.common import assert_same, weights


def flat():
    return nn.Sequential(nn.Flatten(), nn.Linear(8, 3))


SAMPLES = {
    "label": (lambda: nn.Linear(4, 3), nn.CrossEntropyLoss(), lambda: (torch.randn(4), torch.randint(3, ()))),
    "number": (flat, nn.CrossEntropyLoss(), lambda: (torch.randn(2, 4), int(torch.randint(3, ())))),
    "arrays": (flat, nn.MSELoss(), lambda: [torch.randn(2, 4).numpy(), torch.randn(3).numpy()]),
    "same shapes": (lambda: nn.Linear(4, 4), nn.MSELoss(), lambda: (torch.randn(4), torch.randn(4))),
    "images": (lambda: nn.Conv2d(2, 2, 1), nn.MSELoss(), lambda: (torch.randn(2, 3, 3), torch.randn(2, 3, 3))),
}


def trainer():
    return ts.Trainer(torch_device="cpu", config=ts.TrainConfig(seed=0, verbose=False))


@pytest.mark.parametrize("kind", SAMPLES)
def test_every_method_cuts_samples_into_the_batches_of_a_loader(kind):
    make, loss, sample = SAMPLES[kind]
    torch.manual_seed(0)
    samples = [sample() for _ in range(70)]

    def fresh():
        torch.manual_seed(1)
        return make()

    trainer().fit(expected := fresh(), loss, DataLoader(samples, 64, shuffle=True))
    for method, data in (trainer().train, samples), (trainer().fit, samples), (trainer().fit, tuple(samples)):
        model = fresh()
        assert len(method(model, loss, data).state_loss_map) == 2
        assert_same(weights(model), weights(expected))
    inputs, targets = next(iter(DataLoader(samples, 70)))
    torch.testing.assert_close(trainer().predict(model, samples), model(inputs).detach())
    for method in trainer().test, trainer().validate:
        assert list(method(model, loss, samples).last.values()) == pytest.approx([loss(model(inputs), targets).item()])
    sweeps = [
        ts.find_lr(trainer().pipeline(fresh(), loss, data)["train"], steps=3)
        for data in (samples, DataLoader(samples, 64, shuffle=True))
    ]
    assert sweeps[0].losses == sweeps[1].losses


def test_inputs_alone_are_samples_too():
    model, inputs = nn.Linear(4, 3), torch.randn(5, 4)
    for data in list(inputs), tuple(zip(inputs)), [inputs[:3], inputs[3:]]:
        torch.testing.assert_close(trainer().predict(model, data), model(inputs).detach())


@pytest.mark.parametrize(
    "batch",
    [
        (torch.ones(5, 4), torch.ones(5)),
        (torch.ones(4, 4), torch.ones(4, 1)),
        (torch.ones(7, 5, 4), torch.ones(5)),
        {"epoch": 1, "x": torch.ones(5, 4), "y": torch.ones(5)},
        ([torch.ones(3, 2, 2)], [{"boxes": torch.ones(1, 4)}]),
        3,
    ],
    ids=["labels", "as many as features", "time first", "with a number", "detection", "a number"],
)
def test_batches_stay_batches(batch):
    batches = [batch] * 3
    assert trainer().pipeline(nn.Linear(4, 3), nn.MSELoss(), batches)[ts.Iteration].data is batches
