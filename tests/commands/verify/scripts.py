"""Small training scripts, and a quick way to verify them."""

import math
import os
import signal
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from tests.forking import CONTEXT, reserved_port
from torchsteps.commands.verify import child
from torchsteps.commands.verify.processes import Ending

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


def _child(environment, folder, rank):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    torch.multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.seed(), np.random.seed()  # as in a new interpreter
    child.main(rank)


def _variables(rank, size, port):
    if size is None:
        return {}
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    return {name: str(value) for name, value in variables.items()}


def _wait_until_one_fails(ranks):
    """The others get a while to fail too, as they may under torchrun."""
    statuses, deadline = {}, math.inf
    while True:
        codes = [process.exitcode for process in ranks]
        statuses |= {rank: code for rank, code in enumerate(codes) if code}
        if statuses:
            deadline = min(deadline, time.monotonic() + 5)
        if None not in codes or time.monotonic() > deadline:
            return statuses | {rank: -signal.SIGTERM for rank, code in enumerate(codes) if code is None}
        time.sleep(0.005)


def run_processes_quickly(order, environment):
    """Processes of their own too, but from a server that has imported torch."""
    with reserved_port() as port:
        ranks = [
            CONTEXT.Process(target=_child, args=(environment | _variables(rank, order.ranks, port), os.getcwd(), rank))
            for rank in range(order.ranks or 1)
        ]
        try:
            for process in ranks:
                process.start()
            statuses = _wait_until_one_fails(ranks)
        finally:
            for process in ranks:
                with suppress(ProcessLookupError, TypeError):
                    os.killpg(process.pid, signal.SIGKILL)
    return Ending(ranks[0].exitcode, statuses if order.ranks else {}, "")


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".py"}
