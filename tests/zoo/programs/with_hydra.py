"""The pipe comes from composed files. The plain loop spells the same settings out in Python."""

from pathlib import Path

import hydra
import torch
from hydra.utils import instantiate
from torch.optim import lr_scheduler

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, train

FILES = {
    "config": """
        defaults: [{scheduler: milestones}, _self_]
        epochs: 3
        model: {_target_: tests.zoo.programs.common.network}
        data: {_target_: tests.resuming.loader, n: 14}
        optimizer: {_target_: torch.optim.AdamW, _partial_: true, lr: 0.01, betas: [0.8, 0.9]}
        optimize: {_target_: torchsteps.Optimize, log: [lr]}
    """,
    "scheduler/milestones": "{_target_: torch.optim.lr_scheduler.MultiStepLR, _partial_: true, milestones: [1, 2]}",
    "scheduler/cosine": "{_target_: torch.optim.lr_scheduler.CosineAnnealingLR, _partial_: true, eta_min: 0.001}",
    "scheduler/one_cycle": "{_target_: torch.optim.lr_scheduler.OneCycleLR, _partial_: true, max_lr: 0.1}",
}
SCHEDULERS = {
    "milestones": lambda optimizer, steps: lr_scheduler.MultiStepLR(optimizer, [1, 2]),
    "cosine": lambda optimizer, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=0.001),
    "one_cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps),
}


def compose(*overrides):
    folder = Path("conf").resolve()
    (folder / "scheduler").mkdir(parents=True, exist_ok=True)
    for name, text in FILES.items():
        (folder / f"{name}.yaml").write_text(text)
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("config", ["optimizer.lr=0.05", *overrides])


def build(name, by_epochs=False):
    config = compose(f"scheduler={name}", "~optimize.log")
    model, data = instantiate(config.model), instantiate(config.data)

    def plain(ranks):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, betas=(0.8, 0.9))
        scheduler = SCHEDULERS[name](optimizer, 3 * ranks.length(data))
        for _ in range(3):
            yield {"loss": train(ranks, model, data, optimizer, after_update=None if by_epochs else scheduler.step)}
            if by_epochs:
                scheduler.step()

    def pipe(iterate):
        optimizer, scheduler = instantiate(config.optimizer)(model.parameters()), instantiate(config.scheduler)
        optimize = instantiate(config.optimize, _partial_=True)(optimizer, scheduler=None if by_epochs else scheduler)
        run = Learn() | optimize | iterate(model, data) | ts.Epoch(config.epochs)
        return run | ts.Schedule(scheduler(optimizer)) if by_epochs else run

    return Program(plain, pipe, lambda: {"model": model})
