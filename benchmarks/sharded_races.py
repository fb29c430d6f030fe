"""A transformer under FSDP2 and under tensor parallelism, against the hand-written loop for each."""

from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchsteps as ts

from . import transformer
from .outcomes import Outcome, note, verdict
from .rank_timing import race_together, timed_together
from .tasks import Task

LENGTH, CLIP_NORM, SECONDS = 64, 1.0, 150


def help_text(quick):
    size = transformer.Size(width=64, layers=1, words=256) if quick else transformer.Size(128, 4, 256)
    rows = 32 if quick else 320
    text = " ".join(" ".join(topics.values()).split()).encode()
    tokens = torch.tensor(list(text[: rows * (LENGTH + 1)])).view(rows, LENGTH + 1)
    title = f"A transformer of width {size.width} and depth {size.layers}, Python's help text in rows of {LENGTH} bytes"
    return Task(title, partial(transformer.Transformer, size), TensorDataset(tokens), batch_size=8, epochs=2)


def _sampled_loader(task):
    return DataLoader(task.dataset, task.batch_size, sampler=DistributedSampler(task.dataset))


def by_hand(model, task, make_loader=Task.loader, clip=nn.utils.clip_grad_norm_):
    """Ranks that share out the data add up their losses once an epoch."""
    optimizer, loader = torch.optim.AdamW(model.parameters()), make_loader(task)
    is_shared_out = isinstance(loader.sampler, DistributedSampler)
    for epoch in range(task.epochs):
        if is_shared_out:
            loader.sampler.set_epoch(epoch)
        total = 0
        for (tokens,) in loader:
            loss = model(tokens)
            loss.backward()
            clip(model.parameters(), CLIP_NORM)
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() * len(tokens)
        total = torch.tensor(total, dtype=torch.float64)
        if is_shared_out:
            dist.all_reduce(total)
    return {"loss": total / len(task.dataset)}


def clip_both_kinds(parameters, most):
    """``clip_grad_norm_`` does not take DTensors and plain tensors together."""
    parameters = list(parameters)
    split = [parameter for parameter in parameters if isinstance(parameter, DTensor)]
    plain = [parameter for parameter in parameters if not isinstance(parameter, DTensor)]
    split_norm = nn.utils.get_total_norm([parameter.grad for parameter in split]).full_tensor()
    plain_norm = nn.utils.get_total_norm([parameter.grad for parameter in plain])
    norm = torch.hypot(split_norm, plain_norm)
    nn.utils.clip_grads_with_norm_(split, most, norm)
    nn.utils.clip_grads_with_norm_(plain, most, norm)


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        return module(batch[0])


def with_torchsteps(model, task, make_loader=Task.loader):
    optimize = ts.Optimize(torch.optim.AdamW(model.parameters()), clip_norm=CLIP_NORM)
    stage = Learn() | optimize | ts.Iteration(model, make_loader(task)) | {"loss": ts.Mean()}
    return (stage | ts.Epoch(task.epochs)).run(verbose=False).last


FSDP_LOOPS = {
    "hand": partial(by_hand, make_loader=_sampled_loader),
    "control": partial(by_hand, make_loader=_sampled_loader),
    "ts": with_torchsteps,
    "ts-sampler": partial(with_torchsteps, make_loader=_sampled_loader),
}
TENSOR_PARALLEL_LOOPS = {
    "hand": partial(by_hand, clip=clip_both_kinds),
    "control": partial(by_hand, clip=clip_both_kinds),
    "ts": with_torchsteps,
}


def fsdp(settings):
    task = help_text(settings.quick)
    sampled = _train(FSDP_LOOPS["hand"], transformer.with_fsdp(task.model()), task)[1]
    # Left to share out the data, torchsteps shuffles as one process with twice the batch size does.
    one_process = _train(by_hand, task.model(), replace(task, batch_size=2 * task.batch_size))[1]
    expected = dict.fromkeys(FSDP_LOOPS, sampled) | {"ts": one_process}
    result = _compare(FSDP_LOOPS, transformer.with_fsdp, task, expected, settings)
    return {"title": f"{task}, under FSDP2 on two ranks (the batch size is for each)", **result}


def tensor_parallel(settings):
    task = help_text(settings.quick)
    expected = dict.fromkeys(TENSOR_PARALLEL_LOOPS, _train(by_hand, task.model(), task)[1])
    result = _compare(TENSOR_PARALLEL_LOOPS, transformer.with_tensor_parallelism, task, expected, settings)
    return {"title": f"{task}, under tensor parallelism on two ranks (both see each batch)", **result}


def _train(loop, model, task):
    took, metrics = timed_together(loop, model, task)
    weights = torch.cat([transformer.whole(parameter).flatten() for parameter in model.parameters()])
    return took, Outcome(weights, {"loss": float(metrics["loss"])})


def _compare(loops, spread, task, expected, settings):
    verdicts = {}

    def turn(name):
        took, outcome = _train(loops[name], spread(task.model()), task)
        note(verdicts, name, verdict(outcome, expected[name], exact=False))
        return took

    turns = {name: partial(turn, name) for name in settings.contestants(loops, "hand")}
    return {"rounds": race_together(turns, settings, SECONDS), "verdicts": verdicts}
