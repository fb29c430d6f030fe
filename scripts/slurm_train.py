"""The train.py that scripts/slurm submits. Files in the current folder steer it, and get what it did."""

import hashlib
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts


class Learn(ts.steps.Train):
    def forward(self, module: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        if self.context.rank == 0:
            with open("batches", "a") as log:
                print(self.context.step, os.environ.get("SLURM_RESTART_COUNT", "0"), file=log)
        if os.path.exists("slow"):  # A save then cannot win a race against SIGKILL by luck.
            time.sleep(2)
        inputs, targets = batch
        return self.criterion(module(inputs), targets)


def shard(model: nn.Sequential) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)


def checksum(model: nn.Module) -> str:
    weights = [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()]
    return hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in weights)).hexdigest()[:12]


if __name__ == "__main__":
    if os.path.exists("crash") and os.environ["SLURM_PROCID"] == "1":
        raise RuntimeError("A fault in the script.")
    ts.seed(0)
    loader = DataLoader(TensorDataset(torch.randn(800, 8), torch.randn(800, 2)), 4, shuffle=True, num_workers=1)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
    if os.path.exists("sharded"):
        shard(model)
    train = Learn(nn.MSELoss()) | ts.Optimize(torch.optim.AdamW(model.parameters())) | ts.Iteration(model, loader)
    (train | ts.Epoch(2) | ts.Checkpoint("run")).run(verbose=False)
    weights = checksum(model)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        Path("weights").write_text(weights)
    if os.path.exists("sharded"):
        torch.distributed.destroy_process_group()
