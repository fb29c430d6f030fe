"""Faster R-CNN on images of unequal sizes, some of them with no object, validated by COCO's mAP."""

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset
from torchmetrics.detection import MeanAveragePrecision
from torchvision import tv_tensors
from torchvision.models.detection.faster_rcnn import AnchorGenerator, FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.transforms import v2

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, train

EPOCHS = 2


class Squares(Dataset):
    """Image n has n % 3 bright squares. Their class is their colour."""

    def __init__(self, count, transform):
        self.count, self.transform = count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(100 * self.count + index)
        image = torch.rand(3, 32, 32 + 4 * (index % 2), generator=generator) / 4
        corners = torch.randint(16, (index % 3, 2), generator=generator)
        labels = torch.randint(1, 3, (index % 3,), generator=generator)
        for (left, top), label in zip(corners, labels, strict=True):
            image[label, top : top + 16, left : left + 16] = 1
        boxes = torch.cat([corners, corners + 16], dim=1).float()
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:])
        return self.transform(tv_tensors.Image(image), {"boxes": boxes, "labels": labels, "image_id": index})


def side_by_side(samples):
    return tuple(zip(*samples, strict=True))


def detector():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), FrozenBatchNorm2d(8), nn.ReLU())
    backbone.out_channels = 8
    return FasterRCNN(
        backbone,
        min_size=32,
        max_size=40,
        rpn_anchor_generator=AnchorGenerator(sizes=((16,),), aspect_ratios=((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=2, sampling_ratio=2),
        box_head=TwoMLPHead(32, 16),
        box_predictor=FastRCNNPredictor(16, 3),
        box_batch_size_per_image=16,
    )


def summed_losses(model, batch):
    images, targets = batch
    return sum(model(list(images), list(targets)).values()), len(images)


class Detect(ts.steps.Eval):
    def forward(self, model, images, targets):
        return model(list(images)), list(targets)


def build():
    flipped = v2.Compose([v2.RandomHorizontalFlip(), v2.ToPureTensor()])
    options = {"batch_size": 2, "num_workers": 2, "collate_fn": side_by_side}
    train_data = DataLoader(Squares(12, flipped), shuffle=True, drop_last=True, **options)
    valid_data = DataLoader(Squares(7, v2.ToPureTensor()), **options | {"batch_size": 1})
    model = detector()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9, weight_decay=1e-4)
    warm_up = lr_scheduler.LinearLR(optimizer, 0.001, total_iters=2)
    decay = lr_scheduler.MultiStepLR(optimizer, [1])

    def plain(ranks):
        for _ in range(EPOCHS):
            yield {"train/loss": train(ranks, model, train_data, optimizer, summed_losses, warm_up.step)}
            decay.step()
            model.eval()
            with torch.no_grad():
                found = [(model(list(images)), list(targets)) for images, targets in ranks.share(valid_data)]
            metric = MeanAveragePrecision(sync_on_compute=False)
            for detections, targets in ranks.gather(found):
                metric.update(detections, targets)
            scores = metric.compute()
            assert scores["map"] > 0, "A score of 0 would prove nothing."
            yield {f"valid/coco/{name}": score for name, score in main_scores(scores).items()}

    def pipe(iterate):
        coco = ts.Select(0, 1) | MeanAveragePrecision() | main_scores
        stages = {
            "train": Learn(summed_losses) | ts.Optimize(optimizer, scheduler=warm_up) | iterate(model, train_data),
            "valid": Detect() | iterate(model, valid_data) | {"coco": coco},
        }
        return stages | ts.Epoch(EPOCHS) | ts.Schedule(decay)

    def image_ids(batch):
        return [target["image_id"] for target in batch[1]]

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, image_ids)


def main_scores(scores):
    return {name: scores[name] for name in ("map", "map_50", "mar_100")}
