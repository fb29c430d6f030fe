"""On any number of ranks, metrics are those of one process that has each sample once."""

import os
import random
import warnings

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler
from torchmetrics import classification, regression, segmentation, wrappers

import torchsteps as ts
from tests.common import eval_step, over, quiet, train_step
from tests.forking import Raised, on_ranks
from tests.resuming import StopAt

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


class Detections(torchmetrics.Metric):
    """Like mAP, it keeps an entry for each image in several lists. It computes all that it has kept."""

    def __init__(self):
        super().__init__()
        for name in ("boxes", "names", "unused"):
            self.add_state(name, [], None)
        self.add_state("scores", [], "cat")
        self.add_state("areas", torch.empty(0), "cat")
        self.add_state("smoothed", torch.ones((), dtype=torch.long), "sum")

    def update(self, images):
        for name, boxes in images:
            self.boxes.append(boxes)
            self.names.append(name)
            self.scores.append(boxes.flatten().float())
            self.areas = torch.cat([self.areas, boxes.float().sum(-1).flatten()])
            self.smoothed += 1

    def compute(self):
        boxes = [(x.dtype, tuple(x.shape), x.tolist()) for x in self.boxes]
        return repr((self.names, boxes, torch.cat(self.scores).tolist(), self.areas.tolist(), int(self.smoothed)))


def images(rng):
    def boxes():
        found = torch.tensor([[rng.randint(0, 9) for _ in range(4)] for _ in range(rng.randint(0, 2))])
        return found.to(rng.choice([torch.int64, torch.float32, torch.bool]))

    return [(f"image {rng.randint(0, 99)}", boxes()) for _ in range(rng.randint(1, 3))]


def batches(seed, count):
    rng, generator, found = random.Random(seed), torch.Generator().manual_seed(seed), []
    for size in [rng.randint(2, 5) for _ in range(count)]:
        values = torch.randn(2, size, generator=generator, dtype=torch.float64)
        labels = torch.arange(size) % 3
        logits = torch.randn(size, 3, generator=generator)
        masks = torch.randint(2, (2, size, 2, 2, 2), generator=generator)
        found.append({"loss": values[0].mean(), "x": values[0], "y": values[1], "logits": logits, "labels": labels})
        found[-1] |= {"images": images(rng), "masks": masks[0], "truth": masks[1], "waves": torch.complex(*values)}
    return found


def metrics():
    """Each with the keys of its arguments."""
    classes = "logits", "labels"
    both = {"f1": classification.MulticlassF1Score(3), "recall": classification.MulticlassRecall(3, average=None)}
    return {
        "detections": (Detections(), ["images"]),
        "wrapped": (wrappers.LambdaInputTransformer(classification.MulticlassAUROC(3), torch.neg), classes),
        "accuracy": (classification.MulticlassAccuracy(3), classes),
        "arithmetic": (1 - classification.MulticlassAccuracy(3), classes),
        "collection": (torchmetrics.MetricCollection(both), classes),
        "pearson": (regression.PearsonCorrCoef(), ["x", "y"]),
        "spearman": (regression.SpearmanCorrCoef(), ["x", "y"]),
        "largest": (torchmetrics.MaxMetric(), ["x"]),
        "cat": (torchmetrics.CatMetric(), ["x"]),
        "iou": (segmentation.MeanIoU(), ["masks", "truth"]),  # It learns its number of classes from a batch.
    }


