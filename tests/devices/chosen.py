"""The device of this test process: ``TORCHSTEPS_DEVICE`` is "standin", "standin-like-mps", or a real one's name."""

import os

import torch

from tests.devices import standin

KIND = os.environ.get("TORCHSTEPS_DEVICE", "cpu")
IS_STANDIN, IS_LIKE_MPS = KIND.startswith(standin.NAME), KIND.endswith("mps")
if IS_STANDIN:
    standin.install(IS_LIKE_MPS)
DEVICE = torch.device(standin.NAME if IS_STANDIN else KIND)
if DEVICE.type == "cuda":
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
