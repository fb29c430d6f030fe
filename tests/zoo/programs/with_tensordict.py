"""A ``TensorDict`` or a tensorclass as a sample, as a batch and as an output."""

import torch
from tensordict import TensorDict, tensorclass
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.utils.data import DataLoader

import torchsteps as ts
from tests import resuming
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, network, train

EPOCHS = 3


@tensorclass
class Samples:
    inputs: torch.Tensor
    labels: torch.Tensor


def samples():
    inputs, labels = resuming.tensors(14)
    return TensorDict({"observed": {"inputs": inputs}, "labels": labels}, batch_size=[14])


def modules():
    return TensorDictSequential(
        TensorDictModule(network(), in_keys=[("observed", "inputs")], out_keys=["logits"]),
        TensorDictModule(nn.CrossEntropyLoss(reduction="none"), in_keys=["logits", "labels"], out_keys=["losses"]),
    )


def forward(model, batch):
    return model(batch)["losses"].mean(), batch.batch_size[0]


def as_it_is(batch):
    return batch


def inputs_of(batch):
    return batch["observed", "inputs"].tolist()


def shuffled(dataset):
    return DataLoader(dataset, batch_size=4, shuffle=True, collate_fn=as_it_is)


def classify(model, theirs, ours, forward, samples):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def plain(ranks):
        for _ in range(EPOCHS):
            yield {"loss": train(ranks, model, theirs, optimizer, forward)}

    def pipe(iterate):
        return Learn(forward) | ts.Optimize(optimizer) | iterate(model, ours) | ts.Epoch(EPOCHS)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, samples)


def as_batches(source):
    loader = shuffled(samples())
    ours = {
        "DataLoader": loader,
        "Batches": ts.Batches(samples(), batch_size=4, shuffle=True),
        "split": samples().split(4),
        "generator": lambda: (batch for batch in loader),
    }[source]
    return classify(modules(), ours if source == "split" else loader, ours, forward, inputs_of)


def as_samples(is_listed):
    def stacked(batch):
        return torch.stack([row["sample"] for row in batch]) if is_listed else batch["sample"]

    def of_samples(model, batch):
        return forward(model, stacked(batch))

    data = DataLoader([{"sample": row} for row in samples()], 4, shuffle=True, collate_fn=list if is_listed else None)
    return classify(modules(), data, data, of_samples, lambda batch: inputs_of(stacked(batch)))


def of_a_tensorclass():
    def of_fields(model, batch):
        return nn.functional.cross_entropy(model(batch.inputs), batch.labels), len(batch.labels)

    data = shuffled(Samples(*resuming.tensors(14), batch_size=[14]))
    return classify(network(), data, data, of_fields, lambda batch: batch.inputs.tolist())


class Report(ts.steps.Train):
    def forward(self, module, batch):
        batch = module(batch)
        return TensorDict({"loss": batch["losses"].mean(), "logits": batch["logits"]})


class Predict(ts.steps.Eval):
    def forward(self, module, batch):
        return module(batch)


def worst(outputs):
    assert outputs["observed"]["inputs"].shape == (14, 4)
    return outputs["losses"].max()


def as_outputs():
    model, data = modules(), shuffled(samples())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def plain(ranks):
        logits = []

        def noting(model, batch):
            loss, count = forward(model, batch)
            logits.append(batch["logits"].detach())
            return loss, count

        for _ in range(EPOCHS):
            logits.clear()
            yield {"train/loss": train(ranks, model, data, optimizer, noting)}
            yield {"train/spread": torch.cat(ranks.gather(logits)).std()}
            with torch.no_grad():
                outputs = [model.eval()(batch) for batch in ranks.share(data)]
            yield {"predict/worst": worst(torch.cat(ranks.gather(outputs)))}

    def pipe(iterate):
        metrics = {"loss": ts.Select("loss") | ts.Mean(), "spread": ts.Select("logits") | ts.Collect() | torch.std}
        stages = {
            "train": Report() | ts.Optimize(optimizer) | iterate(model, data) | metrics,
            "predict": Predict() | iterate(model, data) | {"worst": ts.Collect() | worst},
        }
        return stages | ts.Epoch(EPOCHS)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, inputs_of)
