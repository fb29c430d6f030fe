"""A run that is stopped anywhere ends as the unbroken one does."""

import collections
import copy
import pickle
import random

import numpy as np
import pytest
import schedulefree
import torch
from torch import nn
from torch.optim import lr_scheduler
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassRecall

import torchsteps as ts
from tests.resuming import (
    Check,
    Learn,
    Noisy,
    StopAt,
    assert_exact_at_every_stop,
    loader,
    metrics,
    network,
    outcome,
    simple,
    tensors,
    unbroken,
    with_stops,
)


def classifier():
    ts.seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.3)
    optimize = ts.Optimize(
        optimizer, accumulate=4, clip_norm=1, scheduler=lr_scheduler.StepLR(optimizer, 2, 0.9), log=["lr"]
    )
    valid = Check() | ts.Iteration(model, loader(10)) | metrics()
    stream = {**metrics(), "running": ts.Select(0) | ts.Mean(every=4), "check": ts.Every(5, valid, first=True)}
    stages = {"train": Learn() | optimize | ts.Iteration(model, loader()) | stream, "valid": valid}
    return stages | ts.Epoch(9) | ts.EarlyStop("valid/loss", patience=2, min_delta=0.2, restore=True), model


class Critic(ts.steps.Train):
    def forward(self, modules, batch):
        generator, critic = modules
        return critic(generator(torch.randn(len(batch[0]), 2)).detach()).mean() - critic(batch[0]).mean()


class Forger(ts.steps.Train):
    def forward(self, modules, batch):
        generator, critic = modules
        return -critic(generator(torch.randn(len(batch[0]), 2))).mean()


def gan():
    ts.seed(0)
    modules = (
        nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)),
        nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.Linear(5, 1)),
    )
    g_opt, d_opt = (torch.optim.Adam(module.parameters(), 0.01) for module in modules)
    steps = {
        "d": Critic() | ts.Optimize(d_opt, accumulate=2),
        "g": ts.Every(3, Forger() | ts.Optimize(g_opt, accumulate=2)),
    }
    return steps | ts.Iteration(modules, loader(), batches=7) | ts.Epoch(2), modules


def test_a_classifier_stopped_at_every_batch(tmp_path):
    assert unbroken(classifier)[0]["stop_reason"].startswith("EarlyStop")
    assert_exact_at_every_stop(classifier, tmp_path)


def test_a_gan_stopped_at_every_batch(tmp_path):
    assert_exact_at_every_stop(gan, tmp_path)


def test_half_filled_torchmetrics_and_collected_tensors(tmp_path):
    def build():
        run, model = simple()
        scores = MetricCollection([MulticlassF1Score(3), MulticlassRecall(3), MulticlassAUROC(3)])
        stream = {
            "scores": ts.Select(1, 2) | scores,
            "collected": ts.Select(1) | ts.Collect() | (lambda logits: (logits.sum(1) * torch.arange(22)).sum()),
        }
        return run[0] | run[1] | run[2] | stream | ts.Epoch(2), model

    assert_exact_at_every_stop(build, tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: ts.Optimize(torch.optim.LBFGS(p, lr=0.1, max_iter=2, history_size=3)),
        lambda p: ts.Optimize(schedulefree.AdamWScheduleFree(p, lr=0.05), accumulate=2),
        lambda p: ts.Optimize(
            torch.optim.Adam(p, fused=True), scheduler=lambda o, n: lr_scheduler.OneCycleLR(o, 0.1, n)
        ),
        lambda p: ts.Optimize(torch.optim.SGD(p, 0.1, 0.9), scheduler=lambda o, n: lr_scheduler.MultiStepLR(o, [2, 5])),
        lambda p: (
            ts.Autocast(torch.float16, init_scale=2.0**18, growth_interval=2)
            | ts.Optimize(torch.optim.Adam(p), accumulate=2)
        ),
    ],
    ids=["LBFGS", "schedule-free", "one cycle", "multi-step", "float16"],
)
def test_kinds_of_optimizer(make, tmp_path):
    def build():
        ts.seed(0)
        model = network()
        train = Learn() | make(list(model.parameters())) | ts.Iteration(model, loader(14))
        return {"train": train, "valid": Check() | ts.Iteration(model, loader(6))} | ts.Epoch(2), model

    assert_exact_at_every_stop(build, tmp_path)


