"""Stochastic weight averaging with torch's own tools, which only a piped function refers to."""

import torch
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, update_bn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts

EPOCHS, SWA_START = 7, 2


class Learn(ts.steps.Train):
    def forward(self, model, inputs, labels):
        return self.criterion(model(inputs), labels)


def build():
    ts.seed(0)
    loader = DataLoader(TensorDataset(torch.randn(24, 4), torch.randint(3, (24,))), batch_size=6, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    swa_model = AveragedModel(model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)
    swa_scheduler = SWALR(optimizer, swa_lr=0.02, anneal_epochs=3)

    def end_epoch(record):
        if not record.ends_epoch:
            return
        if record.epoch >= SWA_START:
            swa_model.update_parameters(model)
            swa_scheduler.step()
        else:
            scheduler.step()
        if record.epoch == EPOCHS - 1:
            update_bn(loader, swa_model)

    def state():
        return {"models": [model, swa_model], "optimizer": optimizer, "schedulers": [scheduler, swa_scheduler]}

    train = Learn(nn.CrossEntropyLoss()) | ts.Optimize(optimizer, log=["lr"]) | ts.Iteration(model, loader)
    return train | ts.Epoch(EPOCHS) | end_epoch, state
