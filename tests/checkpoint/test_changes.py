"""Which changes to a script a resume takes, and which it refuses."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import torchsteps as ts
from tests.resuming import Learn, StopAt, loader, network, outcome, simple, unbroken


def saved(folder, stop=8):
    (simple()[0] | StopAt(stop) | ts.Checkpoint(folder)).run(verbose=False)


def test_stateless_ops_and_torch_compile_may_come_and_go(tmp_path):
    saved(tmp_path)
    run, model = simple()
    compiled = torch.compile(model, backend="eager")
    changed = run[0] | run[1] | ts.Iteration(compiled, loader()) | (lambda output: None) | ts.Epoch(2) | ts.Log()
    assert outcome((changed | ts.Checkpoint(tmp_path)).run(verbose=False), model) == unbroken(simple)[0]
    assert torch.equal(ts.load(tmp_path, network())[0].weight, model[0].weight)


class Fading(nn.Module):
    """It keeps no tensor for its backward pass, so a wrapper does not run it again."""

    def __init__(self):
        super().__init__()
        self.offset = 1.0

    def forward(self, inputs):
        self.offset *= 0.9
        return inputs + self.offset


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_activation_checkpointing_may_come_and_go(is_wrapped_first, tmp_path):
    def build(is_wrapped):
        run, model = simple()
        model[2] = Fading()
        if is_wrapped:
            model[0], model[2] = checkpoint_wrapper(model[0]), checkpoint_wrapper(model[2])
        return run, model

    (build(is_wrapped_first)[0] | StopAt(8) | ts.Checkpoint(tmp_path)).run(verbose=False)
    run, model = build(not is_wrapped_first)
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = outcome((run | ts.Checkpoint(tmp_path)).run(verbose=False), model)
    assert found == unbroken(lambda: build(False))[0]


def test_more_epochs_extend_a_run_and_a_finished_one_says_so(tmp_path):
    saved(tmp_path, stop=None)
    run, model = simple(epochs=4)
    report = (run | ts.Checkpoint(tmp_path)).run(verbose=False)
    expected = unbroken(lambda: simple(epochs=4))[0]
    assert outcome(report, model) == expected
    assert report.resumed_from == str(tmp_path / "checkpoint-000002-step-12")
    before = sorted(tmp_path.iterdir())
    run, model = simple(epochs=4)
    with pytest.warns(UserWarning, match="already finished.*4 of 4 epochs"):
        assert outcome((run | ts.Checkpoint(tmp_path)).run(verbose=False), model) == expected
    assert sorted(tmp_path.iterdir()) == before


def test_a_run_that_stopped_early_stays_stopped_and_keeps_its_best_weights(tmp_path):
    def run_it():
        run, model = simple(epochs=9)
        run = run | (lambda record: {"score": record.epoch}) | ts.EarlyStop("score", 2, restore=True)
        return outcome((run | ts.Checkpoint(tmp_path)).run(verbose=False), model)

    first = run_it()
    assert first["weights"] == unbroken(lambda: simple(epochs=1))[0]["weights"]
    assert ts.load(tmp_path, network())[0].weight.tolist() == first["weights"][0]["0.weight"]
    with pytest.warns(UserWarning, match="already finished.*EarlyStop"):
        assert run_it() == first


def test_a_planned_schedule_is_stretched_over_more_epochs(tmp_path):
    for epochs in (1, 3):
        model = network()
        optimize = ts.Optimize(
            torch.optim.SGD(model.parameters(), 0.1),
            scheduler=lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total),
            log=["lr"],
        )
        run = Learn() | optimize | ts.Iteration(model, loader()) | ts.Epoch(epochs) | ts.Checkpoint(tmp_path)
        rates = run.run(verbose=False).history["lr"]
    assert rates == pytest.approx([0.1 * (1 - step / (6 if step < 6 else 18)) for step in range(18)])


CHANGES = {
    "model": ({"width": 9}, r"module: 0.weight was \(8, 4\) torch.float32, and is now \(9, 4\)"),
    "learning rate": ({"lr": 0.5}, "lr was 0.01, and is now 0.5"),
    "data length": ({"data": lambda: loader(30)}, "data length in samples was 22, and is now 30"),
    "batch size": ({"data": lambda: loader(batch_size=5)}, "batch size was 4, and is now 5"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_experiment_is_refused_and_can_be_forced(change, tmp_path):
    options, difference = CHANGES[change]
    saved(tmp_path)
    old = ts.load(tmp_path, network())
    run, model = simple(**options)
    fresh = model[0].weight.clone()
    with pytest.raises(ts.CheckpointError, match=f'(?s){difference}.*resume="force".*resume=False'):
        (run | ts.Checkpoint(tmp_path)).run(verbose=False)
    assert torch.equal(model[0].weight, fresh)

    with pytest.warns(UserWarning, match=difference):
        report = (run | StopAt(0) | ts.Checkpoint(tmp_path, resume="force")).run(verbose=False)
    assert len(report.state_loss_map) == 7
    assert torch.equal(model[4].bias, old[4].bias)
    assert run[1].optimizer.param_groups[0]["lr"] == options.get("lr", 0.01)
    assert run[1].optimizer.state[model[4].bias]["step"] == 7

    with pytest.warns(UserWarning, match=difference):
        (simple(**options)[0] | ts.Checkpoint(tmp_path, resume="force")).run(verbose=False)
    assert len((simple(epochs=3, **options)[0] | ts.Checkpoint(tmp_path)).run(verbose=False).history["loss"]) == 3


def test_a_forced_rate_scales_the_schedule_from_where_it_stands(tmp_path):
    for epochs, rate, resume in ((1, 0.1, True), (2, 0.4, "force")):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), rate)
        optimize = ts.Optimize(optimizer, scheduler=lr_scheduler.ExponentialLR(optimizer, 0.5), log=["lr"])
        run = (
            Learn()
            | optimize
            | ts.Iteration(model, loader())
            | ts.Epoch(epochs)
            | ts.Checkpoint(tmp_path, resume=resume)
        )
        with pytest.warns(UserWarning) if resume == "force" else torch.enable_grad():
            rates = run.run(verbose=False).history["lr"]
    assert rates == pytest.approx([(0.1 if step < 6 else 0.4) * 0.5**step for step in range(12)])


def test_resume_false_starts_anew_and_keeps_the_old_run(tmp_path):
    saved(tmp_path)
    run, model = simple(width=9)
    report = (run | ts.Checkpoint(tmp_path, resume=False)).run(verbose=False)
    assert report.resumed_from is None
    assert outcome(report, model) == unbroken(lambda: simple(width=9))[0]
    assert ts.load(tmp_path / "earlier-run-1", network())[0].out_features == 8


def test_a_new_op_with_state_starts_anew_with_a_warning(tmp_path):
    saved(tmp_path)
    run, model = simple()
    with pytest.warns(UserWarning, match="no state for EarlyStop"):
        report = (run | ts.EarlyStop("loss", 5) | ts.Checkpoint(tmp_path)).run(verbose=False)
    assert outcome(report, model) == unbroken(simple)[0]


def test_lazy_modules(tmp_path):
    def build():
        ts.seed(0)
        model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Linear(5, 3))
        return Learn() | ts.Optimize(torch.optim.Adam(model.parameters())) | ts.Iteration(model, loader()) | ts.Epoch(
            2
        ), model

    (build()[0] | StopAt(3) | ts.Checkpoint(tmp_path)).run(verbose=False)
    run, model = build()
    assert outcome((run | ts.Checkpoint(tmp_path)).run(verbose=False), model) == unbroken(build)[0]
