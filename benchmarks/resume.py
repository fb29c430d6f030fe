"""How long the first batch takes after a resume in mid-epoch, and what it costs to be able to resume."""

import itertools
import shutil
import statistics
import tempfile
import time
import warnings
import zlib
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset

import torchsteps as ts

from . import resume_data
from .markdown import judged, race_table, spread, table
from .outcomes import DIFFERENT
from .timing import race, ratios, times

CASES = ("jpeg", "tokens")
LABELS = {
    "ts": "torchsteps",
    "accelerate": "accelerate, `skip_first_batches`",
    "torchdata": "torchdata, `StatefulDataLoader`",
    "hand": "a loop over the loader",
    "control": "control",
    "ts-unsaved": "torchsteps, with no `Checkpoint`",
    "ts-saved": "torchsteps, with a `Checkpoint`",
}
_DATA = {"jpeg": ("JPEG files", resume_data.pictures), "tokens": ("A tokenized stream", resume_data.texts)}
_BATCHES = 100  # in an epoch of the usual size
_SHARES = (0, 0.5, 0.99)
_COMPARED = 2  # batches after a resume: one of each worker
_MOST_SLOWER, _MOST_COST = 1.5, 1.02


def loader_of(make_dataset, kind=DataLoader):
    """As a script that has just been started makes it."""
    ts.seed(0)
    dataset = make_dataset()
    order = {} if isinstance(dataset, IterableDataset) else {"shuffle": True}
    return kind(dataset, resume_data.BATCH_SIZE, num_workers=resume_data.WORKERS, **order)


def mark_of(batch):
    return zlib.crc32((batch["tokens"] if isinstance(batch, dict) else batch[0]).numpy().tobytes())


