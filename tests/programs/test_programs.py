"""Well-known programs, written with ordinary attributes, are stopped and then resumed in a new process."""

import functools
from importlib.util import find_spec

import pytest

from tests.programs.running import start

pytestmark = pytest.mark.slow

NEEDS = {"dqn": "gymnasium", "ppo": "gymnasium", "dp_sgd": "opacus"}

# Batch boundaries: in the first epoch, at its end, in a later epoch, and a chain in which each counts from its resume.
STOPS = {
    "language_model": ([3], [10], [18], [2, 6, 15]),  # 18 and 2 + 6 are in validation
    "dqn": ([5], [26], [64], [12, 19, 20]),  # 5 is before the first update
    "ppo": ([4], [8], [20], [1, 5, 10]),  # 1 is between a rollout and its first update
    "moco": ([3], [7], [16], [2, 5, 6]),
    "cyclegan": ([2], [7], [17], [3, 4, 6]),  # 2 is before the pools are full
    "byol": ([2], [7], [16], [3, 4, 6]),
    "swa": ([2], [5], [22], [12, 3, 11]),  # averaging begins at 15
    "dp_sgd": ([3], [7], [16], [2, 5, 6]),
}
PLACES = ("mid-epoch", "end of an epoch", "later epoch", "chain")

# What no state_dict of the pipe holds, and what differs if a resume in a later epoch goes without it.
PLAIN_STATE = [
    ("language_model", "Evaluate.hidden", "history"),
    ("language_model", "Anneal.best_loss", "optimizer"),
    ("dqn", "DQN.agent.buffer", "networks"),
    ("dqn", "DQN.agent.env", "networks"),
    ("dqn", "DQN.agent.epsilon", "networks"),
    ("ppo", "Collect.rollout.envs", "agent"),
    ("ppo", "Collect.rollout.observations", "agent"),
    ("moco", "module.queue", "model"),
    ("moco", "module.pointer", "model"),
    ("cyclegan", "CycleGAN.pool_a", "nets"),
    ("byol", "module.average", "model"),
    ("swa", "swa_model", "models"),
    ("swa", "swa_scheduler", "models"),
    ("dp_sgd", "RDPAccountant", "budget"),
]


@functools.cache
def unbroken(name, **options):
    if name in NEEDS and not find_spec(NEEDS[name]):
        pytest.skip(f"needs {NEEDS[name]}")
    ending = start(name, options)
    assert ending.warnings == []
    return ending.state


def resume(name, folder, stops, also=(), ignore=(), **options):
    """The parts of the state in which the run differs from the unbroken one, and what each process warned of."""
    expected = unbroken(name, **options)
    endings = [start(name, options, folder, stop, also, ignore) for stop in (*stops, None)]
    assert [ending.state is None for ending in endings] == [True] * len(stops) + [False]
    assert [ending.resumed for ending in endings] == [False] + [True] * len(stops)
    differences = [part for part in expected if endings[-1].state[part] != expected[part]]
    return differences, ["\n".join(ending.warnings) for ending in endings]


def assert_exact_and_silent(*args, **options):
    differences, warnings = resume(*args, **options)
    assert differences == []
    assert not any(warnings), warnings


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", STOPS)
def test_a_resume_is_exact_and_silent(name, place, tmp_path):
    assert_exact_and_silent(name, tmp_path, STOPS[name][PLACES.index(place)])


@pytest.mark.parametrize(("name", "ignored", "part"), PLAIN_STATE)
def test_the_resume_differs_without(name, ignored, part, tmp_path):
    differences, _ = resume(name, tmp_path, STOPS[name][2], ignore=[ignored])
    assert part in differences


class TestPPOThatCollectsInItsData:
    """The last cure, a stage of its own for the rollout, is the "ppo" that is exact above."""

    def test_it_warns_at_the_save_and_at_the_resume(self, tmp_path):
        differences, (saving, resuming) = resume("ppo", tmp_path, [10], own_stage=False)
        assert "agent" in differences
        assert 'also={"rollout": rollout}' in saving
        assert "collect it in a stage of its own" in resuming

    def test_naming_the_rollout_cures_a_stop_between_rollouts(self, tmp_path):
        assert_exact_and_silent("ppo", tmp_path, [7], also=["rollout"], own_stage=False)

    def test_a_stop_within_a_rollout_still_warns(self, tmp_path):
        differences, (_, resuming) = resume("ppo", tmp_path, [10], also=["rollout"], own_stage=False)
        assert "agent" in differences
        assert "collect it in a stage of its own" in resuming

    def test_a_stage_of_its_own_trains_to_the_same_weights(self):
        assert unbroken("ppo", own_stage=False)["agent"] == unbroken("ppo")["agent"]


def test_ppo_warns_of_environments_in_other_processes(tmp_path):
    differences, (saving, _) = resume("ppo", tmp_path, [12], processes=True)
    assert "agent" in differences
    assert "rollout.envs" in saving


def test_dp_sgd_counts_a_step_for_an_empty_batch(tmp_path):
    """With 2 samples expected, one batch in eight is empty. Leaving those out would tell that they were."""
    assert len(unbroken("dp_sgd", batch_size=2)["losses"]) == 3 * 24
    assert_exact_and_silent("dp_sgd", tmp_path, [30], batch_size=2)


@pytest.mark.parametrize("stops", [[5], [1, 3, 18]])
def test_dp_sgd_with_split_batches_is_exact(stops, tmp_path):
    assert_exact_and_silent("dp_sgd", tmp_path, stops, physical_batch_size=3)
