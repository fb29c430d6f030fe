"""Copies between the host and a device hold the right values, however far the device is behind."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests import resuming
from tests.common import Echo, assert_same, eval_step, quiet
from tests.devices.chosen import DEVICE, IS_STANDIN
from torchsteps.checkpoint.host_buffers import HostBuffers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def host_buffer(*shape):
    tensor = torch.zeros(shape)
    return tensor if DEVICE.type in ("cpu", "mps") else tensor.pin_memory()


def fall_behind():
    """Give a real device some milliseconds of work. The stand-in is always behind."""
    if not IS_STANDIN:
        square = torch.ones(4096, 4096, device=DEVICE)
        square @ square


def refilling(buffer):
    return lambda: (buffer.fill_(number) for number in range(6))


def views(buffer):
    return lambda: ({"part": buffer.fill_(number)[1:]} for number in range(6))


def through_numpy(buffer):
    return lambda: (torch.from_numpy(buffer.fill_(number).numpy()) for number in range(6))


def collating(buffer):
    return DataLoader(range(6), collate_fn=lambda numbers: buffer.fill_(numbers[0]), pin_memory=buffer.is_pinned())


def unbatched(buffer):
    class Refilled(torch.utils.data.IterableDataset):
        def __iter__(self):
            return refilling(buffer)()

    return DataLoader(Refilled(), batch_size=None, pin_memory=buffer.is_pinned())


def echoing(buffer):
    class Echoing(DataLoader):
        def __iter__(self):
            for (batch,) in super().__iter__():
                yield batch
                yield batch.add_(1)

        def __len__(self):
            return 6

    return Echoing(TensorDataset(torch.arange(0.0, 6, 2)), pin_memory=buffer.is_pinned())


@pytest.mark.parametrize("make", [refilling, views, through_numpy, collating, unbatched, echoing])
def test_a_batch_keeps_its_values_when_its_owner_fills_it_again(make):
    def forward(module, batch):
        fall_behind()
        return batch["part"] if isinstance(batch, dict) else batch

    arrived = list(eval_step(forward, device=DEVICE) | ts.Iteration(None, make(host_buffer(3))))
    assert [batch.cpu().mean().item() for batch in arrived] == list(range(6))


class Marked(torch.Tensor):
    pass


def test_a_batch_arrives_as_with_to():
    images = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    batch = [images, images[:, :, ::2], torch.ones(1).expand(3, 2), torch.ones(0, 2), torch.tensor(True)]
    batch.append(torch.ones(2).as_subclass(Marked))
    (arrived,) = Echo(device=DEVICE) | ts.Iteration(None, [batch], weight=lambda batch: 1)

    expected = [tensor.to(DEVICE) for tensor in batch]
    assert [(type(x), x.stride()) for x in arrived] == [(type(x), x.stride()) for x in expected]
    assert_same([x.cpu() for x in arrived], batch)


def test_copies_for_a_save_have_arrived_when_it_is_done():
    buffers = HostBuffers()
    for _ in range(2):
        values = torch.randn(4, 6, dtype=torch.complex64)
        on_device = values.to(DEVICE)
        forms = [lambda x: x, torch.t, torch.conj, lambda x: x[::2, 1:], lambda x: x[0].expand(3, 6), lambda x: x[:0]]
        fall_behind()
        copies = [buffers.copy(form(on_device)) for form in forms]
        on_device.zero_()
        buffers.done()
        assert_same(copies, [form(values) for form in forms])


class Offloading(torch.optim.SGD):
    """Sends the weights to the host, and does not wait for them."""

    def step(self):
        super().step()
        fall_behind()
        for parameter in self.param_groups[0]["params"]:
            copy = self.state[parameter].setdefault("on_host", host_buffer(*parameter.shape))
            copy.copy_(parameter.detach(), non_blocking=copy.is_pinned())


def test_a_save_waits_for_what_the_script_has_sent_to_the_host():
    parameter = nn.Parameter(torch.ones(3, device=DEVICE))
    optimizer, buffers = Offloading([parameter]), HostBuffers()
    optimizer.step()
    copy = buffers.copy(optimizer.state[parameter]["on_host"])
    buffers.done()
    assert copy.tolist() == [1, 1, 1]


def test_a_save_reads_no_shard_on_a_device_in_place_and_one_on_the_host_only_once_it_has_arrived():
    parameter = nn.Parameter(torch.ones(2**12, device=DEVICE))
    optimizer, buffers = Offloading([parameter]), HostBuffers()
    optimizer.step()
    assert buffers.lend(parameter) is None and buffers.lend(torch.tensor(1.0)) is None
    assert buffers.lend(optimizer.state[parameter]["on_host"]).tolist() == [1] * 2**12


def test_each_save_holds_the_weights_of_its_step(tmp_path):
    def note(folder, is_best):
        saved = resuming.network()
        ts.load(folder, saved)
        pairs.append((saved.state_dict(), {name: value.cpu() for name, value in model.state_dict().items()}))

    pairs, model = [], resuming.network().to(DEVICE)
    train = (
        resuming.Learn() | ts.Optimize(torch.optim.Adam(model.parameters())) | ts.Iteration(model, resuming.loader())
    )
    quiet(train | ts.Epoch(3) | ts.Checkpoint(tmp_path, on_save=note))
    assert len(pairs) >= 3
    for saved, live in pairs:
        assert_same(saved, live)