class Watch(ts.steps.Eval):
    """It stands for the training, and takes no time."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def forward(self, module, batch):
        if self.see(batch):
            self.context.stop("measured")


class Arrivals:
    """Notes when batches come, and says when enough have."""

    def __init__(self, enough=None, marks=True):
        self.enough, self.takes_marks, self.times, self.marks = enough, marks, [], []
        self.began = time.perf_counter()

    def __call__(self, batch):
        self.times.append(time.perf_counter() - self.began)
        if self.takes_marks:
            self.marks.append(mark_of(batch))
        return len(self.times) == self.enough

    def read(self, batches):
        any(map(self, batches))
        return self

    def run(self, loader, folder):
        stage = Watch(self) | ts.Iteration(None, loader) | ts.Epoch(1)
        (stage if folder is None else stage | ts.Checkpoint(folder, ignore=["Watch.see"])).run(verbose=False)
        return self


class WithTorchsteps:
    def __init__(self, make_dataset, places, folder, plain):
        self.make_dataset, self.folder, self.unbroken = make_dataset, folder, plain
        for before, place in itertools.pairwise([0, *places]):
            Arrivals(place - before, marks=False).run(loader_of(make_dataset), folder / "run")
            shutil.copytree(folder / "run", folder / str(place))

    def start(self, place):
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        if place:
            shutil.copytree(self.folder / str(place), self.folder / "run")
        loader = loader_of(self.make_dataset)
        return Arrivals(_COMPARED).run(loader, self.folder / "run")


class WithAccelerate:
    """The script's seed gives the epoch's shuffle again."""

    def __init__(self, make_dataset, places, folder, plain):
        self.make_dataset, self.unbroken = make_dataset, plain

    def start(self, place):
        from accelerate import skip_first_batches

        loader = loader_of(self.make_dataset)
        return Arrivals(_COMPARED).read(skip_first_batches(loader, place) if place else loader)


class WithTorchdata:
    def __init__(self, make_dataset, places, folder, plain):
        from torchdata.stateful_dataloader import StatefulDataLoader

        self.make_loader, self.folder, self.unbroken = partial(loader_of, make_dataset, StatefulDataLoader), folder, []
        loader = self.make_loader()
        for batch in loader:
            self.unbroken.append(mark_of(batch))
            if len(self.unbroken) in places:
                torch.save(loader.state_dict(), folder / str(len(self.unbroken)))

    def start(self, place):
        loader, arrivals = self.make_loader(), Arrivals(_COMPARED)
        if place:
            loader.load_state_dict(torch.load(self.folder / str(place), weights_only=False))
        return arrivals.read(loader)


_WAYS = {"ts": WithTorchsteps, "accelerate": WithAccelerate, "torchdata": WithTorchdata}


def first_batches(make_dataset, batches, folder, settings):
    """For each way, a race between a fresh start and a resume at each place."""
    places = [max(1, min(int(share * batches), batches - 1)) for share in _SHARES]
    plain, found = Arrivals().read(loader_of(make_dataset)).marks, {}
    for name, kind in settings.contestants(_WAYS).items():
        (folder / name).mkdir()
        way, are_exact = kind(make_dataset, places, folder / name, plain), []

        def start(place, way=way, are_exact=are_exact):
            arrivals = way.start(place)
            are_exact.append(arrivals.marks == way.unbroken[place : place + _COMPARED])
            return arrivals.times[0]

        starts = {str(share): partial(start, place) for share, place in zip(_SHARES, places, strict=True)}
        starts["fresh"] = partial(start, 0)
        found[name] = {"rounds": race(starts, settings, seconds=8), "is_exact": all(are_exact)}
    return found


def throughput(make_dataset, folder, settings):
    """For the last nine tenths of an epoch, so that neither a start nor a save counts."""

    def epoch(name):
        shutil.rmtree(folder / "saved", ignore_errors=True)
        loader, arrivals = loader_of(make_dataset), Arrivals(marks=False)
        if name.startswith("ts"):
            arrivals.run(loader, folder / "saved" if name == "ts-saved" else None)
        else:
            arrivals.read(loader)
        return arrivals.times[-1] - arrivals.times[len(arrivals.times) // 10]

    contestants = {name: partial(epoch, name) for name in ("hand", "control", "ts-unsaved", "ts-saved")}
    return race(settings.contestants(contestants, "hand"), settings, seconds=240)  # It has to tell 2% from noise.


def measure(settings):
    results = {}
    usual = 8 if settings.quick else _BATCHES
    for case in filter(settings.wants, CASES):
        result = results[case] = {"sizes": {}, "verdicts": {}}
        for batches in (usual,) if settings.quick else (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create|'set_vital'")
                make_dataset = _DATA[case][1](folder := Path(name), batches)
                found = result["sizes"][str(batches)] = first_batches(make_dataset, batches, folder, settings)
                if batches == usual:
                    result["throughput"] = throughput(make_dataset, folder, settings)
            if not found.get("ts", {}).get("is_exact", True):
                result["verdicts"]["ts"] = f"{DIFFERENT}: other batches than the plain loop's, of {batches}"
    return results


def tables(results):
    parts = []
    for case, result in results.items():
        title, rows = _DATA[case][0], []
        for batches, ways in result["sizes"].items():
            rows += [_row(name, batches, **found) for name, found in ways.items()]
        header = ["", "batches", "fresh start, ms", *(f"at {share:.0%}" for share in _SHARES), "target", "exact"]
        note = "The time to the first batch after a resume, as a ratio to that of a fresh start."
        parts.append(table(f"{title}: a resume", header, rows, note))
        epoch = {
            "title": f"{title}: nine tenths of an epoch",
            "rounds": result["throughput"],
            "verdicts": dict.fromkeys(LABELS, ""),
        }
        parts.append(race_table(epoch, LABELS, {"ts-saved": _MOST_COST}))
    return parts


def _row(name, batches, rounds, is_exact):
    slower = [ratios(rounds, str(share), "fresh") for share in _SHARES]
    target = judged(max(slower, key=statistics.median), _MOST_SLOWER if name == "ts" else None)
    fresh = f"{statistics.median(times(rounds, 'fresh')) * 1e3:.0f}"
    return [LABELS[name], batches, fresh, *(spread(x, 2) for x in slower), target, "yes" if is_exact else "no"]
