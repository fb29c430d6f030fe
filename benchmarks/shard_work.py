"""Saving, resuming, loading and exporting a sharded model, with a reading of the memory that each takes."""

import contextlib
import io
import zlib

import safetensors
import torch

import torchsteps as ts
from torchsteps.__main__ import main as command_line

from .outcomes import DIFFERENT
from .transformer import Transformer, own_part, whole, with_fsdp, with_tensor_parallelism

ROWS, LENGTH = 2, 17  # An epoch is one update on either mesh, with next to no activations.


def on_ranks(size, folder, meter):
    """Three starts of one run. Returns their readings, and the checksums of the last weights."""
    first = _start(size, folder, meter, with_fsdp, batch_size=1, epochs=1)
    second = _start(size, folder, meter, with_fsdp, batch_size=1, epochs=3)
    third = _start(size, folder, meter, with_tensor_parallelism, batch_size=2, epochs=4)
    weights = third.at_the_end["weights"]
    readings = {
        "train": first.epochs[0],
        "save": first.last_save,
        "train-saved": second.epochs[1],
        "resume": second.opening | {"verdict": _verdict(second.at_the_start, first.at_the_end)},
        "reshard": third.opening | {"verdict": _verdict(third.at_the_start, second.at_the_end)},
    }
    return readings, weights


def export(folder, meter, expected, shard):
    target = folder.with_name(f"{folder.name}-exported")
    meter.start()
    with contextlib.redirect_stdout(io.StringIO()):
        status = command_line(["export", str(folder), str(target)])
    reading = meter.lap()
    if status:
        raise RuntimeError(f"torchsteps export ended with the status {status}.")
    found = {}
    for path in target.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            found |= {name: _checksum(file.get_tensor(name)) for name in file.offset_keys()}
    return reading | {"shard": shard, "verdict": _verdict(found, expected)}


class _Notes:
    """What one start of the run shows. It holds no tensor, so it keeps no model alive."""

    def __init__(self):
        self.opening = self.last_save = None  # the readings up to the first batch, and after the last
        self.epochs = []  # a reading for each, which includes the save of the one before
        self.at_the_start = self.at_the_end = None  # checksums


class Learn(ts.steps.Train):
    def __init__(self, watcher):
        super().__init__()
        self.watcher = watcher

    def forward(self, module, batch):
        self.watcher.before_a_batch()
        return module(batch)


class AfterAnEpoch(ts.Op):
    def __init__(self, watcher):
        super().__init__()
        self.watcher = watcher

    def forward(self, record):
        self.watcher.after_an_epoch()


class _Watcher:
    def __init__(self, model, optimizer, meter):
        self.model, self.optimizer, self.meter = model, optimizer, meter
        self.notes = _Notes()

    def before_a_batch(self):
        if self.notes.opening is None:
            self.notes.opening = self._lap()
            self.notes.at_the_start = self._checksums()
            self.meter.start()

    def after_an_epoch(self):
        self.notes.epochs.append(self._lap())

    def after_the_run(self):
        self.notes.last_save = self._lap()
        self.notes.at_the_end = self._checksums()

    def _lap(self):
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        return self.meter.lap() | {"shard": _own_bytes([*self.model.parameters(), *moments])}

    def _checksums(self):
        of_the_optimizer = {}
        for name, parameter in self.model.named_parameters():
            state = self.optimizer.state.get(parameter, {})
            of_the_optimizer[name] = {key: _checksum(state[key]) for key in sorted(state)}
        return {"weights": _checksums_of(self.model), "optimizer": of_the_optimizer}


def _start(size, folder, meter, spread, batch_size, epochs):
    ts.seed(0)
    data = ts.Batches(torch.randint(size.words, (ROWS, LENGTH)), batch_size=batch_size)
    model = spread(_on_meta(size)).to_empty(device="cpu")
    for parameter in model.parameters():
        # A resume must bring the weights back, so each start begins with other ones.
        own_part(parameter).normal_(std=0.02 / epochs)
    optimizer = torch.optim.AdamW(model.parameters())
    watcher = _Watcher(model, optimizer, meter)
    saver = ts.Checkpoint(folder, keep=1, ignore=["Learn.watcher", "AfterAnEpoch.watcher"])
    run = Learn(watcher) | ts.Optimize(optimizer) | ts.Iteration(model, data) | ts.Epoch(epochs)
    meter.start()
    (run | AfterAnEpoch(watcher) | saver).run(verbose=False)
    watcher.after_the_run()
    return watcher.notes


def load(size, folder, meter, expected):
    model = with_fsdp(_on_meta(size))
    meter.start()
    ts.load(folder, model)
    reading = meter.lap()
    return reading | {"shard": _own_bytes(model.parameters()), "verdict": _verdict(_checksums_of(model), expected)}


def _on_meta(size):
    with torch.device("meta"):
        return Transformer(size)


def _own_bytes(tensors):
    return sum(own_part(tensor).nbytes for tensor in tensors)


def _checksums_of(model):
    return {name: _checksum(parameter) for name, parameter in model.named_parameters()}


def _checksum(tensor):
    return zlib.crc32(whole(tensor).contiguous().numpy())


def _verdict(found, expected):
    return "identical" if found == expected else f"{DIFFERENT}: other tensors than were saved"
