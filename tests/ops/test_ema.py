import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import torchsteps as ts
from tests import resuming
from tests.common import Check, Kit, Learn, assert_same, linear, loader, quiet, train_step, weights
from torchsteps.storage.opening import require


def plain(epochs=2, **options):
    """The average that the plain loop gives, and its weights after each update."""
    kit, seen = Kit(), []
    average = AveragedModel(kit.model, multi_avg_fn=get_ema_multi_avg_fn(0.8), **options)
    for _ in range(epochs):
        for batch in kit.data:
            kit.loss(batch).backward()
            kit.optimizer.step()
            kit.optimizer.zero_grad()
            average.update_parameters(kit.model)
            seen.append(weights(average.module))
    return seen


PLACES = {
    "before Optimize": lambda kit, ema: (
        Learn(kit.criterion) | ema | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data) | ts.Epoch(2)
    ),
    "after Optimize": lambda kit, ema: (
        Learn(kit.criterion) | ts.Optimize(kit.optimizer) | ema | ts.Iteration(kit.model, kit.data) | ts.Epoch(2)
    ),
    "after Iteration": lambda kit, ema: kit.train() | ema | ts.Epoch(2),
    "after Epoch": lambda kit, ema: kit.train() | ts.Epoch(2) | ema,
    "twice": lambda kit, ema: kit.train() | ema | ts.Epoch(2) | ema,
}


@pytest.mark.parametrize("place", PLACES)
def test_has_the_numbers_of_swa_utils_wherever_it_stands(place):
    expected, kit = plain()[-1], Kit()
    ema = ts.EMA(kit.model, 0.8)
    report = quiet(PLACES[place](kit, ema))
    assert_same(weights(ema.module), expected)
    assert ema.updates == 12 and list(report.history) == ["loss"]


def test_averages_buffers_if_asked():
    expected, kit = plain(use_buffers=True)[-1], Kit()
    ema = ts.EMA(kit.model, 0.8, buffers=True)
    quiet(kit.train() | ema | ts.Epoch(2))
    assert_same(*([t for t in tensors if t.is_floating_point()] for tensors in (weights(ema.module), expected)))
    assert ema.module[1].num_batches_tracked == 12


def test_counts_updates_and_not_batches():
    kit = Kit()
    ema, third = ts.EMA(kit.model), ts.EMA(kit.model, every=3)
    quiet(kit.train(accumulate=4) | ema | third | ts.Epoch(3))
    assert (ema.updates, third.updates) == (6, 2)
    kit.optimizer.step()
    assert ema.updates == 6


def test_a_list_of_optimizers_is_one_update():
    model = linear()
    optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
    ema = ts.EMA(model, decay=0.0)
    quiet(Learn(nn.CrossEntropyLoss()) | ts.Optimize(optimizers) | ts.Iteration(model, loader()) | ema)
    assert ema.updates == 6
    assert_same(weights(ema.module), weights(model))


def test_an_optimizer_that_calls_its_parents_step_is_one_update():
    class Mine(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.SGD(linear().parameters())  # torch wraps a class's step when it makes the first instance.
    kit = Kit(make_optimizer=Mine)
    ema = ts.EMA(kit.model)
    quiet(kit.train() | ema)
    assert ema.updates == 6


def test_an_optimizer_that_one_piece_holds_and_another_wraps_is_one_update():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self, closure=None):
            return self.inner.step(closure)

    kit, holder = Kit(), ts.TimeLimit(hours=1)
    holder.optimizer = kit.optimizer
    ema = ts.EMA(kit.model)
    stage = Learn(kit.criterion) | ts.Optimize(Wrapper(kit.optimizer)) | ts.Iteration(kit.model, kit.data)
    quiet(stage | ema | ts.Epoch(1) | holder)
    assert ema.updates == 6


def test_follows_the_generator_and_not_the_critic():
    forger, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    step = train_step(lambda module, batch: critic(forger(batch[0])).mean())
    ema = ts.EMA(forger)
    turns = {
        "d": step | ts.Optimize(torch.optim.SGD(critic.parameters())),
        "g": ts.Every(5, step | ts.Optimize(torch.optim.SGD(forger.parameters())) | ema),
    }
    quiet(turns | ts.Iteration((forger, critic), loader(), batches=20))
    assert ema.updates == 4


