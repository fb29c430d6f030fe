"""Each kind of parallelism gives the numbers of one process, resumes exactly, and resumes on other meshes."""

import dataclasses
import os
import random
import shutil

import pytest

from tests.forking import on_ranks
from tests.ranks.meshes import KINDS, Job, assert_close, assert_same

pytestmark = pytest.mark.slow
SEEDS = int(os.environ.get("TORCHSTEPS_SEEDS", "0"))


def drawn(kind, ranks, seed):
    """A job, and the batch boundary of a stop. A schedule needs batches of one shape, but not as many on each rank."""
    generator = random.Random(f"{kind} {ranks} {seed}")
    job = Job.of(kind, ranks, accumulate=generator.randint(1, 3), epochs=2)
    batches = generator.randint(2 * job.shares + 1, 4 * job.shares)
    short = 0 if "pp" in kind else generator.randrange(job.batch)
    return dataclasses.replace(job, samples=batches * job.batch - short), generator.randint(1, 7)


def with_and_without_a_stop(jobs, folder):
    found = []
    for number, (job, stop) in enumerate(jobs):
        noisy = dataclasses.replace(job, dropout=0.2)
        noisy.run(folder / str(number), stop)
        found.append((job.run(), noisy.run(), noisy.run(folder / str(number))))
    return found


def groups_of_kinds():
    groups = [(2, list(KINDS[2])[start::2]) for start in range(2)] + [
        (4, list(KINDS[4])[start::4]) for start in range(4)
    ]
    return [pytest.param(ranks, kinds, id=f"{ranks}-{','.join(kinds)}") for ranks, kinds in groups]


@pytest.mark.parametrize("seed", range(max(1, SEEDS)))
@pytest.mark.parametrize(("ranks", "kinds"), groups_of_kinds())
def test_a_drawn_run_has_the_numbers_of_one_process_and_resumes_exactly(ranks, kinds, seed, tmp_path):
    jobs = [drawn(kind, ranks, seed) for kind in kinds]
    of_ranks = on_ranks(ranks, with_and_without_a_stop, jobs, tmp_path)
    assert all(isinstance(found, list) for found in of_ranks), of_ranks
    for (job, stop), found in zip(jobs, zip(*of_ranks, strict=True), strict=True):
        plain, unbroken, resumed = zip(*found, strict=True)
        assert_close(plain, job.by_hand(), f"{job}")
        assert all(own["is_resumed"] for own in resumed)
        assert_same(resumed, unbroken, f"{job}, stopped at {stop}")


def moved(kind, ranks):
    """An update has 8 samples on any mesh."""
    job = Job.of(kind, ranks, samples=24, is_padded=False)
    return dataclasses.replace(job, accumulate=4 // job.shares)


def resume_each(kinds, ranks, folder):
    """Each goes on with the run in the folder of its number."""
    return [moved(kind, ranks).run(folder / str(number), keep_every=2) for number, kind in enumerate(kinds)]


def go_back(folder, step):
    """As if each run had been killed right after that save."""
    for run in folder.iterdir():
        saved = sorted(run.glob("checkpoint-*"))
        last = next(number for number, path in enumerate(saved) if path.name.endswith(f"-step-{step}"))
        for path in saved[last + 1 :]:
            shutil.rmtree(path)


@pytest.mark.parametrize(
    "legs",
    [
        [(4, "fsdp+tp pp+dp zero"), (2, "pp tp zero"), (1, "plain plain plain")],
        [(1, "plain plain plain"), (4, "fsdp+tp pp+fsdp zero"), (4, "pp+tp hsdp dp+tp")],
    ],
    ids=["to fewer ranks", "to more ranks"],
)
def test_a_run_goes_on_over_three_meshes(legs, tmp_path):
    for (ranks, kinds), steps in zip(legs, (None, 2, 4), strict=True):
        if steps:
            go_back(tmp_path, steps)
        of_ranks = on_ranks(ranks, resume_each, kinds.split(), ranks, tmp_path)
        assert all(isinstance(found, list) for found in of_ranks), of_ranks
        said = [text for found in of_ranks for own in found for text in own["said"]]
        assert all("and there are now" in text for text in said), said
    for found in zip(*of_ranks, strict=True):
        assert all(own["is_resumed"] for own in found)
        assert_close(found, moved("plain", 1).by_hand())
