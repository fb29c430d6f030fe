"""What a Trainer takes from its loss function."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import assert_same, weights

pytestmark = pytest.mark.filterwarnings("error")


def hits(outputs, targets):
    return (outputs.argmax(1) == targets).double().mean()


def fit(loss, targets, size, **options):
    """One update from all 16 samples."""
    ts.seed(0)
    model, inputs = nn.Conv1d(4, 3, 1), torch.randn(16, 4, 5 if targets.ndim > 1 else 1)
    model = model if targets.ndim > 1 else nn.Sequential(model, nn.Flatten())
    data = ts.Batches(inputs, targets, batch_size=size)
    trainer = ts.Trainer(ts.descent.SGD(lr=0.5), config=ts.TrainConfig(accumulate=-(-16 // size), verbose=False))
    return trainer.fit(model, loss, data, data, {"hits": hits}, **options).last, weights(model)


def labels(*shape, ignored=None):
    targets = torch.randint(3, shape, generator=torch.Generator().manual_seed(1))
    if ignored is not None:
        targets[:3] = targets[targets == 1] = ignored  # all of the first batch, and some more
    return targets


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 1.5, 20.0])), labels(16)),
        (nn.CrossEntropyLoss(), labels(16, ignored=-100)),
        (nn.CrossEntropyLoss(ignore_index=255, label_smoothing=0.1), labels(16, 5, ignored=255)),
        (nn.NLLLoss(torch.tensor([0.1, 1.0, 7.0]), ignore_index=0), labels(16, 5, ignored=0)),
    ],
)
def test_small_batches_equal_one_large_one_in_loss_update_and_metrics(loss, targets):
    torch.testing.assert_close(fit(loss, targets, 3), fit(loss, targets, 16), rtol=1e-5, atol=1e-6)


def test_any_other_loss_takes_a_weight():
    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)

    targets = labels(16, ignored=-100)
    (_, parts), (_, whole) = (fit(loss, targets, n, weight=lambda batch: (batch[1] >= 0).sum()) for n in (3, 16))
    torch.testing.assert_close(parts, whole)


class Head(nn.Linear):
    def forward(self, embeddings, labels):
        return nn.functional.cross_entropy(super().forward(embeddings), labels)


def build():
    ts.seed(0)
    return nn.Linear(4, 8), Head(8, 3), [(torch.randn(6, 4), labels(6))] * 3


def test_the_parameters_of_the_loss_are_trained_as_in_the_plain_loop():
    model, loss, data = build()
    optimizer = ts.descent.Adam().get_optimizer([*model.parameters(), *loss.parameters()])
    for inputs, targets in data:
        loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    ours = build()
    ts.Trainer(config=ts.TrainConfig(verbose=False)).fit(*ours)

    assert_same(weights(*ours[:2]), weights(model, loss))


def test_a_loss_in_eval_mode_is_left_as_it_is_and_named_unless_it_is_frozen():
    (model, loss, data), trainer = build(), ts.Trainer(config=ts.TrainConfig(verbose=False))
    before = weights(loss)
    with pytest.warns(UserWarning, match="Head has trainable parameters in eval mode, such as weight"):
        trainer.fit(model, loss.eval(), data)
    trainer.fit(model, loss.requires_grad_(False), data)
    assert_same(weights(loss), before)


def fit_in(folder, epochs):
    model, loss, data = build()
    report = ts.Trainer(config=ts.TrainConfig(epochs=epochs, folder=folder, verbose=False)).fit(model, loss, data)
    return report, loss


def test_a_run_of_the_first_release_goes_on_and_now_trains_its_loss(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "checkpoint/fixtures/format-1-untrained-loss.tar.xz", tmp_path)
    before = ts.Report.load(tmp_path).history["train/loss"]
    with pytest.warns(UserWarning, match="has not trained its loss function's parameters"):
        fit_in(tmp_path, 2)
    report, loss = fit_in(tmp_path, 3)

    assert report.resumed_from.endswith("step-6") and report.history["train/loss"][:1] == before
    assert not torch.equal(loss.weight, build()[1].weight)


def test_a_step_of_ones_own_needs_no_loss_function():
    class Own(ts.Trainer):
        def step(self, model, loss_fn, batch):
            return model(batch[0]).square().mean()

    model, _, data = build()
    assert len(Own(config=ts.TrainConfig(verbose=False)).fit(model, None, data).state_loss_map) == 3
    with pytest.raises(ts.PipeError, match="loss_fn must be a function"):
        ts.Trainer().fit(model, None, data)


def test_a_step_of_ones_own_is_counted_by_its_loss_too():
    class Own(ts.Trainer):
        def step(self, model, loss_fn, batch):
            return loss_fn(model(batch["x"]), batch["y"])

    ts.seed(0)
    model, loss = nn.Linear(4, 3), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 30.0]))
    inputs, targets = torch.randn(16, 4), labels(16)
    expected = model.weight - torch.autograd.grad(loss(model(inputs), targets), model.weight)[0]
    data = [{"x": x, "y": y} for x, y in zip(inputs.split(3), targets.split(3), strict=True)]
    Own(ts.descent.SGD(lr=1), config=ts.TrainConfig(accumulate=6, verbose=False)).fit(model, loss, data)
    torch.testing.assert_close(model.weight, expected)
