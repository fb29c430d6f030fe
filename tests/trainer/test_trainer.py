import copy
import dataclasses

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassRecall

import torchsteps as ts
from tests.common import assert_same, classifier, dataset, linear, quiet, weights

D, criterion = ts.descent, nn.CrossEntropyLoss()


def trainer(descent=None, kind=ts.Trainer, **settings):
    return kind(descent, "cpu", config=ts.TrainConfig(verbose=False, **settings))


def fresh(make=classifier):
    ts.seed(0)
    return make()


def hits(outputs, targets):
    return (outputs.argmax(dim=1) == targets).float().mean()


def test_three_lines_train_digits(capsys):
    images, labels = (torch.as_tensor(array) for array in load_digits(return_X_y=True))
    digits = TensorDataset(images.float(), labels)
    model = fresh(lambda: nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)))
    report = ts.Trainer().train(model, criterion, digits)
    assert hits(model.cpu()(digits.tensors[0]), labels) > 0.85
    assert list(report.state_loss_map) == list(range(1, 30))
    assert "epoch 1/1" in capsys.readouterr().out


def test_the_defaults():
    default = ts.Trainer()
    best = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
    assert (type(default.descent), default.torch_device.type, default.config.epochs) == (D.Adam, best.type, 1)
    run = default.pipeline(linear(), criterion, dataset())
    assert type(run[ts.Iteration].data) is ts.Batches and run[ts.Optimize].optimizer.defaults["fused"]
    # Nothing that nobody asked for is called in each batch.
    assert len(run["train"]._pieces()) == 3
    assert all(type(piece).between_batches is ts.Piece.between_batches for piece in run._pieces())


@pytest.mark.parametrize("descent", [D.Adam(), D.AdamW(0.01), D.SGD(0.1, momentum=0.9), D.LBFGS(max_iter=3)], ids=repr)
def test_fit_its_pipeline_and_the_plain_loop_agree_bit_for_bit(descent):
    train, valid, mine = dataset(), dataset(9, seed=2), trainer(descent, epochs=3, seed=5)
    fitted, piped, plain = fresh(), fresh(), fresh()
    report = mine.fit(fitted, criterion, train, valid, batch_size=4)
    run = mine.pipeline(piped, criterion, train, valid, batch_size=4)
    torch.rand(3)
    assert quiet(run).history == report.history

    torch.manual_seed(5)
    optimizer, losses = descent.get_optimizer(plain.parameters()), []
    for _ in range(3):
        plain.train()
        for inputs, labels in DataLoader(train, 4, shuffle=True):

            def closure(inputs=inputs, labels=labels):
                optimizer.zero_grad()
                loss = criterion(plain(inputs), labels)
                loss.backward()
                return loss

            losses.append(optimizer.step(closure).item())
        plain.eval()
        for inputs, _ in DataLoader(valid, 4):
            plain(inputs)
    assert_same(weights(fitted), weights(plain))
    assert_same(weights(piped), weights(plain))
    assert list(report.state_loss_map.values()) == losses


@pytest.mark.parametrize("descent", [D.Adam(), D.GradientFree("SPSA"), D.GradientFree("OnePlusOne")], ids=repr)
def test_a_seed_repeats_the_run(descent):
    first, second, third = (fresh() for _ in range(3))
    report = trainer(descent, seed=3).train(first, criterion, dataset(), 8)
    other = trainer(descent, seed=4).train(second, criterion, dataset(), 8)
    torch.manual_seed(9)
    again = trainer(descent, seed=report.seed).train(third, criterion, dataset(), 8)
    assert_same(weights(third), weights(first))
    assert again.state_loss_map == report.state_loss_map != other.state_loss_map


def test_a_pipeline_that_goes_on_is_not_seeded_again():
    whole, parts = fresh(), fresh()
    trainer(epochs=3, seed=1).fit(whole, criterion, dataset(), batch_size=8)
    run = trainer(epochs=1, seed=1).pipeline(parts, criterion, dataset(), batch_size=8)
    run.check(), quiet(run), quiet(run, epochs=3)
    assert_same(weights(parts), weights(whole))


