"""The ways in which a job may be started."""

import datetime
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import torchsteps as ts
from tests.common import eval_step, over, quiet
from tests.forking import on_ranks
from torchsteps.ranks import launch, slurm
from torchsteps.support import devices

ROOT = Path(__file__).parents[2]
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}


def test_the_shell_of_salloc_is_one_process(monkeypatch):
    for name, value in STEP.items():
        monkeypatch.setenv(name, value)
    assert launch.launched() == (0, 4)
    monkeypatch.setenv("SLURM_STEP_ID", "4294967290")
    assert quiet(over([1.0])).last == {"loss": 1}


def test_the_steps_of_one_job_get_ports_of_their_own(monkeypatch):
    ports = set()
    for step in range(50):
        monkeypatch.setenv("SLURM_STEP_ID", str(step))
        ports.add(slurm.port())
    assert len(ports) == 50


def test_gloo_serves_where_the_devices_own_library_is_missing():
    expected = "cpu:gloo,cuda:nccl" if dist.is_nccl_available() else "gloo"
    assert [devices.backend(torch.device(kind)) for kind in ("cuda", "mps")] == [expected, "gloo"]


@pytest.mark.parametrize(("identities", "shared"), [("ab", False), ("aa", True), ([None, None], False)])
def test_two_ranks_on_one_device_are_told_by_its_identity(identities, shared, monkeypatch):
    def properties(device):
        return SimpleNamespace(uuid=identities[device.index])

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as ranks:
        found = ranks.map(lambda rank: launch._any_share_a_device(store, rank, 2, torch.device("cuda", rank)), (0, 1))
    assert list(found) == [shared, shared]


def wait_for_a_late_rank():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=3))

    def forward(module, batch):
        time.sleep(20 * dist.get_rank())
        return 1.0

    signal.alarm(6 * dist.get_rank())  # The late one need not be waited for.
    return quiet(eval_step(forward) | ts.Iteration(None, [0, 1]))


@pytest.mark.slow
def test_our_groups_keep_the_users_timeout():
    assert "3000ms" in on_ranks(2, wait_for_a_late_rank)[0].text


def draws_of_three_runs():
    def draws():
        data = DataLoader(range(4), sampler=DistributedSampler(range(4), 2, int(os.environ["RANK"])))
        return list(eval_step(lambda module, batch: torch.rand(()).item()) | ts.Iteration(None, data))

    ts.seed(0)
    first, second = draws(), draws()
    ts.seed(0)
    return first, second, draws()


@pytest.mark.slow
def test_each_run_draws_new_numbers_on_every_rank_until_the_seed_is_set_again():
    found = on_ranks(2, draws_of_three_runs)
    assert len({number for first, second, _ in found for number in first + second}) == 8
    assert all(first == again for first, _, again in found)


def start_as_a_node_of_torchrun(port, restarts):
    """The second rank is late, so the first finds only what the earlier start has left in the store."""
    rank = int(os.environ["RANK"])
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restarts[rank])
    time.sleep(0.5 * rank)
    return quiet(over([1.0, 3.0])).last["loss"]


@pytest.mark.slow
def test_ranks_meet_again_though_their_nodes_count_restarts_differently():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for restarts in ((0, 0), (0, 1), (0, 0)):
        assert on_ranks(2, start_as_a_node_of_torchrun, store.port, restarts, seconds=40) == [2, 2]


SCRIPT = """
import os, signal, sys, torch, torchsteps as ts
from tests.resuming import outcome, simple

def kill(output):
    if ts.Op().context.step == 5 and os.environ["RANK"] == "1" and not os.path.exists(mark := sys.argv[1] + "/killed"):
        open(mark, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)

class Killer(ts.Op):
    between_batches = kill

run, model = simple(epochs=3)
report = (run | Killer() | ts.Checkpoint(sys.argv[1] + "/run", every=1)).run(verbose=False)
resumed, (run, model) = outcome(report, model), simple(epochs=3)
is_exact = resumed == outcome(run.run(verbose=False), model)
open(f"{sys.argv[1]}/node-{os.environ['GROUP_RANK']}", "w").write(f"{is_exact} {bool(report.resumed_from)}")
"""


@pytest.mark.slow
def test_two_nodes_recover_from_a_killed_rank(port, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    agents = [subprocess.Popen([*command, tmp_path / "train.py", tmp_path], env=environment) for _ in range(2)]
    try:
        assert [agent.wait(timeout=200) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert [(tmp_path / f"node-{number}").read_text() for number in range(2)] == ["True True"] * 2
