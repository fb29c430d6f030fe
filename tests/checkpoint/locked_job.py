"""A script whose worker gets SIGTERM while it holds the lock of its loader's event: locked_job.py FOLDER."""

import inspect
import os
import signal
import sys
import time
from pathlib import Path

import torch

import torchsteps as ts
from tests.resuming import Learn, Noisy, simple


class Locking(Noisy):
    def __getitem__(self, index):
        if self.loaded == 12:
            frames = (info.frame for info in inspect.stack() if info.function == "_worker_loop")
            next(frames).f_locals["done_event"]._cond.acquire()
            Path(sys.argv[1], "locked").touch()
            time.sleep(60)
        return super().__getitem__(index)


class Signals(Learn):
    def forward(self, module, batch):
        if self.context.step == 2:
            while not (folder / "locked").exists():
                time.sleep(0.01)
            os.killpg(0, signal.SIGTERM)
        return super().forward(module, batch)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    run, _ = simple(lambda: torch.utils.data.DataLoader(Locking(22), 4, shuffle=True, num_workers=1))
    (Signals() | run[1] | run[2] | ts.Epoch(2) | ts.Checkpoint(folder)).run(verbose=False)
