import collections
import itertools
import types

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau, StepLR

import torchsteps as ts
from tests.common import Kit, Learn, assert_same, linear, loader, quiet, train_step, weights


def slope(data, *, batches=None, weight=None, epochs=1, **options):
    """The updates of one weight whose gradient is the mean of the batch, with a learning rate of 1."""
    w, updates = torch.zeros((), dtype=torch.float64, requires_grad=True), []
    optimizer = SGD([w], lr=1)
    optimizer.register_step_pre_hook(lambda *_: updates.append(w.grad.item()))
    step = train_step(lambda w, batch: ts.NOTHING if batch.isnan().any() else w * batch.mean())
    loop = ts.Iteration(w, data, batches=batches, weight=weight)
    quiet(step | ts.Optimize(optimizer, **options) | loop | ts.Epoch(epochs))
    return updates


def batches_of(*values, size=1):
    return [torch.full((size,), float(value)) for value in values]


@pytest.mark.parametrize("known_length", [True, False])
def test_the_short_last_window_is_applied_at_full_size(known_length):
    data = batches_of(*range(10))
    assert slope(data if known_length else lambda: iter(data), accumulate=4, epochs=2) == [1.5, 5.5, 8.5] * 2


def test_accumulation_goes_by_weight():
    data = [torch.ones(10), torch.full((100,), 12.0)]
    assert slope(data, accumulate=2) == pytest.approx([1210 / 110])
    assert slope(data, accumulate=2, weight=lambda batch: 1) == [6.5]
    assert slope(data, accumulate=2, weight=lambda batch: (batch > 0).sum()) == pytest.approx([1210 / 110])


def test_a_cut_does_not_end_a_window_and_the_end_of_the_run_does():
    assert slope(batches_of(*range(100)), accumulate=4, batches=3, epochs=3) == [1.5, 5.5, 8]


def test_skipped_and_weightless_batches_add_nothing_but_take_a_turn():
    assert slope(batches_of(1, "nan", 3, 5, "nan", "nan"), accumulate=2) == [1, 4]
    assert slope(batches_of("inf", 1, 2, "inf"), accumulate=2, weight=lambda b: int(b.isfinite().all())) == [1, 2]
    assert slope(batches_of(1, "nan", 3)) == [1, 3]


def test_accumulation_equals_one_large_batch():
    small, large = Kit(linear, SGD, loader(batch_size=3)), Kit(linear, SGD, loader(batch_size=9))
    reports = quiet(small.train(accumulate=3, clip_norm=0.4)), quiet(large.train(clip_norm=0.4))
    torch.testing.assert_close(weights(small.model), weights(large.model))
    assert dict(reports[0].state_loss_map) == pytest.approx(dict(reports[1].state_loss_map))


def test_a_stage_with_no_turn_in_the_last_epoch_still_gets_its_window_applied():
    kit = Kit()
    report = quiet({"train": ts.Every(2, kit.train(accumulate=4, batches=3)), "valid": kit.valid()} | ts.Epoch(3))
    assert len(report.state_loss_map) == 1


Pair = collections.namedtuple("Pair", "other loss")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss: loss,
        lambda loss: loss.reshape(1),
        lambda loss: [loss, 1],
        lambda loss: {"other": loss * 2, "loss": loss},
        lambda loss: Pair(loss * 2, loss),
        lambda loss: types.SimpleNamespace(loss=loss),
    ],
)
def test_where_the_loss_is_found_and_that_the_output_is_detached(wrap):
    plain = Kit()
    expected = quiet(plain.train()).last
    kit = Kit()
    stage = train_step(lambda m, batch: wrap(kit.loss(batch))) | ts.Optimize(kit.optimizer)
    attached = []
    report = quiet(
        stage | ts.Iteration(kit.model, kit.data) | ts.Select("loss") | (lambda x: attached.append(x.grad_fn))
    )
    assert_same(weights(kit.model), weights(plain.model))
    assert attached == [None] * 6
    if not isinstance(wrap(torch.zeros(())), torch.Tensor):
        assert report.last == expected


def test_each_phase_can_be_overridden():
    calls = []

    def noted(name):
        return lambda self, *args: (calls.append(name), getattr(ts.Optimize, name)(self, *args))

    phases = ["backward", "clip", "step", "schedule", "zero_grad"]
    kit, noting = Kit(), type("Noting", (ts.Optimize,), {name: noted(name) for name in phases})
    quiet(Learn(kit.criterion) | noting(kit.optimizer, accumulate=2) | ts.Iteration(kit.model, kit.data, batches=2))
    assert calls == ["backward", *phases]


