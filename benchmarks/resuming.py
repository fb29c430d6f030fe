"""Each library's way to save in mid-epoch and go on, for a model with dropout and a plain shuffled DataLoader.

Each function is a whole script: it resumes if the folder holds a checkpoint, and saves after ``SAVE_AT`` batches.
"""

import logging
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts

from .outcomes import Outcome
from .peers import lightning_trainer

SAMPLES, BATCH_SIZE, EPOCHS = 320, 32, 3
BATCHES = SAMPLES // BATCH_SIZE
SAVE_AT = BATCHES + 4


class Crash(Exception):
    pass


class Job:
    """What a script builds when it starts, and a record of the samples that it trains on."""

    def __init__(self, crashes=False):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(SAMPLES, 8), torch.randint(3, (SAMPLES,)), torch.arange(SAMPLES))
        self.loader = DataLoader(data, BATCH_SIZE, shuffle=True)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.crashes, self.seen = crashes, []

    def loss(self, batch, epoch):
        if self.crashes and len(self.seen) == SAVE_AT:
            raise Crash
        inputs, labels, numbers = batch
        self.seen.append((epoch, numbers.tolist()))
        return nn.functional.cross_entropy(self.model(inputs), labels)

    def update(self, batch, epoch):
        self.loss(batch, epoch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def trial(script):
    """Run a script unbroken, and then with a crash just after its checkpoint and a second start."""

    def start(folder, crashes=False):
        job = Job(crashes)
        with suppress(Crash), warnings.catch_warnings(action="ignore"):
            script(job, Path(folder))
        return job

    logging.disable(logging.ERROR)  # Some log the crash.
    try:
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            unbroken, crashed, resumed = start(one), start(other, crashes=True), start(other)
    finally:
        logging.disable(logging.NOTSET)
    seen = crashed.seen + resumed.seen
    return {
        "same_weights": torch.equal(Outcome.of(resumed.model, {}).weights, Outcome.of(unbroken.model, {}).weights),
        "samples": len({number for epoch, numbers in seen if epoch == SAVE_AT // BATCHES for number in numbers}),
        "batches": len(seen),
    }


def with_torchsteps(job, folder):
    class Learn(ts.steps.Train):
        def forward(self, module, batch):
            return job.loss(batch, self.context.epoch)

    stage = Learn() | ts.Optimize(job.optimizer) | ts.Iteration(job.model, job.loader)
    checkpoint = ts.Checkpoint(folder, every=SAVE_AT, ignore=["job.seen"])  # That is what each start has trained on.
    (stage | ts.Epoch(EPOCHS) | checkpoint).run(verbose=False)


def with_ignite(job, folder, deterministic=False):
    from ignite.engine import DeterministicEngine, Engine, Events
    from ignite.handlers import Checkpoint, DiskSaver

    kind = DeterministicEngine if deterministic else Engine
    engine = kind(lambda engine, batch: job.update(batch, engine.state.epoch - 1))
    state = {"trainer": engine, "model": job.model, "optimizer": job.optimizer}
    for path in folder.glob("*.pt"):
        Checkpoint.load_objects(state, torch.load(path, weights_only=False))
    saver = Checkpoint(state, DiskSaver(folder, require_empty=False))
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=SAVE_AT), saver)
    engine.run(job.loader, max_epochs=EPOCHS)


def with_torchtnt(job, folder):
    from torchtnt.framework.callbacks.dcp_saver import DistributedCheckpointSaver
    from torchtnt.framework.train import train
    from torchtnt.framework.unit import TrainUnit

    class Unit(TrainUnit):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = job.model, job.optimizer

        def train_step(self, state, data: list):
            job.update(data, self.train_progress.num_epochs_completed)

    unit, saver = Unit(), DistributedCheckpointSaver(str(folder), save_every_n_train_steps=SAVE_AT)
    saver.restore_from_latest(str(folder), unit, train_dataloader=job.loader)
    train(unit, job.loader, max_epochs=EPOCHS, callbacks=[saver])


def with_accelerate(job, folder, seedable=False):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=seedable))
    job.model, optimizer, loader = accelerator.prepare(job.model, job.optimizer, job.loader)
    done = SAVE_AT if any(folder.iterdir()) else 0
    if done:
        accelerator.load_state(folder)
    for epoch in range(done // BATCHES, EPOCHS):
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, done % BATCHES) if done % BATCHES else loader:
            accelerator.backward(job.loss(batch, epoch))
            optimizer.step()
            optimizer.zero_grad()
            done += 1
            if done == SAVE_AT:
                accelerator.save_state(folder)


def with_lightning(job, folder):
    from lightning import LightningModule
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            return job.loss(batch, self.current_epoch)

        def configure_optimizers(self):
            return job.optimizer

    saver = ModelCheckpoint(folder, every_n_train_steps=SAVE_AT)
    trainer = lightning_trainer(max_epochs=EPOCHS, enable_checkpointing=True, callbacks=[saver])
    trainer.fit(Module(), job.loader, ckpt_path=next(folder.glob("*.ckpt"), None))


SCRIPTS = {
    "ts": ("torchsteps, `Checkpoint`", with_torchsteps),
    "ignite": ("ignite, `Engine` and `Checkpoint`", with_ignite),
    "ignite-deterministic": ("ignite, `DeterministicEngine`", partial(with_ignite, deterministic=True)),
    "torchtnt": ("torchtnt, `DistributedCheckpointSaver`", with_torchtnt),
    "accelerate": ("accelerate, `save_state` and `skip_first_batches`", with_accelerate),
    "accelerate-seedable": (
        "accelerate, the same with `use_seedable_sampler`",
        partial(with_accelerate, seedable=True),
    ),
    "lightning": ("Lightning, `ModelCheckpoint` and `ckpt_path`", with_lightning),
}
