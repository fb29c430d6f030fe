"""``torchsteps verify --ranks``. Only the first three tests start torchrun, which takes seconds each time."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.commands.verify.scripts import files, script
from torchsteps.__main__ import main

pytestmark = pytest.mark.slow

RANK = "rank = int(os.environ['RANK'])\n"
GROUP = "import torch.distributed as dist\ndist.init_process_group('gloo')\n"
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters(), 0.01)\n"
THREE_STEPS = "data = DataLoader(TensorDataset(inputs[:24], targets[:24]), 4, shuffle=True)\n"


@contextmanager
def command_on_two_ranks(folder, text):
    """It must leave nothing in the script's folder or in TMPDIR, and no process."""
    work, temporary = folder / "work", folder / "temporary"
    work.mkdir()
    temporary.mkdir()
    (work / "train.py").write_text(text)
    words = [sys.executable, "-m", "torchsteps", "verify", "--ranks", "2", "--steps", "4", "train.py"]
    environment = os.environ | {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    environment |= {"PET_NNODES": "2", "CUDA_VISIBLE_DEVICES": ""}  # The first is what a cluster may have set.
    with subprocess.Popen(words, cwd=work, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
    assert (os.listdir(work), os.listdir(temporary)) == (["train.py"], [])


def test_a_script_is_proved_under_torchrun(tmp_path):
    before = GROUP + THREE_STEPS + "assert dist.is_torchelastic_launched() and dist.get_world_size() == 2"
    with command_on_two_ranks(tmp_path, script(before=before, run="train.run()")) as process:
        output = process.communicate()[0]

    assert (process.returncode, "on each of 2 ranks, through step 3" in output) == (0, True), output
    assert "Resumed run" in output


def test_a_rank_that_dies_is_named_and_the_one_that_waits_for_it_is_ended(tmp_path):
    before = RANK + "if rank:\n    print('last words')\n    os._exit(7)"
    with command_on_two_ranks(tmp_path, script(before=before)) as process:
        output = process.communicate()[0]

    assert (process.returncode, "status 7 on rank 1" in output, "last words" in output) == (2, True, True), output


def test_it_listens_on_loopback_only_and_a_signal_ends_all_and_leaves_nothing(tmp_path):
    psutil = pytest.importorskip("psutil")
    in_step = "os.makedirs(f'made/{rank}', exist_ok=True)\ntime.sleep(600)"
    before = RANK + "data = DataLoader(TensorDataset(inputs, targets), 4, num_workers=1)"
    with command_on_two_ranks(tmp_path, script(before=before, in_step=in_step)) as process:
        while len(list(tmp_path.glob("work/made/*"))) < 2:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        started = psutil.Process(process.pid).children(recursive=True)
        listening = {x.laddr.ip for one in started for x in one.net_connections() if x.status == psutil.CONN_LISTEN}
        process.send_signal(signal.SIGTERM)
        process.wait()

    assert (process.returncode, listening) == (128 + signal.SIGTERM, {"127.0.0.1"})
    assert len(started) == 5  # torchrun, and two ranks with a worker each
    for one in started:
        with suppress(psutil.NoSuchProcess):
            assert one.status() == psutil.STATUS_ZOMBIE  # The system has yet to collect a killed worker.


OWN_ON_EACH_RANK = """
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
accumulate = 2
# The first rank's passes end where they would be cut, and the other's go on.
data = DataLoader(TensorDataset(inputs[100 * rank :][: 24 + 40 * rank], targets[: 24 + 40 * rank]), 4)
"""


def test_buffers_logged_values_and_data_that_differ_from_rank_to_rank_are_no_difference(verify):
    text = script(before=RANK + OWN_ON_EACH_RANK + OPTIMIZER, in_step="self.context.log('own', loss.detach())")
    status, output = verify(text, steps=7, ranks=2)

    assert (status, "left out" in output, os.listdir()) == (0, False, ["train.py"]), output


@pytest.mark.parametrize(
    ("in_step", "where"),
    [
        ("loss = loss * (1 + rank * next(n))", "in the weights"),
        ("self.context.log('own', rank * next(n))", "in the history (train/own on rank 1)"),
    ],
)
def test_what_one_rank_loses_is_told_with_that_rank(in_step, where, verify):
    before = RANK + "n = itertools.count() if rank else itertools.repeat(0)"
    status, output = verify(script(before=before, in_step=in_step), steps=6, ranks=2)

    assert (status, where in output, "cause: n on rank 1 does not come back" in output) == (1, True, True), output


def test_weights_that_one_rank_changes_are_told_with_their_ranks_and_first_step(verify):
    in_step = "if self.context.step == 2 and rank == 1:\n    module[2].bias.data += 1"
    status, output = verify(script(before=RANK, in_step=in_step), steps=4, ranks=3)

    assert (status, "ranks that should hold the same weights do not" in output) == (1, True), output
    assert "at step 3 (" in output and "in train/module.2.bias: ranks 0 and 2 against rank 1." in output, output


GAIN_ON_SHARDS = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
model[1] = nn.PReLU()
parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
"""
OWN_BIAS = """
nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
model = nn.parallel.DistributedDataParallel(model)
"""


@pytest.mark.parametrize(
    ("before", "in_step", "name"),
    [
        (GAIN_ON_SHARDS + OPTIMIZER, "", "1.weight"),
        (GROUP + OWN_BIAS, "if self.context.step == 2:\n    module.module[2].bias.data += dist.get_rank()", "2.bias"),
    ],
    ids=["shards", "a rank's own"],
)
def test_only_the_weights_that_should_be_equal_are_named(before, in_step, name, verify):
    status, output = verify(script(before=before, in_step=in_step), steps=4, ranks=2)

    assert (status, f"in train/module.{name}: rank 0 against rank 1." in output) == (1, True), output
    assert "differ there too" not in output


def test_the_rank_that_fails_first_is_named_though_it_ends_last(verify):
    slow = "class Slow(ts.Op):\n    def forward(self, record): pass\n    def teardown(self): time.sleep(rank / 2)"
    status, output = verify(script(before=RANK + slow, in_step="1 / (1 - rank)", run="(run | Slow()).run()"), ranks=2)

    assert (status, "has failed on rank 1." in output, "ZeroDivisionError" in output) == (2, True, True), output


SHARED_FILES = """
    if rank == 0:
        train.run(alone=True)
    with open("log", "a") as log:
        log.write("x")
    if rank == 0:
        os.remove("old")
    dist.barrier()
    assert open("log").read() == "minexx" and not os.path.exists("old")
    (valid | ts.Epoch(1) | ts.Checkpoint("other")).run()
    sys.exit("all was seen")
"""


def test_the_ranks_see_each_others_changes_to_files_and_the_real_ones_stay(verify):
    Path("log").write_text("mine")
    Path("old").write_text("mine")
    before = files(".")
    status, output = verify(script(before=RANK + GROUP, run=SHARED_FILES, after=""), ranks=2)

    assert (status, "all was seen" in output) == (2, True), output
    assert files(".") == before


@pytest.mark.parametrize(("before", "needs_one"), [(RANK, True), (GROUP, True), ("{}['other']", False)])
def test_a_script_that_needs_a_launcher_gets_a_hint(before, needs_one, verify):
    status, output = verify(script(before=before))

    assert (status, "verify --ranks 2" in output) == (2, needs_one), output


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", ""])
def test_bad_numbers_of_ranks_give_the_usage(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["verify", f"--ranks={value}", "train.py"])
    assert "--ranks: it must be a whole number of 1 or more" in capsys.readouterr().err