@pytest.mark.parametrize("descent", [D.Adam(), D.GradientFree("SPSA")], ids=repr)
def test_trains_in_train_mode_and_validates_in_eval_mode(descent):
    model, seen = linear().eval(), []
    model.register_forward_hook(lambda module, *_: seen.append((module.training, torch.is_grad_enabled())))
    trainer(descent).fit(model, criterion, dataset(), dataset())
    assert set(seen[:-1]) == {(True, isinstance(descent, D.Adam))} and seen[-1] == (False, False)
    assert not model.training


def test_moves_the_model_and_both_halves_of_each_batch():
    model, seen = linear(), []

    class Spy(ts.Trainer):
        def step(self, model, loss_fn, batch):
            seen.append([tensor.device.type for tensor in (model.weight, loss_fn.weight, *batch)])
            return ts.NOTHING

    Spy(torch_device="meta").train(model, nn.CrossEntropyLoss(torch.ones(3)), dataset())
    assert seen == [["meta"] * 4]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(list(dataset()))


@pytest.mark.parametrize(
    "data",
    [Subset(dataset(), range(22)), dataset().tensors, list(dataset()), DataLoader(dataset(), 8, shuffle=True)],
    ids=["dataset", "tensors", "list", "loader"],
)
def test_all_kinds_of_data_give_the_same_numbers(data):
    expected, model = fresh(), fresh()
    trainer(seed=0, epochs=2).train(expected, criterion, dataset(), 8)
    trainer(seed=0, epochs=2).train(model, criterion, data, 8)
    assert_same(weights(model), weights(expected))


def test_streams_lists_of_batches_and_the_users_loader():
    loader = DataLoader(dataset(), 5)
    assert len(trainer().train(linear(), criterion, Stream(), 8).state_loss_map) == 3
    assert len(trainer().fit(linear(), criterion, list(loader)).state_loss_map) == 5
    assert trainer().pipeline(linear(), criterion, loader, batch_size=2)[ts.Iteration].data is loader


def test_validate_test_and_predict_each_have_their_own_progress():
    model, mine, (inputs, labels) = fresh(), trainer(epochs=2), dataset(9).tensors
    mine.fit(model, criterion, dataset(), batch_size=4)
    before, outputs = weights(model), copy.deepcopy(model).eval()(inputs).detach()
    expected = {"loss": criterion(outputs, labels).item(), "hits": hits(outputs, labels).item()}
    for stage, call, data in ("valid", mine.validate, dataset(9)), ("test", mine.test, DataLoader(dataset(9), 2)):
        report = call(model, criterion, data, {"hits": hits}, batch_size=4)
        assert report.last == pytest.approx({f"{stage}/{name}": value for name, value in expected.items()})
    for data in dataset(9), DataLoader(dataset(9), 2), inputs:
        torch.testing.assert_close(mine.predict(model, data, batch_size=5), outputs)
    counts = {stage: progress.total_batches_processed for stage, progress in mine.progress.items()}
    assert counts == {"train": 12, "valid": 3, "test": 5, "predict": 2}
    assert_same(weights(model), before)


@pytest.mark.parametrize(
    ("metrics", "name"),
    [
        ({"a": MulticlassAccuracy(3, average="micro")}, "a"),
        ({"a": ts.Select(1, 2) | MulticlassAccuracy(3, average="micro")}, "a"),
        (MetricCollection({"a": MulticlassAccuracy(3, average="micro"), "b": MulticlassRecall(3)}), "a"),
        (MulticlassAccuracy(3, average="micro"), "MulticlassAccuracy"),
        ([hits], "hits"),
    ],
)
def test_forms_of_metrics(metrics, name):
    model, (inputs, labels) = fresh(linear), dataset(9).tensors
    report = trainer(watch=f"valid/{name}", mode="max").fit(
        model, criterion, dataset(), dataset(9), metrics, batch_size=4
    )
    assert report.last[f"valid/{name}"] == pytest.approx(hits(model(inputs), labels).item())
    assert {"train/loss", "valid/loss", f"train/{name}"} <= set(report.last)


