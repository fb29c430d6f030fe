"""Steps that a tracer may get wrong. Each is a function ``(step, module, inputs, labels)`` that gives the loss."""

import configparser
import contextvars
import itertools
import os
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchsteps as ts

SETTINGS = {"scale": 1.0}
VALUES, PARSER = SETTINGS.values(), configparser.ConfigParser()
FACTOR = contextvars.ContextVar("factor")
scale = 1.0


class Step(ts.steps.Train):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.scale, self.notes = function, 0, 1.0, []
        self.table, self.rng, self.own = np.ones(2), np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.note = [].append
        self.register_buffer("running", torch.ones(()))

    def forward(self, module, batch):
        return self.function(self, module, *batch), batch[1]


class Meddle(ts.Op):
    """Calls ``function(step, module, number)`` after every nth batch."""

    def __init__(self, step, module, function, every):
        super().__init__()
        self.parts, self.function, self.every, self.seen = (step, module), function, every, 0

    def forward(self, output):
        self.seen += 1
        if self.seen % self.every == 0:
            self.function(*self.parts, self.seen // self.every)


def plain(step, module, inputs, labels):
    return F.cross_entropy(module(inputs), labels)


def scaled(read):
    return lambda step, module, inputs, labels: plain(step, module, inputs, labels) * read(step)


def penalty(step, module, inputs, labels):
    inputs = inputs.clone().requires_grad_()
    (slope,) = torch.autograd.grad(module(inputs).sum(), inputs, create_graph=True)
    return plain(step, module, inputs, labels) + slope.square().mean()


def logs(step, module, inputs, labels):
    logits = module(inputs)
    step.context.log("largest", logits.max())
    step.context.log("constant", 3)
    return F.cross_entropy(logits, labels)


def running_mean(step, module, inputs, labels):
    loss = plain(step, module, inputs, labels)
    step.running.mul_(0.9).add_(loss.data, alpha=0.1)
    return loss / step.running.clone()


def noisy_batch(step, module, inputs, labels):
    inputs += torch.randn(inputs.shape, generator=step.own).to(inputs.device)
    return plain(step, module, inputs, labels)


def constant(step, module, inputs, labels):
    shift = torch.tensor([1.0, 2.0, 3.0, 4.0], device=inputs.device)
    shift += inputs[0]
    return plain(step, module, inputs + shift, labels)


def sampled(step, module, inputs, labels):
    normal = torch.distributions.Normal(module(inputs), 0.5)
    return F.cross_entropy(normal.rsample(), labels) - 0.01 * normal.entropy().mean()


def seldom(step, module, inputs, labels):
    loss = plain(step, module, inputs, labels)
    return loss * 2 if inputs[0, 0] > 1.5 else loss


def skips(step, module, inputs, labels):
    return plain(step, module, inputs, labels) if inputs[0, 0] < 1.5 else 0 * module(inputs).sum()


def in_eval_mode(step, module, inputs, labels):
    module.eval()
    with torch.no_grad():
        teacher = module(inputs)
    module.train()
    return F.mse_loss(module(inputs), teacher) + plain(step, module, inputs, labels)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.view_as(value)

    @staticmethod
    def backward(context, gradient):
        return -SETTINGS["scale"] * gradient


def counts(step, module, inputs, labels):
    step.calls += 1
    return plain(step, module, inputs, labels) / step.calls


def appends(step, module, inputs, labels):
    step.notes.append(1)
    return plain(step, module, inputs, labels) / len(step.notes)


def counts_in_backward(step, module, inputs, labels):
    def hook(gradient):
        step.calls += 1
        return gradient / step.calls

    (logits := module(inputs)).register_hook(hook)
    return F.cross_entropy(logits, labels)


def counts_on_a_weight(step, module, inputs, labels):
    module[0].weight.calls = getattr(module[0].weight, "calls", 0) + 1
    return plain(step, module, inputs, labels) / module[0].weight.calls


def clips_weights(step, module, inputs, labels):
    for parameter in module.parameters():
        parameter.data = parameter.data.clamp(-0.3, 0.3)
    return plain(step, module, inputs, labels)


def rebinds_buffer(step, module, inputs, labels):
    step.running = step.running * 0.9
    return plain(step, module, inputs, labels) * step.running


def prints(step, module, inputs, labels):
    print(end="")
    return plain(step, module, inputs, labels)


def masked(step, module, inputs, labels):
    return plain(step, module, inputs, labels) + module(inputs)[inputs[:, 0] * inputs[:, 1] > 0].sum() / 100


def seeds(step, module, inputs, labels):
    step.own.manual_seed(1)
    return plain(step, module, inputs, labels)


def freeze(step, module, number):
    module[0].requires_grad_(number % 2 == 0)


def halve(module, inputs, output):
    return output / 2


def set_global(step, module, number):
    global scale
    scale = 1 / (1 + number)


def set_scale(step, module, number):
    step.scale = 1 / (1 + number)


def reset():
    global scale
    scale = SETTINGS["scale"] = 1.0
    PARSER.set("DEFAULT", "scale", "1")
    FACTOR.set(1)
    os.environ.pop("TORCHSTEPS_SCALE", None)


REPLAYED = {
    "plain": plain,
    "a gradient penalty": penalty,
    "logs": logs,
    "a buffer changed in place": running_mean,
    "the batch changed in place, with an own generator": noisy_batch,
    "a constant that is changed": constant,
    "a distribution": sampled,
    "a branch that is seldom taken": seldom,
    "modes that are put back": in_eval_mode,
    "by_step": scaled(lambda step: step.context.by_step(lambda n: min(1, n / 20) * step.scale)),
    "the epoch": scaled(lambda step: 1 + step.context.epoch // 2),
    "the weight": scaled(lambda step: step.context.weight / 4),
    "one_hot": lambda step, module, x, y: F.mse_loss(module(x), F.one_hot(y, 3).float()),
    "a weight's own gradient": lambda step, module, x, y: sum(p.sum() for p in module.parameters()),
    "a forward-mode derivative": lambda step, module, x, y: torch.func.jvp(module[0], (x,), (x,))[1].square().mean(),
    "checkpointing": lambda step, module, x, y: checkpoint(module[0], x, use_reentrant=False).square().mean(),
}
# The step, and what an op does now and then.
MEDDLED = {
    "an attribute": (scaled(lambda step: step.scale), set_scale),
    "an attribute by a computed name": (scaled(lambda step: getattr(step, "sca" + "le".lower())), set_scale),
    "a global": (scaled(lambda step: scale), set_global),
    "a dict, in a backward pass": (
        lambda step, module, x, y: F.cross_entropy(Reverse.apply(module(x)), y),
        lambda step, module, n: SETTINGS.update(scale=-1 / n),
    ),
    "a list": (scaled(lambda step: 1 + sum(step.notes)), lambda step, module, n: step.notes.append(0.5)),
    "an array": (scaled(lambda step: float(step.table[0])), lambda step, module, n: step.table.fill(1 / (1 + n))),
    "a tensor in place": (scaled(lambda step: step.running), lambda step, module, n: step.running.mul_(0.5)),
    "another tensor": (scaled(lambda s: s.running), lambda s, module, n: setattr(s, "running", s.running / 2)),
    "a new attribute": (scaled(lambda s: getattr(s, "late", 1)), lambda s, module, n: setattr(s, "late", 0.5)),
    "the environment": (
        scaled(lambda step: float(os.getenv("TORCHSTEPS_SCALE", "1"))),
        lambda step, module, n: os.environ.update(TORCHSTEPS_SCALE=str(1 / (1 + n))),
    ),
    "a ConfigParser": (
        scaled(lambda step: PARSER.getfloat("DEFAULT", "scale")),
        lambda step, module, n: PARSER.set("DEFAULT", "scale", str(1 / (1 + n))),
    ),
    "a ContextVar": (scaled(lambda step: FACTOR.get()), lambda step, module, n: FACTOR.set(1 / (1 + n))),
    "a view of a dict": (scaled(lambda step: sum(VALUES)), lambda step, module, n: SETTINGS.update(scale=1 / (1 + n))),
    "the mode": (plain, lambda step, module, n: module.train(n % 2 == 0)),
    "a frozen layer": (plain, freeze),
    "a hook": (plain, lambda step, module, n: module[0].register_forward_hook(halve)),
    "a hook on a weight": (plain, lambda step, module, n: module[0].weight.register_hook(torch.neg)),
    "new data for a weight": (plain, lambda s, module, n: setattr(module[0].weight, "data", module[0].weight.data / 2)),
    "another layer": (plain, lambda step, module, n: module.__setitem__(1, nn.Tanh() if n % 2 else nn.GELU())),
}
# The step, and some words of the warning.
REFUSED = {
    "a counter": (counts, "changes Step.calls"),
    "a list": (appends, "changes Step.notes"),
    "a list behind its method": (scaled(lambda step: step.note(1) or 1), "changes Step.note"),
    "a counter in a hook": (counts_in_backward, "changes Step.calls"),
    "a counter on a weight": (counts_on_a_weight, "changes Parameter.calls"),
    "a ContextVar": (scaled(lambda step: FACTOR.set(FACTOR.get() + 1) and 1), "changes the variable factor"),
    "a new buffer": (rebinds_buffer, "changes Step.running"),
    "new data": (clips_weights, "gives a tensor other data"),
    "the step": (scaled(lambda step: 1 / (1 + step.context.step)), "reads context.step.*by_step"),
    "the last loss": (scaled(lambda step: 1 + (step.context.loss is None)), "reads context.loss"),
    "Python's generator": (scaled(lambda step: random.random()), "Python's generator"),
    "NumPy's generator": (scaled(lambda step: np.random.rand()), "NumPy's generator"),
    "an own generator": (scaled(lambda step: step.rng.random()), "draws from Step.rng"),
    "a seed": (seeds, "seeds a generator"),
    "the clock": (scaled(lambda step: 1 + (time.time() < 0)), "calls time"),
    "print": (prints, "calls print"),
    "an iterator": (scaled(lambda step, ones=itertools.repeat(1): next(ones)), "an iterator"),  # noqa: B008
    "a list of tensors": (scaled(lambda step: torch.tensor([step.running, 1.0]).sum()), "torch.stack"),
    "the old constructor": (scaled(lambda step: torch.FloatTensor([step.running]).sum()), "torch.stack"),
    "NumPy's seed": (scaled(lambda step: np.random.seed(3) or 1), "seeds a generator"),
    "globals": (scaled(lambda step: globals()["scale"]), "calls globals"),
    "item": (lambda s, module, x, y: plain(s, module, x, y) * abs(x[0, 0].item()), "value of a tensor"),
    "tolist": (lambda s, module, x, y: plain(s, module, x, y) * (1 + y.tolist()[0]), "tolist"),
    "numpy": (lambda s, module, x, y: plain(s, module, x, y) * float(1 + y.cpu().numpy()[0]), "numpy"),
}
# These may go either way.
OTHERS = {
    "a mask": masked,
    "a frequent branch": lambda s, module, x, y: plain(s, module, x, y) * (2 if x[0, 0] > 0 else 1),
    "a tensor of tensors": lambda s, module, x, y: (
        plain(s, module, x, y) * torch.tensor([x[0, 0], x[1, 1]]).sum().item()
    ),
    "reentrant": lambda s, module, x, y: F.cross_entropy(
        module[1:](checkpoint(module[0], x.requires_grad_(), use_reentrant=True)), y
    ),
    "checkpointed dropout": lambda s, module, x, y: F.cross_entropy(checkpoint(module, x, use_reentrant=False), y),
    "a product": lambda s, module, x, y: module(x).sigmoid().prod(1).cumprod(0).sum(),
}
