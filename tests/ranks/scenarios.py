"""Experiments that run under torchrun: scenarios.py FOLDER NAME...

Those that take ``size``, the batch size, also run in one process with a batch that many times larger.
"""

import os
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset
from torchmetrics.classification import MulticlassAUROC

import torchsteps as ts
from tests.resuming import Check, Learn, Noisy, StopAt, loader, metrics, network, outcome, tensors

RANK = int(os.environ.get("RANK", 0))
SIZE = 8
FOLDER = Path()


def mlp():
    ts.seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))


def sgd(module, **options):
    return ts.Optimize(torch.optim.SGD(module.parameters(), 0.1, momentum=0.9, weight_decay=0.01), **options)


def result(run, *modules):
    report = run.run(verbose=False)
    states = [module.state_dict() for module in modules]
    weights = [t.full_tensor() if hasattr(t, "full_tensor") else t for state in states for t in state.values()]
    return {
        "weights": weights,
        "last": report.last,
        "losses": list(report.state_loss_map.values()),
        "stop": report.stop_reason,
    }


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def classifier_pipe(size, model, kind=DataLoader, epochs=2, **options):
    data = kind(TensorDataset(*tensors(203)), batch_size=size, shuffle=True, **options)
    scores = {
        **metrics(),
        "count": ts.Select(2) | ts.pipe(len) | ts.Sum(),
        "labels": ts.Select(2) | ts.Collect(),
        "auroc": ts.Select(1, 2) | MulticlassAUROC(3),
    }
    valid = Check() | ts.Iteration(model, DataLoader(TensorDataset(*tensors(101, 1)), size)) | scores
    stream = {**metrics(), "running": ts.Select(0) | ts.Mean(every=3), "check": ts.Every(5, valid)}
    train = Learn() | sgd(model, accumulate=4, clip_norm=0.3, log=["grad_norm"]) | ts.Iteration(model, data) | stream
    return {"train": train, "valid": valid} | ts.Epoch(epochs)


def classifier(size=SIZE, prepare=lambda model: model, **options):
    model = mlp()
    return result(classifier_pipe(size, prepare(model), **options), model)


def batches(size=SIZE):
    return classifier(size, kind=ts.Batches)


def drop_last(size=SIZE):
    return classifier(size, drop_last=True, generator=torch.Generator().manual_seed(RANK))


def sharded():
    return classifier(prepare=shard)


def wrapped_by_the_user():
    return classifier(prepare=nn.parallel.DistributedDataParallel)


class Stream(IterableDataset):
    def __iter__(self):
        inputs, labels = tensors(50)
        return ((inputs[row], labels[row]) for row in torch.randperm(50))


def no_length(size=SIZE):
    model = mlp()
    return result(
        Learn() | sgd(model, accumulate=5) | ts.Iteration(model, DataLoader(Stream(), size)) | ts.Epoch(2), model
    )


def tokens(size=SIZE):
    model = mlp()
    inputs, labels = tensors(43)
    labels[::3] = labels[8:16] = -100
    stage = ts.Iteration(model, ts.Batches(inputs, labels, batch_size=size), weight=lambda batch: (batch[1] >= 0).sum())
    return result(Learn() | sgd(model, accumulate=2) | stage | ts.Epoch(2), model)


