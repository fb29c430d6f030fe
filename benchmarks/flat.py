"""Whether time per batch and memory stay flat over a million batches, and what the import costs."""

import statistics
import subprocess
import sys
import time

import torch
from torch import nn

import torchsteps as ts

from . import machine
from .markdown import judged, spread, table
from .outcomes import DIFFERENT
from .processes import ROOT, worker

CASES = ("long", "import")
LABELS = {"ts": "torchsteps"}
_MARKS = 500
_GRADIENT = torch.ones(1)

# Each fork has torch and lacks torchsteps, which spares importing torch again for every round.
_IMPORT = """
import os, sys, time, torch
sys.dont_write_bytecode = False  # An installed package has its bytecode.
for _ in range(int(sys.argv[1])):
    if not os.fork():
        start = time.perf_counter()
        import torchsteps
        imported = time.perf_counter()
        from torchsteps import *
        print(imported - start, time.perf_counter() - start, flush=True)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(1)
"""


class Constant(ts.steps.Train):
    def forward(self, module, batch):
        return module.bias


class Bookkeeping(ts.Optimize):
    """Counts each step and keeps its loss, but spares torch's share, which would hide ours and take minutes."""

    def backward(self, loss):
        self.optimizer.param_groups[0]["params"][0].grad = _GRADIENT  # Optimize insists that there is one.

    def step(self, closure=None):
        pass


def measure(settings):
    results = {}
    if settings.wants("long"):
        with worker() as process:
            results["long"] = process.submit(_long_run, 5_000 if settings.quick else 1_000_000).result()
    if settings.wants("import"):
        rounds = settings.rounds or (2 if settings.quick else 15)
        command = [sys.executable, "-c", _IMPORT, str(rounds + 1)]
        output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
        seconds = [float(word) for word in output.split()[2:]]  # The first round warms the caches.
        results["import"] = {"seconds": seconds[::2], "all": seconds[1::2]}
    return results


def _long_run(batches):
    model, marks, every = nn.Linear(1, 1), [], batches // _MARKS

    def mark(output):
        nonlocal start
        took = time.perf_counter() - start
        marks.append({"seconds": took / every, "yardstick": _yardstick(), "bytes": machine.resident_bytes()})
        start = time.perf_counter()

    run = (
        Constant()
        | Bookkeeping(torch.optim.SGD([model.bias]))
        | ts.Iteration(model, range(batches))
        | {"loss": ts.Mean(), "mark": ts.Every(every, mark)}
        | ts.Epoch(1)
    )
    start = time.perf_counter()
    steps = len(run.run(verbose=False).state_loss_map)
    verdict = "every step kept" if steps == batches else f"{DIFFERENT}: {steps} losses for {batches} steps"
    return {"batches": batches, "marks": marks, "end_bytes": machine.resident_bytes(), "verdicts": {"ts": verdict}}


def _yardstick():
    """The time of a fixed piece of work, which tells the machine's drift from a run that slows down."""
    tensor, start = torch.zeros(()), time.perf_counter()
    for _ in range(1000):
        tensor.detach().item()
    return time.perf_counter() - start


def tables(results):
    parts = [_long_table(results["long"])] if "long" in results else []
    if "import" in results:
        seconds = results["import"]["seconds"]
        row = ["`import torchsteps` after `import torch`", spread(seconds), judged(seconds, 0.1), len(seconds)]
        whole = ["with the first use of every name", spread(results["import"]["all"]), "", len(seconds)]
        parts.append(table("Import", ["", "seconds (quartiles)", "target", "rounds"], [row, whole]))
    return parts


def _long_table(result):
    batches, marks, rows = result["batches"], result["marks"], []
    tenth = len(marks) // 10
    pace = statistics.median(mark["seconds"] / mark["yardstick"] for mark in marks[:tenth])
    for end in (tenth, 5 * tenth, 10 * tenth):
        stretch = marks[end - tenth : end]
        micros = [mark["seconds"] * 1e6 for mark in stretch]
        paces = [mark["seconds"] / mark["yardstick"] / pace for mark in stretch]
        megabytes = f"{stretch[-1]['bytes'] / 2**20:.1f}"
        rows.append([f"{batches * end // len(marks):,}", spread(micros, 1), spread(paces), megabytes])
    growth = (marks[-1]["bytes"] - marks[tenth - 1]["bytes"]) / (0.9 * batches)
    note = (
        f"Times are for the {batches // 10:,} batches before each point. Memory grew by {growth:.1f} bytes a step from "
        f"the first point to the last, and was {result['end_bytes'] / 2**20:.1f} MiB once the report was made. "
        "Each batch counts an optimizer step and keeps its loss; torch's backward pass and update are left out."
    )
    header = ["batches", "µs a batch (quartiles)", "ratio, less the machine's drift", "resident MiB"]
    return table("One long pass", header, rows, note)