def by_hand(data):
    results = {}
    for name, (metric, keys) in metrics().items():
        for batch in data:
            metric.update(*(batch[key] for key in keys))
        value = metric.compute()
        results |= {f"{name}/{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    joined = {key: torch.cat([batch[key] for batch in data]) for key in ("x", "waves")}
    loss = sum(batch["loss"] * len(batch["x"]) for batch in data) / len(joined["x"])
    results |= {"all": joined["x"], "mean": joined["waves"].mean(), "sum": joined["waves"].sum()}
    return {"plain/loss": loss, **{f"full/{name}": value for name, value in results.items()}}


def stages(data):
    branches = {name: ts.Select(*keys) | metric for name, (metric, keys) in metrics().items()}
    branches |= {"all": ts.Select("x") | ts.Collect(), "mean": ts.Select("waves") | ts.Mean()}
    branches |= {"sum": ts.Select("waves") | ts.Sum()}
    stage = over(data, weight=lambda batch: len(batch["x"]))
    return {"full": stage | branches, "plain": stage}


def assert_as_by_hand(last, data):
    assert not isinstance(last, Raised), last
    for name, value in by_hand(data).items():
        if isinstance(value, str):
            assert last[name] == value
        else:
            assert torch.as_tensor(last[name]).tolist() == pytest.approx(value.tolist(), abs=1e-5), name


SIZES = list(enumerate([1, 2, 4, 8]))  # a seed, and the number of batches


def evaluate_all():
    return [quiet(stages(batches(*size)) | ts.Epoch(2)).last for size in SIZES]


@pytest.mark.filterwarnings("ignore:.*(positive samples|save all targets|variance)")
def test_metrics_are_those_of_one_process():
    for results in on_ranks(3, evaluate_all):
        assert not isinstance(results, Raised), results
        for last, size in zip(results, SIZES, strict=True):
            assert_as_by_hand(last, batches(*size))


class Counts(torchmetrics.Metric):
    """Like FID with its real images, it keeps its state from pass to pass."""

    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("counts", torch.tensor(0), "sum")

    def update(self, size):
        self.counts = self.counts + torch.ones(size, dtype=torch.long)

    def compute(self):
        return self.counts.sum()

    def reset(self):
        counts = self.counts
        super().reset()
        self.counts = counts


def count(sizes):
    branches = {"all": Counts(), "own": Counts(sync_on_compute=False)}
    return quiet(over(sizes) | branches | ts.Epoch(2)).history


def test_a_metric_keeps_its_own_ways():
    assert on_ranks(2, count, [2, 2, 2]) == [{"all": [6, 12], "own": [4, 8]}, {"all": [6, 12], "own": [2, 4]}]


def test_states_that_cannot_be_joined_are_named():
    for error in on_ranks(2, count, [2, 3]):
        assert error.kind == "PipeError" and "'counts' of Counts has the shapes [(2,), (3,)]" in error.text


def resume(folder, name, stop):
    warnings.simplefilter("ignore")
    run = {name: stages(batches(0, 13))[name]} | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(folder / name)
    return quiet(run)


def resume_both(folder, stop):
    reports = [resume(folder, name, stop) for name in ("full", "plain")]
    return reports[0].last | reports[1].last


@pytest.mark.filterwarnings("ignore:.*(positive samples|save all targets|variance)")
@pytest.mark.parametrize("sizes", [(2, 2, 3, 1), (1, 3, 2)])
def test_metrics_outlast_resumes_on_other_numbers_of_ranks(tmp_path, sizes):
    for size in sizes[:-1]:
        assert on_ranks(size, resume_both, tmp_path, 1) == [{}] * size
    for last in on_ranks(sizes[-1], resume_both, tmp_path, None):
        assert_as_by_hand(last, batches(0, 13))


class InOrder(Sampler):
    """Another library's sampler, which gives each rank one stretch of the data."""

    def __init__(self, samples, num_replicas, rank):
        self.num_replicas, self.rank, self.each = num_replicas, rank, -(-samples // num_replicas)
        self.indices = [index % samples for index in range(self.each * rank, self.each * (rank + 1))]

    def __iter__(self):
        return iter(self.indices)

    def __len__(self):
        return self.each


def sampled(size, folder):
    rank, found = int(os.environ["RANK"]), {}
    warnings.simplefilter("error")

    def sampler(samples=11, **options):
        return DistributedSampler(range(samples), size, rank, **options)

    def collect(loader, step=None, **options):
        step = step or eval_step(lambda module, batch: batch)
        return (step | ts.Iteration(None, loader, **options) | ts.Collect())().tolist()

    rng = random.Random(0)
    for _ in range(12):
        samples, options = rng.randint(1, 20), {"shuffle": rng.random() < 0.5, "drop_last": rng.random() < 0.5}
        loader = DataLoader(range(samples), rng.randint(1, 4), sampler=sampler(samples, **options))
        assert ts.Trainer().predict(nn.Identity(), loader).tolist() == list(range(samples)), options
        assert isinstance(loader.sampler, DistributedSampler)
    loader = DataLoader(range(11), 2, sampler=sampler())
    found["once"] = [
        collect(lambda: loader),
        collect(DataLoader(range(11), batch_sampler=BatchSampler(sampler(), 2, False))),
        collect(DataLoader(range(11), None, sampler=sampler())),
        collect(DataLoader(range(11), 2, sampler=InOrder(11, size, rank))),
        collect(DataLoader(range(11), 2, sampler=sampler(), num_workers=1, persistent_workers=True)),
    ]
    run = over(loader) | {"sum": ts.Sum(), "mean": ts.Mean()} | ts.Epoch(2)
    run.check(verbose=False)
    quiet(run, epochs=1)
    found["sums"] = quiet(run, epochs=2).history
    for stop in (1, None):
        report = quiet(over(loader) | {"all": ts.Collect()} | ts.Epoch(1) | StopAt(stop) | ts.Checkpoint(folder))
    found["once"].append(report.resumed_from and report.last["all"].tolist())
    found["as given"] = collect(loader, sharded=True)
    found["training"] = collect(loader, train_step(lambda module, batch: batch))
    found["a part"] = collect(loader, limit=1)
    found["a subset"] = collect(DataLoader(range(30), 2, sampler=sampler(12)))
    return found


def test_a_distributed_sampler_gives_each_sample_once_and_in_order(tmp_path):
    shares = [list(DistributedSampler(range(11), 3, rank)) for rank in range(3)]
    padded = [index for start in (0, 2) for share in shares for index in share[start : start + 2]]
    for found in on_ranks(3, sampled, 3, tmp_path):
        assert not isinstance(found, Raised), found
        assert found["once"] == [list(range(11))] * 6
        assert found["sums"] == {"sum": [55, 55], "mean": [5, 5]}
        assert found["as given"] == found["training"] == padded and found["a part"] == padded[:6]
        assert sorted(found["a subset"]) == list(range(12))