class Critic(ts.steps.Train):
    def forward(self, modules, batch):
        (generator, critic), (real, noise, share) = modules, batch
        fake = generator(noise).detach()
        between = (share * real + (1 - share) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return critic(fake).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()


class Forger(ts.steps.Train):
    def forward(self, modules, batch):
        return -modules[1](modules[0](batch[1])).mean()


class Both(ts.steps.Train):
    def __init__(self, critic):
        super().__init__()
        self.d = sgd(critic)

    def forward(self, modules, batch):
        self.d.update(Critic.forward(self, modules, batch))
        return Forger.forward(self, modules, batch)


def gan(size=SIZE, norm=nn.Identity, owned=False):
    ts.seed(0)
    modules = [nn.Sequential(nn.Linear(n, 6), norm(6), nn.Tanh(), nn.Linear(6, m)) for n, m in ((2, 4), (4, 1))]
    data = ts.Batches(torch.randn(52, 4), torch.randn(52, 2), torch.rand(52, 1), batch_size=size, shuffle=True)
    steps = {"d": Critic() | sgd(modules[1]), "g": ts.Every(2, Forger() | sgd(modules[0]))}
    steps = Both(modules[1]) | sgd(modules[0]) if owned else steps
    return result(steps | ts.Iteration(modules, data) | ts.Epoch(2), *modules)


def gan_in_one_step(size=SIZE):
    return gan(size, owned=True)


def gan_with_batch_norm():
    return gan(norm=nn.BatchNorm1d)


class Experts(nn.Module):
    """Has no forward. One head serves a single sample, and one is never used."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.unused = (nn.Linear(4, 3) for _ in range(3))

    def predict(self, inputs):
        logits = torch.utils.checkpoint.checkpoint(self.common, inputs.requires_grad_(), use_reentrant=True)
        rare = inputs[:, :1] > 2
        return logits + rare * self.rare(inputs) if rare.any() else logits


class CallsMethod(ts.steps.Train):
    def forward(self, module, batch):
        return nn.functional.cross_entropy(module.predict(batch[0]), batch[1])


def other_call_paths(size=SIZE):
    ts.seed(RANK)  # The ranks start from different weights, and must take rank 0's.
    model = Experts()
    inputs, labels = tensors(50)
    inputs[:, 0] = (torch.arange(50) == 11) * 3.0
    return result(CallsMethod() | sgd(model) | ts.Iteration(model, ts.Batches(inputs, labels, batch_size=size)), model)


class ByHand(ts.Driver):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer = optimizer

    def forward(self, module, batch):
        output = self.body(module, batch)
        self.optimizer.zero_grad()
        output[0].backward()
        self.optimizer.step()
        return output


def users_driver(size=SIZE):
    model = mlp()
    found = result(
        Learn() | ByHand(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, loader(50, size)), model
    )
    return {**found, "losses": len(found["losses"])}


def lbfgs(size=SIZE):
    model = mlp().double()
    inputs, labels = tensors(50)
    optimize = ts.Optimize(torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe"))
    return result(Learn() | optimize | ts.Iteration(model, ts.Batches(inputs.double(), labels, batch_size=size)), model)


class Skips(Learn):
    def forward(self, module, batch):
        return ts.NOTHING if batch[0].isnan().any() else super().forward(module, batch)


def skip(size=SIZE):
    model = mlp()
    inputs, labels = tensors(70)
    inputs[9] = float("nan")
    return result(Skips() | sgd(model) | ts.Iteration(model, ts.Batches(inputs, labels, batch_size=size)), model)


def unfreezes(size=SIZE):
    model = mlp()
    model[0].requires_grad_(False)

    def thaw(record):
        model[0].requires_grad_(True)

    return result(Learn() | sgd(model) | ts.Iteration(model, loader(50, size)) | ts.Epoch(2) | thaw, model)


def overflow_on_one_rank():
    model = mlp()
    inputs, labels = tensors(70)
    inputs[9] = float("inf")
    stage = ts.Iteration(model, ts.Batches(inputs, labels, batch_size=SIZE))
    return result(
        Learn()
        | ts.Autocast(torch.float16, init_scale=64)
        | sgd(model)
        | stage
        | (lambda output: ts.NOTHING)
        | ts.Sum(),
        model,
    )


def five_samples():
    stage = (
        Check()
        | ts.Iteration(mlp(), DataLoader(TensorDataset(*tensors(5)), 1))
        | ts.Select(2)
        | ts.pipe(len)
        | ts.Sum()
    )
    return stage(), dist.get_world_size()


def unequal():
    model, found = mlp(), []
    own = [tensors(2, 10 * RANK + index) for index in range(5 if RANK else 3)]
    for data in (own, lambda: iter(own)):
        train = Learn() | sgd(model, accumulate=2) | ts.Iteration(model, data, sharded=True)
        valid = Check() | ts.Iteration(model, data, sharded=True) | ts.Select(2) | (lambda labels: 1) | ts.Sum()
        found.append(result({"train": train, "batches": valid} | ts.Epoch(1), model))
    return found


def own_share():
    data, seen = Noisy(50), []

    class Look(ts.steps.Train):
        def forward(self, module, batch):
            seen.append((batch[0], torch.rand(())))

    (Look() | ts.Iteration(None, DataLoader(data, SIZE, shuffle=True))).run(verbose=False)
    rows = TensorDataset(torch.arange(12))
    sampler = DistributedSampler(rows)
    (Look() | ts.Iteration(None, DataLoader(rows, 12, sampler=sampler)) | ts.Epoch(2)).run(verbose=False)
    return {"loaded": data.loaded, "draw": seen[0][1].item(), "epoch": sampler.epoch, "rows": seen[-1][0].tolist()}


def exchanges():
    model = nn.Sequential(nn.Linear(4, 33_000), nn.Linear(33_000, 3))  # too large for one message
    stage = Learn() | sgd(model, accumulate=4) | ts.Iteration(model, loader(96))
    with torch.profiler.profile(record_shapes=True) as profile:
        stage.run(verbose=False)
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "gloo:all_reduce"]
    return sum(shape[0] > 1000 for shape in shapes)


def stop():
    model = mlp()
    return result(
        Learn() | sgd(model) | ts.Iteration(model, loader(200)) | ts.Epoch(1) | StopAt(3 if RANK == 1 else None), model
    )


def error():
    def fail(output):
        if RANK == 1:
            raise KeyError("only here")

    model = mlp()
    try:
        (Learn() | sgd(model) | ts.Iteration(model, loader(200)) | ts.Every(3, fail)).run(verbose=False)
    except Exception as caught:
        dist.barrier()  # The failed rank lives on, so the others were not freed by its exit.
        return type(caught).__name__, caught.__notes__


def alone():
    if RANK == 0:
        report = (Check() | ts.Iteration(mlp(), loader()) | metrics()).run(verbose=False, alone=True)
        return report.progress["eval"].total_batches_processed


def prints():
    (Check() | ts.Iteration(mlp(), loader()) | {"marker": ts.Select(0) | ts.Mean()}).run()


def noisy_pipe(prepare=lambda model: model):
    ts.seed(0)
    model = prepare(network())
    optimize = ts.Optimize(torch.optim.Adam(model.parameters(), 0.01), accumulate=2)
    train = Learn() | optimize | ts.Iteration(model, DataLoader(Noisy(58), 4, shuffle=True)) | metrics()
    return {"train": train, "valid": Check() | ts.Iteration(model, loader()) | metrics()} | ts.Epoch(2), model


def resumes(prepare=lambda model: model, name="resumes"):
    found = [result(*noisy_pipe(prepare))]
    for stop in (2, 3, 2, 4, None):
        run, model = noisy_pipe(prepare)
        found.append(result(run | StopAt(stop) | ts.Checkpoint(FOLDER / name), model))
    return found


def sharded_resumes():
    return resumes(shard, "sharded_resumes")


def resize_pipe(size, prepare=lambda model: model):
    model = prepare(mlp())
    return Learn() | sgd(model) | ts.Iteration(model, loader(100, size)) | metrics() | ts.Epoch(2), model


def saves_for_other_sizes():
    for name, prepare in (("plain", lambda model: model), ("sharded", shard)):
        run, _ = resize_pipe(6, prepare)
        (run | StopAt(12) | ts.Checkpoint(FOLDER / name)).run(verbose=False)


def opens_from_two_ranks():
    found = []
    for name, prepare in (("plain", shard), ("sharded", shard), ("sharded-2", lambda model: model)):
        run, model = resize_pipe(4, prepare)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found.append(
                {**result(run | ts.Checkpoint(FOLDER / name), model), "said": [str(w.message) for w in caught]}
            )
    return found


def killed_once():
    """Rank 1 dies mid-epoch in the first attempt, and gets SIGTERM in the second."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    class Kill(ts.Op):
        def between_batches(self):
            if RANK == 1 and attempt < 2 and self.context.step == (3, 6)[attempt]:
                os.kill(os.getpid(), (signal.SIGKILL, signal.SIGTERM)[attempt])

    run, model = noisy_pipe()
    report = (run | Kill() | ts.Checkpoint(FOLDER / "killed", every=1)).run(verbose=False)
    run, unbroken = noisy_pipe()
    return attempt, report.resumed_from, outcome(report, model), outcome(run.run(verbose=False), unbroken)


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    results = {}
    for name in sys.argv[2:]:
        results[name] = globals()[name]()
        torch.save(results, FOLDER / f"results-{RANK}.pt")
