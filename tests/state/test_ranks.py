"""Each rank's attributes are its own."""

import collections
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests.forking import on_ranks
from tests.resuming import outcome
from tests.state.trials import Fit, go, listening, pairs, run_of

pytestmark = pytest.mark.slow


class Budget:
    spent = 0.0

    def state_dict(self):
        return {"spent": self.spent}

    def load_state_dict(self, state):
        self.spent = state["spent"]


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.seen = 0.0

    def forward(self, inputs):
        self.seen += float(inputs.sum())
        return super().forward(inputs - self.seen / 100)


class Curriculum:
    passes = 0

    def __len__(self):
        return 12

    def __iter__(self):
        self.passes += 1
        return iter([(index * 5 + self.passes) % 12 for index in range(12)])


def build():
    ts.seed(0)
    budget, named, generator = Budget(), {"sum": 0.0}, torch.Generator()

    def function(step):
        rank = step.context.rank
        step.memory.append(torch.rand(rank + 1, generator=generator))
        if rank:
            step.only_here = getattr(step, "only_here", 0) + 1
        budget.spent += 1 + rank
        named["sum"] += 0.5 + rank
        return step.memory[0].sum() + getattr(step, "only_here", 0) + budget.spent + named["sum"]

    step = Fit(function, memory=collections.deque(maxlen=3))
    run, model = run_of(step, Centred(), DataLoader(TensorDataset(*pairs(12)), 2, sampler=Curriculum()))
    return run, model, {"named": named}, lambda: (model.seen, budget.spent, named, getattr(step, "only_here", None))


def resumed_and_unbroken(folder):
    warnings.simplefilter("error", UserWarning)
    results = []
    for stops in [2, 3, 2, None], [None]:
        for stop in stops:
            run, model, also, state = build()
            report = go(run, folder / str(len(stops)), stop, also=also)
        results.append((outcome(report, model), state()))
    return results


def lost_on_the_second_rank(folder):
    step = Fit(lambda step: step.context.rank and setattr(step, "place", iter([])) is None)
    with listening() as said:
        go(run_of(step)[0], folder)
    return said


def both(folder):
    return resumed_and_unbroken(folder), lost_on_the_second_rank(folder / "lost")


def go_on_alone(folder):
    run, _, also, state = build()
    with listening() as said:
        go(run, folder, stop=0, also=also)
    return state(), said


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    results = on_ranks(2, both, folder)
    assert all(type(result) is tuple for result in results), results
    return folder, results


def test_each_rank_gets_its_own_attributes_back(job):
    (first, _), (second, _) = job[1]
    assert first[0] == first[1] and second[0] == second[1]
    assert [first[0][1][1:], second[0][1][1:]] == [(9, {"sum": 4.5}, None), (18, {"sum": 13.5}, 9)]


def test_a_loss_on_another_rank_is_told_once_by_the_first(job):
    (_, first), (_, second) = job[1]
    assert len(first) == 1 and "Fit.place" in first[0] and second == []


def test_one_process_goes_on_with_the_first_ranks_attributes(job):
    folder, ((first, _), _) = job
    state, said = go_on_alone(folder / "4")
    assert state == first[0][1] and "written by 2 ranks" in said[0]
