"""timm's whole recipe, and its optimizers and schedulers one by one."""

import functools
import itertools

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler, PlateauLRScheduler, create_scheduler_v2
from timm.utils import ModelEmaV3

import torchsteps as ts
from tests import resuming
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, Validate, evaluate, labels_of, network, train
from tests.zoo.programs.pictures import CLASSES, picture_folder


def recipe():
    """``create_loader`` has persistent workers, and wraps them in a loader that normalizes and erases a batch ahead."""
    model = timm.create_model(
        "test_resnet", num_classes=CLASSES, channels=(8, 8, 8, 8), stem_width=4, drop_rate=0.1, drop_path_rate=0.1
    )
    options = {"input_size": (3, 48, 48), "batch_size": 4, "device": torch.device("cpu"), "num_workers": 2}
    seen, held_out = create_dataset("", picture_folder("train", 24)), create_dataset("", picture_folder("val", 7))
    train_data = create_loader(seen, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.25, **options)
    valid_data = create_loader(held_out, **options)
    optimizer = create_optimizer_v2(model, "adamw", lr=0.003, weight_decay=0.05)
    scheduler, epochs = create_scheduler_v2(optimizer, num_epochs=3, warmup_epochs=1)
    average, criterion = ModelEmaV3(model, decay=0.9, use_warmup=True), LabelSmoothingCrossEntropy()

    def forward(model, batch):
        return criterion(model(batch[0]), batch[1]), len(batch[1])

    def plain(ranks):
        updates = itertools.count(1)

        def update_average():
            average.update(model, step=next(updates))

        for epoch in range(epochs):
            yield {"train/loss": train(ranks, model, train_data, optimizer, forward, update_average, clip_norm=1.0)}
            yield {"valid/loss": evaluate(ranks, model, valid_data)}
            scheduler.step(epoch + 1)

    def pipe(iterate):
        learn = Learn(forward) | ts.Optimize(optimizer, clip_norm=1.0)
        stages = {
            "train": learn | iterate(model, train_data) | UpdateAverage(average, model),
            "valid": Validate() | iterate(model, valid_data),
        }
        return stages | ts.Epoch(epochs) | ts.Schedule(scheduler)

    def state():
        return {"model": model, "average": average.state_dict(), "optimizer": optimizer}

    return Program(plain, pipe, state, labels_of)


class UpdateAverage(ts.Op):
    def __init__(self, average, model):
        super().__init__()
        self.average, self.model = average, model

    def forward(self, loss):
        self.average.update(self.model, step=self.context.step)


def an_optimizer(name):
    torch.compiler.set_stance("force_eager")  # Kron compiles its parts.
    model, data = network(), resuming.loader(14)
    optimizer = create_optimizer_v2(model, name, lr=0.01, weight_decay=0.01)

    def plain(ranks):
        for _ in range(3):
            yield {"loss": train(ranks, model, data, optimizer)}

    def pipe(iterate):
        return Learn() | ts.Optimize(optimizer) | iterate(model, data) | ts.Epoch(3)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer})


def parts():
    model = network()
    return model, resuming.loader(14), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def scheduler_by_epochs(**options):
    model, data, optimizer = parts()
    scheduler, epochs = create_scheduler_v2(optimizer, num_epochs=4, **options)

    def plain(ranks):
        for epoch in range(epochs):
            yield {"loss": train(ranks, model, data, optimizer)}
            scheduler.step(epoch + 1)

    def pipe(iterate):
        return Learn() | ts.Optimize(optimizer) | iterate(model, data) | ts.Epoch(epochs) | ts.Schedule(scheduler)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer})


def scheduler_by_updates(is_partial):
    model, data, optimizer = parts()
    cosine = functools.partial(CosineLRScheduler, warmup_t=2, t_in_epochs=False)

    def plain(ranks):
        scheduler = cosine(optimizer, t_initial=3 * ranks.length(data) if is_partial else 12)
        updates = itertools.count(1)

        def schedule():
            scheduler.step_update(next(updates))

        for epoch in range(3):
            yield {"loss": train(ranks, model, data, optimizer, after_update=schedule)}
            scheduler.step(epoch + 1)

    def pipe(iterate):
        optimize = ts.Optimize(optimizer, scheduler=cosine if is_partial else cosine(optimizer, t_initial=12))
        return Learn() | optimize | iterate(model, data) | ts.Epoch(3)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer})


def plateau():
    """Its ``state_dict`` leaves out the count of bad epochs."""
    model, data, optimizer = parts()
    held_out = ts.Batches(*resuming.tensors(6, seed=1), batch_size=4)
    scheduler = PlateauLRScheduler(
        optimizer, decay_rate=0.5, patience_t=2, threshold=0.9, warmup_t=1, warmup_lr_init=0.01, mode="min"
    )

    def plain(ranks):
        rates = []
        for epoch in range(7):
            yield {"train/loss": train(ranks, model, data, optimizer)}
            yield {"valid/loss": (loss := evaluate(ranks, model, held_out))}
            rates.append(round(optimizer.param_groups[0]["lr"], 6))
            scheduler.step(epoch + 1, loss)
        assert rates == [0.01, 0.1, 0.1, 0.1, 0.1, 0.05, 0.05]

    def pipe(iterate):
        stages = {
            "train": Learn() | ts.Optimize(optimizer) | iterate(model, data),
            "valid": Validate() | iterate(model, held_out),
        }
        return stages | ts.Epoch(7) | ts.Schedule(scheduler, "valid/loss")

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer})
