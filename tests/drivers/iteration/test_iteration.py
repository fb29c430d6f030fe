import collections
import dataclasses
import gc
import itertools
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from tests.common import Check, Echo, Kit, Learn, dataset, eval_step, linear, loader, over, quiet, train_step


def test_a_cut_pass_goes_on_and_starts_the_data_again():
    stage = over([0, 1, 2, 3, 4], batches=3)
    assert [list(stage) for _ in range(3)] == [[0, 1, 2], [3, 4, 0], [1, 2, 3]]


def test_data_may_be_a_function_endless_or_none():
    assert [list(stage) for stage in [over(lambda: iter("ab"))] * 2] == [["a", "b"]] * 2
    assert [list(stage) for stage in [over(itertools.count(), batches=2)] * 2] == [[0, 1], [2, 3]]
    assert list(eval_step(lambda module, batch: [batch]) | ts.Iteration(None, None, batches=2)) == [[None]] * 2


def test_it_never_reads_ahead_and_validation_follows_the_cut():
    events = []

    def stream():
        for number in itertools.count(1):
            events.append(f"read {number}")
            yield number

    quiet({"train": over(stream, batches=5) | events.append, "valid": over(["v"]) | events.append} | ts.Epoch(2))
    pairs = [[f"read {number}", number] for number in range(1, 11)]
    assert events == [*itertools.chain(*pairs[:5]), "v", *itertools.chain(*pairs[5:]), "v"]


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (list, {}, "list is empty"),
        (list, {"batches": 3}, "list is empty"),
        (lambda: loader(3, drop_last=True), {}, "3 samples do not fill one batch.*drop_last"),
        (lambda: (n for n in range(2)), {}, "generator, which can be read only once.*function that makes it"),
    ],
)
def test_a_pass_with_no_batch_names_the_cause(data, options, words):
    with pytest.raises(ts.PipeError, match=words):
        quiet(over(data(), **options) | ts.Epoch(2))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: over(torch.zeros(3)), "ts.Batches.*DataLoader"),
        (lambda: over({"x": torch.zeros(3)}), "ts.Batches.*DataLoader"),
        (lambda: over(dataset()), "DataLoader.*ts.Batches"),
        (lambda: over(None), "batches=n"),
        (lambda: over([1], batches=0), "batches must be a whole number of 1 or more"),
        (lambda: over([1], batches=2.5), "batches must be a whole number"),
        (lambda: over([1], weight=3), "weight must be a function"),
        (lambda: list(over([1], weight=lambda batch: -1)), "0 or more.*gave -1"),
        (lambda: list(over([1], weight=lambda batch: torch.ones(2))), "one number"),
        (lambda: over([1], mode="test"), "'train', 'eval'"),
        (lambda: over([1], progress=dict), "LoopProgress"),
        (lambda: ts.Iteration(nn.ReLU, [1]), r"ReLU\(\.\.\.\)"),
        (lambda: ts.Iteration(loader(), linear()), "Swap"),
        (lambda: ts.Iteration(None, [1])(), "nothing on its left"),
        (lambda: iter(over([1]) | ts.Epoch(1)), "last driver is an Iteration"),
    ],
)
def test_bad_input(build, words):
    with pytest.raises(ts.PipeError, match=words):
        build()


@pytest.mark.parametrize(
    ("batch", "samples"),
    [(torch.zeros(3, 2), 3), ({"id": ["a"], "x": torch.zeros(5)}, 5), (("name", torch.zeros(2)), 2), (["a", "b"], 2)],
)
def test_the_default_weight_is_the_number_of_samples(batch, samples):
    assert list(over([batch]) | (lambda _: ts.Op().context.weight)) == [samples]


def test_the_module_may_be_any_object():
    module = object()
    assert list(eval_step(lambda module, batch: module) | ts.Iteration(module, [1])) == [module]


Sample = collections.namedtuple("Sample", "x name")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    size: int


def moved(batch):
    return next(iter(eval_step(lambda module, batch: [batch], device="meta") | ts.Iteration(None, [batch])))[0]


def test_tensors_move_and_types_and_other_leaves_stay():
    x = torch.zeros(2)
    batch = {
        "named": Sample(x, "a"),
        "list": [x, "b", None],
        "ordered": collections.OrderedDict(x=x),
        "f": Frozen(x, 2),
    }
    result = moved(batch)
    assert {key: type(item) for key, item in result.items()} == {key: type(item) for key, item in batch.items()}
    assert all(t.is_meta for t in (result["named"].x, result["list"][0], result["ordered"]["x"], result["f"].x))
    assert (result["named"].name, result["list"][1:], result["f"].size) == ("a", ["b", None], 2)
    assert batch["ordered"]["x"] is x


def test_a_batch_encoding_moves():
    from transformers.tokenization_utils_base import BatchEncoding

    batch = BatchEncoding({"input_ids": torch.zeros(2, 3), "text": ["a", "b"]}, n_sequences=1)
    result = moved(batch)
    assert type(result) is BatchEncoding and result.input_ids.is_meta and result["text"] == ["a", "b"]
    assert result.n_sequences == 1 and not batch.input_ids.is_meta


@pytest.mark.parametrize("asked", [True, False])
def test_the_device_is_the_steps_or_else_the_modules(asked):
    class Where(ts.steps.Eval):
        def forward(self, module, batch):
            return self.device, module.weight.device, self.criterion.weight.device, batch.device

    step = Where(nn.CrossEntropyLoss(torch.ones(3)), device="meta" if asked else None)
    model = linear() if asked else linear().to("meta")
    assert list(step | ts.Iteration(model, [torch.zeros(1)])) == [(torch.device("meta"),) * 4]


