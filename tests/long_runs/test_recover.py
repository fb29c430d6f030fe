"""``ts.Recover``."""

import csv
import math
import warnings

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.long_runs.kit import build, cosine, diverging, go, spoiled, weights
from tests.resuming import Check, Learn, StopAt, loader, metrics, network, outcome, unbroken

pytestmark = pytest.mark.filterwarnings("error")


def actions(report):
    return [(x["action"].split()[0], *x["batches"]) for x in report.recoveries]


def by_hand(model, optimizer, batches, never=(), refused=(), accumulate=1):
    """``never`` are not even run, and the updates that end with one of ``refused`` are not made."""
    kept = [buffer.clone() for buffer in model.buffers()]
    for number, (inputs, labels) in enumerate(batches, 1):
        if number not in never:
            (nn.functional.cross_entropy(model(inputs), labels) / accumulate).backward()
            if number % accumulate == 0:
                if number in refused:
                    for buffer, values in zip(model.buffers(), kept, strict=True):
                        buffer.copy_(values)
                else:
                    optimizer.step()
                optimizer.zero_grad()
                kept = [buffer.clone() for buffer in model.buffers()]
    return weights(model)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 1.0}])
def test_a_healthy_run_has_the_same_bits(options, tmp_path, caplog):
    run, model = build(40, **options)
    report = go(run | ts.Recover(spike=3) | ts.Checkpoint(tmp_path))
    assert outcome(report, model) == unbroken(lambda: build(40, **options))[0]
    assert not report.recoveries and not caplog.records


@pytest.mark.parametrize("more", [[], [ts.Capture()]], ids=["", "captured"])
@pytest.mark.parametrize(("accumulate", "refused"), [(1, [5, 19, 20]), (2, [6, 20])])
def test_updates_that_are_not_finite_are_left_out_with_their_statistics(accumulate, refused, more, caplog):
    def start():
        ts.seed(0)
        model = network()
        return model, torch.optim.Adam(model.parameters())

    batches, (model, optimizer) = spoiled(b5=math.nan, b19=math.inf, b20=math.nan), start()
    stage = ts.pipe(Learn(), ts.Optimize(optimizer, accumulate=accumulate), *more, ts.Iteration(model, batches))
    report = go(stage | ts.Epoch(1) | ts.Recover() | ts.StopOnNaN())
    assert weights(model) == by_hand(*start(), batches, refused=refused, accumulate=accumulate)
    assert actions(report) == [("left", n - accumulate + 1, n) for n in refused] and math.isfinite(report.last["loss"])
    assert len(caplog.records) == len(report.history["left_out"]) == len(refused)
    assert f" {refused[0]}), as its loss is nan" in caplog.text


@pytest.mark.parametrize(("rows", "is_sparse"), [(2, False), (2, True), (10_000, False), (10_000, True)])
def test_a_finite_loss_may_have_a_gradient_that_is_not(rows, is_sparse):
    class Root(ts.steps.Train):
        def forward(self, module, batch):
            return (module(torch.tensor([0])).square() * batch).sqrt().sum()

    model = nn.Embedding(rows, 2, sparse=is_sparse)
    stage = Root() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, [1, 0, 1])
    report = go(stage | ts.Epoch(1) | ts.Recover())
    assert [x["cause"] for x in report.recoveries] == ["its gradient is not finite"] and len(report.state_loss_map) == 2


@pytest.mark.parametrize("shift", [0, -50])
def test_a_spike_is_left_out(shift):
    class Given(ts.steps.Train):
        def forward(self, module, batch):
            return module.weight.sum() * 0 + batch

    model, losses = nn.Linear(1, 1), [x + shift for x in (900, *[1.0, 2.0] * 17, 5.9, 200.0, 1.0)]
    stage = Given() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, losses)
    assert actions(go(stage | ts.Epoch(1) | ts.Recover(spike=3))) == [("left", 37, 37)]


def test_a_steps_buffers_forget_a_spike_but_not_what_an_op_has_done():
    class Centred(ts.steps.Train):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, module, batch):
            self.total = self.total + batch
            return module.weight.sum() * 0 + batch

    step, model, losses = Centred(), nn.Linear(1, 1), iter([*[1.0] * 9, 50.0, *[1.0] * 8])
    stage = step | ts.Optimize(torch.optim.SGD(model.parameters())) | ts.Iteration(model, losses, batches=9)
    go(
        stage
        | ts.Epoch(2)
        | (lambda record: step.total.mul_(2 if record.ends_epoch else 1).item() and None)
        | ts.Recover(spike=3)
    )
    assert step.total == (9 * 2 + 8) * 2


def test_the_overflows_of_float16_are_the_scalers():
    run, _ = build(8, valid=False)
    stage = Learn() | ts.Autocast(torch.float16, init_scale=2.0**24) | run[ts.Optimize] | run[ts.Iteration]
    report = go(stage | ts.Epoch(2) | ts.Recover(patience=2))
    assert not report.recoveries and 0 < len(report.state_loss_map) < 12


def recovering(folder, stop=None, batches=None, **options):
    run, model = diverging(batches)
    saver = ts.Checkpoint(folder, **{"every": 3, "keep": 1, **options})
    report = go(run | StopAt(stop) | ts.Recover(patience=3) | ts.writers.CSV(folder / "log.csv") | saver)
    return {**outcome(report, model), "actions": report.recoveries, "log": (folder / "log.csv").read_text()}, report


