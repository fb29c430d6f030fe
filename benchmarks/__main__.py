"""Measure torchsteps against the hand loop and its peers, and print the figures as Markdown.

Use a machine that is otherwise idle. The exit status is 1 if a contestant reached another result than it should.
"""

import argparse
import importlib
import json
import os
import shlex
import sys
import time
from pathlib import Path

from . import machine
from .settings import Settings

PARTS = ("empty", "small", "capture", "large", "flat", "ranks", "resume", "promises")
DEVICE = "device"  # a part that runs only if it is named, and alone: the others hide the GPU from torch
_WITH_PEERS = {"empty", "small", "capture", "promises"}
_LEGEND = (
    "A ratio is the median, over the rounds, of a contestant's time over the baseline's in the same round. "
    '"identical" means the baseline\'s weights bit for bit; "close" gives their relative distance.'
)


def main(arguments):
    options = _parse(arguments)
    os.environ["OMP_NUM_THREADS"] = "1"  # Other processes inherit it.
    if DEVICE not in options.parts:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    from .outcomes import failures

    torch.set_num_threads(1)
    if options.load:
        saved = _load(options.load)
        _introduce(saved)
        for part in (*PARTS, DEVICE):
            _show(part, saved["parts"].get(part, {}))
    else:
        saved = _measure(options, shlex.join(["python", "-m", "benchmarks", *arguments]))
    if options.chart:
        from .chart import draw

        draw(saved, options.chart)
    for failure in (failed := failures(saved["parts"])):
        _say(failure)
    return int(bool(failed))


def _parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, {"type": lambda text: tuple(text.split(",")), "default": (), "metavar": "A,B"}
    add("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}, by default all; or {DEVICE}, on a GPU")
    add("--rounds", type=int, help="rounds in each race; by default, as many as fit in the time that it has")
    add("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    add("--only", **names, help="contestants besides the baseline, such as control,ts,ts-bar,tuned,ignite or 'ts*'")
    add("--cases", **names, help="none, tensor (empty); A, B (small); A, B, P (capture); cnn, gpt2 (large); "
        "long, import (flat); cnn, B, fsdp, tp, saves, memory (ranks); jpeg, tokens (resume); "
        "resume, count (promises); A, cnn (device)")  # fmt: skip
    add("--no-peers", action="store_true", help="leave out ignite, torchtnt, accelerate, Lightning, JAX, torchdata")
    add("--json", type=Path, default=Path("runs/benchmarks.json"), help="where the raw results go (%(default)s)")
    add("--load", type=Path, nargs="+", metavar="JSON", help="show saved results and measure nothing; later files win")
    add("--chart", type=Path, metavar="IMAGE", help="draw the parts empty and small into a .png or .svg")
    options = parser.parse_args(arguments)
    options.parts = options.parts or PARTS
    options.settings = Settings(options.rounds, options.quick, options.only, options.cases, not options.no_peers)
    if unknown := [part for part in options.parts if part not in (*PARTS, DEVICE)]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}, {DEVICE}.")
    if DEVICE in options.parts and len(options.parts) > 1:
        parser.error(f"the part {DEVICE} runs alone, as the others are measured on the CPU.")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if not options.load:
        _check_names(parser, options)
        if DEVICE in options.parts and _module(DEVICE).accelerator() is None:
            parser.error(f"the part {DEVICE} needs a GPU, and torch finds none.")
        if _WITH_PEERS.intersection(options.parts) and (missing := options.settings.missing_peers()):
            parser.error(f"not installed: {', '.join(missing)}. Run pip install -e '.[benchmark]', or pass --no-peers.")
    return options


def _check_names(parser, options):
    """A mistyped name would otherwise measure nothing, in silence."""
    for flag, patterns, field in (("--only", options.only, "LABELS"), ("--cases", options.cases, "CASES")):
        for pattern in patterns:
            names = dict.fromkeys(name for part in options.parts for name in getattr(_module(part), field))
            if not any(map(Settings(cases=(pattern,)).wants, names)):
                parser.error(f"{flag} {pattern} matches nothing. Choose from {', '.join(names)}.")


def _measure(options, command):
    saved = {"command": command, "quick": options.quick, "machine": machine.describe(), "parts": {}}
    if DEVICE in options.parts:
        saved["machine"]["device"] = _module(DEVICE).describe(_module(DEVICE).accelerator())
    if saved["machine"]["load"] > saved["machine"]["cores"] / 2:
        _say(f"The machine is busy (load {saved['machine']['load']:.1f}), so times will be unreliable.")
    _introduce(saved)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        start = time.monotonic()
        saved["parts"][part] = _module(part).measure(options.settings)
        options.json.write_text(json.dumps(saved, indent=1))
        _show(part, saved["parts"][part])
        _say(f"[{part} took {time.monotonic() - start:.0f} s; saved in {options.json}]")
    return saved


def _load(paths):
    files, parts = [json.loads(path.read_text()) for path in paths], {}
    for file in files:
        for part, cases in file["parts"].items():
            parts.setdefault(part, {}).update(cases)
    command = "; ".join(dict.fromkeys(file["command"] for file in files))
    return {**files[-1], "command": command, "quick": any(file["quick"] for file in files), "parts": parts}


def _introduce(saved):
    print(f"`{saved['command']}`. {machine.sentence(saved['machine'])}\n\n{_LEGEND}\n", flush=True)
    if saved["quick"]:
        print("**These sizes are tiny, so the times say nothing.**\n", flush=True)


def _show(part, results):
    for table in _module(part).tables(results) if results else ():
        print(f"{table}\n", flush=True)


def _module(part):
    return importlib.import_module(f".{part}", __package__)


def _say(text):
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
