"""The peak memory of saving, resuming, loading and exporting a sharded model, as a ratio to a rank's shard.

Each process first does all its work on a tiny model, which loads the code. What is resident after that is its baseline.
The baseline holds no model, so a peak includes the shard itself, and whatever earlier work has left behind.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from . import peak_memory, shard_work
from .markdown import judged, table
from .outcomes import note
from .processes import on_two_ranks, serve, worker
from .transformer import Size

WARM_UP = "tiny"
SIZES = {WARM_UP: Size(width=64, layers=1, words=64), "small": Size(512, 6, 4096), "large": Size(1024, 15, 20480)}
QUICK_SIZES = {WARM_UP: SIZES[WARM_UP], "small": Size(128, 1, 256)}
LABELS = {
    "save": "a save under FSDP2",
    "resume": "a resume on the same mesh",
    "reshard": "a resume under tensor parallelism",
    "load": "`ts.load` into FSDP2 on the meta device",
    "export": "`torchsteps export`",
    "train": "for comparison, an update before any save",
    "train-saved": "for comparison, a save and the next update",
}
TARGETS = dict.fromkeys(("save", "resume", "reshard", "load", "export"), 2)  # the shard, and one more copy
_NOTE = (
    "Memory is counted from a process that has loaded its code and holds no model. A shard is a rank's part of the "
    "weights and of AdamW's state; for `ts.load` and `export` it is that of the weights alone."
)


def is_measurable():
    if not peak_memory.is_measurable():
        print("The memory of sharded models is left out: it needs Linux and glibc.", file=sys.stderr)
    return peak_memory.is_measurable()


def measure(settings):
    with tempfile.TemporaryDirectory() as folder:
        of_ranks = on_two_ranks(__spec__.name, settings, folder, "train")
        loads = on_two_ranks(__spec__.name, settings, folder, "load")
        for of_rank, of_load in zip(of_ranks, loads, strict=True):
            for name, reading in of_load.items():
                of_rank[name]["readings"]["load"] = reading
        with worker() as process:
            exports = process.submit(_export_each, of_ranks[0], Path(folder)).result()
    sizes, verdicts = {}, {}
    for name, exported in exports.items():
        readings = {"export": [exported]}
        for work in of_ranks[0][name]["readings"]:
            readings[work] = [of_rank[name]["readings"][work] for of_rank in of_ranks]
        sizes[name] = {work: max(each, key=_peak_ratio) for work, each in readings.items()}
        for work, each in readings.items():
            for reading in each:
                note(verdicts, f"{name}, {work}", reading.get("verdict", ""))
    del sizes[WARM_UP]
    return {"sizes": sizes, "verdicts": verdicts}


def _train(size, folder, meter):
    readings, checksums = shard_work.on_ranks(size, folder, meter)
    if dist.get_rank() == 0:
        folder.with_suffix(".json").write_text(json.dumps(checksums))
    return {"readings": readings, "checksums": checksums}


def _load(size, folder, meter):
    return shard_work.load(size, folder, meter, json.loads(folder.with_suffix(".json").read_text()))


def _on_each_rank(settings, folder, work):
    meter, own = peak_memory.Meter(), {}
    for name, size in (QUICK_SIZES if settings.quick else SIZES).items():
        own[name] = {"train": _train, "load": _load}[work](size, Path(folder, name), meter)
        if name == WARM_UP:
            meter = peak_memory.Meter()
    of_ranks = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, own)
    return of_ranks


def _export_each(runs, folder):
    meter, readings = peak_memory.Meter(), {}
    for name, run in runs.items():
        readings[name] = shard_work.export(folder / name, meter, run["checksums"], run["readings"]["load"]["shard"])
        if name == WARM_UP:
            meter = peak_memory.Meter()
    return readings


def _peak_ratio(reading):
    return reading["peak"] / reading["shard"]


def as_table(result):
    rows = []
    for name, readings in result["sizes"].items():
        for work, label in LABELS.items():
            shard, before, peak = (readings[work][key] for key in ("shard", "before", "peak"))
            ratios = [f"{amount / shard:.2f}" for amount in (before, peak - before, peak)]
            target = judged([peak / shard], TARGETS.get(work))
            rows.append([name, label, f"{shard / 1e6:.0f}", *ratios, target, result["verdicts"][f"{name}, {work}"]])
    header = ["model", "", "shard, MB", "held before", "growth", "peak", "target", "result"]
    return table("Resident memory of the worse of two ranks, over its shard", header, rows, _NOTE)


if __name__ == "__main__":
    serve(_on_each_rank)