def test_a_run_that_has_diverged_goes_back_and_leaves_out_the_batch_at_fault(tmp_path):
    found, report = recovering(tmp_path)
    run, model = diverging()
    assert found["weights"] == [by_hand(model, run[ts.Optimize].optimizer, run[ts.Iteration].data, [13], [5])]
    assert actions(report) == [("left", 5, 5), ("left", 14, 14), ("left", 15, 15), ("left", 16, 16), ("went", 13, 13)]
    assert ts.Report.load(tmp_path).recoveries == report.recoveries and report.resumed_from is None
    rows = list(csv.DictReader(found["log"].splitlines()))
    assert [float(row["loss"]) for row in rows if row["loss"]] == report.history["loss"]
    assert [path.name[-2:] for path in (tmp_path / "diverged-1").iterdir()] == ["12"]


@pytest.mark.parametrize("stop", [1, 5, 13, 15, 17, 21])
def test_a_stop_anywhere_resumes_exactly_whichever_checkpoints_there_are(stop, tmp_path):
    recovering(tmp_path / "broken", stop)
    assert recovering(tmp_path / "broken", every=7)[0] == recovering(tmp_path / "whole")[0]


@pytest.mark.slow
def test_a_tracker_that_forgets_nothing_gets_every_value_once(tmp_path):
    from mlflow import MlflowClient

    warnings.simplefilter("ignore", DeprecationWarning)  # of its database
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    for stop in (19, None):
        writer = ts.writers.MLflow("recover", tracking_uri=uri)
        report = go(diverging()[0] | StopAt(stop) | ts.Recover(patience=3) | writer | ts.Checkpoint(tmp_path / "run"))
    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("recover").experiment_id])
    logged = [metric.value for metric in client.get_metric_history(run.info.run_id, "loss")]
    assert len(logged) == len(report.history["loss"]) + 1 and set(logged) > set(report.history["loss"])


@pytest.mark.parametrize("kind", ["schedule-free", "captured", "float16", "closure"])
def test_going_back_puts_all_state_back(kind, tmp_path):
    """The oracle is a step that skips the batch by itself."""

    class Step(Learn):
        calls = 0

        def forward(self, module, batch):
            if skips and self.context.progress.batches.total.ready == 15:
                return ts.NOTHING
            self.calls += kind != "captured" and self.context.step > 10
            loss, *rest = super().forward(module, batch)
            return loss * (1 + self.calls / 100), *rest

    class Ruin(ts.Op):
        def forward(self, output):
            if self.context.progress.batches.total.ready == 15:
                model[0].weight.data.fill_(math.nan)

    found = []
    for skips in (True, False):
        ts.seed(0)
        model = network()
        if kind == "schedule-free":
            optimize = ts.Optimize(pytest.importorskip("schedulefree").AdamWScheduleFree(model.parameters()))
        elif kind == "closure":
            optimize = ts.Optimize(torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2))
        else:
            optimize = ts.Optimize(torch.optim.Adam(model.parameters()), scheduler=cosine)
        step = Step() | ts.Autocast(torch.float16, init_scale=8, growth_interval=3) if kind == "float16" else Step()
        step = step | optimize | ts.Capture() if kind == "captured" and not skips else step | optimize
        ema, valid = ts.EMA(model, 0.5), ts.Every(4, Check() | ts.Iteration(model, loader(9)), unit="step")
        stage = step | ts.Iteration(model, loader()) | Ruin() | ema | {**metrics(), "valid": valid}
        saver = ts.Checkpoint(tmp_path / str(skips), best="valid/loss", each_epoch=False)
        report = go(stage | ts.Epoch(steps=22) | ts.Recover() | saver)
        best = ts.load(saver.folder, network(), best=True)
        found.append((report.history, weights(model), weights(ema.module), weights(best), len(report.recoveries) > 0))
    assert found[0][:4] == found[1][:4] and [x[4] for x in found] == [False, True]


def test_it_goes_back_further_each_time_and_gives_up_in_the_end(tmp_path):
    def patch(last):
        return spoiled(60, **{f"b{number}": math.nan for number in range(20, last)})

    _, report = recovering(tmp_path / "short", batches=patch(24))
    assert [x for x in actions(report) if x[0] == "went"] == [("went", 19, 19), ("went", 15, 22)]
    with pytest.raises(ts.PipeError, match=r"gone back 4 times without getting further.*seek"):
        recovering(tmp_path / "long", batches=patch(60))


def test_a_checkpoint_from_before_the_trouble_is_kept_and_few_others(tmp_path):
    _, report = recovering(tmp_path, batches=spoiled(300, b291=7), every=10)
    assert 1 < len(list(tmp_path.glob("checkpoint-*"))) <= 4 and len(report.state_loss_map) == 299


@pytest.mark.parametrize(
    ("part", "batches", "went"), [("bias", spoiled(9, b9=5), 9), ("sum", spoiled(9, b4=math.nan), 4)]
)
def test_nan_in_a_weight_or_a_buffer_is_undone(part, batches, went, tmp_path):
    class Ruin(Learn):
        def forward(self, module, batch):
            module.sum += batch[0].sum()
            module.bias.data *= math.nan if (batch[0] == 5).all() else 1
            return module.weight.sum() * 0 + batch[0].mean()

    model = nn.Linear(4, 3)
    model.register_buffer("sum", torch.zeros(2**17))
    stage = Ruin() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, batches)
    report = go(stage | ts.Epoch(1) | ts.Recover() | ts.Checkpoint(tmp_path))
    assert actions(report)[-1] == ("went", went, went) and getattr(model, part).isfinite().all()


def test_without_a_checkpoint_or_an_optimize_it_says_so():
    with pytest.raises(ts.PipeError, match=r"diverged after step 12.*Checkpoint"):
        go(diverging()[0] | ts.Recover())
    model = network()
    with pytest.raises(ts.PipeError, match="Search changes weights without one"):
        stage = Check() | ts.Search(ts.SPSA(model.parameters())) | ts.Iteration(model, spoiled())
        go(stage | ts.Epoch(1) | ts.Recover())