def test_follows_a_search():
    model = linear()
    ema = ts.EMA(model, decay=0.0)
    quiet(Check(nn.CrossEntropyLoss()) | ts.Search(ts.SPSA(model.parameters())) | ts.Iteration(model, loader()) | ema)
    assert ema.updates == 6
    assert_same(weights(ema.module), weights(model))


@pytest.mark.parametrize("whole", [False, True])
def test_a_nested_validation_sees_the_latest_average(whole):
    expected, seen, kit = plain(), [], Kit()
    ema = ts.EMA(kit.model, 0.8)

    class Look(ts.steps.Eval):
        def forward(self, module, batch):
            seen.append(weights(module.module if whole else module))
            assert_same(module(batch), copy.deepcopy(ema.module).eval()(batch))

    valid = Look() | ts.Iteration(ema if whole else ema.module, [torch.ones(2, 4)])
    quiet(kit.train() | {"valid": ts.Every(2, valid)} | ts.Epoch(2) | ema)
    assert_same(seen, expected[1::2])


def test_as_a_validations_module_it_needs_no_other_place():
    kit = Kit()
    ema = ts.EMA(kit.model)
    valid = Check(kit.criterion) | ts.Iteration(ema, kit.held_out)
    report = quiet({"train": kit.train(), "valid": valid} | ts.Epoch(2))
    assert ema.updates == 12
    assert quiet(valid).last["loss"] == report.last["valid/loss"]


def experiment(whole):
    kit = Kit()
    ema = ts.EMA(kit.model, 0.8)
    valid = Check(kit.criterion) | ts.Iteration(ema if whole else ema.module, kit.held_out)
    return {"train": kit.train() | ema, "valid": valid} | ts.Epoch(2), (kit.model, ema.module)


@pytest.mark.parametrize("whole", [False, True])
def test_resumes_exactly_and_is_stored_once(whole, tmp_path):
    resuming.assert_exact_at_every_stop(lambda: experiment(whole), tmp_path, step=5)
    run, (model, average) = experiment(whole)
    quiet(run | ts.Checkpoint(tmp_path / "run"))
    assert len(require(tmp_path / "run").manifest.modules) == 2
    assert_same(weights(ts.load(tmp_path / "run", resuming.network())), weights(model))
    if not whole:
        assert_same(weights(ts.load(tmp_path / "run", resuming.network(), stage="valid")), weights(average))


def test_a_copy_of_the_pipe_follows_its_own_model():
    run, (_, average) = experiment(False)
    before, twin = weights(average), copy.deepcopy(run)
    quiet(twin)
    assert twin[ts.EMA].updates == 12 and run[ts.EMA].updates == 0
    assert_same(weights(average), before)


def test_follows_the_model_to_its_device_and_takes_its_validation_along():
    model, devices = linear(), []
    ema = ts.EMA(model)
    optimize = ts.Optimize(torch.optim.SGD(model.to("meta").parameters()))

    class Look(ts.steps.Eval):
        def forward(self, module, batch):
            devices.append((module.weight.device.type, batch.device.type))

    train = train_step(lambda module, batch: ts.NOTHING) | optimize | ts.Iteration(model, None, batches=1)
    quiet({"train": train, "valid": Look() | ts.Iteration(ema.module, [torch.ones(1, 4)])} | ts.Epoch(1) | ema)
    assert devices == [("meta", "meta")]


def test_mistakes():
    kit = Kit()
    with pytest.raises(ts.PipeError, match="no torch optimizer of this pipe trains"):
        quiet(kit.train() | ts.EMA(linear()))
    with pytest.raises(ts.PipeError, match=r"EMA\(..., every=n\)"):
        quiet(kit.train() | ts.Every(2, ts.EMA(kit.model)))
    with pytest.raises(ts.PipeError, match="between 0 and 1"):
        ts.EMA(kit.model, 99)
    with pytest.raises(ts.PipeError, match="module to follow first"):
        ts.EMA(0.99)
    with pytest.raises(ts.PipeError, match="lazy"):
        ts.EMA(nn.LazyLinear(2))
