import pytest
import torch
import torchmetrics
from torchmetrics import MeanSquaredError, MetricCollection
from torchmetrics import classification as c

import torchsteps as ts
from tests.common import over, quiet


def batches(count=300):
    generator = torch.Generator().manual_seed(0)
    sizes = [1 + number % 5 for number in range(count)]
    return [(torch.randn(n, 3, generator=generator), torch.randint(3, (n,), generator=generator)) for n in sizes]


@pytest.mark.parametrize("select", [ts.Select(0, 1), ts.Select(preds=0, target=1), ts.Op()], ids=repr)
@pytest.mark.parametrize(
    "make",
    [
        lambda: c.MulticlassAccuracy(3),
        lambda: c.MulticlassAccuracy(3, top_k=2, average="micro", ignore_index=1),
        lambda: c.MulticlassConfusionMatrix(3),
        lambda: c.MulticlassAUROC(3),
        lambda: MetricCollection({"p": c.MulticlassPrecision(3), "r": c.MulticlassRecall(3)}, prefix="m_"),
    ],
)
def test_the_result_is_that_of_one_update_a_batch(make, select):
    data, plain = batches(140), make()
    for batch in data:
        plain.update(*batch)
    stage = over(data) | select | make()
    for _ in range(2):
        torch.testing.assert_close(stage(), plain.compute() if not hasattr(plain, "keys") else _numbers(plain))


def _numbers(collection):
    return {name: value.item() for name, value in collection.compute().items()}


def test_small_batches_are_joined_and_safe_from_later_changes():
    sizes, data, plain = [], batches(40), c.MulticlassAccuracy(3)

    class Noting(c.MulticlassAccuracy):
        def _update_state(self, tp, fp, tn, fn):
            sizes.append(int((tp + fn).sum()))
            super()._update_state(tp, fp, tn, fn)

    for batch in data:
        plain.update(*batch)
    ops = {"accuracy": Noting(3), "wipe": lambda batch: (batch[0].zero_(), ts.NOTHING)[1]}
    assert (over(data) | ops)() == {"accuracy": plain.compute().item()}
    assert sizes == [1, 119]


def test_a_binary_metric_decides_for_each_batch_whether_it_has_logits():
    data = [(torch.tensor([score]), torch.tensor([0])) for score in (0.2, 0.2, -3.0)]
    assert (over(data) | c.BinaryAccuracy())() == 1


def test_an_error_in_a_batch_that_was_held_back_names_it():
    data = batches(9)
    data[4] = torch.randn(5, 3), torch.arange(5)
    with pytest.raises(RuntimeError, match="failed on batch 5"):
        quiet(over(data) | c.MulticlassAccuracy(3))


def test_a_wrong_shape_fails_in_its_own_batch():
    data = batches(9)
    data[2] = torch.randn(3, 7), data[2][1]
    with pytest.raises(ValueError, match=r"raised in MulticlassAccuracy.*batch 3"):
        quiet(over(data) | c.MulticlassAccuracy(3))


def test_a_whole_output_is_refused_with_a_pointer_to_select():
    with pytest.raises(ts.PipeError, match=r"takes 2 arguments.*tuple of 3 items.*ts.Select\(1, 2\)"):
        quiet(over([(1, 2, 3)]) | MeanSquaredError())


def test_a_collection_gives_nested_names_and_a_silent_metric_none():
    metrics = {"m": MetricCollection({"p": c.MulticlassPrecision(3)}), "never": ts.Every(99, c.MulticlassRecall(3))}
    assert list(quiet(over(batches(5)) | metrics).last) == ["m/p"]


def test_joining_makes_no_large_matrix_in_deterministic_mode():
    class Counting(torchmetrics.classification.MulticlassAccuracy):
        def _update_state(self, tp, fp, tn, fn):
            sizes.append(int((tp + fn).sum()))
            super()._update_state(tp, fp, tn, fn)

    sizes, batches = [], [(torch.randint(40, (64,)), torch.randint(40, (64,))) for _ in range(30)]
    torch.use_deterministic_algorithms(True)
    try:
        (over(batches) | ts.Select(0, 1) | Counting(40))()
    finally:
        torch.use_deterministic_algorithms(False)
    assert sum(sizes) == 30 * 64 and max(sizes) <= 3 * 64


def test_a_tracker_gives_the_value_of_each_pass():
    pairs = [(torch.tensor([0, 1, 1]), torch.tensor([0, 0, 0])), (torch.tensor([1]), torch.tensor([1]))]
    tracker = torchmetrics.MetricTracker(c.MulticlassAccuracy(2, average="micro"), maximize=True)
    assert quiet(over(pairs) | {"accuracy": tracker} | ts.Epoch(2)).history == {"accuracy": [0.5, 0.5]}
