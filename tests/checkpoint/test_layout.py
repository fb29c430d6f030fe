"""Tensors come back with the strides and the dtype that they had."""

import hashlib
import json

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.state.trials import Fit, assert_exact, go, run_of, seeded
from torchsteps.storage.manifest import seal
from torchsteps.storage.saved_devices import Devices
from torchsteps.support.containers import map_leaves

pytestmark = pytest.mark.filterwarnings("error")

LAST = torch.channels_last


def images():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(6, 3, 4, 4, generator=generator), torch.randn(6, 2, generator=generator)


def convolution():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))


def layouts(tensors):
    return [(tensor.dtype, tensor.stride(), tensor.tolist()) for tensor in tensors]


def state_of(optimizer):
    values = [value for entry in optimizer.state.values() for value in entry.values()]
    return layouts(value[0] if type(value) is list else value for value in values)


@pytest.mark.parametrize("descent", [None, ts.descent.AdamW(0.01), ts.descent.SGD(0.01, momentum=0.9)], ids=repr)
def test_channels_last_under_a_trainer(descent, tmp_path):
    @seeded
    def fit(folder, epochs):
        model = convolution().to(memory_format=LAST)
        config = ts.TrainConfig(epochs=epochs, folder=folder, seed=0, verbose=False)
        ts.Trainer(descent, "cpu", config=config).fit(model, nn.MSELoss(), images(), batch_size=2)
        return layouts(model.parameters())

    fit(tmp_path, 1)
    assert fit(tmp_path, 3) == fit(None, 3)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("form", ["channels_last", "transposed"])
def test_optimizer_state_and_an_open_window(form, fused, tmp_path):
    def build():
        model = convolution().to(memory_format=LAST if form == "channels_last" else torch.contiguous_format)
        if form == "transposed":
            model[2].weight = nn.Parameter(torch.randn(16, 2).T / 4)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
        return run_of(Fit(), model, ts.Batches(*images(), batch_size=1), optimizer, epochs=1, accumulate=2)

    assert_exact(build, tmp_path, stops=(1, 2))


def without_strides(checkpoint):
    """Make it what release 0.1.0 wrote: every tensor contiguous, and no seed in the manifest."""
    path, manifest = checkpoint / "state.pt", json.loads((checkpoint / "manifest.json").read_text())
    torch.save(map_leaves(lambda x: x.contiguous() if torch.is_tensor(x) else x, torch.load(path)), path)
    manifest["files"][path.name] = {
        "bytes": path.stat().st_size,
        "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
    }
    manifest["format"] = 1
    del manifest["seed"]
    (checkpoint / "manifest.json").write_text(json.dumps({**manifest, "sha256": seal(manifest)}))


@pytest.mark.parametrize("fused", [False, True])
def test_a_checkpoint_that_holds_no_strides_gets_those_of_the_parameters(fused, tmp_path):
    @seeded
    def state_after(folder, stop=None):
        model = convolution().to(memory_format=LAST)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
        data = ts.Batches(*images(), batch_size=1)
        go(run_of(Fit(), model, data, optimizer, epochs=1, accumulate=2)[0], folder, stop)
        return state_of(optimizer), layouts(model.parameters())

    state_after(tmp_path / "old", stop=3)
    without_strides(*(tmp_path / "old").glob("checkpoint-*"))
    assert state_after(tmp_path / "old") == state_after(tmp_path / "unbroken")


class Mixed(torch.optim.Optimizer):
    """Its state is neither of its parameters' dtype nor of their layout."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state["master"] = parameter.double().contiguous()
                state["signs"] = torch.zeros_like(parameter, dtype=torch.int8)
                state["factor"] = torch.rand(3, 2, dtype=torch.float16).T
                state["history"] = [torch.rand(2, dtype=torch.float64)]
            state["signs"] += parameter.grad.sign().to(torch.int8)
            parameter.copy_(state["master"].sub_(parameter.grad, alpha=0.01))


def test_an_optimizers_state_is_not_cast_to_its_parameters(tmp_path):
    found = []
    for stop in 2, 0:
        model = convolution().to(memory_format=LAST)
        optimizer = Mixed(model.parameters())
        go(run_of(Fit(), model, ts.Batches(*images(), batch_size=2), optimizer)[0], tmp_path, stop)
        found.append(state_of(optimizer))
    assert len(found[0]) == 16 and found[1] == found[0]


def test_a_script_that_now_has_another_memory_format_gets_state_in_that_format(tmp_path):
    for form, stop in (torch.contiguous_format, 2), (LAST, 0):
        model = convolution().to(memory_format=form)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        go(run_of(Fit(), model, ts.Batches(*images(), batch_size=2), optimizer)[0], tmp_path, stop)
        mean = optimizer.state[model[0].weight]["exp_avg"]
        assert mean.is_contiguous(memory_format=form) and model[0].weight.is_contiguous(memory_format=form)
        if stop:
            saved = mean.clone()
    assert torch.equal(mean, saved)


class AnyType(Fit):
    def forward(self, module, inputs, targets):
        return super().forward(module, inputs.to(module[0].weight.dtype), targets)


@pytest.mark.parametrize("change", [{"memory_format": LAST}, {"dtype": torch.float64}], ids=["layout", "dtype"])
def test_a_model_that_the_run_converts_comes_back_converted(change, tmp_path):
    models = []

    def build():
        models.append(model := convolution())
        run, _ = run_of(AnyType(), model, ts.Batches(*images(), batch_size=2))
        return run | (lambda record: None if record.epoch else model.to(**change) and None), model

    assert_exact(build, tmp_path, stops=(5, 1))
    assert layouts(models[2].parameters()) == layouts(models[3].parameters())


VIEWS = {
    "the last of a sequence": lambda: torch.rand(3, 5, 2)[:, -1],
    "a large slice": lambda: torch.rand(300, 200)[:, ::2],
    "expanded": lambda: torch.rand(3, 1).expand(3, 4),
    "windows that overlap": lambda: torch.rand(6).unfold(0, 3, 1),
    "conjugate": lambda: torch.rand(2, 3, dtype=torch.cfloat).T.conj(),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_views_in_attributes_keep_their_strides(kind, tmp_path):
    first, second = Fit(lambda step: setattr(step, "view", VIEWS[kind]()) or 0), Fit()
    go(run_of(first)[0], tmp_path, stop=1)
    go(run_of(second)[0], tmp_path, stop=1)
    assert layouts([second.view]) == layouts([first.view])


@pytest.mark.parametrize("holder", ["step", "module"])
def test_a_buffer_that_the_run_replaces_keeps_its_new_layout(holder, tmp_path):
    found = []
    for stop in 1, 0:
        model = nn.Linear(4, 2)
        step = Fit(lambda step: setattr(getattr(step, "model", step), "kept", torch.rand(3, 2).double().T) or 0)
        owner = step
        if holder == "module":
            owner = step.model = model
        owner.register_buffer("kept", torch.zeros(2, 3))
        go(run_of(step, model)[0], tmp_path, stop)
        found.append(layouts([owner.kept]))
    assert found[1] == found[0]


def test_what_was_on_a_device_that_is_gone_goes_to_the_runs_device():
    devices = Devices("cuda:1", cpu := torch.device("cpu"))
    assert not devices.are_alike and {devices(name) for name in ("cpu", "cuda:0", "cuda:1")} == {cpu}
