"""timm's optimizers and schedulers. Its models need torchvision, which the tests do not install."""

import functools
import importlib
import importlib.util
import itertools
import sys

import pytest
import torch

import torchsteps as ts
from tests import resuming
from tests.ecosystem.harness import Classify, Validate, check, evaluate, train


@pytest.fixture(scope="module", autouse=True)
def _timm_without_its_models():
    """Open two packages without running their ``__init__``, which imports the models. The modules are the real ones."""
    for name in ("timm", "timm.optim"):
        spec = importlib.util.find_spec(name)
        assert spec, "timm is missing. scripts/test installs it."
        sys.modules[name] = importlib.util.module_from_spec(spec)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        del sys.modules[name]


def timm(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"timm.{module}"), name)


def parts():
    model = resuming.network()
    return model, resuming.loader(10), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


OPTIMIZERS = {
    "AdamP": lambda weights: timm("optim.adamp.AdamP")(weights, lr=0.01, weight_decay=0.01),
    "Adan": lambda weights: timm("optim.adan.Adan")(weights, lr=0.01),
    "Kron": lambda weights: timm("optim.kron.Kron")(weights, lr=0.01),
    "Lamb": lambda weights: timm("optim.lamb.Lamb")(weights, lr=0.01),
    "Lion": lambda weights: timm("optim.lion.Lion")(weights, lr=0.01),
    "Lookahead": lambda weights: timm("optim.lookahead.Lookahead")(torch.optim.Adam(weights, lr=0.01), k=2),
    "MADGRAD": lambda weights: timm("optim.madgrad.MADGRAD")(weights, lr=0.01),
    "Muon": lambda weights: timm("optim.muon.Muon")(weights, lr=0.01),
    "RMSpropTF": lambda weights: timm("optim.rmsprop_tf.RMSpropTF")(weights, lr=0.01, momentum=0.9),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer(tmp_path, name):
    def script():
        model, data = resuming.network(), resuming.loader(10)
        optimizer = OPTIMIZERS[name](model.parameters())

        def plain():
            for _ in range(3):
                yield {"loss": train(model, data, optimizer)}

        return Classify() | ts.Optimize(optimizer) | ts.Iteration(model, data) | ts.Epoch(3), model, plain

    with torch.compiler.set_stance("force_eager"):  # Kron compiles its parts.
        check(script, tmp_path)


@pytest.mark.parametrize(
    "options",
    [{"sched": "cosine", "warmup_epochs": 2}, {"sched": "step", "decay_epochs": 2, "noise": 0.25}],
    ids=lambda options: options["sched"],
)
def test_a_scheduler_by_epochs(tmp_path, options):
    def script():
        model, data, optimizer = parts()
        scheduler, epochs = timm("scheduler.create_scheduler_v2")(optimizer, num_epochs=4, **options)

        def plain():
            for epoch in range(epochs):
                yield {"loss": train(model, data, optimizer)}
                scheduler.step(epoch + 1)

        stage = Classify() | ts.Optimize(optimizer) | ts.Iteration(model, data)
        return stage | ts.Epoch(epochs) | ts.Schedule(scheduler), model, plain

    check(script, tmp_path)


@pytest.mark.parametrize("given_as", ["instance", "partial"])
def test_a_scheduler_by_updates(tmp_path, given_as):
    def script():
        model, data, optimizer = parts()
        cosine = functools.partial(timm("scheduler.CosineLRScheduler"), warmup_t=2, t_in_epochs=False)
        built = cosine(optimizer, t_initial=9) if given_as == "instance" else None

        def plain():
            scheduler, updates = built or cosine(optimizer, t_initial=3 * len(data)), itertools.count(1)
            for epoch in range(3):
                yield {"loss": train(model, data, optimizer, after_update=lambda: scheduler.step_update(next(updates)))}
                scheduler.step(epoch + 1)

        optimize = ts.Optimize(optimizer, scheduler=built or cosine)
        return Classify() | optimize | ts.Iteration(model, data) | ts.Epoch(3), model, plain

    check(script, tmp_path)


def test_the_plateau_scheduler(tmp_path):
    """Its ``state_dict`` leaves out the count of bad epochs, and the stops come while that is above 0."""
    rates = []

    def script():
        model, data, optimizer = parts()
        held_out = ts.Batches(*resuming.tensors(6, seed=1), batch_size=4)
        scheduler = timm("scheduler.PlateauLRScheduler")(
            optimizer, decay_rate=0.5, patience_t=2, threshold=0.9, warmup_t=1, warmup_lr_init=0.01, mode="min"
        )

        def plain():
            for epoch in range(7):
                record = {"train/loss": train(model, data, optimizer), "valid/loss": evaluate(model, held_out)}
                rates.append(optimizer.param_groups[0]["lr"])
                scheduler.step(epoch + 1, record["valid/loss"])
                yield record

        stages = {
            "train": Classify() | ts.Optimize(optimizer) | ts.Iteration(model, data),
            "valid": Validate() | ts.Iteration(model, held_out),
        }
        return stages | ts.Epoch(7) | ts.Schedule(scheduler, "valid/loss"), model, plain

    check(script, tmp_path, stops=[5] * 6)
    assert rates == pytest.approx([0.01, 0.1, 0.1, 0.1, 0.1, 0.05, 0.05])
