import traceback

import pytest

import torchsteps as ts
from tests.common import Kit, eval_step, over, quiet, train_step


def invert(value):
    return 1 / value


def note_of(run):
    with pytest.raises(ZeroDivisionError) as caught:
        quiet(run)
    (note,) = caught.value.__notes__
    return note.removeprefix("torchsteps: raised in ").removesuffix(" (counted from 1).")


class Broken(ts.Accumulator):
    def forward(self, value):
        pass

    def finish(self):
        return 1 / 0


@pytest.mark.parametrize(
    ("stage", "note"),
    [
        (eval_step(lambda m, b: 1 / b) | ts.Iteration(None, [2, 1, 0]), "Custom, at stage 'a', epoch 1, batch 3"),
        (over(iter([1, 1, 1, 0]), batches=2) | {"x": invert}, "invert, at stage 'a', epoch 2, batch 2"),
        (over(lambda: map(invert, [1, 0])), "the data, at stage 'a', epoch 1, batch 2"),
        (over([1, 0], weight=invert), "Iteration, at stage 'a', epoch 1, batch 2"),
        (over([1], batches=2) | Broken(), "Broken, at stage 'a', epoch 1"),
        (over([1, 1]) | {"b": ts.Every(2, over([0]) | invert)}, "invert, at stage 'a/b', epoch 1, batch 1"),
    ],
)
def test_the_note_names_piece_stage_epoch_and_batch(stage, note):
    assert note_of({"a": stage} | ts.Epoch(2)) == note


def test_an_op_after_epoch():
    def divide(record):
        return 1 / record["x"]

    assert note_of(over([0]) | {"x": ts.Sum()} | ts.Epoch(1) | divide) == "divide, at epoch 1"
    assert note_of(over([1, 0]) | {"x": abs} | ts.Epoch(1) | divide) == "divide, at stage 'eval', epoch 1, batch 2"


def test_the_batch_is_right_after_an_earlier_error():
    run = eval_step(lambda module, batch: 1 / batch - 1) | ts.Iteration(None, [1, 2, 0]) | invert
    assert [note_of(run)[-7:] for _ in range(2)] == ["batch 1", "batch 3"]


def test_a_traceback_shows_few_of_our_frames():
    kit = Kit()
    train = train_step(lambda module, batch: 1 / 0) | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data)
    with pytest.raises(ZeroDivisionError) as caught:
        quiet({"train": train} | ts.Epoch(1))
    frames = traceback.extract_tb(caught.tb)
    assert frames[-1].name == "<lambda>" and len(frames) <= 20
