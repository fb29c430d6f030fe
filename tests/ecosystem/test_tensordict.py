import pytest
import torch
from tensordict import TensorDict, tensorclass
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.utils.data import DataLoader

import torchsteps as ts
from tests import resuming
from tests.ecosystem.harness import check, train


def samples():
    inputs, labels = resuming.tensors(14)
    return TensorDict({"observed": {"inputs": inputs}, "labels": labels}, batch_size=[14])


def modules():
    return TensorDictSequential(
        TensorDictModule(resuming.network(), in_keys=[("observed", "inputs")], out_keys=["logits"]),
        TensorDictModule(nn.CrossEntropyLoss(reduction="none"), in_keys=["logits", "labels"], out_keys=["losses"]),
    )


def forward(model, batch):
    return model(batch)["losses"].mean(), batch.batch_size[0]


def as_it_is(batch):
    return batch


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        return module(batch)["losses"].mean()


@pytest.mark.parametrize("source", ["DataLoader", "Batches", "split", "generator"])
def test_batches_for_a_tensordict_module(tmp_path, source):
    def script():
        model = modules()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        loader = DataLoader(samples(), batch_size=4, shuffle=True, collate_fn=as_it_is)
        theirs = samples().split(4) if source == "split" else loader
        ours = ts.Batches(samples(), batch_size=4, shuffle=True) if source == "Batches" else theirs
        ours = (lambda: (batch for batch in loader)) if source == "generator" else ours

        def plain():
            for _ in range(2):
                yield {"loss": train(model, theirs, optimizer, forward)}

        return Learn() | ts.Optimize(optimizer) | ts.Iteration(model, ours) | ts.Epoch(2), model, plain

    check(script, tmp_path)


@pytest.mark.parametrize("collate", [None, list], ids=["stacked in a dict", "as a list"])
def test_tensordicts_as_the_samples(tmp_path, collate):
    if collate is None and torch.__version__ < "2.11":
        pytest.skip("a plain DataLoader cannot stack these with tensordict 0.14, and 0.15 needs torch 2.11")

    def of_samples(model, batch):
        return forward(model, torch.stack([row["sample"] for row in batch]) if collate else batch["sample"])

    class Stack(ts.steps.Train):
        def forward(self, module, batch):
            return of_samples(module, batch)[0]

    def script():
        model, data = modules(), DataLoader([{"sample": row} for row in samples()], 4, shuffle=True, collate_fn=collate)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

        def plain():
            for _ in range(2):
                yield {"loss": train(model, data, optimizer, of_samples)}

        return Stack() | ts.Optimize(optimizer) | ts.Iteration(model, data) | ts.Epoch(2), model, plain

    check(script, tmp_path)


def test_a_tensordict_as_the_output(tmp_path):
    class Report(ts.steps.Train):
        def forward(self, module, batch):
            batch = module(batch)
            return TensorDict({"loss": batch["losses"].mean(), "logits": batch["logits"]})

    def script():
        model, data = modules(), DataLoader(samples(), batch_size=4, shuffle=True, collate_fn=as_it_is)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

        def plain():
            logits = []
            model[0].module.register_forward_hook(lambda module, inputs, output: logits.append(output.detach()))
            for _ in range(2):
                yield {"loss": train(model, data, optimizer, forward), "spread": torch.cat(logits).std()}
                logits.clear()

        metrics = {"loss": ts.Select("loss") | ts.Mean(), "spread": ts.Select("logits") | ts.Collect() | torch.std}
        return Report() | ts.Optimize(optimizer) | ts.Iteration(model, data) | metrics | ts.Epoch(2), model, plain

    check(script, tmp_path)


def test_collecting_whole_tensordicts(tmp_path):
    class Predict(ts.steps.Eval):
        def forward(self, module, batch):
            return module(batch)

    def worst(outputs):
        assert outputs["observed"]["inputs"].shape == (14, 4)
        return outputs["losses"].max()

    def script():
        model, data = modules(), DataLoader(samples(), batch_size=4, collate_fn=as_it_is)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

        def plain():
            for _ in range(2):
                loss = train(model, data, optimizer, forward)
                with torch.no_grad():
                    outputs = torch.cat([model.eval()(batch) for batch in data])
                yield {"train/loss": loss, "predict/worst": worst(outputs)}

        stages = {
            "train": Learn() | ts.Optimize(optimizer) | ts.Iteration(model, data),
            "predict": Predict() | ts.Iteration(model, data) | {"worst": ts.Collect() | worst},
        }
        return stages | ts.Epoch(2), model, plain

    check(script, tmp_path, stops=[2, 4, 8])


@tensorclass
class Samples:
    inputs: torch.Tensor
    labels: torch.Tensor


def test_collecting_tensorclasses():
    class Echo(ts.steps.Eval):
        def forward(self, module, batch):
            return batch

    whole = Samples(*resuming.tensors(14), batch_size=[14])
    joined = (Echo() | ts.Iteration(None, whole.split(4)) | ts.Collect())()
    assert type(joined) is dict  # and no Samples with the batch size of its last part
    assert torch.equal(joined["inputs"], whole.inputs) and torch.equal(joined["labels"], whole.labels)


def test_a_tensorclass_as_the_batch(tmp_path):
    def of_fields(model, batch):
        return nn.functional.cross_entropy(model(batch.inputs), batch.labels), len(batch.labels)

    class Classify(ts.steps.Train):
        def forward(self, module, batch):
            return of_fields(module, batch)[0]

    def script():
        model = resuming.network()
        data = DataLoader(Samples(*resuming.tensors(14), batch_size=[14]), 4, shuffle=True, collate_fn=as_it_is)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

        def plain():
            for _ in range(2):
                yield {"loss": train(model, data, optimizer, of_fields)}

        return Classify() | ts.Optimize(optimizer) | ts.Iteration(model, data) | ts.Epoch(2), model, plain

    check(script, tmp_path)
