"""With ``Capture()`` a pipe gives the bits that it gives without, whatever its step does."""

import collections
import cProfile
import dataclasses
import os
import random
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from tests import resuming
from tests.capture import steps
from tests.common import Check, Kit, Learn, assert_same, dataset, eval_step, quiet, train_step, weights
from tests.devices.chosen import DEVICE
from tests.forking import on_ranks
from tests.resuming import outcome, with_stops
from tests.state.trials import listening

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


def build(captures, function, meddle=None, every=17, make=network, samples=80, epochs=3, optimizer=None, **options):
    ts.seed(0)
    steps.reset()
    model, step = make().to(DEVICE), steps.Step(function)
    optimize = ts.Optimize((optimizer or torch.optim.Adam)(model.parameters(), 0.01), **options)
    data = ts.Batches(dataset(samples), batch_size=4, shuffle=True)
    ops = [steps.Meddle(step, model, meddle, every)] if meddle else []
    return ts.pipe(step, optimize, *[ts.Capture()] * captures, ts.Iteration(model, data), *ops, ts.Epoch(epochs)), model


def both(build, *args, **options):
    """Asserts the same bits and the same random numbers afterwards. Returns the replayed batches and the warnings."""
    found = []
    for captures in (False, True):
        run, model = build(captures, *args, **options)
        with listening() as said:
            report = quiet(run)
        found.append((repr(outcome(report, model)), torch.rand(()).item(), random.random()))
    assert found[0] == found[1]
    return sum(report.replayed.values()), said


@pytest.mark.parametrize("name", steps.REPLAYED)
def test_an_ordinary_step_is_replayed(name):
    replayed, said = both(build, steps.REPLAYED[name])
    assert replayed >= 44 and said == []


@pytest.mark.parametrize("name", steps.MEDDLED)
def test_what_an_op_changes_is_followed(name):
    replayed, said = both(build, *steps.MEDDLED[name])
    assert replayed >= 40 and said == []


@pytest.mark.parametrize("name", steps.REFUSED)
def test_a_step_that_cannot_be_replayed_runs_as_it_is_and_says_once_where(name):
    function, words = steps.REFUSED[name]
    replayed, (text,) = both(build, function)
    assert replayed == 0 and re.search(words, text) and re.search(r"capture.steps\.py:\d+", text), text


def test_the_line_is_the_one_at_fault():
    _, (text,) = both(build, steps.counts)
    number = int(re.search(r"steps\.py:(\d+)", text)[1])
    assert Path(steps.__file__).read_text().splitlines()[number - 1].strip() == "step.calls += 1"


def test_an_attribute_that_changes_in_every_batch_is_named():
    _, (text,) = both(build, *steps.MEDDLED["an attribute"], every=1)
    assert re.search("reads scale, which keeps changing.*by_step", text)


@pytest.mark.parametrize("name", steps.OTHERS)
def test_odd_steps(name):
    assert len(both(build, steps.OTHERS[name])[1]) <= 1


def test_without_torchscript(monkeypatch):
    monkeypatch.delattr(torch._C, "_create_function_from_graph")
    for name in ("a gradient penalty", "a distribution"):
        assert both(build, steps.REPLAYED[name]) == (54, [])


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(2, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, inputs):
        return self.head(self.layer(inputs.view(-1, 2, 2))[0][:, -1])


class Embedded(nn.Embedding):
    def forward(self, inputs):
        return super().forward((inputs > 0).long()).mean(1)


def convolutional():
    layers = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 3)).to(memory_format=torch.channels_last)


def attentive():
    layer = nn.TransformerEncoderLayer(2, 1, 8, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), layer, nn.Flatten(), nn.Linear(4, 3))


