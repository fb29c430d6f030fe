"""With one seed, a pipe and the plain loop end on the same bits."""

import pytest
import schedulefree
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import OneCycleLR, StepLR
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from tests.common import Kit, StopAt, assert_same, classifier, linear, loader, quiet, train_step, weights
from tests.devices.chosen import DEVICE, IS_LIKE_MPS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def as_summed(means):
    """A device sums in another order, and perhaps in float32."""
    return means if DEVICE.type == "cpu" else pytest.approx(means, rel=1e-6 if IS_LIKE_MPS else 1e-12)


def validate(kit):
    kit.model.eval()
    total = right = 0
    with torch.no_grad():
        for inputs, labels in kit.held_out:
            logits = kit.model(inputs)
            total += kit.criterion(logits, labels).item() * len(labels)
            right += (logits.argmax(1) == labels).sum().item()
    kit.model.train()
    return total / 9, right / 9


def test_classifier():
    plain, losses, means, validations = Kit(), [], [], []
    scheduler = OneCycleLR(plain.optimizer, 0.1, total_steps=18)
    for _ in range(3):
        total = 0
        for batch in plain.data:
            plain.optimizer.zero_grad()
            loss = plain.loss(batch)
            loss.backward()
            clip_grad_norm_(plain.model.parameters(), 0.5)
            clip_grad_value_(plain.model.parameters(), 0.1)
            plain.optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            total += loss.item() * len(batch[0])
        means.append(total / 22)
        validations.append(validate(plain))
    random_state = torch.get_rng_state()

    kit = Kit()
    metrics = {"loss": ts.Select(0) | ts.Mean(), "accuracy": ts.Select(1, 2) | MulticlassAccuracy(3, average="micro")}
    train = kit.train(clip_norm=0.5, clip_value=0.1, scheduler=lambda o, total: OneCycleLR(o, 0.1, total_steps=total))
    report = quiet({"train": train | metrics, "valid": kit.valid() | metrics} | ts.Epoch(3))

    assert_same((weights(kit.model), torch.get_rng_state()), (weights(plain.model), random_state))
    assert dict(report.state_loss_map) == dict(enumerate(losses, 1))
    assert report.history["train/loss"] == as_summed(means)
    assert report.history["valid/loss"] == as_summed([loss for loss, _ in validations])
    assert report.history["valid/accuracy"] == pytest.approx([accuracy for _, accuracy in validations])
    assert (report.seed, report.stop_reason, report.resumed_from) == (0, None, None)
    assert {type(value) for value in report.last.values()} == {float}


def test_training_by_steps_with_validation_inside():
    plain, step = Kit(), 0
    while step < 15:
        for batch in plain.data:
            plain.optimizer.zero_grad()
            plain.loss(batch).backward()
            plain.optimizer.step()
            step += 1
            if step % 4 == 0:
                validate(plain)
            if step == 15:
                break
    kit = Kit()
    report = quiet(kit.train(batches=5) | {"valid": ts.Every(4, kit.valid())} | ts.Epoch(3))
    assert_same(weights(kit.model), weights(plain.model))
    assert report.steps["valid/loss"] == [4, 8, 12]


def test_accumulation_of_equal_batches():
    plain = Kit(data=loader(24, shuffle=True))
    for number, batch in enumerate(plain.data, 1):
        (plain.loss(batch) / 3).backward()
        if number % 3 == 0:
            plain.optimizer.step()
            plain.optimizer.zero_grad()
    kit = Kit(data=loader(24, shuffle=True))
    quiet(kit.train(accumulate=3))
    assert_same(weights(kit.model), weights(plain.model))


def test_a_scheduler_by_epochs():
    plain = Kit()
    scheduler = StepLR(plain.optimizer, 1, 0.5)
    for _ in range(3):
        for batch in plain.data:
            plain.optimizer.zero_grad()
            plain.loss(batch).backward()
            plain.optimizer.step()
        scheduler.step()
    kit = Kit()
    quiet(kit.train(log=["lr"]) | ts.Epoch(3) | ts.Schedule(StepLR(kit.optimizer, 1, 0.5)))
    assert_same(weights(kit.model), weights(plain.model))


class Gan:
    def __init__(self, norm=nn.BatchNorm2d):
        ts.seed(0)
        self.g = nn.Sequential(nn.ConvTranspose2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 1, 1), nn.Tanh())
        self.d = nn.Sequential(nn.Conv2d(1, 3, 1), norm(3), nn.LeakyReLU(0.2), nn.Conv2d(3, 1, 2), nn.Flatten())
        self.g.to(DEVICE), self.d.to(DEVICE)
        self.g_opt, self.d_opt = (torch.optim.Adam(net.parameters(), 0.01, (0.5, 0.9)) for net in (self.g, self.d))
        self.data = torch.utils.data.DataLoader(torch.randn(28, 1, 2, 2).to(DEVICE), 4, shuffle=True)

    def weights(self):
        return weights(self.g, self.d)


