"""Everything comes from composed files. The plain loops spell the same settings out in Python."""

import json

import hydra
import pytest
import torch
from hydra.utils import instantiate
from torch.optim import lr_scheduler

import torchsteps as ts
from tests import resuming
from tests.ecosystem.harness import Classify, check, train

FILES = {
    "config": """
        defaults: [{scheduler: milestones}, _self_]
        epochs: 3
        model: {_target_: tests.resuming.network, width: 8}
        data: {_target_: tests.resuming.loader, n: 10}
        optimizer: {_target_: torch.optim.AdamW, _partial_: true, lr: 0.01, betas: [0.8, 0.9]}
        optimize: {_target_: torchsteps.Optimize, log: [lr]}
    """,
    "scheduler/milestones": "{_target_: torch.optim.lr_scheduler.MultiStepLR, _partial_: true, milestones: [1, 2]}",
    "scheduler/cosine": "{_target_: torch.optim.lr_scheduler.CosineAnnealingLR, _partial_: true, eta_min: 0.001}",
    "scheduler/one_cycle": "{_target_: torch.optim.lr_scheduler.OneCycleLR, _partial_: true, max_lr: 0.1}",
}
SCHEDULERS = {
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 2]),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9, eta_min=0.001),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
}


def compose(folder, *overrides):
    (folder / "conf" / "scheduler").mkdir(parents=True)
    for name, text in FILES.items():
        (folder / "conf" / f"{name}.yaml").write_text(text)
    with hydra.initialize_config_dir(str(folder / "conf"), version_base=None):
        return hydra.compose("config", ["optimizer.lr=0.05", *overrides])


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, betas=(0.8, 0.9))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_partial_scheduler_in_optimize(tmp_path, name):
    config = compose(tmp_path, f"scheduler={name}", "~optimize.log")

    def script():
        model, data = instantiate(config.model), instantiate(config.data)

        def plain():
            scheduler = SCHEDULERS[name](optimizer := adamw(model))
            for _ in range(3):
                yield {"loss": train(model, data, optimizer, after_update=scheduler.step)}

        optimizer = instantiate(config.optimizer)(model.parameters())
        optimize = instantiate(config.optimize, _partial_=True)(optimizer, scheduler=instantiate(config.scheduler))
        return Classify() | optimize | ts.Iteration(model, data) | ts.Epoch(config.epochs), model, plain

    check(script, tmp_path)


def test_milestones_by_epochs(tmp_path):
    config = compose(tmp_path)

    def script():
        model, data = instantiate(config.model), instantiate(config.data)

        def plain():
            scheduler = SCHEDULERS["milestones"](optimizer := adamw(model))
            for _ in range(3):
                yield {"loss": train(model, data, optimizer)}
                scheduler.step()

        optimizer = instantiate(config.optimizer)(model.parameters())
        stage = Classify() | ts.Optimize(optimizer) | ts.Iteration(model, data)
        return stage | ts.Epoch(config.epochs) | ts.Schedule(instantiate(config.scheduler)(optimizer)), model, plain

    check(script, tmp_path)


@pytest.mark.filterwarnings("error")
def test_the_config_as_arguments_and_as_hyperparameters(tmp_path):
    config, model = compose(tmp_path), resuming.network()
    optimize = instantiate(config.optimize, instantiate(config.optimizer)(model.parameters()))
    writer = ts.writers.CSV(tmp_path / "log.csv", hyperparameters=config)
    run = Classify() | optimize | ts.Iteration(model, instantiate(config.data)) | ts.Epoch(1) | writer
    assert run.run(verbose=False).history["lr"] == [0.05] * 3
    written = json.loads((tmp_path / "log.csv.json").read_text())["hyperparameters"]
    assert (written["optimizer/lr"], written["optimizer/betas"]) == (0.05, "[0.8, 0.9]")