def test_devices_that_cannot_work_are_refused():
    with pytest.raises(ts.PipeError, match="different devices: cpu, meta"):
        quiet({"a": Echo(device="cpu"), "b": Echo(device="meta")} | ts.Iteration(None, [1]))
    with pytest.raises(ts.PipeError, match="'cuda:99' is not available"):
        quiet(Echo(device="cuda:99") | ts.Iteration(None, [1]))


@pytest.mark.parametrize("grad", [True, False])
def test_the_body_of_a_streaming_loop_runs_in_the_callers_grad_mode(grad):
    kit = Kit()
    with torch.set_grad_enabled(grad):
        for stage in (kit.train(), kit.valid()):
            assert {(torch.is_grad_enabled(), ts.Op().context.root) for _ in stage} == {(grad, None)}
    assert kit.optimizer.state


def test_a_stream_with_no_optimizer_keeps_its_graph_for_the_caller():
    kit = Kit()
    assert all(loss.requires_grad for loss, *_ in Learn(kit.criterion) | ts.Iteration(kit.model, kit.data))


def test_breaking_out_puts_modes_back_and_the_next_pass_starts_anew():
    model = linear()
    stage = Echo() | ts.Iteration(model, [1, 2, 3])
    for _ in stage:
        assert not model.training
        break
    assert model.training and list(stage) == [1, 2, 3]


def test_streams_can_be_zipped_and_end_with_what_accumulators_emit():
    assert list(zip(over([1, 2]), over(["a", "b"]), strict=True)) == [(1, "a"), (2, "b")]
    assert list(over([1, 2]) | ts.Sum()) == [3]


def test_a_bare_iteration_makes_another_pass():
    stage = over([1.0, 3.0])
    assert [quiet(stage).history for _ in range(2)] == [{"loss": [2]}, {"loss": [2, 2]}]
    assert stage() == {"loss": 2}


def test_no_loss_is_reported_where_there_is_none():
    assert quiet(over([torch.zeros(3), "text", torch.tensor(1)])).last == {}


@pytest.mark.parametrize("optimize", [True, False])
def test_an_op_that_keeps_outputs_keeps_no_graph(optimize):
    kit, kept, hidden = Kit(), [], []
    kit.model[3].register_forward_hook(lambda module, args, output: hidden.append(weakref.ref(output)))
    step = Learn(kit.criterion) | ts.Optimize(kit.optimizer) if optimize else Learn(kit.criterion)
    quiet(step | ts.Iteration(kit.model, kit.data) | kept.append)
    assert len(kept) == 6 and not any(tensor.requires_grad for output in kept for tensor in output)
    assert not any(reference() is not None for reference in hidden)


def test_a_batch_and_its_output_are_freed_before_the_next_is_read():
    alive = weakref.WeakValueDictionary()

    def stream():
        for number in range(3):
            assert not alive
            yield alive.setdefault(number, torch.ones(2, 3))

    stage = eval_step(lambda m, batch: (batch.sum(), batch)) | ts.Iteration(None, stream) | ts.Select(1) | ts.Mean()
    assert stage() == 1


@pytest.mark.slow
def test_memory_is_flat_over_100_000_batches():
    blocks = []

    def measure(_):
        gc.collect(1)
        blocks.append(sys.getallocatedblocks())

    loss = torch.ones(())
    ops = {"loss": ts.Mean(), "blocks": ts.Every(20_000, ts.pipe(measure, lambda _: ts.NOTHING))}
    quiet(eval_step(lambda module, batch: loss + 1) | ts.Iteration(None, None, batches=100_000) | ops)
    assert len(blocks) == 5 and blocks[-1] - blocks[0] < 1000


def test_no_value_is_read_from_its_device_during_a_batch():
    reads = collections.Counter()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "__float__", "__int__", "__bool__", "numpy"):
                if ts.Op().context.stage and not ts.Op().context.progress.batches.is_last_batch:
                    reads[function.__name__] += 1
            return function(*args, **kwargs or {})

    kit = Kit(linear, torch.optim.SGD, list(loader(80)))
    metrics = {
        "loss": ts.Select(0) | ts.Mean(),
        "running": ts.Select(0) | ts.Mean(every=3),
        "each": ts.Select(0),
        "logits": ts.Select(1) | ts.Collect(),
    }
    train = kit.train(accumulate=2, clip_norm=1, log=("lr", "grad_norm"))
    with Watch():
        report = ({"a": train | metrics, "b": train} | ts.Epoch(2) | ts.EarlyStop("a/loss", 3)).run()
    assert not reads and len(report.history["a/each"]) == 40


def test_validation_inside_training_shares_metrics_and_no_samples():
    metrics = {"mean": ts.Mean(), "sum": ts.Sum()}
    report = quiet(over([1, 2, 3, 6]) | {**metrics, "valid": ts.Every(2, over([100, 200]) | metrics)})
    assert report.history == {"valid/mean": [150, 150], "valid/sum": [300, 300], "mean": [3], "sum": [12]}


def test_one_metric_serves_two_iterations():
    kit, metrics = Kit(), {"accuracy": ts.Select(1, 2) | MulticlassAccuracy(3, average="micro")}
    inner = Check(kit.criterion) | ts.Iteration(kit.model, kit.held_out) | metrics
    outer = Check(kit.criterion) | ts.Iteration(kit.model, kit.data)
    together = quiet(outer | {**metrics, "inner": ts.Every(2, inner)}).last
    assert together == {"accuracy": (outer | metrics)()["accuracy"], "inner/accuracy": inner()["accuracy"]}


def test_a_stop_iteration_in_a_step_does_not_end_the_pass_quietly():
    with pytest.raises(StopIteration):
        quiet(train_step(lambda module, batch: next(iter(()))) | ts.Iteration(None, [1]))
