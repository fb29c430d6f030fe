"""Real processes that start in a moment, as a server that has imported torch forks them."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

PRELOADED = ["torch", "torch._dynamo", "torchmetrics", "datasets", "torchsteps.trainer.trainer", "pytest"]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOADED)
gc.freeze()  # Each child imports this first. A collection there would copy all the memory of the server.


def _main(function, args, environment, result, seconds):
    gc.freeze()  # The server may have imported more libraries after this module.
    os.setsid()  # So that it can signal its whole group.
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        value = function(*args)
    except BaseException as error:
        value = Raised(error)
        traceback.print_exception(error, limit=-6)  # pytest shows it if the test fails.
    result.write_bytes(pickle.dumps(value))
    faulthandler.cancel_dump_traceback_later()


class Raised:
    """What a process raised: its class's name, and its text with notes."""

    def __init__(self, error):
        self.kind, self.code = type(error).__name__, getattr(error, "code", None)
        self.text = "\n".join([str(error), *getattr(error, "__notes__", ())])

    def __repr__(self):
        return f"{self.kind}: {self.text}"


@contextmanager
def reserved_port():
    """The system gives it to nobody else while it is bound. A server can listen on it, as this socket does not."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def on_ranks(size, function, *args, seconds=120):
    """What the function returns or raises on each rank, on loopback. A rank that died or hung gives its exit status."""
    with reserved_port() as port, tempfile.TemporaryDirectory() as folder:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
        job |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
        results = [Path(folder, str(rank)) for rank in range(size)]
        environments = [{**job, "RANK": str(rank)} if size > 1 else {} for rank in range(size)]
        processes = [
            CONTEXT.Process(target=_main, args=(function, args, environment, result, seconds))
            for environment, result in zip(environments, results, strict=True)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + seconds + 10
            while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            for process in processes:
                with suppress(ProcessLookupError, TypeError):
                    os.killpg(process.pid, signal.SIGKILL)
        return [
            pickle.loads(result.read_bytes()) if result.exists() else f"exit status {process.exitcode}"
            for result, process in zip(results, processes, strict=True)
        ]


def alone(function, *args, **options):
    return on_ranks(1, function, *args, **options)[0]