def test_it_logs_the_rate_that_was_used_and_the_norm_before_clipping():
    w = torch.zeros(2, requires_grad=True)
    optimizer = SGD([w], lr=1)
    optimize = ts.Optimize(optimizer, clip_norm=1, scheduler=StepLR(optimizer, 1, 0.5), log=("lr", "grad_norm"))
    report = quiet(train_step(torch.dot) | optimize | ts.Iteration(w, [torch.tensor([3.0, 4.0])] * 2))
    assert report.history["lr"] == [1, 0.5] and report.history["grad_norm"] == [5, 5]
    assert w.tolist() == pytest.approx([-0.9, -1.2])


def test_parameters_unfrozen_or_added_later_take_part():
    kit = Kit(make_optimizer=lambda parameters: SGD(list(parameters)[2:], lr=0.1))
    kit.model[1].requires_grad_(False)
    seen = [weights(kit.model)]

    def widen(record):
        seen.append(weights(kit.model))
        if record.epoch == 0:
            kit.model[1].requires_grad_(True)
            kit.optimizer.add_param_group({"params": kit.model[0].parameters()})

    quiet(kit.train(accumulate=2) | ts.Epoch(2) | widen)
    for index in (0, 2):
        assert torch.equal(seen[0][index], seen[1][index]) and not torch.equal(seen[1][index], seen[2][index])


def test_stale_gradients_do_not_count_and_none_are_left():
    plain = Kit()
    quiet(plain.train())
    kit = Kit()
    for parameter in kit.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    quiet(kit.train())
    assert_same(weights(kit.model), weights(plain.model))
    assert all(parameter.grad is None for parameter in kit.model.parameters())


def test_sparse_gradients():
    table = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
    optimize = ts.Optimize(SGD(table.parameters(), lr=1), accumulate=2, log=["grad_norm"])
    data = [torch.tensor([0]), torch.tensor([1, 1, 1])]
    quiet(train_step(lambda table, rows: table(rows).mean()) | optimize | ts.Iteration(table, data))
    assert table.weight.flatten().tolist() == [-0.25, -0.75, 0]


def test_it_works_by_hand_with_no_loop():
    plain = Kit()
    quiet(plain.train())
    kit = Kit()
    learn = Learn(kit.criterion) | ts.Optimize(kit.optimizer)
    for batch in kit.data:
        assert not learn(kit.model, batch)[0].requires_grad
    assert_same(weights(kit.model), weights(plain.model))


def test_two_optimizers_and_a_thousand_batches():
    a, b = torch.zeros((), requires_grad=True), torch.zeros((), requires_grad=True)
    step = train_step(lambda pair, batch: pair[0] + pair[1])
    steps = {"a": step | ts.Optimize(SGD([a], lr=1)), "b": step | ts.Optimize(SGD([b], lr=1))}
    report = quiet(steps | ts.Iteration((a, b), None, batches=1000))
    progress = report.progress["train"]
    assert progress.total_batches_processed == len(report.state_loss_map) == 1000 == -a.item() == -b.item()
    assert [counts.step.total.completed for counts in progress.optimizers.values()] == [1000, 1000]


