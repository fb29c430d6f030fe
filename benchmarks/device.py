"""An MLP and a CNN on the accelerator. A time runs until the device has finished, and includes moving the data."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

from . import tasks
from . import train_by_hand as by_hand
from . import train_with_torchsteps as with_torchsteps
from .markdown import race_table
from .outcomes import Outcome, note, verdict
from .timing import race, timed

CASES = {"A": (tasks.mnist_mlp, 3), "cnn": (tasks.mnist_cnn, 10)}  # with epochs
LABELS = {
    "hand": "hand loop, sums kept on the device",
    "control": "hand loop again (control)",
    "ts": "torchsteps, same loader and optimizer",
    "ts-both": "torchsteps, `ts.Batches` on the device and fused Adam",
    "tuned": "tuned hand loop, data on the device and fused Adam",
}
FUSED = ("ts-both", "tuned")
SECONDS = 45


def accelerator():
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def describe(device):
    module = torch.get_device_module(device)
    return f"{module.get_device_name()} ({device.type})" if hasattr(module, "get_device_name") else device.type


def hand(model, task, device):
    """The ordinary loop without its ``.item()``, which would wait in every batch and so flatter the others."""
    criterion, optimizer, loader = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters()), task.loader()
    ahead = device.type != "mps"  # There a copy that does not block may read a batch that has been freed.
    for _ in range(task.epochs):
        total = correct = 0
        for batch in loader:
            inputs, labels = (tensor.to(device, non_blocking=ahead) for tensor in batch)
            logits = model(inputs)
            loss = criterion(logits, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach() * len(labels)
            correct += (logits.argmax(1) == labels).sum()
        metrics = {"loss": total.item() / len(task.dataset), "accuracy": correct.item() / len(task.dataset)}
    return metrics


def _moved(task, device):
    return replace(task, dataset=TensorDataset(*(tensor.to(device) for tensor in task.dataset.tensors)))


def _pipe(model, task, device):
    return with_torchsteps.pipe(model, task, device=device)


def _fast_pipe(model, task, device):
    return with_torchsteps.pipe(model, _moved(task, device), batches=True, fused=True, device=device)


def _tuned(model, task, device):
    return by_hand.tuned(model, _moved(task, device))


LOOPS = {"hand": hand, "control": hand, "ts": _pipe, "ts-both": _fast_pipe, "tuned": _tuned}


def measure(settings):
    results, contestants = {}, settings.contestants(LOOPS, "hand")
    torch.backends.cudnn.deterministic = True  # Or no two runs of the CNN would end on the same weights.
    for case, (make, epochs) in CASES.items():
        if settings.wants(case):
            task = replace(make(settings.quick), epochs=1 if settings.quick else epochs)
            results[case] = compare(task, contestants, settings, accelerator())
    return results


def compare(task, contestants, settings, device):
    """Race functions that train a model on the device. Each must reach what the hand loop with its Adam reaches."""
    synchronize = torch.get_device_module(device).synchronize

    def to_the_end(function, model):
        metrics = function(model, task, device)
        synchronize()
        return metrics

    def train(function):
        model = task.model().to(device)
        synchronize()
        took, metrics = timed(to_the_end, function, model)
        return took, Outcome.of(model.cpu(), metrics)

    plain, again, fused = (train(function)[1] for function in (hand, hand, _tuned))
    repeats, verdicts = torch.equal(plain.weights, again.weights), {}  # Not every device's kernels do.

    def turn(name):
        took, outcome = train(contestants[name])
        note(verdicts, name, verdict(outcome, fused if name in FUSED else plain, exact=repeats))
        return took

    turns = {name: partial(turn, name) for name in contestants}
    rounds = race(turns, settings, SECONDS, close=("hand", "control", "ts"))
    return {"title": str(task), "rounds": rounds, "verdicts": verdicts}


def tables(results):
    remark = "The result of a row with fused Adam is against the tuned hand loop."
    return [*(race_table(result, LABELS, {}) for result in results.values()), remark]
