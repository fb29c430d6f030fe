"""Stochastic weight averaging with torch's own tools, which only a piped function refers to."""

import torch
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, update_bn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, train

EPOCHS, SWA_START = 7, 2


def build():
    loader = DataLoader(TensorDataset(torch.randn(24, 4), torch.randint(3, (24,))), batch_size=6, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    swa_model = AveragedModel(model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)
    swa_scheduler = SWALR(optimizer, swa_lr=0.02, anneal_epochs=3)

    def plain(ranks):
        for epoch in range(EPOCHS):
            yield {"loss": train(ranks, model, loader, optimizer)}
            if epoch >= SWA_START:
                swa_model.update_parameters(model)
                swa_scheduler.step()
            else:
                scheduler.step()
        update_bn(loader, swa_model)

    def pipe(iterate):
        def end_epoch(record):
            if record.epoch >= SWA_START:
                swa_model.update_parameters(model)
                swa_scheduler.step()
            else:
                scheduler.step()
            if record.epoch == EPOCHS - 1:
                update_bn(loader, swa_model)

        return Learn() | ts.Optimize(optimizer) | iterate(model, loader) | ts.Epoch(EPOCHS) | end_epoch

    def state():
        return {"model": model, "average": swa_model, "optimizer": optimizer, "schedulers": [scheduler, swa_scheduler]}

    return Program(plain, pipe, state)
