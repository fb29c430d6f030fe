"""Work in other processes: a fresh one, or two ranks on loopback."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist

from .settings import Settings

ROOT = Path(__file__).parent.parent


def worker():
    """One new process that shares no memory with this one, and keeps its state from call to call."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))


def on_two_ranks(module, settings, *words):
    """Start a module under torchrun, and return what rank 0 hands to :func:`serve`. Its function gets the words too."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
        command += ["--local-addr=127.0.0.1", "-m", module, json.dumps(asdict(settings)), str(path), *words]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{module} failed under torchrun:\n{done.stderr[-8000:]}")
        return json.loads(path.read_text())


def serve(function):
    """The main function of a rank."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    result = function(Settings(**json.loads(sys.argv[1])), *sys.argv[3:])
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
