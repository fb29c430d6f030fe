"""What only a GPU can show."""

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.resuming import Check, Learn, assert_exact_at_every_stop, loader, network, tensors
from tests.state.trials import Fit, go, run_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_module_the_criterion_and_each_batch_move_to_the_steps_device():
    class Where(ts.steps.Train):
        def forward(self, module, batch):
            assert self.device.type == "cuda" and batch["inputs"].is_cuda and batch["name"] == "text"
            return self.criterion(module(batch["inputs"]), batch["labels"])

    model, (inputs, labels) = network(), tensors(4)
    step = Where(nn.CrossEntropyLoss(torch.ones(3)), device="cuda")
    data = [{"inputs": inputs, "labels": labels, "name": "text"}]
    report = (step | ts.Optimize(torch.optim.Adam(model.parameters())) | ts.Iteration(model, data)).run(verbose=False)
    assert model[0].weight.is_cuda and type(report.last["loss"]) is float


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_gives_the_plain_loops_weights(dtype):
    ts.seed(0)
    expected = network().cuda()
    optimizer = torch.optim.Adam(expected.parameters())
    scaler = torch.amp.GradScaler("cuda", enabled=dtype is torch.float16)
    for inputs, labels in loader():
        with torch.autocast("cuda", dtype):
            loss = nn.functional.cross_entropy(expected(inputs.cuda()), labels.cuda())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    ts.seed(0)
    model = network().cuda()
    optimize = ts.Optimize(torch.optim.Adam(model.parameters()))
    (Learn() | ts.Autocast(dtype) | optimize | ts.Iteration(model, loader())).run(verbose=False)
    assert all(map(torch.equal, model.state_dict().values(), expected.state_dict().values()))


def test_a_resume_restores_the_devices_random_numbers(tmp_path):
    def build():
        ts.seed(0)
        model = network()
        optimize = ts.Optimize(torch.optim.Adam(model.parameters()), accumulate=2)
        train = Learn(device="cuda") | optimize | ts.Iteration(model, loader()) | {"loss": ts.Select(0) | ts.Mean()}
        return {"train": train, "valid": Check() | ts.Iteration(model, loader(8))} | ts.Epoch(2), model

    assert_exact_at_every_stop(build, tmp_path)


@pytest.mark.parametrize("on_device", [False, True])
def test_no_batch_waits_for_the_device(on_device):
    class ForbidSyncs(ts.Op):
        def between_batches(self):
            batches = self.context.progress.batches
            torch.cuda.set_sync_debug_mode("error" if batches.current.completed and not batches.is_last_batch else 0)

        def teardown(self):
            torch.cuda.set_sync_debug_mode(0)

    model = network().cuda()
    data = ts.Batches(*(t.cuda() if on_device else t for t in tensors(1600)), batch_size=4, shuffle=True)
    optimize = ts.Optimize(
        torch.optim.Adam(model.parameters(), fused=True), accumulate=2, clip_norm=1, log=["grad_norm"]
    )
    stream = {"loss": ts.Select(0) | ts.Mean(), "running": ts.Select(0) | ts.Mean(every=7)}
    run = Learn() | optimize | ts.Iteration(model, data) | stream | ts.Epoch(1) | ts.StopOnNaN() | ForbidSyncs()
    assert len(run.run(verbose=False).state_loss_map) == 200


class Offloading(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(on_host=parameter.detach().cpu(), on_device=parameter.detach().clone())
        super().step()


class Memory:
    tensors = ()

    def state_dict(self):
        return {"tensors": self.tensors}

    def load_state_dict(self, state):
        self.tensors = state["tensors"]


def keep_tensors(step):
    made = [torch.rand(size, 2, device=device).T for device in (step.device, "cpu") for size in (3, 2**15)]
    step.tensors, step.memory.tensors = made, [tensor + 1 for tensor in made]
    step.generator = torch.Generator(step.device)
    return 0


def kept_on(device, folder, stop):
    """The tensors in attributes, in an object's state_dict and in an optimizer's state."""
    model, step = nn.Linear(4, 2).to(device), Fit(keep_tensors, memory=Memory())
    optimizer = Offloading(model.parameters(), 0.1)
    run = run_of(step, model, optimizer=optimizer)[0]
    go(run, folder, stop)
    state = optimizer.state[model.weight]
    return step, [*step.tensors, *step.memory.tensors, state["on_device"], state["on_host"]]


def test_restored_tensors_are_on_the_devices_that_they_were_on(tmp_path):
    (_, saved), (step, restored) = kept_on("cuda", tmp_path, 2), kept_on("cuda", tmp_path, 0)
    assert [tensor.device.type for tensor in restored] == ["cuda", "cuda", "cpu", "cpu"] * 2 + ["cuda", "cpu"]
    torch.testing.assert_close(restored, saved, rtol=0, atol=0, check_stride=True)
    assert step.generator.device.type == "cuda"


def test_channels_last_and_an_open_window_resume_exactly_under_a_fused_optimizer(tmp_path):
    def build():
        ts.seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
        model.to("cuda", memory_format=torch.channels_last)
        data = ts.Batches(torch.randn(8, 3, 4, 4), torch.randn(8, 2), batch_size=2)
        return run_of(Fit(), model, data, torch.optim.Adam(model.parameters(), fused=True), epochs=2, accumulate=2)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_exact_at_every_stop(build, tmp_path)