MODELS = {
    "convolutional": convolutional,
    "attentive": attentive,
    "LSTM": lambda: Recurrent(nn.LSTM),
    "GRU": lambda: Recurrent(nn.GRU),
    "embedding": lambda: Embedded(2, 3),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_kinds_of_layers(name):
    replayed, said = both(build, steps.plain, make=MODELS[name], epochs=1)
    assert replayed >= 14 and said == []


def test_sparse_gradients_are_right():
    sparse = {"make": lambda: Embedded(2, 3, sparse=True), "optimizer": torch.optim.SGD, "accumulate": 2}
    assert "sparse" in both(build, steps.plain, **sparse)[1][0]


def random_pipe(captures, seed):
    rng = random.Random(seed)
    function, meddle = rng.choice([*steps.REPLAYED.values(), *steps.OTHERS.values()]), None
    if (kind := rng.random()) < 0.25:
        function = rng.choice([x for name, (x, _) in steps.REFUSED.items() if name != "the last loss"])
    elif kind < 0.55:
        names = "an attribute", "a list", "an array", "a tensor in place", "the mode", "a frozen layer"
        function, meddle = steps.MEDDLED[rng.choice(names)]
    kinds = [nn.Tanh, nn.ReLU, nn.GELU, lambda: nn.Dropout(0.3), lambda: nn.BatchNorm1d(6), lambda: nn.LayerNorm(6)]
    kinds = rng.choices([*kinds, lambda: nn.Linear(6, 6)], k=rng.randint(1, 4))
    optimizer = rng.choice([torch.optim.SGD, torch.optim.RMSprop, lambda *args: torch.optim.AdamW(*args, fused=True)])
    options = {
        "accumulate": rng.choice([1, 1, 2, 3]),
        "clip_norm": rng.choice([None, 0.5]),
        "scheduler": rng.choice([None, torch.optim.lr_scheduler.CosineAnnealingLR]),
        "log": rng.choice([(), ("lr", "grad_norm")]),
    }
    if options["scheduler"]:
        options["scheduler"] = lambda optimizer, total: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    sizes = {"every": rng.choice([1, 5, 9]), "samples": rng.choice([40, 42, 43]), "optimizer": optimizer}

    def make():
        return nn.Sequential(nn.Linear(4, 6), *(kind() for kind in kinds), nn.Linear(6, 3))

    return build(captures, function, meddle, make=make, **sizes, **options)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCHSTEPS_SEEDS", 20))))
def test_random_models_and_steps_also_across_a_resume(seed, tmp_path):
    both(random_pipe, seed)
    run, model = random_pipe(False, seed)
    expected, rng = outcome(quiet(run), model), random.Random(seed)
    forms = iter([True, rng.random() < 0.7, True])  # A checkpoint does not care.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = with_stops(lambda: random_pipe(next(forms), seed), tmp_path, [rng.randint(1, 12) for _ in range(2)])
    assert repr(found) == repr(expected)


def test_the_plain_loop_with_metrics_validation_and_short_batches():
    kit = Kit()
    for _ in range(10):
        for batch in kit.data:
            kit.loss(batch).backward()
            kit.optimizer.step()
            kit.optimizer.zero_grad()
    expected, kit = weights(kit.model), Kit()
    metrics = {"loss": ts.Select(0) | ts.Mean(), "accuracy": ts.Select(1, 2) | MulticlassAccuracy(3, average="micro")}
    train = Learn(kit.criterion) | ts.Optimize(kit.optimizer) | ts.Capture() | ts.Iteration(kit.model, kit.data)
    valid = (
        Check(kit.criterion)
        | ts.Capture()
        | ts.Iteration(kit.model, [kit.held_out.dataset[i : i + 3] for i in (0, 3, 6)])
    )
    report = quiet({"train": train | metrics, "valid": valid | metrics} | ts.Epoch(10))
    inputs, labels = kit.held_out.dataset.tensors

    assert_same(weights(kit.model), expected)
    assert report.last["valid/loss"] == pytest.approx(kit.criterion(kit.model.eval()(inputs), labels).item())
    assert report.replayed == {"train": 50, "valid": 25} and "50 batches of train replayed" in repr(report)


def gan(captures, accumulate):
    ts.seed(0)
    maker, critic = network().to(DEVICE), nn.Sequential(nn.Linear(3, 8), nn.LeakyReLU(), nn.Linear(8, 1)).to(DEVICE)

    def judge(modules, batch):
        return F.softplus(critic(maker(torch.randn_like(batch[0])).detach()) - critic(batch[0][:, :3])).mean()

    def fool(modules, batch):
        return F.softplus(-critic(maker(torch.randn_like(batch[0])))).mean()

    d = train_step(judge) | ts.Optimize(torch.optim.Adam(critic.parameters()), accumulate=accumulate)
    g = train_step(fool) | ts.Optimize(torch.optim.Adam(maker.parameters()))
    data = ts.Iteration((maker, critic), ts.Batches(dataset(80), batch_size=4))
    return ts.pipe({"d": d, "g": ts.Every(2, g)}, *[ts.Capture()] * captures, data, ts.Epoch(3)), (maker, critic)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_gan(accumulate):
    replayed, said = both(gan, accumulate)
    assert replayed >= 50 and said == []


def test_recordings_last_from_run_to_run_and_check_leaves_none():
    run, model = build(True, steps.plain, epochs=1)
    run.check(verbose=False)
    assert [quiet(run, epochs=epochs).replayed["train"] for epochs in (1, 2)] == [15, 19]
    other, expected = build(False, steps.plain, epochs=2)
    quiet(other)
    assert_same(weights(model), weights(expected))


@pytest.mark.parametrize(("batch", "unaudited"), [(12, 16), (40, 33)], ids=["in its turn", "at the end of the run"])
def test_a_change_that_no_guard_sees_raises_at_the_next_audit(batch, unaudited, monkeypatch):
    hidden = steps.scaled(lambda step: random.BPF)  # a global of Python's own
    run, _ = build(True, hidden, lambda *_: monkeypatch.setattr(random, "BPF", 1), every=batch)
    with pytest.raises(ts.PipeError, match=f"other output than Capture's replay, so up to {unaudited} batches"):
        quiet(run)


def test_each_shape_gets_a_recording_up_to_a_limit():
    def ragged(captures):
        ts.seed(0)
        model, data = nn.Linear(4, 3).to(DEVICE), [dataset(size).tensors for size in range(2, 12)]
        step = Learn(F.cross_entropy) | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1))
        return ts.pipe(step, *[ts.Capture()] * captures, ts.Iteration(model, data), ts.Epoch(6)), model

    replayed, (text,) = both(ragged)
    assert replayed == 8 * 3 and "more than 8 kinds of batch" in text