def bce(logits, target):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))


def noise(real):
    return torch.randn(len(real), 2, 1, 1, device=DEVICE)


def discriminate(nets, real):
    g, d = nets
    return bce(d(real), 1) + bce(d(g(noise(real)).detach()), 0)


def forge(nets, real):
    g, d = nets
    return bce(d(g(noise(real))), 1)


def criticise(nets, real):
    g, d = nets
    fake = g(noise(real))  # Not detached: its gradient must not reach the generator's update.
    mixed = torch.lerp(real, fake.detach(), torch.rand(len(real), 1, 1, 1, device=DEVICE)).requires_grad_()
    (slope,) = torch.autograd.grad(d(mixed).sum(), mixed, create_graph=True)
    return d(fake).mean() - d(real).mean() + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize(("critic", "turns", "norm"), [(discriminate, 1, nn.BatchNorm2d), (criticise, 5, nn.Identity)])
def test_dcgan_and_wgan_gp(critic, turns, norm):
    plain = Gan(norm)
    for number, real in enumerate((real for _ in range(3) for real in plain.data), 1):
        update(plain.d_opt, critic((plain.g, plain.d), real))
        if number % turns == 0:
            update(plain.g_opt, forge((plain.g, plain.d), real))
    gan = Gan(norm)
    steps = {
        "d": train_step(critic) | ts.Optimize(gan.d_opt),
        "g": ts.Every(turns, train_step(forge) | ts.Optimize(gan.g_opt)),
    }
    report = quiet(steps | ts.Iteration((gan.g, gan.d), gan.data) | ts.Epoch(3))
    assert_same(gan.weights(), plain.weights())
    counts = {name: counts.step.total.completed for name, counts in report.progress["train"].optimizers.items()}
    assert counts == {"d": 21, "g": 21 // turns}
    assert set(report.last) == {"d/loss", "g/loss"} and len(report.state_loss_map) == 21


def test_under_accumulation_each_optimizer_sees_its_own_loss_alone():
    plain = Gan(nn.Identity)
    for number, real in enumerate(plain.data, 1):
        for loss_of, net, optimizer in ((criticise, plain.d, plain.d_opt), (forge, plain.g, plain.g_opt)):
            loss = loss_of((plain.g, plain.d), real) / (1 if number == 7 else 2)
            loss.backward(inputs=list(net.parameters()))
            if number % 2 == 0 or number == 7:
                optimizer.step()
                optimizer.zero_grad()
    gan = Gan(nn.Identity)
    steps = {
        "d": train_step(criticise) | ts.Optimize(gan.d_opt, accumulate=2),
        "g": train_step(forge) | ts.Optimize(gan.g_opt, accumulate=2),
    }
    quiet(steps | ts.Iteration((gan.g, gan.d), gan.data))
    assert_same(gan.weights(), plain.weights())


def test_pix2pix_reuses_one_forward():
    plain = Gan()
    for real in plain.data:
        fake = plain.g(noise(real))
        plain.d_opt.zero_grad()
        (bce(plain.d(real), 1) + bce(plain.d(fake.detach()), 0)).backward()
        clip_grad_norm_(plain.d.parameters(), 0.1)
        plain.d_opt.step()
        update(plain.g_opt, bce(plain.d(fake), 1) + F.l1_loss(fake, real))

    class Translate(ts.steps.Train):
        def __init__(self, d_opt):
            super().__init__()
            self.d = ts.Optimize(d_opt, clip_norm=0.1)

        def forward(self, nets, real):
            fake = nets["g"](noise(real))
            self.d.update(bce(nets["d"](real), 1) + bce(nets["d"](fake.detach()), 0))
            return bce(nets["d"](fake), 1) + F.l1_loss(fake, real)

    gan = Gan()
    report = quiet(Translate(gan.d_opt) | ts.Optimize(gan.g_opt) | ts.Iteration({"g": gan.g, "d": gan.d}, gan.data))
    assert_same(gan.weights(), plain.weights())
    counts = {name: counts.step.total.completed for name, counts in report.progress["train"].optimizers.items()}
    assert counts == {"d": 7, "optimizer": 7}


def test_distillation_leaves_the_teacher_alone():
    def distil(nets, batch):
        student, teacher = nets
        with torch.no_grad():
            target = teacher(batch[0]).softmax(1)
        return F.cross_entropy(student(batch[0]), target)

    plain, teacher = Kit(), classifier().to(DEVICE).eval()
    for batch in plain.data:
        update(plain.optimizer, distil((plain.model, teacher), batch))
    kit, other = Kit(), classifier().to(DEVICE).eval()
    quiet(train_step(distil) | ts.Optimize(kit.optimizer) | ts.Iteration((kit.model, other), kit.data))
    assert_same(weights(kit.model, other), weights(plain.model, teacher))


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs(search):
    def make():
        return Kit(make_optimizer=lambda p: torch.optim.LBFGS(p, lr=0.3, max_iter=3, line_search_fn=search))

    plain, losses = make(), []
    for batch in plain.data:

        def closure(batch=batch):
            plain.optimizer.zero_grad()
            loss = plain.loss(batch)
            loss.backward()
            return loss

        losses.append(plain.optimizer.step(closure).item())
    kit = make()
    report = quiet(kit.train() | {"samples": ts.Select(2) | len | ts.Sum()})
    assert_same(weights(kit.model), weights(plain.model))
    assert list(report.state_loss_map.values()) == losses
    assert report.last["samples"] == 22 and report.progress["train"].total_batches_processed == 6


class Sam(torch.optim.SGD):
    """Takes the gradient that is there, climbs along it, and descends from where it began with the new one."""

    @torch.no_grad()
    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        start = [parameter.clone() for parameter in parameters]
        for parameter in parameters:
            parameter.add_(parameter.grad, alpha=0.05)
        self.zero_grad()
        torch.enable_grad()(closure)()
        for parameter, value in zip(parameters, start, strict=True):
            parameter.copy_(value)
        super().step()


class SelfStartingSam(Sam):
    def step(self, closure):
        self.zero_grad()
        closure()
        super().step(closure)


class LateSam(Sam):
    def step(self, closure):
        closure()
        super().step(closure)


@pytest.mark.parametrize("kind", [Sam, SelfStartingSam, LateSam])
def test_sam(kind):
    plain = Kit(linear, lambda p: kind(p, lr=0.1))
    for batch in plain.data:

        def closure(batch=batch):
            plain.optimizer.zero_grad()
            plain.loss(batch).backward()

        closure()
        plain.optimizer.step(closure)
    kit = Kit(linear, lambda p: kind(p, lr=0.1))
    quiet(kit.train())
    assert_same(weights(kit.model), weights(plain.model))


@pytest.mark.parametrize("stops", [(), (3, 8, 12)])
def test_schedule_free(stops):
    plain, losses = Kit(make_optimizer=schedulefree.AdamWScheduleFree), []
    for _ in range(3):
        plain.optimizer.train()
        for batch in plain.data:
            update(plain.optimizer, plain.loss(batch))
        plain.optimizer.eval()
        losses.append(validate(plain)[0])
    kit = Kit(make_optimizer=schedulefree.AdamWScheduleFree)
    run = {"train": kit.train(), "valid": kit.valid()} | ts.Epoch(3) | StopAt(*stops)
    while (report := quiet(run)).stop_reason:
        assert not kit.optimizer.param_groups[0]["train_mode"]
    assert_same(weights(kit.model), weights(plain.model))
    assert report.history["valid/loss"] == as_summed(losses)


def test_a_list_of_optimizers_shares_one_backward_and_one_clip():
    def optimizers(kit):
        return [torch.optim.SGD(kit.model[:2].parameters(), 0.1), torch.optim.AdamW(kit.model[2:].parameters())]

    plain = Kit()
    both = optimizers(plain)
    for batch in plain.data:
        plain.model.zero_grad()
        plain.loss(batch).backward()
        clip_grad_norm_(plain.model.parameters(), 0.3)
        for optimizer in both:
            optimizer.step()
    kit = Kit()
    kit.optimizer = optimizers(kit)
    report = quiet(kit.train(clip_norm=0.3))
    assert_same(weights(kit.model), weights(plain.model))
    assert list(report.progress["train"].optimizers) == ["optimizer/0", "optimizer/1"]


def test_a_step_that_steps_its_own_optimizer():
    class ByHand(ts.steps.Train):
        def __init__(self, kit):
            super().__init__()
            self.optimizer, self.loss = kit.optimizer, kit.loss

        def forward(self, module, batch):
            loss = self.loss(batch)
            update(self.optimizer, loss)
            return loss

    plain = Kit()
    quiet(plain.train())
    kit = Kit()
    report = quiet(ByHand(kit) | ts.Iteration(kit.model.eval(), kit.data))
    assert_same(weights(kit.model), weights(plain.model))
    assert len(report.state_loss_map) == report.progress["train"].optimizers["optimizer"].step.total.completed == 6
    assert not kit.optimizer._optimizer_step_post_hooks
