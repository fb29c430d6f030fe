"""How long training waits for a checkpoint, how much memory it takes, and whether a long run saves more slowly."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import torchsteps as ts
from torchsteps.checkpoint import module_structure
from torchsteps.checkpoint.traits import layers


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        return module(batch).square().mean()


class Timed(ts.Checkpoint):
    """Notes how long each save stalls training, and how long until it is on disk."""

    def __init__(self, folder, times, looking=None, **options):
        super().__init__(folder, ignore=["Timed.times", "young"], **options)  # These would be saved as logs.
        self.times, self.looking = times, looking

    def _save(self, writer, ranks):
        start = time.perf_counter()
        super()._save(writer, ranks)
        stall = time.perf_counter() - start
        writer.wait()  # As if the next save were far off.
        self.times.append((stall, time.perf_counter() - start))
        if self.looking is not None:
            keeper, start = self._memory.keeper, time.perf_counter()
            keeper.take(inventory := keeper.inventory())
            module_structure.describe(inventory)
            layers.describe(inventory)
            self.looking.append(time.perf_counter() - start)


def peak_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def spread(seconds):
    return f"{statistics.median(seconds) * 1e3:.1f} ms ({min(seconds) * 1e3:.1f} to {max(seconds) * 1e3:.1f})"


def stall(folder, rounds):
    model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(25)))
    optimizer = torch.optim.Adam(model.parameters())
    stage = Learn() | ts.Optimize(optimizer) | ts.Iteration(model, [torch.randn(4, 1000)])
    size = 3 * sum(parameter.nbytes for parameter in model.parameters())
    (stage | ts.Epoch(3)).run(verbose=False)
    before, ours, plain, looking = peak_bytes(), [], [], []

    def save_by_hand(record):
        start = time.perf_counter()
        with (folder / "plain.pt").open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        plain.append(time.perf_counter() - start)
        (folder / "plain.pt").unlink()

    (stage | ts.Epoch(rounds) | save_by_hand | Timed(folder / "large", ours, looking)).run(verbose=False)
    stalls = [times[0] for times in ours]
    print(f"25 million parameters with Adam, {size / 1e6:.0f} MB of state, {rounds} saves each")
    print(f"  torch.save and fsync     {spread(plain)}")
    print(
        f"  Checkpoint, stall        {spread(stalls)}, ratio {statistics.median(stalls) / statistics.median(plain):.2f}"
    )
    share = statistics.median(looking) / statistics.median(stalls)
    print(f"  looking for changes      {spread(looking)}, {share:.1%} of it")
    print(f"  Checkpoint, first stall  {stalls[0] * 1e3:.1f} ms, ratio {stalls[0] / statistics.median(plain):.2f}")
    print(f"  Checkpoint, on disk      {spread([times[1] for times in ours])}")
    print(f"  peak memory grew by      {(peak_bytes() - before) / size:.2f} copies of the state")


class Counts(ts.Driver):
    """Counts a step with no work, to reach a million quickly."""

    def __init__(self, names):
        super().__init__()
        self.names = [f"value {number}" for number in range(names)]

    def forward(self, module, batch):
        self.context.count_step(0.5)
        for name in self.names:
            self.context.log(name, 0.5)


def growth(folder, title, steps, saves, names=0, keep=2):
    """A machine's speed drifts, so young runs take turns with the last tenth of the long one."""
    young, old = [], []

    def pipeline(epochs):
        stage = Learn() | Counts(names) | ts.Iteration(nn.Linear(100, 100), None, batches=steps // saves)
        return stage | ts.Epoch(epochs)

    def young_run(record):
        if record.ends_epoch and record.epoch >= 0.9 * saves and not record.epoch % (saves // 200):
            (pipeline(4) | Timed(tempfile.mkdtemp(dir=folder), times := [], keep=keep)).run(verbose=False)
            young.extend(times[2:])

    (pipeline(saves) | young_run | Timed(tempfile.mkdtemp(dir=folder), old, keep=keep)).run(verbose=False)
    print(f"A small model, {title}: {steps:,} steps and {saves:,} saves")
    for label, *pair in zip(
        ("stall", "on disk"), zip(*young, strict=True), zip(*old[-saves // 10 :], strict=True), strict=True
    ):
        before, after = map(spread, pair)
        ratio = statistics.median(pair[1]) / statistics.median(pair[0])
        print(f"  {label:8} young runs {before}, last tenth {after}, ratio {ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a place on the disk to measure")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        stall(Path(temporary), arguments.rounds)
        growth(temporary, "a long run", arguments.steps, 200)
        growth(temporary, "100 logged names", arguments.steps // 10, 200, names=100)
        growth(temporary, "all checkpoints kept", arguments.steps // 200, arguments.steps // 200, keep=10**6)