Pair = collections.namedtuple("Pair", "inputs labels")


@dataclasses.dataclass
class Result:
    loss: torch.Tensor
    more: dict


def test_batches_and_outputs_keep_their_form():
    def forward(module, batch):
        logits = module(batch["pair"].inputs) * batch["factor"]
        return Result(logits.sum(), {"labels": batch["pair"].labels, "bias": module.bias, "name": "x", "in": [logits]})

    ts.seed(0)
    model, data = nn.Linear(4, 3), [{"pair": Pair(*resuming.tensors(4, seed)), "factor": 2} for seed in range(8)]
    expected = list(eval_step(forward) | ts.Iteration(model, data))
    found = list(eval_step(forward) | ts.Capture() | ts.Iteration(model, data))
    assert repr([(x.loss, x.more["labels"], x.more["name"], x.more["in"]) for x in found]) == repr(
        [(x.loss, x.more["labels"], x.more["name"], x.more["in"]) for x in expected]
    )


def test_an_error_in_a_later_batch_comes_from_the_users_line():
    model, data = nn.Linear(4, 3), [resuming.tensors(4, seed) for seed in range(6)]
    data[5][1][0] = 7
    with pytest.raises(IndexError, match="out of bounds") as caught:
        quiet(Check(F.cross_entropy) | ts.Capture() | ts.Iteration(model, data))
    assert any(entry.name == "forward" and entry.path.name == "common.py" for entry in caught.traceback)


def special(captures, kind):
    kit = Kit(lambda: nn.Linear(4, 3), torch.optim.LBFGS if kind == "closure" else None)
    casts = [ts.Autocast(getattr(torch, kind))] if "float" in kind else []
    pieces = Learn(kit.criterion), *casts, ts.Optimize(kit.optimizer), *[ts.Capture()] * captures
    return ts.pipe(*pieces, ts.Iteration(kit.model, kit.data), ts.Epoch(4)), kit.model


@pytest.mark.parametrize("kind", ["closure", "float16"])
def test_it_steps_aside_and_says_so(kind):
    replayed, (text,) = both(special, kind)
    assert replayed == 0 and kind in text


def test_bfloat16_is_replayed():
    assert both(special, "bfloat16") == (16, [])


def on_two_ranks():
    return both(special, "plain")


@pytest.mark.slow
def test_it_steps_aside_for_several_ranks():
    (replayed, (text,)), second = on_ranks(2, on_two_ranks)
    assert replayed == 0 and "several ranks" in text and second == (0, [])


def test_a_trainer_captures_all_its_stages():
    def fit(capture):
        ts.seed(0)
        model, config = network(), ts.TrainConfig(epochs=5, seed=0, verbose=False, capture=capture)
        report = ts.Trainer(config=config).fit(model, nn.CrossEntropyLoss(), dataset(40), dataset(8), batch_size=4)
        return outcome(report, model), report.replayed

    (expected, nothing), (found, replayed) = fit(False), fit(True)
    assert found == expected and nothing == {} and replayed == {"train": 44, "valid": 6}


def test_wrong_places_are_refused():
    kit = Kit()
    with pytest.raises(ts.PipeError, match="Put it after"):
        quiet(Learn(kit.criterion) | ts.Capture() | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data))
    with pytest.raises(ts.PipeError, match="Keep one of them"):
        Learn(kit.criterion) | ts.Compile() | ts.Optimize(kit.optimizer) | ts.Capture()
    with pytest.raises(ts.PipeError, match="follows Iteration"):
        kit.train() | ts.Capture()


def test_a_profiler_stays_on():
    profiler = cProfile.Profile()
    profiler.runcall(lambda: (quiet(build(True, steps.plain)[0]), steps.halve(None, None, 1)))
    assert any(getattr(entry.code, "co_name", "") == "halve" for entry in profiler.getstats()) and not sys.getprofile()


def test_the_profile_suggests_it_for_small_steps_only():
    def advice(captures, width):
        run, _ = build(
            captures, steps.plain, make=lambda: nn.Sequential(nn.Linear(4, width), nn.Linear(width, 3)), epochs=1
        )
        return "ts.Capture()" in repr(quiet(run, profile=True).profile)

    assert [advice(False, 8), advice(True, 8), advice(False, 200_000)] == [True, False, False]


@pytest.mark.parametrize(
    ("replayed", "real", "differs"),
    [
        ([1, 2.001], [1, 2], False),
        ([1, "nan"], [1, 2], True),
        ([1, 2], [1, "nan"], True),
        ([5, "inf"], [1, "inf"], True),
    ],
)
def test_a_tolerance_excuses_rounding_and_nothing_else(replayed, real, differs):
    from torchsteps.capture import evaluation, recording, tensor_copies

    results = [evaluation.Evaluation(torch.tensor(list(map(float, x))), {}) for x in (replayed, real)]
    state = tensor_copies.TensorCopies([], [], False)
    assert recording.difference(*results, (state, state), 0.05) == ("output" if differs else None)
