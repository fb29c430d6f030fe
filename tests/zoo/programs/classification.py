"""Image classification with torchvision: augmentation in workers, label smoothing, warm-up, and no decay on norms."""

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from torchvision.datasets import ImageFolder
from torchvision.models.efficientnet import EfficientNet, MBConvConfig
from torchvision.transforms import v2

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import labels_of, train
from tests.zoo.programs.pictures import CLASSES, MEAN, STD, picture_folder

EPOCHS = 3


class Learn(ts.steps.Train):
    def forward(self, model, images, labels):
        logits = model(images)
        return self.criterion(logits, labels), logits, labels


class Validate(ts.steps.Eval):
    forward = Learn.forward


def build():
    to_tensor = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    augment = [v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
    seen = ImageFolder(picture_folder("train", 22), v2.Compose([*augment, *to_tensor, v2.RandomErasing(0.1)]))
    held_out = ImageFolder(picture_folder("val", 11), v2.Compose([v2.Resize(28), v2.CenterCrop(24), *to_tensor]))
    train_data = DataLoader(seen, batch_size=4, shuffle=True, num_workers=2, pin_memory=True)
    valid_data = DataLoader(held_out, batch_size=4, num_workers=2, pin_memory=True)

    blocks = [MBConvConfig(2, 3, 2, 8, 8, 2)]
    model = EfficientNet(blocks, dropout=0.2, num_classes=CLASSES, last_channel=16)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1]},
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=1e-4)
    phases = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=1), lr_scheduler.CosineAnnealingLR(optimizer, 2)]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, milestones=[1])
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

    def plain(ranks):
        def forward(model, batch):
            return criterion(model(batch[0]), batch[1]), len(batch[1])

        for _ in range(EPOCHS):
            yield {"train/loss": train(ranks, model, train_data, optimizer, forward)}
            scheduler.step()
            model.eval()
            losses, hits = [], []
            with torch.inference_mode():
                for images, labels in ranks.share(valid_data):
                    logits = model(images)
                    losses.append((criterion(logits, labels), len(labels)))
                    hits.append(((logits.argmax(dim=1) == labels).float().mean(), len(labels)))
            yield {"valid/loss": ranks.mean(losses), "valid/top1": ranks.mean(hits)}

    def pipe(iterate):
        top1 = ts.Select(1, 2) | MulticlassAccuracy(CLASSES, average="micro")
        stages = {
            "train": Learn(criterion) | ts.Optimize(optimizer) | iterate(model, train_data),
            "valid": Validate(criterion)
            | iterate(model, valid_data)
            | {"loss": ts.Select(0) | ts.Mean(), "top1": top1},
        }
        return stages | ts.Epoch(EPOCHS) | ts.Schedule(scheduler)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, labels_of)
