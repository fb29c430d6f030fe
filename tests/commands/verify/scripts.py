"""Small training scripts, and a quick way to verify them."""

import os
import signal
import textwrap
from contextlib import suppress

import numpy as np
import torch

from tests.forking import CONTEXT
from torchsteps.commands.verify import child

SCRIPT = """\
import itertools, os, random, sys, time
from contextlib import suppress
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import torchsteps as ts

{seed}
inputs, targets = torch.randn(200, 4), torch.randn(200, 1)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
data = DataLoader(TensorDataset(inputs, targets), 4, shuffle=True)
held_out = DataLoader(TensorDataset(inputs, targets), 2)
options, epochs, accumulate = {{}}, 100, 1
{before}

class Learn(ts.steps.Train):
    def forward(self, module, batch):
        loss = nn.functional.mse_loss(module(batch[0]), batch[1])
{in_step}
        return loss

class Check(ts.steps.Eval):
    def forward(self, module, batch):
        loss = nn.functional.mse_loss(module(batch[0]), batch[1])
{in_check}
        return loss

train = Learn() | ts.Optimize(optimizer, accumulate=accumulate) | ts.Iteration(model, data)
valid = Check() | ts.Iteration(model, held_out)
run = {{"train": train, "valid": valid}} | ts.Epoch(epochs) | ts.Checkpoint("runs/a", **options)
{run}
{after}
"""


def script(seed="ts.seed(0)", before="", in_step="", in_check="", run="run.run()", after="open('after', 'w')"):
    before, run = textwrap.dedent(before), textwrap.dedent(run)
    in_step, in_check = (textwrap.indent(textwrap.dedent(lines), " " * 8) for lines in (in_step, in_check))
    return SCRIPT.format(seed=seed, before=before, in_step=in_step, in_check=in_check, run=run, after=after)


def _child(environment, folder, output):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    torch.multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.seed(), np.random.seed()  # as in a new interpreter
    child.main()


def run_child_quickly(environment, output):
    """A process of its own too, but from a server that has imported torch."""
    output.write_text("")
    process = CONTEXT.Process(target=_child, args=(environment, os.getcwd(), output))
    process.start()
    try:
        process.join()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.exitcode
