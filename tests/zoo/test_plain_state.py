"""The zoo's programs keep state in ordinary attributes. These tests show that it matters, and where it ends."""

import pytest

from tests.zoo import running
from tests.zoo.promises import unequal
from tests.zoo.running import Script

NAMES = "lstm", "dqn", "ppo", "moco", "cyclegan", "byol", "swa", "dp_sgd"
pytestmark = [pytest.mark.slow, pytest.mark.programs(*(Script(name).module for name in NAMES))]

# What no state_dict of the pipe holds, a stop in a later epoch, and what differs if the resume goes without it.
PLAIN_STATE = [
    ("lstm", "Evaluate.hidden", 18, "history"),
    ("lstm", "Anneal.best_loss", 18, "optimizer"),
    ("dqn", "DQN.agent.buffer", 64, "networks"),
    ("dqn", "DQN.agent.env", 64, "networks"),
    ("dqn", "DQN.agent.epsilon", 64, "networks"),
    ("ppo", "Collect.rollout.envs", 20, "agent"),
    ("ppo", "Collect.rollout.observations", 20, "agent"),
    ("moco", "module.queue", 16, "model"),
    ("moco", "module.pointer", 16, "model"),
    ("cyclegan", "CycleGAN.pool_a", 17, "nets"),
    ("byol", "module.average", 16, "model"),
    ("swa", "swa_model", 22, "average"),
    ("swa", "swa_scheduler", 22, "average"),
    ("dp_sgd", "RDPAccountant", 16, "budget"),
]


def resume(name, folder, stop, ignore=(), **options):
    """The parts in which the run differs from the unbroken one, and what each of the two processes warned of."""
    script = Script(f"{name}.build", options)
    unbroken = running.pipe(script, folder)
    stopped, resumed = running.with_stops(script, folder, [stop], ignore=ignore)
    paths = unequal(resumed.state, unbroken.state) + unequal(resumed.report, unbroken.report)
    return {path.partition("/")[0] for path in paths}, "\n".join(stopped.warnings), "\n".join(resumed.warnings)


@pytest.mark.parametrize(("name", "ignored", "stop", "part"), PLAIN_STATE)
def test_the_resume_differs_without(name, ignored, stop, part, tmp_path):
    differences, _, _ = resume(name, tmp_path, stop, ignore=[ignored])
    assert part in differences


class TestPPOThatCollectsInItsData:
    """The last cure, a stage of its own for the rollout, is the PPO of the table."""

    def test_a_stop_between_rollouts_is_exact(self, tmp_path):
        assert resume("ppo", tmp_path, 7, own_stage=False) == (set(), "", "")

    def test_a_stop_within_a_rollout_warns(self, tmp_path):
        differences, _, resuming = resume("ppo", tmp_path, 10, own_stage=False)
        assert "agent" in differences
        assert "collect it in a stage of its own" in resuming

    def test_it_trains_to_the_weights_of_the_plain_loop(self, tmp_path):
        script = Script("ppo.build", {"own_stage": False})
        assert unequal(running.pipe(script, tmp_path).state, running.plain(script, tmp_path).state) == []


def test_ppo_warns_of_environments_in_other_processes(tmp_path):
    differences, saving, _ = resume("ppo", tmp_path, 12, processes=True)
    assert "agent" in differences
    assert "rollout.envs" in saving


def test_dp_sgd_counts_a_step_for_an_empty_batch(tmp_path):
    """With 2 samples expected, one batch in eight is empty. Leaving those out would tell that they were."""
    report = running.pipe(Script("dp_sgd.build", {"batch_size": 2}), tmp_path).report
    losses = [report[f"losses/{step}"] for step in range(1, 3 * 24 + 1)]
    assert any(loss != loss for loss in losses), "No batch was empty."