NESTINGS = {
    "plain": lambda learn, loop, other: learn | loop,
    "every batch": lambda learn, loop, other: ts.Every(4, learn) | loop,
    "every batch, first": lambda learn, loop, other: {"a": ts.Every(3, learn, first=True)} | loop,
    "every in every": lambda learn, loop, other: ts.Every(2, ts.Every(3, learn)) | loop,
    "every epoch": lambda learn, loop, other: {"a": other, "b": ts.Every(2, learn | loop)},
    "every epoch, first": lambda learn, loop, other: {"a": other, "b": ts.Every(2, learn | loop, first=True)},
    "inside a pass": lambda learn, loop, other: other | {"b": ts.Every(2, learn | loop)},
    "inside a pass, first": lambda learn, loop, other: other | {"b": ts.Every(4, learn | loop, first=True)},
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_scheduler_function_gets_the_number_of_updates(nesting):
    for accumulate, batches, epochs in itertools.product((1, 4), (None, 5), (2, 3)):
        kit, totals = Kit(linear, SGD, list(loader())), []

        def build(optimizer, total, totals=totals):
            totals.append(total)
            return LambdaLR(optimizer, lambda step: 1)

        learn = Learn(kit.criterion) | ts.Optimize(kit.optimizer, accumulate=accumulate, scheduler=build)
        stages = NESTINGS[nesting](learn, ts.Iteration(kit.model, kit.data, batches=batches), kit.valid())
        assert [len(quiet(stages | ts.Epoch(epochs)).state_loss_map)] == totals, (accumulate, batches, epochs)


def test_an_extended_run_gets_a_longer_schedule():
    kit = Kit(linear, lambda parameters: SGD(parameters, lr=1e-3))
    train = kit.train(scheduler=lambda o, total: LambdaLR(o, lambda step: 1 - step / total), log=["lr"])
    run = train | ts.Epoch(1)
    quiet(run)
    rates = [1 - step / 6 for step in range(6)] + [1 - step / 18 for step in range(6, 18)]
    assert quiet(run, epochs=3).history["lr"] == pytest.approx([rate / 1000 for rate in rates])


def test_extension_after_a_cut_window_does_not_overrun_the_schedule():
    kit = Kit(data=loader(400))
    run = kit.train(batches=5, accumulate=2, scheduler=lambda o, n: OneCycleLR(o, 0.1, total_steps=n)) | ts.Epoch(1)
    assert [len(quiet(run, epochs=epochs).state_loss_map) for epochs in (1, 2, 3)] == [3, 6, 9]


@pytest.mark.parametrize(
    ("data", "epochs", "words"), [(None, None, r"Epoch\(None\)"), (lambda: iter(loader()), 2, "no length.*batches=n")]
)
def test_a_length_that_cannot_be_known_is_refused(data, epochs, words):
    with pytest.raises(ts.PipeError, match=words):
        quiet(Kit(data=data).train(scheduler=lambda o, total: StepLR(o, total)) | ts.Epoch(epochs))


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (lambda loss: None, r"returned nothing.*return loss"),
        (lambda loss: loss.expand(3), r"must be a scalar.*\(3,\).*\.mean\(\)"),
        (lambda loss: loss.detach(), r"no gradient.*\.detach\(\)"),
        (lambda loss: (loss.item(), 1), r"no gradient.*\.item\(\)"),
        (lambda loss: {"cost": loss}, r"no loss.*\['cost'\].*\"loss\" key"),
        (lambda loss: torch.ones((), requires_grad=True), "holds none of the parameters that the loss depends on"),
    ],
)
def test_a_bad_loss_is_refused_before_any_weight_changes(output, words):
    kit = Kit(linear)
    before, step = weights(kit.model), train_step(lambda module, batch: output(kit.loss(batch)))
    with pytest.raises(ts.PipeError, match=words):
        quiet(step | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data))
    assert_same(weights(kit.model), before)


def test_an_optimizer_of_another_model_is_refused():
    kit = Kit()
    kit.optimizer = [kit.optimizer, SGD(linear().parameters())]
    before = weights(kit.model)
    with pytest.raises(ts.PipeError, match=r"\(SGD\) holds none of the parameters.*Build the optimizer from"):
        quiet(kit.train())
    assert_same(weights(kit.model), before)


def lbfgs():
    return torch.optim.LBFGS(linear().parameters())


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda o: ts.Optimize(SGD), r"SGD is a class.*SGD\(model.parameters\(\)\)"),
        (lambda o: ts.Optimize(linear()), "takes a torch optimizer"),
        (lambda o: ts.Optimize([]), "takes a torch optimizer"),
        (lambda o: ts.Optimize([o, o]), "share a parameter"),
        (lambda o: ts.Optimize(o, accumulate=0), "accumulate must be a whole number of 1 or more"),
        (lambda o: ts.Optimize(o, clip_norm=-1), "clip_norm must be a number above 0"),
        (lambda o: ts.Optimize(o, clip_value=0), "clip_value must be a number above 0"),
        (lambda o: ts.Optimize(o, log=["loss"]), "'lr', 'grad_norm'"),
        (lambda o: ts.Optimize(o, scheduler=StepLR), "class StepLR.*lambda optimizer, total_steps"),
        (lambda o: ts.Optimize(o, scheduler=lambda optimizer: None), r"two arguments.*total_steps"),
        (lambda o: ts.Optimize(o, scheduler="cosine"), "no scheduler"),
        (lambda o: ts.Optimize(o, scheduler=ReduceLROnPlateau(o)), "ts.Schedule"),
        (lambda o: ts.Optimize(o, scheduler=StepLR(lbfgs(), 1)), "another optimizer"),
        (lambda o: ts.Optimize(lbfgs(), accumulate=2), "LBFGS.*cannot accumulate"),
        (lambda o: ts.Optimize([o, lbfgs()]), "LBFGS.*of its own"),
        (lambda o: ts.Optimize(lbfgs()).update(torch.ones(())), "closure.*Pipe a step"),
        (lambda o: quiet(Learn() | ts.Autocast(torch.half) | ts.Optimize(lbfgs()) | ts.Iteration(0, [0])), "bfloat16"),
    ],
)
def test_bad_arguments(build, words):
    with pytest.raises(ts.PipeError, match=words):
        build(SGD(linear().parameters()))
