"""Training by steps, and what goes with it: ``limit``, ``last``, windows and rates."""

import itertools
import json
import random
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests.common import Kit, assert_same
from tests.common import Learn as LearnWith
from tests.long_runs.kit import build, cosine, go, weights
from tests.resuming import Check, Learn, StopAt, assert_exact_at_every_stop, loader, network, tensors, with_stops

pytestmark = pytest.mark.filterwarnings("error")


def plain(steps, accumulate=1, total=None):
    """It validates after each whole epoch, which draws a random number."""
    ts.seed(0)
    model, data, held_out = network(), loader(24), loader(9)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler, made = total and cosine(optimizer, total), 0
    while True:
        for number, (inputs, labels) in enumerate(data, 1):
            (nn.functional.cross_entropy(model(inputs), labels) / accumulate).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
                scheduler and scheduler.step()
                if (made := made + 1) == steps:
                    return weights(model)
        list(held_out)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("steps", [1, 5, 6, 12, 13])
def test_it_is_the_plain_loop_and_the_schedule_has_that_length(steps, accumulate):
    run, model = build(steps, lambda: loader(24), accumulate=accumulate, scheduler=cosine)
    report = go(run)
    ends = sorted({*range(6 // accumulate, steps, 6 // accumulate), steps})
    assert weights(model) == plain(steps, accumulate, steps)
    assert report.steps == dict.fromkeys(["train/loss", "train/accuracy", "valid/loss"], ends)
    assert report.stop_reason is None and len(report.state_loss_map) == steps


class Lengthless:
    def __init__(self):
        self.loader = loader(24)

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize("data", [lambda: loader(24), Lengthless])
@pytest.mark.parametrize("first", [4, 6, 7])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_more_steps_go_on_from_the_very_next_batch(first, is_restarted, data, tmp_path):
    run, model = build(first, data)
    go(run := run | ts.Checkpoint(tmp_path))
    with pytest.warns(UserWarning, match=rf"made {first} of {first} steps.*run\(steps="):
        go(run)
    if is_restarted:
        run, model = build(20, data)
        run |= ts.Checkpoint(tmp_path)
    assert go(run, steps=20).epochs["valid/loss"][-1] == 3
    assert weights(model) == plain(20)


def test_a_schedule_by_epochs_does_not_count_the_last_record():
    kit = Kit()
    run = kit.train() | ts.Epoch(steps=8) | ts.Schedule(torch.optim.lr_scheduler.ExponentialLR(kit.optimizer, 0.5))
    go(run)
    go(run, steps=12)
    assert kit.optimizer.param_groups[0]["lr"] == 0.01 / 4


@pytest.mark.parametrize(("steps", "expected"), [(8, [6, 8]), (12, [6, 12, 12])])
def test_a_stage_before_the_training_runs_once_more_too(steps, expected):
    kit = Kit()
    report = go({"valid": kit.valid(), "train": kit.train()} | ts.Epoch(steps=steps))
    assert report.steps == {"valid/loss": expected, "train/loss": [6, steps]}
    assert report.last["valid/loss"] == go(kit.valid()).last["loss"]


def test_the_last_record_holds_a_training_stage_that_had_finished():
    kit = Kit()
    report = go({"a": kit.train(), "b": kit.train(), "c": kit.train()} | ts.Epoch(steps=8))
    assert report.steps == {"a/loss": [8], "b/loss": [8]}


def everything(steps=9):
    ts.seed(0)
    model = network()
    valid = Check() | ts.Iteration(model, loader(9))
    limited = Check() | ts.Iteration(model, DataLoader(TensorDataset(*tensors(40)), 4), limit=3)
    ops = {
        "loss": ts.Select(0) | ts.Mean(every=2, unit="step"),
        "seen": ts.Select(2) | len | ts.Sum(every=5),
        "check": ts.Every(4, valid, unit="step", last=True),
    }
    train = Learn() | ts.Optimize(torch.optim.Adam(model.parameters()), accumulate=2, scheduler=cosine)
    stages = {"first": limited, "train": train | ts.Iteration(model, loader(30)) | ops}
    return {**stages, "rare": ts.Every(7, valid, last=True)} | ts.Epoch(steps=steps), model


@pytest.mark.parametrize("steps", [7, 8])
def test_a_stop_anywhere_resumes_exactly(steps, tmp_path):
    assert_exact_at_every_stop(lambda: everything(steps), tmp_path, step=2)


@pytest.mark.parametrize("stop", [6, 7, 8])
def test_a_run_that_was_stopped_in_its_last_validation_can_be_extended(stop, tmp_path):
    run, _ = build(5, lambda: loader(24))
    go(run | StopAt(stop) | ts.Checkpoint(tmp_path))
    run, model = build(20, lambda: loader(24))
    go(run | ts.Checkpoint(tmp_path))
    assert weights(model) == plain(20)


def test_each_optimizer_of_a_gan_gets_the_length_of_its_own_schedule():
    kit, totals = Kit(), []

    def branch():
        optimizer = torch.optim.SGD(kit.model.parameters(), 0.01)
        return LearnWith(kit.criterion) | ts.Optimize(
            optimizer, scheduler=lambda o, n: totals.append(n) or cosine(o, n)
        )

    report = go({"d": branch(), "g": ts.Every(5, branch())} | ts.Iteration(kit.model, kit.data) | ts.Epoch(steps=17))
    assert totals == [17, 3] == [counts.step.total.completed for counts in report.progress["train"].optimizers.values()]


def test_the_trainer_trains_by_steps_and_its_config_loads(tmp_path):
    config = ts.TrainConfig(steps=8, seed=3, validate_every=5, folder=str(tmp_path), scheduler=cosine, verbose=False)
    data = TensorDataset(*tensors(20))
    report = ts.Trainer(config=config).fit(network(), nn.CrossEntropyLoss(), data, data, batch_size=4)
    assert report.steps == {"train/loss": [5, 8], "valid/loss": [8]}
    assert ts.TrainConfig.load(tmp_path / "config.json", scheduler=cosine) == config
    assert ts.TrainConfig.load(tmp_path, scheduler=None, epochs=2).steps is None
    with pytest.raises(ts.PipeError, match=r"had scheduler.*scheduler=\.\.\."):
        ts.TrainConfig.load(tmp_path)
    with pytest.raises(ts.PipeError, match="holds no config"):
        ts.TrainConfig.load(tmp_path / "other")


def test_a_config_that_was_edited_by_hand_loads_or_names_the_slip(tmp_path):
    config = ts.TrainConfig(seed=0, folder=str(tmp_path), verbose=False)
    ts.Trainer(config=config).train(network(), nn.CrossEntropyLoss(), loader(8))
    file = tmp_path / "config.json"
    saved = json.loads(file.read_text())
    for edit, trackers in [("csv", ("csv",)), (None, ())]:
        file.write_text(json.dumps({**saved, "trackers": edit}))
        assert ts.TrainConfig.load(file).trackers == trackers
    file.write_text(json.dumps({**saved, "clip_norm": "high"}))
    with pytest.raises(ts.PipeError, match=r"clip_norm.*'high'"):
        ts.TrainConfig.load(file)
    del saved["clip_norm"], saved["steps"]
    for key, name in [("clipnorm", "clip_norm"), ("Step", "steps")]:
        file.write_text(json.dumps({**saved, key: 5}))
        with pytest.warns(UserWarning, match=f"{key!r}, which is no setting.*{name!r}"):
            assert ts.TrainConfig.load(file) == config
        assert getattr(ts.TrainConfig.load(file, **{name: 5}), name) == 5
    file.write_text(json.dumps({**saved, "n_steps": 5, "epoch": 2, "data": "digits"}))  # These are facts.
    assert ts.TrainConfig.load(file) == config


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda kit: ts.Epoch(), "needs a length"),
        (lambda kit: ts.Epoch(2, steps=5), "one of the two"),
        (lambda kit: ts.TrainConfig(epochs=2, steps=5), "one of the two"),
        (lambda kit: go(kit.valid() | ts.Epoch(steps=5)), "no stage has an optimizer"),
        (lambda kit: go(kit.valid() | ts.Sum(2, unit="step")), "makes none"),
        (lambda kit: ts.Iteration(kit.model, kit.data, batches=2, limit=2), "Give one"),
        (lambda kit: ts.Iteration(kit.model, iter(kit.data), limit=2), "only once"),
        (lambda kit: ts.Iteration(kit.model, kit.data, reread="never"), "no end"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(ts.PipeError, match=words):
        make(Kit())


@pytest.mark.parametrize("wrap", [lambda batches: batches, lambda batches: lambda: iter(batches)])
def test_limit_takes_the_same_first_batches(wrap):
    class Note(ts.steps.Eval):
        def forward(self, module, batch):
            seen.append(batch)

    seen = []
    go(Note() | ts.Iteration(None, wrap(list(range(9))), limit=3) | ts.Epoch(2))
    go(Note() | ts.Iteration(None, wrap([7, 8]), limit=3))
    assert seen == [0, 1, 2, 0, 1, 2, 7, 8]


def test_limit_on_shuffled_data_warns():
    with pytest.warns(UserWarning, match="is shuffled"):
        go(Check() | ts.Iteration(network(), loader(), limit=2))


@pytest.mark.parametrize(
    ("length", "nested", "staged"), [({"epochs": 3}, [8, 16, 18], [12, 18]), ({"steps": 16}, [8, 16], [12, 16])]
)
def test_last_also_runs_at_the_end_and_never_twice(length, nested, staged):
    kit = Kit()
    ops = {"nested": ts.Every(8, kit.valid(), last=True), "op": ts.Every(8, ts.Select(0), last=True)}
    stages = {"train": kit.train() | ops, "staged": ts.Every(2, kit.valid(), last=True)}
    report = go(stages | ts.Epoch(**length) | ts.Every(2, lambda record: {"after": 1}, last=True))
    del report.steps["train/loss"]
    assert report.steps == {"train/nested/loss": nested, "train/op": nested, "staged/loss": staged, "after": staged}


def test_what_ran_only_at_the_end_leaves_a_longer_run_as_it_is():
    def train(*lengths):
        kit = Kit()
        stages = {"train": kit.train() | {"a": ts.Every(50, kit.valid(), last=True)}}
        run = {**stages, "b": ts.Every(9, kit.valid(), last=True)} | ts.Epoch(1)
        for epochs in lengths:
            go(run, epochs=epochs)
        return kit.model.state_dict()

    assert_same(train(1, 3), train(3))


def test_the_best_value_may_first_come_in_a_later_epoch(tmp_path):
    kit = Kit()
    go(
        {"train": kit.train(), "valid": ts.Every(2, kit.valid())}
        | ts.Epoch(2)
        | ts.Checkpoint(tmp_path, best="valid/loss")
    )
    assert ts.load(tmp_path, kit.model, best=True)


def test_windows_count_steps_or_batches():
    ops = {"steps": ts.Select(2) | len | ts.Sum(2, unit="step"), "batches": ts.Select(2) | len | ts.Sum(4)}
    report = go(Kit().train(accumulate=2) | ops | ts.Epoch(2))
    assert (report.history["steps"], report.steps["steps"]) == ([16, 6, 8, 14], [2, 3, 4, 6])
    assert report.history["batches"] == [16, 6, 16, 6]


def test_a_rate_counts_samples_or_its_input_and_leaves_out_nested_passes(monkeypatch):
    def take(seconds):
        return lambda output: clock.__setitem__(0, clock[0] + seconds)

    kit, clock = Kit(), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    ops = {"samples": ts.Rate(every=3), "tokens": ts.Select(1) | torch.ones_like | ts.Rate()}
    report = go(kit.train() | take(0.5) | {**ops, "valid": ts.Every(2, kit.valid() | take(99))} | ts.Epoch(2))
    assert report.history["samples"] == [12 / 1.5, 10 / 1.5] * 2 and report.history["tokens"] == [66 / 3] * 2


def test_values_from_mid_pass_show_in_the_log(capsys):
    stage = Kit().train(log=["lr"]) | {"loss": ts.Select(0) | ts.Mean(every=2)}
    report = (stage | ts.Epoch(steps=5)).run()
    lines = capsys.readouterr().out.splitlines()
    assert f"step 4/5  loss {report.history['loss'][1]:.4f}  lr 0.0100" in lines
    assert lines[-1].startswith("step 5/5") and f"loss {report.last['loss']:.4f}" in lines[-1]


def endless(made, rng=random, **options):
    def stream():
        inputs, labels = tensors(99)
        while True:
            made.append(rows := torch.randint(90, (4,)) + rng.randrange(9))
            yield inputs[rows], labels[rows]

    ts.seed(0)
    model = network()
    stage = Learn() | ts.Optimize(torch.optim.Adam(model.parameters()))
    return stage | ts.Iteration(model, stream, reread="never", **options) | ts.Epoch(steps=12), model


@pytest.mark.parametrize("options", [{}, {"seed_batches": True}, {"batches": 5}])
@pytest.mark.parametrize("is_own", [False, True])
def test_an_endless_stream_resumes_without_reading_a_batch_twice(options, is_own, tmp_path):
    def make():
        return endless(made, random.Random(1) if is_own else random, **options)

    made = []
    expected = with_stops(make, tmp_path / "whole", [], ignore=["made"])
    assert with_stops(make, tmp_path / "broken", [3, 1, 6], ignore=["made"]) == expected and len(made) == 24


def sharing(steps, **options):
    """Both stages draw from one generator of the script's."""

    def stream():
        while True:
            rows = torch.randint(99, (4,), generator=generator)
            yield inputs[rows], labels[rows]

    ts.seed(0)
    model, generator, (inputs, labels) = network(), torch.Generator().manual_seed(1), tensors(99)
    valid = ts.Every(5, Check() | ts.Iteration(model, stream, limit=3), unit="step", last=True)
    train = Learn() | ts.Optimize(torch.optim.Adam(model.parameters())) | ts.Iteration(model, stream, **options)
    return train | {"valid": valid} | ts.Epoch(steps=steps), model


@pytest.mark.parametrize("reread", [None, "never"])
def test_stages_that_share_a_generator_resume_and_extend_exactly(reread, tmp_path):
    assert_exact_at_every_stop(lambda: sharing(9, reread=reread), tmp_path, step=2)
    run, expected = sharing(12, reread=reread)
    go(run)
    for steps, stop in ((7, 12), (7, None), (12, None)):
        run, model = sharing(steps, reread=reread)
        go(run | StopAt(stop) | ts.Checkpoint(tmp_path / "longer"))
    assert weights(model) == weights(expected)


def test_the_last_record_uses_up_no_patience():
    kit = Kit()
    run = kit.train() | ts.Epoch(steps=8) | (lambda record: {"flat": 1.0}) | ts.EarlyStop("flat", 2)
    go(run)
    assert len(go(run, steps=99).state_loss_map) == 18


def test_a_stream_that_goes_through_a_loader_cannot_do_without_rereading(tmp_path):
    def stream():
        while True:
            yield from kit.data

    kit = Kit()
    with pytest.warns(UserWarning, match="goes through a loader"):
        go(
            kit.train()[0]
            | kit.train()[1]
            | ts.Iteration(kit.model, stream, reread="never")
            | ts.Epoch(steps=1)
            | ts.Checkpoint(tmp_path)
        )


def test_an_endless_stream_that_starts_again_is_noticed(tmp_path):
    def make():
        run, model = endless([])
        stream = ts.Iteration(model, lambda: (tensors(4, n) for n in itertools.count()), reread="never")
        return run[0] | run[1] | stream | ts.Epoch(steps=9), model

    with pytest.warns(UserWarning, match="first batch again"):
        with_stops(make, tmp_path, [4])
