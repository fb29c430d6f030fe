import copy
import functools
import operator
import pickle
import random

import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from tests.common import Check, Echo, Kit, Learn, StopAt, assert_same, linear, loader, over, quiet, weights


def test_a_function_that_returns_none_passes_its_input_on():
    seen = []
    assert ts.pipe(seen.append, abs, seen.append)(-2) == 2 and seen == [-2, 2]


def test_nothing_ends_the_row_and_args_spread():
    assert ts.pipe(lambda x: ts.NOTHING, lambda x: 1 / 0)(1) is ts.NOTHING
    assert ts.pipe(lambda x: ts.Args(x, 2), lambda a, b: None, {"p": pow, "d": divmod})(3) == {"p": 9, "d": (1, 1)}


def test_any_string_is_a_name():
    names = ["train", "forward", "a.b", "a%2Eb", "_modules", "two words", "0"]
    run = {name: over([float(n)]) for n, name in enumerate(names)} | ts.Epoch(1)
    assert quiet(run).last == {f"{name}/loss": n for n, name in enumerate(names)}
    assert [run[name][ts.Iteration].data for name in names] == [[n] for n in range(len(names))]
    run.load_state_dict(run.state_dict())


def test_a_steps_own_dict_is_plain_data():
    assert quiet(over([{"loss": 1.0, "other": 2.0}]) | ts.Epoch(1)).last == {"loss": 1}


def test_reaching_pieces():
    run = {"valid": over([1.0]) | {"mean": ts.Mean()}} | ts.Epoch(2)
    assert run["valid/mean"] is run[ts.Mean] and run[-1] is run[ts.Epoch] and "valid" in run and "test" not in run
    quiet(run)
    assert run["valid"].progress.total_epochs_processed == 2
    assert run["valid"]() == {"mean": 1}
    with pytest.raises(KeyError, match="Did you mean 'valid'"):
        run["val"]


def test_function_or_metric_is_the_pipe_that_was_meant():
    assert (over([-1.0, -3.0]) | {"m": (lambda x: abs(x)) | MeanMetric() | (lambda x: x * 10)})() == {"m": 20}


def test_one_tail_serves_every_fold():
    tail = ts.Epoch(10) | ts.EarlyStop("loss", patience=2)
    assert [len(quiet(over([loss]) | tail).history["loss"]) for loss in (1.0, 2.0, 3.0)] == [3, 3, 3]


def test_a_users_op_after_epoch_is_fresh_in_each_place_but_shares_what_it_was_handed():
    class Count(ts.Op):
        def __init__(self, out):
            super().__init__()
            self.out, self.own = out, []

        def forward(self, record):
            self.own.append(1)
            self.out.append(len(self.own))

    out = []
    tail = ts.Epoch(2) | Count(out)
    for _ in range(2):
        quiet(over([1]) | tail)
    assert out == [1, 2, 1, 2]


def test_models_optimizers_data_and_steps_are_shared():
    kit = Kit()
    train = kit.train()
    run = train | ts.Epoch(1)
    assert run[0] is train[0] and run[1].optimizer is kit.optimizer
    assert run[2].module is kit.model and run[2].data is kit.data and run[2] is not train[2]


def test_a_setting_changed_on_a_piece_of_a_pipe_carries_into_longer_pipes():
    train = over([1, 2, 3]) | ts.Epoch(5)
    train[ts.Iteration].batches, train[ts.Epoch].epochs = 1, 2
    assert quiet(train | ts.Log()).progress["eval"].total_batches_processed == 2


def test_a_pipe_made_from_one_that_has_run_starts_fresh():
    run = over([1.0]) | ts.Epoch(2) | ts.EarlyStop("loss", 2)
    quiet(run)
    loaded = over([1.0]) | ts.Epoch(2) | ts.EarlyStop("loss", 2)
    loaded.load_state_dict(run.state_dict())
    for used in (run, loaded):
        fresh = used | ts.Log()
        assert (used[ts.EarlyStop].best, fresh[ts.EarlyStop].best) == (1, None)
        assert fresh.progress == ts.progress.LoopProgress()


def random_pieces(kit, rng):
    def some(*options):
        return [option for option in options if rng.random() < 0.5]

    ops = {"loss": ts.Select(0) | ts.Mean(every=rng.choice([None, 2, 4]))}
    ops.update(some(("accuracy", ts.Select(1, 2) | MulticlassAccuracy(3)), ("v", ts.Every(4, kit.valid()))))
    return [
        Learn(kit.criterion),
        *some(ts.StopOnNaN(), ts.pipe(lambda output: (output[0] * 2, *output[1:]))),
        ts.Optimize(kit.optimizer, accumulate=rng.randint(1, 3)),
        *some(ts.Log()),
        ts.Iteration(kit.model, kit.data, batches=rng.choice([None, 4])),
        *some(ts.TimeLimit(hours=1), ts.Select(0, 1, 2) | (lambda *parts: parts)),
        ts.Branches(ops),
        ts.Epoch(rng.randint(1, 3)),
        *some(
            ts.EarlyStop("loss", rng.randint(1, 3)),
            ts.Schedule(torch.optim.lr_scheduler.ExponentialLR(kit.optimizer, 0.5)),
            ts.Every(2, lambda record: {"step": record.step}),
        ),
    ]


