"""``run.seek``."""

import shutil

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.long_runs.kit import build, cosine, diverging, go, weights
from tests.long_runs.test_saving import contents
from tests.resuming import Learn, StopAt, outcome, unbroken

pytestmark = pytest.mark.filterwarnings("error")


def watched(**options):
    """Before each batch of an unbroken run: the step, the weights and the batch."""
    (run, model), seen = build(**options), {}

    def note(step, arguments):
        seen.setdefault(step.context.step, (weights(model), arguments[1][0].tolist()))

    run[Learn].register_forward_pre_hook(note)
    go(run)
    return seen


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "scheduler": cosine}])
def test_it_gives_the_model_and_the_next_batch_of_any_step_and_writes_nothing(options, tmp_path):
    def make(stop=None):
        run, model = build(**options)
        log, limit = ts.writers.CSV(tmp_path / "log.csv"), ts.TimeLimit(seconds=1e-9 if stop == "none" else 99)
        saver = ts.Checkpoint(tmp_path, keep_every=5, keep=4, resume=stop != "none")
        return run | StopAt(None if stop == "none" else stop) | limit | log | saver, model

    go(make(3)[0])  # With accumulation, this one has an open window.
    go(make()[0])
    before = contents(tmp_path)
    for step, expected in watched(**options).items():
        run, model = make("none")
        batch = run.seek(step)
        assert (weights(model), batch[0].tolist()) == expected, step
    assert make()[0].seek(14) is None and contents(tmp_path) == before


def test_one_pipe_seeks_back_and_forth_and_then_trains_on(tmp_path):
    seen, expected, (run, model) = watched(), unbroken(build)[0], build()
    go(run := run | StopAt(17) | ts.Checkpoint(tmp_path, keep_every=3))
    for step in (7, 4, 13, 3):
        inputs, labels = run.seek(step)
        assert (weights(model), inputs.tolist()) == seen[step]
        loss = nn.functional.cross_entropy(model(inputs), labels)  # The same dropout, too.
        loss.backward()
        assert loss.item() == expected["losses"][step + 1]
    with pytest.raises(ts.CheckpointError, match=r"no checkpoint at or before step 2.*anew"):
        run.seek(2)
    assert outcome(go(run), model) == expected


def test_it_puts_back_attributes_that_the_checkpoint_had_not_yet_seen_change(tmp_path):
    class Late(Learn):
        scale = 1.0

        def forward(self, module, batch):
            self.scale = self.scale / 2 if self.context.step > 6 else self.scale
            return super().forward(module, batch)[0] * self.scale

    def make():
        run, _ = build(valid=False)
        stage = Late() | run[ts.Optimize] | run[ts.Iteration]
        return stage | ts.Epoch(2) | ts.Checkpoint(tmp_path, keep_every=3)

    go(make())
    (run := make()).seek(10)
    run.seek(5)
    assert run[Late].scale == 1


def test_a_run_that_was_extended_is_replayed_under_the_schedule_that_it_had(tmp_path):
    seen = {}
    for steps in (10, 20):
        run, model = build(steps, scheduler=cosine)
        run[Learn].register_forward_pre_hook(lambda step, _, m=model: seen.update({step.context.step: weights(m)}))
        go(run | ts.Checkpoint(tmp_path, keep_every=4, ignore=["seen"]))
    for step in (5, 9, 10, 11, 13):
        run, model = build(20, scheduler=cosine)
        (run | ts.Checkpoint(tmp_path)).seek(step)
        assert weights(model) == seen[step], step
    with pytest.warns(UserWarning, match="extended at step 10"):
        (build(20, scheduler=cosine)[0] | ts.Checkpoint(tmp_path)).seek(1)


def test_other_losses_are_refused_and_rounding_is_named(tmp_path):
    def make(factor):
        run, _ = build()

        def collate(rows):
            inputs, labels = torch.utils.data.default_collate(rows)
            return inputs * factor + torch.arange(len(rows))[:, None] * 5 * (factor - 1), labels

        run[ts.Iteration].data.collate_fn = collate
        return run | ts.Checkpoint(tmp_path, keep_every=4)

    go(make(1))
    with pytest.raises(ts.CheckpointError, match=r"in step 5, where the run had.*not that run"):
        make(2).seek(6)
    with pytest.warns(UserWarning, match="may be rounding"):
        make(1.00001).seek(6)


def test_it_follows_a_run_that_has_recovered(tmp_path):
    def make():
        run, model = diverging()
        return run | ts.Recover(patience=3) | ts.Checkpoint(tmp_path, keep=1), model

    report = go(make()[0])
    for path in sorted(tmp_path.glob("checkpoint-*"))[:-1]:
        shutil.rmtree(path)
    assert (make()[0].seek(11)[0] == 7).all()
    run, model = make()
    inputs, labels = run.seek(20)
    assert nn.functional.cross_entropy(model(inputs), labels).item() == report.state_loss_map[21]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ts.PipeError, match="Add the run's"):
        build()[0].seek(1)
    with pytest.raises(ts.CheckpointError, match="is no folder"):
        (build()[0] | ts.Checkpoint(tmp_path / "none")).seek(1)
    go(build()[0] | ts.Checkpoint(tmp_path))
    with pytest.raises(ts.PipeError, match="ends at step 14"):
        (build()[0] | ts.Checkpoint(tmp_path)).seek(15)
    assert not (tmp_path / "none").exists()
