"""Set-up for all tests, the docstring examples included."""

import gc
import os
import runpy
from pathlib import Path

import pytest
import torch

# A device changes all that a process does, so tests/devices/test_devices.py starts one for each.
collect_ignore = [] if "TORCHSTEPS_DEVICE" in os.environ else ["tests/devices/on_device"]
torch.set_num_threads(1)
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MPLBACKEND="Agg",
    OMP_NUM_THREADS="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WANDB_SILENT="true",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks through all the libraries that the tests import.


@pytest.fixture(autouse=True)
def _example_names(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        names = runpy.run_path(str(Path(__file__).parent / "docs" / "example_setup.py"))
        doctest_namespace.update({name: value for name, value in names.items() if not name.startswith("__")})