def grouped(pieces, rng, operands):
    if len(pieces) == 1:
        return pieces[0]
    cut = rng.randrange(1, len(pieces))
    left, right = grouped(pieces[:cut], rng, operands), grouped(pieces[cut:], rng, operands)
    operands += [(operand, own_state(operand)) for operand in (left, right)]
    return left | right


def own_state(piece):
    """How it prints, and all of its state that is not shared."""
    parts = [part for part in piece.modules() if type(part).get_extra_state is not nn.Module.get_extra_state]
    return repr(piece), [id(part) for part in piece.modules()], repr([part.get_extra_state() for part in parts])


@pytest.mark.parametrize("seed", range(20))
def test_grouping_does_not_matter_and_operands_do_not_change(seed):
    flat = Kit()
    row = functools.reduce(operator.or_, random_pieces(flat, random.Random(seed)))
    expected = quiet(row)
    kit, operands = Kit(), []
    run = grouped(random_pieces(kit, random.Random(seed)), random.Random(seed), operands)
    report = quiet(run)
    assert repr(run) == repr(row) and list(run.state_dict()) == list(row.state_dict())
    assert (report.history, report.progress) == (expected.history, expected.progress)
    assert_same(weights(kit.model), weights(flat.model))
    assert all(own_state(operand) == before for operand, before in operands)


def unfinished():
    kit = Kit()
    metrics = {"loss": ts.Select(0) | ts.Mean(), "accuracy": ts.Select(1, 2) | MulticlassAccuracy(3)}
    return {"train": kit.train(accumulate=4) | metrics, "valid": kit.valid()} | ts.Epoch(2) | StopAt(4)


def through_state_dict(run):
    other = unfinished()
    other[StopAt].boundaries = ()
    other.load_state_dict(run.state_dict())
    return other


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run)), through_state_dict])
def test_a_copy_of_a_stopped_run_goes_on_by_itself(clone):
    run = unfinished()
    quiet(run)
    other = clone(run)
    assert quiet(other).history == quiet(run).history
    assert other[ts.Iteration].module is not run[ts.Iteration].module
    assert_same(weights(other[ts.Iteration].module), weights(run[ts.Iteration].module))


def test_what_a_users_piece_holds_is_in_the_state():
    class Holder(ts.Op):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))
            self.optimizer = torch.optim.Adam([self.scale])
            self.register_buffer("last", None)

    holder, other = Holder(), Holder()
    holder.scale.backward()
    holder.optimizer.step()
    holder.last = torch.arange(3)
    (ts.Select(0) | other).load_state_dict((ts.Select(0) | holder).state_dict())
    assert other.scale == holder.scale and other.last.tolist() == [0, 1, 2]
    assert other.optimizer.state[other.scale]["step"] == 1


def test_to_reaches_every_module():
    first, second, criterion = linear(), linear(), nn.CrossEntropyLoss(torch.ones(3))
    run = {"a": Check(criterion) | ts.Iteration({"x": first, "y": [second]}, [1])} | ts.Epoch(1)
    assert run.to(torch.float64) is run
    assert {tensor.dtype for tensor in (first.weight, second.weight, criterion.weight)} == {torch.float64}


def test_hooks_can_change_values_come_late_and_be_removed():
    step, handles = Echo(), []

    def meddle(value):
        if value == 1:
            handles.append(step.register_forward_hook(lambda step, args, output: output * 10))
        elif handles:
            handles.pop().remove()

    assert list(step | ts.Iteration(None, [1, 2, 3]) | meddle) == [1, 20, 3]


def test_a_hook_on_a_stage_sees_each_pass():
    seen, run = [], {"a": over([1.0])} | ts.Epoch(2)
    run["a"].register_forward_hook(lambda stage, args, output: seen.append(dict(output)))
    quiet(run)
    assert seen == [{"loss": 1}] * 2


def test_setup_boundaries_and_teardown():
    events = []

    class Note(ts.Op):
        def setup(self):
            events.append("setup")

        def between_batches(self):
            events.append("|")

        def teardown(self):
            events.append(type(self.context.error).__name__)

    quiet(over([1, 2]) | events.append | Note() | ts.Epoch(1))
    with pytest.raises(ZeroDivisionError):
        quiet(over([0]) | Note() | (lambda x: 1 / x))
    assert events == ["setup", "|", 1, "|", 2, "|", "|", "NoneType", "setup", "|", "ZeroDivisionError"]


PARTS = {"t/Learn", "t/data", "t/backward", "t/optimizer", "t/loss/Mean"}


def test_profile_times_each_part_and_changes_nothing():
    plain = Kit()
    assert quiet(plain.train()).profile is None
    kit = Kit()
    profile = quiet({"t": kit.train() | {"loss": ts.Select(0) | ts.Mean()}} | ts.Epoch(1), profile=True).profile
    assert set(profile) >= PARTS and min(profile.values()) >= 0 and "t/backward" in repr(profile)
    assert_same(weights(kit.model), weights(plain.model))


def test_pieces_have_names_in_the_torch_profiler():
    run = {"t": Kit(linear, data=loader(4)).train() | {"loss": ts.Select(0) | ts.Mean()}} | ts.Epoch(1)
    with torch.profiler.profile() as profiler:
        quiet(run)
    assert {event.name for event in profiler.events()} >= PARTS
