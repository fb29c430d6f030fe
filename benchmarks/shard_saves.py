"""How long training waits for a save under FSDP2, against the two ways of ``torch.distributed.checkpoint``."""

import shutil
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import torchsteps as ts

from .markdown import race_table
from .processes import on_two_ranks, serve
from .shard_memory import QUICK_SIZES, SIZES
from .transformer import Transformer, with_fsdp

ROUNDS = 15
LABELS = {"hand": "`dcp.save`", "async": "`dcp.async_save`", "ts": "`Checkpoint`"}


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        return module(batch)


class TakingTurns(ts.Checkpoint):
    """After each of its saves, torch's two save the same model. Each ends before the next begins."""

    def __init__(self, folder, model, optimizer, rounds):
        super().__init__(folder / "run", keep=1, ignore=["TakingTurns.rounds"])
        self.state = lambda: dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        self.place, self.rounds = folder / "torch", rounds

    def _save(self, writer, ranks):
        ours, _ = _timed(super()._save, writer, ranks)
        writer.wait()
        blocking, _ = _timed(lambda: dcp.save(self.state(), checkpoint_id=self.place / "blocking"))
        staging, written = _timed(lambda: dcp.async_save(self.state(), checkpoint_id=self.place / "async"))
        written.result()
        self.rounds.append({"hand": blocking, "async": staging, "ts": ours})
        if dist.get_rank() == 0:
            shutil.rmtree(self.place)


def _timed(function, *args):
    """Not ``timed_together``, whose last barrier would cross the messages of ``async_save``'s thread."""
    dist.barrier()
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def measure(settings):
    with tempfile.TemporaryDirectory() as folder:
        return on_two_ranks(__spec__.name, settings, folder)


def _on_each_rank(settings, folder):
    size = (QUICK_SIZES if settings.quick else SIZES)["small"]
    ts.seed(0)
    model, rounds = with_fsdp(Transformer(size)), []
    optimizer = torch.optim.AdamW(model.parameters())
    data = ts.Batches(torch.randint(size.words, (2, 17)), batch_size=1)
    run = Learn() | ts.Optimize(optimizer) | ts.Iteration(model, data) | ts.Epoch(1 + (settings.rounds or ROUNDS))
    (run | TakingTurns(Path(folder), model, optimizer, rounds)).run(verbose=False)
    of_ranks = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, rounds[1:])  # The first loads the code.
    slower = [{name: max(own[name] for own in each) for name in LABELS} for each in zip(*of_ranks, strict=True)]
    title = "How long the slower of two ranks waits for a save under FSDP2"
    return {"title": title, "rounds": slower, "verdicts": dict.fromkeys(LABELS, "")}


def as_table(result):
    return race_table(result, LABELS, {})


if __name__ == "__main__":
    serve(_on_each_rank)
