"""The weights that EarlyStop and Checkpoint keep are those that gave the value."""

import random
import signal

import pytest
import torch
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from tests.common import Kit, StopAt, assert_same, dataset, eval_step, linear, over, quiet, train_step, weights


def number(value=1.0):
    """A module whose one weight is easy to follow by hand."""
    module = nn.Linear(1, 1, bias=False)
    nn.init.constant_(module.weight, value)
    return module


def size(module, batch):
    return module.weight.abs().sum()


def descend(module, batches=1, **options):
    """Each update moves the weight by 0.375 towards zero: 1, 0.625, 0.25, -0.125, 0.25, -0.125, ..."""
    optimize = ts.Optimize(torch.optim.SGD(module.parameters(), 0.375), **options)
    return train_step(size) | optimize | ts.Iteration(module, [0] * batches)


def measure(module):
    return eval_step(size) | ts.Iteration(module, [0])


def scores(*values):
    return over([float(value) for value in values], batches=1)


def swapped(module):
    """A validation under other weights, as with an average that is kept outside the model."""

    class Swap(ts.Driver):
        def forward(self):
            module.weight.data /= 2
            result = self.body()
            module.weight.data *= 2
            return result

    return measure(module) | Swap()


def logging(module):
    class Logs(ts.steps.Train):
        def forward(self, module, batch):
            self.context.log("size", size(module, batch))
            return size(module, batch)

    return Logs() | ts.Optimize(torch.optim.SGD(module.parameters(), 0.375)) | ts.Iteration(module, [0] * 2)


STAGES = {
    "full batch": (lambda m: {"t": descend(m)}, "t/loss", -0.125),
    "one window": (lambda m: {"t": descend(m, 3, accumulate=3)}, "t/loss", -0.125),
    "each batch": (lambda m: {"t": descend(m, 3) | {"x": ts.Mean(every=1)}}, "t/x", -0.125),
    "logged": (lambda m: {"t": logging(m)}, "t/size", -0.125),
    "validation first": (lambda m: {"v": measure(m), "t": descend(m)}, "v/loss", -0.125),
    "validation last": (lambda m: {"t": descend(m), "v": measure(m)}, "v/loss", -0.125),
    "two trainings": (lambda m: {"t": descend(m), "u": descend(number())}, "t/loss", -0.125),
    "an op's own look": (lambda m: {"t": descend(m) | {"x": lambda _: size(m, 0).item()}}, "t/x", -0.125),
    "several updates": (lambda m: {"t": descend(m, 2)}, "t/loss", 0.25),
}


@pytest.mark.parametrize("case", STAGES)
def test_they_gave_the_value_wherever_the_run_is_stopped(case, tmp_path):
    build, name, expected = STAGES[case]
    exported = []

    def start(*stops):
        model = number()

        def export(path, is_best):
            exported.extend([model.weight.item()] * is_best)

        saver = ts.Checkpoint(tmp_path, best=name, on_save=export)
        run = build(model) | ts.Epoch(5) | ts.EarlyStop(name, 99, restore=True) | saver
        return quiet(run | StopAt(*stops)), model

    draw = random.Random(case)
    while (result := start(draw.randint(2, 5)))[0].stop_reason:
        pass
    assert result[1].weight.item() == exported[-1] == expected
    assert ts.load(tmp_path, number(), best=True).weight.item() == expected


def test_weights_that_are_swapped_in_for_a_validation_are_the_ones(tmp_path):
    model = number()
    run = {"t": descend(model), "v": swapped(model)} | ts.Epoch(4) | ts.EarlyStop("v/loss", 9, restore=True)
    quiet(run | ts.Checkpoint(tmp_path, best="v/loss"))
    assert model.weight.item() == ts.load(tmp_path, number(), best=True).weight.item() == -0.0625


def test_a_lazy_layer_is_kept_although_it_had_no_weights_before_the_first_batch():
    model, seen = nn.LazyLinear(1), []
    step = train_step(lambda module, batch: module(torch.ones(1)).sum())
    stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 1.0, maximize=True)) | ts.Iteration(model, [0])
    quiet(stage | ts.Epoch(3) | (lambda _: seen.append(weights(model))) | ts.EarlyStop("loss", 9, restore=True))
    assert_same(weights(model), seen[0])


def test_a_value_that_an_op_adds_after_epoch_goes_with_the_weights_then():
    model = number()
    run = descend(model) | ts.Epoch(5) | (lambda _: {"x": size(model, 0)}) | ts.EarlyStop("x", 9, restore=True)
    quiet(run)
    assert model.weight.item() == -0.125


def test_the_best_checkpoint_still_resumes_from_the_last_weights(tmp_path):
    for epochs, last, best in (2, 0.25, 0.625), (3, -0.125, 0.25):
        quiet(descend(model := number()) | ts.Epoch(epochs) | ts.Checkpoint(tmp_path, best="loss"))
        assert model.weight.item() == ts.load(tmp_path, number()).weight.item() == last
        assert ts.load(tmp_path, number(), best=True).weight.item() == best


def test_the_best_outlasts_an_update_that_ruins_the_weights(tmp_path):
    model = number()
    model.weight.register_hook(lambda gradient: gradient * (torch.inf if model.weight < 0.5 else 1))
    quiet(descend(model) | ts.Epoch(3) | ts.Checkpoint(tmp_path, best="loss"))
    assert model.weight.isinf() and ts.load(tmp_path, number(), best=True).weight.item() == 0.25


