"""Real torchrun processes on loopback. One launch serves many tests, as starting it costs more than they do."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests.ranks import scenarios
from tests.resuming import network, tensors
from torchsteps.ranks.slurm import first_host

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks"), pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
LIKE_ONE_PROCESS = [
    "classifier",
    "batches",
    "drop_last",
    "no_length",
    "tokens",
    "gan",
    "gan_in_one_step",
    "other_call_paths",
    "users_driver",
    "lbfgs",
    "skip",
    "unfreezes",
]
BOTH = [*LIKE_ONE_PROCESS, "sharded", "gan_with_batch_norm", "own_share", "stop", "error", "resumes"]
TWO = [
    "overflow_on_one_rank",
    "wrapped_by_the_user",
    "five_samples",
    "unequal",
    "exchanges",
    "alone",
    "prints",
    "sharded_resumes",
]


class Launch:
    def __init__(self, folder, size, names, *options):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}", *options]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["-m", "tests.ranks.scenarios", str(folder), *names]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": ENVIRONMENT}
        with subprocess.Popen(command, cwd=ROOT, **options) as process:
            try:
                self.output = process.communicate(timeout=280)[0]
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGQUIT)  # torchrun passes it on to the ranks.
                self.output = "The ranks hung.\n" + process.communicate()[0]
        self.folder, self.size, self.status = folder, size, process.returncode
        self.results = [torch.load(path) for path in sorted(folder.glob("results-*.pt"))]

    def __getitem__(self, name):
        assert len(self.results) == self.size and all(name in found for found in self.results), self.output
        return [found[name] for found in self.results]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("two"), 2, [*BOTH, *TWO, "saves_for_other_sizes"])


@pytest.fixture(scope="module")
def three(tmp_path_factory, two):
    folder = tmp_path_factory.mktemp("three")
    for name in ("plain", "sharded", "sharded-2"):
        shutil.copytree(two.folder / name.removesuffix("-2"), folder / name)
    return Launch(folder, 3, [*BOTH, "opens_from_two_ranks"])


@pytest.fixture(params=["two", "three"])
def ranks(request):
    return request.getfixturevalue(request.param)


def close(a, b, tolerance=1e-5):
    assert a["stop"] == b["stop"]
    a, b = ({key: found[key] for key in ("weights", "last", "losses")} for found in (a, b))
    torch.testing.assert_close(a, b, atol=tolerance, rtol=0)


def test_the_launch_ends_cleanly(ranks):
    assert ranks.status == 0, ranks.output


@pytest.mark.parametrize("name", LIKE_ONE_PROCESS)
def test_the_ranks_give_the_numbers_of_one_process_with_a_larger_batch(ranks, name):
    first, *others = ranks[name]
    close(first, getattr(scenarios, name)(scenarios.SIZE * ranks.size))
    for other in others:
        close(other, first, tolerance=0)


def test_the_classifier_matches_the_plain_loop(ranks):
    model, size = scenarios.mlp(), scenarios.SIZE * ranks.size
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    data, turns = DataLoader(TensorDataset(*tensors(203)), size, shuffle=True), 0
    for _ in range(2):
        batches = list(data)
        for start in range(0, len(batches), 4):
            inputs, labels = map(torch.cat, zip(*batches[start : start + 4], strict=True))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
        for _ in range((turns + len(batches)) // 5 - turns // 5 + 1):
            iter(data)  # Each validation pass draws a seed.
        turns += len(batches)
    torch.testing.assert_close(ranks["classifier"][0]["weights"], list(model.state_dict().values()), atol=1e-5, rtol=0)


def test_101_samples_count_as_101_and_are_collected_in_order(ranks):
    for found in ranks["classifier"]:
        assert found["last"]["valid/count"] == 101
        assert torch.equal(found["last"]["valid/labels"], tensors(101, 1)[1])


def test_5_samples_on_2_ranks_count_as_5(two):
    assert two["five_samples"] == [(5, 2), (5, 2)]


def test_a_sharded_model_matches_data_parallel(ranks):
    close(ranks["sharded"][0], ranks["classifier"][0])


def test_a_model_that_the_user_wrapped_trains_the_same(two):
    close(two["wrapped_by_the_user"][1], two["classifier"][0], tolerance=0)


def test_a_gan_with_batch_norm_stays_the_same_on_all_ranks(ranks):
    first, *others = ranks["gan_with_batch_norm"]
    assert all(tensor.isfinite().all() for tensor in first["weights"])
    for other in others:
        close(other, first, tolerance=0)


def test_ranks_with_3_and_5_batches_count_all_8(two):
    for first, second in zip(*two["unequal"], strict=True):
        assert first["last"]["batches"] == 8 and len(first["losses"]) == 3
        close(first, second, tolerance=0)


def test_a_rank_loads_only_its_share_and_draws_its_own_numbers(ranks):
    found = ranks["own_share"]
    assert [share["loaded"] for share in found] == {2: [26, 24], 3: [18, 16, 16]}[ranks.size]
    assert len({share["draw"] for share in found}) == ranks.size


def test_a_distributed_sampler_is_told_the_epoch_and_not_sharded_again(ranks):
    found = ranks["own_share"]
    assert {share["epoch"] for share in found} == {1}
    assert sorted(row for share in found for row in share["rows"]) == list(range(12))


def test_gradients_are_exchanged_once_an_update(two):
    assert two["exchanges"] == [3 + 1, 3 + 1]  # One more lays out DDP's buckets.


def test_a_stop_on_one_rank_reaches_all(ranks):
    assert {(found["stop"], len(found["losses"])) for found in ranks["stop"]} == {("test", 4)}


def test_an_error_on_one_rank_reaches_all(ranks):
    for rank, (kind, notes) in enumerate(ranks["error"]):
        assert kind == "KeyError" if rank == 1 else "rank 1 failed with KeyError: 'only here'" in notes[-1]


def test_an_overflow_on_one_rank_skips_the_update_on_all(two):
    first, second = two["overflow_on_one_rank"]
    assert len(first["losses"]) == 4 and all(tensor.isfinite().all() for tensor in first["weights"])
    close(first, second, tolerance=0)


def test_one_rank_can_run_alone(two):
    assert two["alone"][0] == 6


def test_one_rank_prints(two):
    assert two["prints"] and two.output.count("marker") == 1


def assert_resumed_exactly(found):
    unbroken, *stopped, last = found
    assert [attempt["stop"] for attempt in stopped] == ["test"] * 4
    close(last, unbroken, tolerance=0)


def test_a_resume_on_as_many_ranks_is_exact(ranks):
    for found in ranks["resumes"]:
        assert_resumed_exactly(found)


def test_a_sharded_model_resumes_exactly_and_loads_into_a_plain_one(two):
    found = two["sharded_resumes"][1]
    assert_resumed_exactly(found)
    newest = max((two.folder / "sharded_resumes").glob("checkpoint-*"))
    assert {path.name.split("-")[1] for path in newest.glob("shards/*.safetensors")} == {"00001", "00002"}  # by rank
    plain = ts.load(two.folder / "sharded_resumes", network())
    torch.testing.assert_close(list(plain.state_dict().values()), found[-1]["weights"], atol=0, rtol=0)


def assert_went_on_as_one_process(found):
    expected = scenarios.result(*scenarios.resize_pipe(12))
    close({**found, "last": {}}, {**expected, "last": {}})


@pytest.mark.parametrize("name", ["plain", "sharded"])
def test_a_checkpoint_from_two_ranks_opens_on_one(two, name, tmp_path):
    assert two["saves_for_other_sizes"]
    run, model = scenarios.resize_pipe(12)
    with pytest.warns(UserWarning, match="written by 2 ranks.*now 1.*no longer exact"):
        found = scenarios.result(run | ts.Checkpoint(shutil.copytree(two.folder / name, tmp_path / name)), model)
    assert_went_on_as_one_process(found)


def test_a_checkpoint_from_two_ranks_opens_on_three(three):
    for found in three["opens_from_two_ranks"][0]:
        assert any("no longer exact" in words for words in found["said"])
        assert_went_on_as_one_process(found)


def test_torchrun_recovers_from_a_killed_rank_by_itself(tmp_path):
    launch = Launch(tmp_path, 2, ["killed_once"], "--max-restarts=2")
    for attempt, resumed_from, resumed, unbroken in launch["killed_once"]:
        assert attempt == 2 and resumed_from.endswith("step-6")
        assert resumed == unbroken
    assert "exitcode: 143" in launch.output


def test_the_variables_of_srun_are_enough(port, tmp_path):
    job = {**ENVIRONMENT, "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(port)}
    command = [sys.executable, "-m", "tests.ranks.scenarios", str(tmp_path), "five_samples"]
    tasks = [subprocess.Popen(command, cwd=ROOT, env={**job, "SLURM_PROCID": rank, "RANK": rank}) for rank in "01"]
    try:
        assert [task.wait(timeout=280) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    assert [torch.load(path) for path in tmp_path.glob("results-*")] == [{"five_samples": (5, 2)}] * 2


@pytest.mark.parametrize(("nodes", "host"), [("a", "a"), ("gpu[03-05,9],cpu1", "gpu03"), ("r[1-2]n[07,9]", "r1n07")])
def test_the_first_host_of_a_slurm_job(nodes, host):
    assert first_host(nodes) == host