def test_a_schedule_free_optimizer_saves_its_evaluation_weights(tmp_path):
    ts.seed(0)
    model = network()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05)
    expected = []

    def look(output):
        twin, twin_optimizer = copy.deepcopy((model, optimizer))
        twin_optimizer.eval()
        expected.append((twin[0].weight.detach(), model[0].weight.detach().clone()))

    stage = Learn() | ts.Optimize(optimizer) | ts.Iteration(model, loader()) | look
    (stage | ts.Epoch(1) | ts.Checkpoint(tmp_path, every=4, keep=5)).run(verbose=False)
    saved = ts.load(next(tmp_path.glob("*-step-4")), network())[0].weight
    assert torch.equal(saved, expected[3][0]) and not torch.equal(saved, expected[3][1])


class Remember(ts.Op):
    """Holds one of each kind of state that a user's piece may have."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", None)
        self.scale = nn.Parameter(torch.ones(()))
        self.optimizer = torch.optim.Adam([self.scale], 0.1)
        self.notes = {"recent": collections.deque(maxlen=2), "counts": collections.defaultdict(int)}

    def forward(self, loss):
        self.seen = loss[None] if self.seen is None else torch.cat([self.seen, loss[None]])
        self.scale.grad = loss.clone()
        self.optimizer.step()
        self.notes["recent"].append(np.float32(loss))
        self.notes["counts"]["calls"] += 1
        return self.seen.sum() * self.scale.detach() + float(sum(self.notes["recent"])) + self.notes["counts"]["calls"]

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_the_state_of_a_users_piece(tmp_path):
    def build():
        run, model = simple()
        return run[0] | run[1] | run[2] | {"memory": ts.Select(0) | Remember()} | ts.Epoch(2), model

    assert_exact_at_every_stop(build, tmp_path)


def test_layers_and_groups_that_are_unfrozen_on_the_way(tmp_path):
    def build():
        ts.seed(0)
        model = network()
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam([*model[1].parameters(), *model[4].parameters()], 0.01)

        def thaw(record):
            if record.epoch == 0:
                model[0].requires_grad_(True)
                model[1].eval()
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})

        return Learn() | ts.Optimize(optimizer) | ts.Iteration(model, loader(10)) | ts.Epoch(3) | thaw, model

    assert_exact_at_every_stop(build, tmp_path)


def test_a_users_driver_around_stages_repeats_none_of_them(tmp_path):
    class Twice(ts.Driver):
        def forward(self):
            self.body()
            return self.body()

    def build():
        run, model = simple(lambda: loader(10))
        return {"train": run[0] | run[1] | run[2] | Twice()} | ts.Epoch(2), model

    assert_exact_at_every_stop(build, tmp_path)


def random_experiment(seed):
    choose = random.Random(seed)
    kind = choose.choice(["loader", "generator", "list", "noisy", "batches", "stream"])
    accumulate, batches, epochs = choose.choice([1, 2, 3]), choose.choice([None, 3, 7]), choose.choice([2, 3])
    nested, cadence, unit = choose.choice([None, 2, 3]), choose.choice([1, 2]), choose.choice(["batch", "step"])
    seeded, with_metrics = choose.random() < 0.3, choose.random() < 0.6

    def stream():
        for _ in range(5):
            yield torch.randn(4, 4), torch.randint(3, (4,))

    def build():
        ts.seed(seed)
        data = {
            "loader": loader,
            "generator": lambda: loader(generator=torch.Generator().manual_seed(1)),
            "list": lambda: [tensors(4, index) for index in range(5)],
            "noisy": lambda: torch.utils.data.DataLoader(Noisy(18), 4, shuffle=True),
            "batches": lambda: ts.Batches(*tensors(22), batch_size=4, shuffle=True),
            "stream": lambda: stream,
        }[kind]
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        optimize = ts.Optimize(optimizer, accumulate=accumulate, scheduler=lr_scheduler.ExponentialLR(optimizer, 0.9))
        valid = Check() | ts.Iteration(model, data(), batches=2) | metrics()
        train = Learn() | optimize | ts.Iteration(model, data(), batches=batches, seed_batches=seeded)
        stream_ops = {
            **(metrics() if with_metrics else {}),
            **({"check": ts.Every(nested, valid, unit=unit)} if nested else {}),
        }
        train = train | stream_ops if stream_ops else train
        return {"train": train, "valid": ts.Every(cadence, valid, first=cadence == 2)} | ts.Epoch(epochs), model

    return build, [choose.randint(1, 7) for _ in range(choose.randint(2, 5))]


@pytest.mark.parametrize("seed", range(20))
def test_random_pipes_with_several_stops_in_a_row(seed, tmp_path):
    build, stops = random_experiment(seed)
    assert with_stops(build, tmp_path, stops) == unbroken(build)[0]


@pytest.mark.parametrize("carry", ["same pipeline", "state_dict", "deepcopy", "pickle"])
@pytest.mark.parametrize("stop", [3, 9, 14, 20])
def test_going_on_without_a_checkpoint(carry, stop):
    run, model = classifier()
    run = run | StopAt(stop)
    assert run.run(verbose=False).stop_reason == "test"
    if carry == "state_dict":
        state = run.state_dict()
        run, model = classifier()
        run = run | StopAt(None)
        run.load_state_dict(state)
    elif carry != "same pipeline":
        run, model = copy.deepcopy((run, model)) if carry == "deepcopy" else pickle.loads(pickle.dumps((run, model)))
    ts.seed(99)
    assert outcome(run.run(verbose=False), model) == unbroken(classifier)[0]


def test_batches_three_to_ten_run_once_each(tmp_path):
    seen = []

    class Look(ts.steps.Eval):
        def forward(self, module, batch):
            seen.append(batch)

    for stop in (2, None):
        (Look() | ts.Iteration(None, range(1, 11)) | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(tmp_path)).run(
            verbose=False
        )
        assert seen == list(range(1, 3 if stop else 11))


def test_a_scheduler_saved_at_update_64_has_stepped_64_times(tmp_path):
    def build():
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.99)
        stage = Learn() | ts.Optimize(optimizer, scheduler=scheduler) | ts.Iteration(model, [tensors(2)] * 70)
        return stage | ts.Epoch(1), scheduler

    def crash(output):
        if len(calls) == 66:
            raise RuntimeError("crash")
        calls.append(1)

    calls = []
    run, _ = build()
    with pytest.raises(RuntimeError, match="crash"):
        (run[0] | run[1] | run[2] | crash | ts.Epoch(1) | ts.Checkpoint(tmp_path, every=64)).run(verbose=False)
    run, scheduler = build()
    report = (run | StopAt(0) | ts.Checkpoint(tmp_path)).run(verbose=False)
    assert scheduler.last_epoch == 64 == len(report.state_loss_map)


def test_an_error_in_a_step_saves_no_half_made_update(tmp_path):
    class Fails(ts.Optimize):
        def step(self, closure=None):
            if self.context.step == 8 and not failed:
                failed.append(True)
                self.optimizer.param_groups[0]["params"][0].data += 1
                raise RuntimeError("half way")
            super().step()

    failed = []
    plain, model = simple()
    run = plain[0] | Fails(plain[1].optimizer) | plain[2] | ts.Epoch(2) | ts.Checkpoint(tmp_path, ignore=["failed"])
    with pytest.raises(RuntimeError, match="half way"):
        run.run(verbose=False)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-000001-step-6"]
    assert outcome(run.run(verbose=False), model) == unbroken(simple)[0]
