"""torchmetrics' wrappers keep their state in other metrics, and some of it outlasts an epoch."""

import torch
from torch import nn
from torchmetrics import MetricCollection, wrappers
from torchmetrics.classification import MulticlassAccuracy, MulticlassRecall
from torchmetrics.regression import MeanSquaredError

import torchsteps as ts
from tests import resuming
from tests.zoo.program import Program
from tests.zoo.programs.common import network, train


def accuracy(average="micro"):
    return MulticlassAccuracy(3, average=average)


def collection():
    return MetricCollection({"top": accuracy(), "recall": wrappers.ClasswiseWrapper(MulticlassRecall(3, average=None))})


def classes(logits, labels):
    return logits, labels


def columns(logits, labels):
    return logits, nn.functional.one_hot(labels, 3).float()


def tasks(logits, labels):
    return {"class": logits, "value": logits[:, 0]}, {"class": labels, "value": labels.float()}


METRICS = {
    "BootStrapper": (lambda: wrappers.BootStrapper(accuracy(), num_bootstraps=3), classes),
    "ClasswiseWrapper": (lambda: wrappers.ClasswiseWrapper(accuracy(None), labels=["a", "b", "c"]), classes),
    "LambdaInputTransformer": (lambda: wrappers.LambdaInputTransformer(accuracy(), torch.neg), classes),
    "MinMaxMetric": (lambda: wrappers.MinMaxMetric(accuracy()), classes),
    "MultioutputWrapper": (lambda: wrappers.MultioutputWrapper(MeanSquaredError(), 3), columns),
    "MultitaskWrapper": (lambda: wrappers.MultitaskWrapper({"class": accuracy(), "value": MeanSquaredError()}), tasks),
    "Running": (lambda: wrappers.Running(accuracy(), window=3), classes),
    "MetricCollection": (collection, classes),
    "arithmetic": (lambda: 1 - accuracy(), classes),
}


def named(value):
    return {f"score/{key}": item for key, item in value.items()} if isinstance(value, dict) else {"score": value}


class Learn(ts.steps.Train):
    def __init__(self, arguments):
        super().__init__()
        self.arguments = arguments

    def forward(self, module, inputs, labels):
        logits = module(inputs)
        return nn.functional.cross_entropy(logits, labels), *self.arguments(logits, labels)


def build(name):
    make, arguments = METRICS[name]
    summary = torch.std if name == "MultioutputWrapper" else None
    model, data, metric = network(), resuming.loader(22), make()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def forward(model, batch):
        logits = model(batch[0])
        metric.update(*arguments(logits.detach(), batch[1]))
        return nn.functional.cross_entropy(logits, batch[1]), len(logits)

    def plain(ranks):
        for _ in range(3):
            loss, value = train(ranks, model, data, optimizer, forward), metric.compute()
            yield {"loss": loss, **named(summary(value) if summary else value)}
            metric.reset()

    def pipe(iterate):
        score = ts.Select(1, 2) | metric
        metrics = {"loss": ts.Select(0) | ts.Mean(), "score": score | summary if summary else score}
        return Learn(arguments) | ts.Optimize(optimizer) | iterate(model, data) | metrics | ts.Epoch(3)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer})
