"""What a script draws before its run, and the run leaves alone."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchsteps.checkpoint.attributes.start_draws import _is_another_draw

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

def function(step):
    step.drifting, step.moved = step.drifting.roll(1), step.moved.double()
    return step.mask.sum() + target(step.small).sum().detach() + noise.sum() + step.moved.sum()

target, noise, sampler = torch.nn.Linear(4, 16), np.random.randn(50), Shuffler()
step = Fit(function, mask=torch.rand(64) < 0.5, drifting=torch.rand(999), small=torch.randn(4), moved=torch.randn(40))
step.schedule = torch.linspace(0, float(os.environ["END"]), 100)
go(run_of(step, data=DataLoader(TensorDataset(*pairs()), 2, sampler=sampler))[0], sys.argv[1], stop=2)
things = {**vars(step), "noise": noise, "target": target.weight, "key": np.array(sampler.key)}
print(json.dumps({name: x.tolist() for name, x in things.items() if hasattr(x, "tolist") and name != "drifting"}))
"""


@pytest.mark.slow
def test_it_comes_back_unless_that_could_beat_an_edit(tmp_path):
    def start(source=SCRIPT, end="1"):
        (tmp_path / "script.py").write_text(source)
        command = [sys.executable, tmp_path / "script.py", tmp_path / "run"]
        variables = {**os.environ, "END": end, "PYTHONPATH": str(Path(__file__).parents[2])}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        return json.loads(done.stdout), done.stderr

    first, again = start(), start()
    assert again == (first[0], "") and len(first[0]) == 7

    values, said = start(end="2")
    assert values["schedule"][-1] == 2
    assert re.search(r"has another Fit.mask, Fit.moved, Fit.schedule, Fit.small, data.*key, noise, target than", said)

    edited, said = start(SCRIPT + "# The draws may be others now.", end="2")
    assert edited["target"] != values["target"] and "has another Fit.mask" in said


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
