"""Segmenting scans with MONAI. Each scan gives several random crops, drawn from the transforms' own generators."""

import numpy as np
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.metrics import compute_dice
from monai.networks import one_hot
from monai.networks.nets import UNet
from monai.utils import set_determinism

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, train

EPOCHS, CROP, KEYS = 3, (8, 8, 8), ("image", "label")


def scans(count):
    generator = np.random.default_rng(count)
    for number in range(count):
        label = np.zeros((12, 12, 10), np.float32)
        x, y, z = generator.integers(5, size=3)
        label[x : x + 5, y : y + 5, z : z + 5] = 1
        yield {"image": label + generator.random(label.shape, np.float32), "label": label, "name": f"scan {number}"}


def dice_scores(model, batch):
    logits = sliding_window_inference(batch["image"], CROP, 4, model)
    guess = one_hot(logits.argmax(dim=1, keepdim=True), 2)
    return compute_dice(guess, one_hot(batch["label"], 2), include_background=False).mean()


class Validate(ts.steps.Eval):
    def forward(self, model, batch):
        return dice_scores(model, batch)


def build(workers, balanced=True):
    """Balanced crops lie as often on the organ as beside it. The other kind gives one crop, anywhere."""
    set_determinism(0)
    prepare = [transforms.EnsureChannelFirstd(KEYS, channel_dim="no_channel"), transforms.ScaleIntensityd("image")]
    if balanced:
        crop = transforms.RandCropByPosNegLabeld(KEYS, "label", CROP, num_samples=2)
    else:
        crop = transforms.RandSpatialCropd(KEYS, CROP)
    augment = [crop, transforms.RandRotate90d(KEYS, prob=0.5)]
    seen = CacheDataset(list(scans(7)), transforms.Compose([*prepare, *augment]), progress=False)
    held_out = CacheDataset(list(scans(2)), transforms.Compose(prepare), progress=False)
    train_data = DataLoader(seen, batch_size=2, shuffle=True, num_workers=workers)
    valid_data = DataLoader(held_out, batch_size=1, num_workers=workers)
    model = UNet(spatial_dims=3, in_channels=1, out_channels=2, channels=(4, 8), strides=(2,), num_res_units=1)
    criterion, optimizer = DiceLoss(to_onehot_y=True, softmax=True), torch.optim.Adam(model.parameters(), 1e-3)

    def forward(model, batch):
        return criterion(model(batch["image"]), batch["label"]), len(batch["image"])

    def plain(ranks):
        for _ in range(EPOCHS):
            yield {"train/loss": train(ranks, model, train_data, optimizer, forward)}
            model.eval()
            with torch.no_grad():
                scores = [(dice_scores(model, batch), 1) for batch in ranks.share(valid_data)]
            yield {"valid/dice": ranks.mean(scores)}

    def pipe(iterate):
        stages = {
            "train": Learn(forward) | ts.Optimize(optimizer) | iterate(model, train_data),
            "valid": Validate() | iterate(model, valid_data) | {"dice": ts.Mean()},
        }
        return stages | ts.Epoch(EPOCHS)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, lambda batch: batch["name"])