def test_a_subclass_can_override_step_log_and_fit():
    class Mine(ts.Trainer):
        def step(self, model, loss_fn, batch):
            return loss_fn(model(batch["x"]), batch["y"])

        def log(self, record):
            return {"twice": 2 * record["train/loss"]}

        def fit(self, *args, **kwargs):
            self.report = super().fit(*args, **kwargs)
            return self.report

    mine, data = trainer(kind=Mine, watch="twice", patience=5), dict(zip("xy", dataset().tensors, strict=True))
    report = mine.train(linear(), criterion, data)
    assert report is mine.report and report.last["twice"] == 2 * report.last["train/loss"]


def test_accumulation_clipping_schedule_and_precision_are_those_of_the_pipe():
    def scheduler(optimizer, total):
        return torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=total)

    options = {"accumulate": 2, "clip_norm": 0.5, "clip_value": 0.1, "scheduler": scheduler}
    model, by_hand, data = fresh(), fresh(), DataLoader(dataset(), 4)
    trainer(D.SGD(0.1), seed=1, precision=torch.bfloat16, **options).fit(model, criterion, data)

    class Learn(ts.steps.Train):
        def forward(self, module, batch):
            return criterion(module(batch[0]), batch[1])

    ts.seed(1)
    optimize = ts.Optimize(D.SGD(0.1).get_optimizer(by_hand.parameters()), **options)
    quiet(Learn() | ts.Autocast(torch.bfloat16) | optimize | ts.Iteration(by_hand, data))
    assert_same(weights(model), weights(by_hand))


def test_cadences():
    report = trainer(epochs=4, validate_every=2, log_every=3).fit(
        linear(), criterion, dataset(), dataset(), batch_size=4
    )
    assert report.steps["valid/loss"] == [12, 24] and report.steps["train/loss"] == [6, 12, 18, 24]
    assert report.steps["train/running_loss"] == list(range(3, 25, 3))


def test_early_stopping_can_end_on_the_best_weights():
    model, mine = fresh(linear), trainer(D.Adam(0.1), epochs=None, patience=2, restore_best=True, seed=0)
    report = mine.fit(model, criterion, dataset(), dataset(9, seed=2), batch_size=4)
    losses = report.history["valid/loss"]
    assert "valid/loss" in report.stop_reason and losses[-3] == min(losses)
    assert mine.validate(model, criterion, dataset(9, seed=2), batch_size=4).last["valid/loss"] == min(losses)
    assert (
        "train/loss"
        in trainer(D.SGD(0), epochs=9, patience=1, min_delta=1).fit(model, criterion, dataset()).stop_reason
    )


def test_settings_for_gradients_do_not_stand_in_the_way_of_a_search():
    mine = trainer(D.Adam(), clip_norm=1.0, accumulate=2)
    free = ts.Trainer(D.GradientFree("SPSA"), config=dataclasses.replace(mine.config))
    with pytest.warns(UserWarning, match="no use for accumulate and clip_norm"):
        assert len(free.train(linear(), criterion, dataset()).state_loss_map) == 1


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: ts.Trainer(D.Adam), "not the class Adam"),
        (lambda: ts.Trainer(torch.optim.SGD(linear().parameters())), "ts.descent.Adam"),
        (lambda: ts.Trainer(config={"epochs": 3}), "ts.TrainConfig"),
        (lambda: ts.Trainer(monitor=print), "ts.Monitor"),
        (lambda: ts.Trainer(torch_device="gpu"), "such as 'cpu'"),
        (lambda: ts.Trainer(torch_device="cuda:99"), "not available here"),
        (lambda: trainer().train(criterion, linear(), None), "no data"),
        (lambda: trainer().train(linear(), dataset(), criterion), "order is model, loss_fn, data"),
        (lambda: trainer().train(dataset(), criterion, dataset()), "must be an nn.Module"),
        (lambda: trainer().train(linear(), nn.CrossEntropyLoss, dataset()), r"CrossEntropyLoss\(\)"),
        (lambda: trainer().train(linear(), criterion, dataset(), 0), "batch_size"),
        (lambda: trainer().train(linear(), criterion, []), "is empty"),
        (lambda: trainer().train(linear(), criterion, torch.ones(2, 4)), "override step"),
        (lambda: trainer().train(linear(), hits, dataset()), "no gradient"),
        (lambda: trainer().fit(linear(), criterion, dataset(), metrics=[hits, hits]), "same name"),
    ],
)
def test_mistakes(attempt, words):
    with pytest.raises(ts.PipeError, match=words):
        attempt()
