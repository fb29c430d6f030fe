"""What must hold on any device, the stand-in or a real one."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchsteps as ts
from tests import resuming
from tests.capture import test_capture as captures
from tests.common import Check, Kit, Learn, assert_same, classifier, linear, quiet, weights
from tests.devices.chosen import DEVICE
from tests.long_runs.kit import Poisoned, spoiled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_context_is_right_during_backward(reentrant):
    class Annealed(ts.steps.Train):
        def part(self, module, inputs):
            return (module(inputs) * (1.0 + self.context.step)).square().mean()

        def forward(self, module, batch):
            loss = checkpoint(self.part, module, batch[0].requires_grad_(), use_reentrant=reentrant)
            loss.register_hook(lambda gradient: self.context.log("hook", self.context.step))
            return loss

    plain = Kit(linear)
    for step, (inputs, _) in enumerate(plain.data):
        (plain.model(inputs) * (1.0 + step)).square().mean().backward()
        plain.optimizer.step()
        plain.optimizer.zero_grad()
    kit = Kit(linear)
    report = quiet(Annealed() | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data))

    assert_same(weights(kit.model), weights(plain.model))
    assert report.history["hook"] == list(range(6))


class Counts(ts.Accumulator):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(3))

    def forward(self, labels):
        self.counts += nn.functional.one_hot(labels, 3).sum(0)

    def finish(self):
        return self.counts.sum()


@pytest.mark.parametrize("order", [("valid", "train"), ("train", "valid")])
def test_all_stages_and_ops_follow_the_step_that_names_the_device(order):
    model, data = classifier(), resuming.loader(8)
    ema, optimize = ts.EMA(model), ts.Optimize(torch.optim.Adam(model.parameters()))
    counts = {"samples": ts.Select(2) | Counts(), "ones": ts.Select(2) | torch.ones_like | torch.sum | ts.Mean()}
    stages = {
        "train": Learn(nn.CrossEntropyLoss(torch.ones(3)), DEVICE) | optimize | ts.Iteration(model, data) | ema,
        "valid": Check(nn.CrossEntropyLoss(torch.ones(3))) | ts.Iteration(model, data) | counts,
        "averaged": Check(nn.CrossEntropyLoss()) | ts.Iteration(ema.module, data),
    }
    report = quiet({name: stages[name] for name in ("averaged", *order)} | ts.Epoch(1))

    assert (report.last["valid/samples"], report.last["valid/ones"]) == (8, 4)
    assert {tensor.device.type for tensor in weights(model, ema.module)} == {DEVICE.type}


class Centred(resuming.Learn):
    """Keeps a tensor in an attribute, and one in its extra state."""

    centre = previous = 0

    def forward(self, module, batch):
        logits = module(batch[0]) - self.centre + self.previous / 10
        self.centre, self.previous = logits.detach().mean(0), logits.detach()[0]
        return nn.functional.cross_entropy(logits, batch[1]), logits, batch[1]

    def get_extra_state(self):
        return self.centre

    def set_extra_state(self, state):
        self.centre = state


def test_a_resume_is_exact_at_every_boundary(tmp_path):
    def build():
        ts.seed(0)
        model = resuming.network()
        ema, optimize = ts.EMA(model, 0.5), ts.Optimize(torch.optim.Adam(model.parameters()), accumulate=2, clip_norm=1)
        train = Centred(device=DEVICE) | optimize | ts.Iteration(model, resuming.loader(12)) | ema | resuming.metrics()
        valid = resuming.Check() | ts.Iteration(ema.module, resuming.loader(8)) | resuming.metrics()
        return {"train": train, "valid": valid} | ts.Epoch(2) | ts.StopOnNaN(), (model, ema.module)

    resuming.assert_exact_at_every_stop(build, tmp_path)


def test_the_trainer_takes_the_device_and_gives_the_plain_loops_weights():
    ts.seed(0)
    plain, data, loss = classifier().to(DEVICE), list(resuming.loader(12)), nn.CrossEntropyLoss()
    optimizer = ts.descent.Adam().get_optimizer(plain.parameters())
    ts.seed(1)
    for inputs, labels in data * 2:
        loss(plain(inputs.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()
    ts.seed(0)
    model, trainer = classifier(), ts.Trainer(config=ts.TrainConfig(epochs=2, seed=1))
    trainer.fit(model, loss, data, data)

    assert_same(weights(model), weights(plain))
    assert_same(trainer.predict(model, data), torch.cat([plain.eval()(x.to(DEVICE)) for x, _ in data]).detach().cpu())


def test_check_and_find_lr_leave_no_trace():
    expected, kit = quiet(Kit().train()).history, Kit()
    stage = kit.train()
    stage.check()
    assert len(ts.find_lr(stage, steps=5).losses) > 1
    assert quiet(stage).history == expected


def test_spsa_learns():
    kit = Kit(linear)
    search = Check(kit.criterion) | ts.Search(ts.SPSA(kit.model.parameters(), lr=0.05))
    losses = quiet(search | ts.Iteration(kit.model, kit.data) | ts.Epoch(8)).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("step", range(6))
@pytest.mark.parametrize("what", ["loss", "kl"])
def test_stop_on_nan_misses_no_value(what, step):
    class Once(Learn):
        def forward(self, module, batch):
            loss = super().forward(module, batch)[0]
            odd = loss + (math.nan if self.context.step == step else 0)
            self.context.log("fine", loss)
            self.context.log("kl", odd if what == "kl" else loss)
            return odd if what == "loss" else loss

    kit = Kit(linear)
    stage = Once(kit.criterion) | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data)
    reason = quiet(stage | ts.Epoch(2) | ts.StopOnNaN()).stop_reason
    assert what in reason and reason.endswith(f"is nan at step {step + 1}")


@pytest.mark.parametrize("name", ["a gradient penalty", "by_step", "logs"])
def test_capture_gives_the_same_bits(name):
    replayed, said = captures.both(captures.build, captures.steps.REPLAYED[name], samples=24)
    assert replayed > 10 and said == []


def test_a_long_run_recovers_resumes_and_is_sought_in(tmp_path):
    def script(folder, stop=None):
        ts.seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3)).to(DEVICE)
        model[0].requires_grad_(False)
        step = Poisoned() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, batches)
        ops = {"loss": ts.Select(0) | ts.Mean(every=4, unit="step"), "rate": ts.Rate(every=4, unit="step")}
        saver = ts.Checkpoint(tmp_path / folder, frozen=False, keep_every=5)
        return step | ops | ts.Epoch(steps=18) | resuming.StopAt(stop) | ts.Recover(spike=9, patience=2) | saver, model

    batches = spoiled(b4=math.nan, b13=7)
    whole, model = script("whole")
    expected = quiet(whole)
    quiet(script("broken", 17)[0])
    run, resumed = script("broken")
    assert quiet(run).recoveries == expected.recoveries and expected.recoveries[-1]["batches"] == [13, 13]
    assert_same(weights(resumed), weights(model))
    run, sought = script("whole")
    inputs, labels = run.seek(15)
    assert nn.functional.cross_entropy(sought(inputs), labels).item() == expected.state_loss_map[16]