def test_the_best_of_a_validated_average_is_the_average(tmp_path):
    model = number()
    ema = ts.EMA(model, decay=0.5)  # 0.625, 0.4375, 0.15625, 0.203125
    run = {"t": descend(model) | ema, "v": measure(ema.module)} | ts.Epoch(4) | ts.EarlyStop("v/loss", 9, restore=True)
    quiet(run | ts.Checkpoint(tmp_path, best="v/loss"))
    assert ema.module.weight.item() == ts.load(tmp_path, number(), best=True).weight.item() == 0.15625
    assert model.weight.item() == ts.load(tmp_path, number(), best=True, stage="t").weight.item() == -0.125


def test_every_trained_tensor_is_put_back_and_more_epochs_go_on_from_the_last(tmp_path):
    class Step(ts.steps.Train):
        def __init__(self, loose):
            super().__init__(number())
            self.own, self.use = nn.Parameter(torch.ones(())), lambda: loose
            self.register_buffer("seen", torch.zeros(0))

        def forward(self, module, batch):
            self.seen = torch.cat([self.seen, torch.ones(1)])
            first, second, bare = module
            return (first.weight + second.weight + bare + self.criterion.weight + self.own + self.use()).sum()

    def start(epochs):
        first, second, bare, loose = number(), number(), *(torch.ones((), requires_grad=True) for _ in range(2))
        step = Step(loose)
        tensors = [first.weight, second.weight, bare, loose, *step.parameters()]
        train = step | ts.Optimize(torch.optim.SGD(tensors, 1.0)) | ts.Iteration((first, second, bare), [0])
        run = {"t": train, "v": scores(2, 1, 3, 3, 0)} | ts.Epoch(epochs) | ts.EarlyStop("v/loss", 9, restore=True)
        quiet(run | ts.Checkpoint(tmp_path))
        return [tensor.item() for tensor in tensors], len(step.seen)

    assert start(3) == start(4) == ([-1.0] * 6, 2)
    assert start(5) == ([-4.0] * 6, 5)


@pytest.mark.parametrize("stops", [(), (6,), (12,)])
@pytest.mark.parametrize("frozen", [True, False])
def test_weights_that_are_unfrozen_after_the_best_go_back(frozen, stops, tmp_path):
    def start(*stops):
        model = nn.Sequential(number().requires_grad_(False), number())
        step = train_step(lambda module, batch: module[0].weight.sum() + module[1].weight.sum())
        train = step | ts.Optimize(torch.optim.SGD(model.parameters(), 1.0)) | ts.Iteration(model, [0])

        def thaw(record):
            model[0].requires_grad_(record.epoch >= 2)

        run = {"t": train, "v": scores(1, 2, 3, 4, 5)} | ts.Epoch(5) | thaw | ts.EarlyStop("v/loss", 9, restore=True)
        quiet(run | ts.Checkpoint(tmp_path, frozen=frozen) | StopAt(*stops))
        return [layer.weight.item() for layer in model]

    if stops:
        start(*stops)
    assert start() == [1.0, 0.0]


def fit(model, train=None, valid=None, **settings):
    config = ts.TrainConfig(epochs=8, seed=0, patience=9, restore_best=True, verbose=False, **settings)
    trainer = ts.Trainer(ts.descent.SGD(1.0), "cpu", config=config)
    metrics = {"hits": MulticlassAccuracy(3, average="micro")}
    data = train or dataset(), valid or dataset(40, seed=2)
    return trainer, lambda: trainer.fit(model, nn.CrossEntropyLoss(), *data, metrics)


def test_a_trainer_keeps_the_highest_accuracy(tmp_path):
    model, inputs = Kit(linear).model, dataset(40).tensors[0]
    data, labels = (inputs, inputs[:, :3].argmax(1)), inputs[:, :3].argmax(1)
    values = fit(model, data, data, watch="valid/hits", folder=tmp_path)[1]().history["valid/hits"]
    for kept in model, ts.load(tmp_path, linear(), best=True):
        assert (kept(inputs).argmax(1) == labels).float().mean().item() == max(values) > min(values)


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("is_saved", [False, True])
def test_ctrl_c_in_fit_loses_neither_them_nor_the_report(presses, is_saved, tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    whole, seen = Kit(linear).model, []
    expected = fit(whole, callbacks=[lambda record: seen.append(weights(whole))])[1]().history["valid/loss"]

    def press(record):
        for _ in range(presses if record.epoch == 5 else 0):
            signal.raise_signal(signal.SIGINT)

    model = Kit(linear).model
    trainer, call = fit(model, callbacks=[press], folder=tmp_path if is_saved else None)
    with pytest.raises(KeyboardInterrupt):
        call()
    values = trainer.report.history["valid/loss"]
    assert values == expected[: 7 - presses] and trainer.progress["train"].total_batches_processed == 6
    assert values[-1] > min(values)
    assert_same(weights(model), seen[values.index(min(values))])
    if is_saved:
        assert fit(model, folder=tmp_path)[1]().history["valid/loss"] == expected
        assert_same(weights(model), weights(whole))
