import sys

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import Check, Echo, Kit, Learn, eval_step, quiet


class Mode(ts.steps.Step):
    def forward(self, *args, **kwargs):
        return torch.is_grad_enabled(), args, kwargs


@pytest.mark.parametrize("caller", [True, False])
@pytest.mark.parametrize("gradient", [True, False])
def test_a_call_sets_the_grad_mode_and_puts_the_callers_back(caller, gradient):
    step = Mode(None, gradient)
    with torch.set_grad_enabled(caller):
        assert step(1, x=2) == (gradient, (1,), {"x": 2})
        assert list(step | ts.Iteration("module", [3])) == [(gradient, ("module", 3), {})]
        assert torch.is_grad_enabled() is caller


def test_the_mode_comes_back_after_an_error():
    with pytest.raises(ZeroDivisionError):
        eval_step(lambda module, batch: 1 / 0)(None, None)
    assert torch.is_grad_enabled()


def test_train_and_eval_on_their_own():
    kit = Kit()
    batch = next(iter(kit.data))
    assert [step(kit.criterion)(kit.model, batch)[0].requires_grad for step in (Learn, Check)] == [True, False]


def test_a_batch_is_spread_over_a_longer_signature():
    class Spread(ts.steps.Eval):
        def forward(self, module, a, b):
            return a - b

    assert list(Spread() | ts.Iteration(None, [(3, 1), {"b": 1, "a": 5}])) == [2, 4]
    with pytest.raises(ts.PipeError, match=r"takes \(module, a, b\).*def forward\(self, module, batch\)"):
        quiet(Spread() | ts.Iteration(None, [1]))


def test_a_shorter_signature_gets_whichever_there_is():
    class One(ts.steps.Eval):
        def forward(self, only):
            return only

    assert list(One() | ts.Iteration("module", None, batches=1)) == ["module"]
    assert list(One() | ts.Iteration(None, ["batch"])) == ["batch"]


def test_a_steps_own_parameters_are_trained():
    class Scaled(ts.steps.Train):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.zeros(()))

        def forward(self, module, batch):
            return self.scale * batch

    step = Scaled()
    quiet(step | ts.Optimize(torch.optim.SGD(step.parameters(), lr=1)) | ts.Iteration(None, [1, 2]))
    assert step.scale == -3


def test_the_device_follows_to():
    assert Echo().device == torch.device("cpu")
    assert Echo(device="cpu").to("meta").device == torch.device("meta")


def test_bad_input():
    with pytest.raises(ts.PipeError, match="no forward"):
        ts.steps.Train()(None, None)
    with pytest.raises(ts.PipeError, match=r"Write MSELoss\(\)"):
        Learn(nn.MSELoss)


def test_an_annotation_may_name_what_only_type_checkers_import():
    names, annotation = {}, "Unknown" if sys.version_info >= (3, 14) else "'Unknown'"
    exec(f"def forward(self, module: {annotation}, a, b): return a + b", names)
    step = type("Annotated", (ts.steps.Eval,), {"forward": names["forward"]})()
    assert list(step | ts.Iteration(None, [(1, 2)])) == [3]
