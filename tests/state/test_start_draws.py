"""What a script draws before its run, and the run leaves alone."""

import io
import json
import os
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.forking import alone
from tests.state.test_attributes import Box
from tests.state.trials import Fit, assert_exact, listening, run_of
from torchsteps.checkpoint.attributes.start_draws import _is_another_draw, _may_be_a_seed
from torchsteps.support import randomness

SCRIPT = """
import json, os, random, sys
import numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
from tests.state.trials import Fit, go, pairs, run_of

class Shuffler:
    def __init__(self):
        self.key, self.turns = random.getrandbits(62), 0

    def __iter__(self):
        self.turns += 1
        return iter(random.Random(self.key + self.turns).sample(range(6), 6))

class Permuted(TensorDataset):
    def __getitem__(self, index):
        inputs, targets = super().__getitem__(index)
        return self.transform(inputs), targets

class Permute:
    def __init__(self):
        self.order = torch.randperm(64)

    def __call__(self, inputs):
        return inputs.repeat(16)[self.order][:4]

if "SEED" in os.environ:  # as in a script that draws its seed
    torch.manual_seed(int(os.environ["SEED"]))

def function(step):
    step.drifting, step.moved = step.drifting.roll(1), step.moved.double()
    return step.mask.sum() + target(step.small[:4]).sum().detach() + noise.sum() + step.moved.sum()

target, noise, sampler = torch.nn.Linear(4, 16), np.random.randn(50), Shuffler()
step = Fit(function, mask=torch.rand(64) < 0.5, drifting=torch.rand(999), small=torch.randn(32), moved=torch.randn(40))
step.schedule = torch.linspace(0, float(os.environ["END"]), 100)
step.weights = torch.tensor([1.0, float(os.environ.get("WEIGHT", 5))])
step.classes = random.sample(range(100), 100)
data = Permuted(*pairs())
data.transform = Permute()
go(run_of(step, data=DataLoader(data, 2, sampler=sampler))[0], sys.argv[1], stop=2)
things = {**vars(step), "noise": noise, "target": target.weight, "key": np.array(sampler.key)}
things |= {"classes": np.array(step.classes), "order": data.transform.order}
print(json.dumps({name: x.tolist() for name, x in things.items() if hasattr(x, "tolist") and name != "drifting"}))
"""


def as_main(folder, variables):
    os.environ.update(variables)
    torch.seed()  # A forked process begins with the generators of its server.
    np.random.seed()
    randomness._first_seed = torch.initial_seed()
    sys.argv[1:] = [str(folder / "run")]
    with listening() as said, redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(folder / "script.py"), run_name="__main__")
    return json.loads(printed.getvalue()), "".join(said)


@pytest.fixture
def start(tmp_path):
    def start(source=SCRIPT, **variables):
        (tmp_path / "script.py").write_text(source)
        return alone(as_main, tmp_path, {"END": "1", **variables})

    return start


@pytest.mark.slow
def test_it_comes_back_in_another_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "run"]
    variables = {**os.environ, "END": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    first, again = (subprocess.run(command, env=variables, capture_output=True, text=True, check=True) for _ in "12")
    assert (again.stdout, again.stderr) == (first.stdout, "") and len(json.loads(first.stdout)) == 10


def test_it_stays_if_that_could_beat_an_edit(start):
    start()
    values, said = start(END="2")
    assert values["schedule"][-1] == 2
    assert re.search(
        r"has another Fit.classes, Fit.mask, Fit.moved, Fit.schedule, Fit.small, data.*noise, target", said
    )

    edited, said = start(SCRIPT + "# The draws may be others now.", END="2")
    assert edited["target"] != values["target"] and "has another Fit.classes" in said


def test_what_is_too_small_to_judge_stays_and_is_named(start):
    first, _ = start()
    again, said = start(WEIGHT="20")
    assert again == first | {"weights": [1, 20]} and "has another Fit.weights than" in said


def test_a_resume_is_refused_if_the_samples_are_drawn_too(start):
    source = SCRIPT.replace("Permuted(*pairs())", "Permuted(inputs := torch.randn(6, 4), target(inputs).data[:, :2])")
    start(source)
    assert "holds a run on other data" in start(source).text


@pytest.mark.filterwarnings("error", "ignore:the matrix subclass")
@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ma.masked_less(np.arange(50.0), 9),
        lambda: np.matrix(np.eye(8)),
        lambda: Box(layer=torch.nn.LazyLinear(3)),
    ],
    ids=["a masked array", "a matrix", "a lazy layer"],
)
def test_what_cannot_be_stored_is_simply_left_alone(make, tmp_path):
    assert_exact(lambda: run_of(Fit(thing=make())), tmp_path)


def test_it_comes_back_if_the_script_has_drawn_its_seed(start):
    first, _ = start(SEED="11")
    for _ in range(2):
        again, said = start(SEED="12")
        assert again == first and "has another" not in said


def test_with_the_same_seed_another_draw_stays_and_is_named(start):
    first, _ = start(SEED="11")
    again, said = start(SEED="11")
    assert again["noise"] != first["noise"] and again["target"] == first["target"]
    assert re.search(r"has another Fit.classes, data.*key, noise than", said)


def test_a_seed_that_happens_to_end_in_zeros_is_told_from_a_size():
    assert all(map(_may_be_a_seed, [3245088882467411968, 1_482_913_000, 1024 * 1_234_567]))
    assert not any(map(_may_be_a_seed, [10**9, 25_000_000, 2**30, 3 * 2**24, 60_000, 1e9]))


DRAWS = {
    "normal": lambda: torch.randn(8, 16),
    "a mask": lambda: torch.rand(200) < 0.2,
    "a permutation": lambda: torch.randperm(40),
    "orthogonal": lambda: torch.nn.init.orthogonal_(torch.empty(16, 16)),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_two_draws_are_told_from_an_edit(kind):
    torch.manual_seed(0)
    draw = DRAWS[kind]
    assert all(_is_another_draw(draw(), draw()) for _ in range(200))
    for _ in range(200):
        old = draw().float()
        assert _is_another_draw(old, old + 0.01 * torch.randn_like(old)) is False  # as after fine-tuning
        assert _is_another_draw(old, 10 * draw().float()) is False
