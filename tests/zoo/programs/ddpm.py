"""A denoising diffusion model with diffusers: its U-Net, noise schedule, rate schedule and averaged weights."""

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, labels_of, train
from tests.zoo.programs.pictures import picture_folder

EPOCHS = 2


def build():
    augment = [transforms.Resize(8), transforms.RandomCrop(8), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
    data = DataLoader(ImageFolder(picture_folder("train", 16), transform), batch_size=4, shuffle=True)
    model = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
    )
    noising, average = DDPMScheduler(), EMAModel(model.parameters(), use_ema_warmup=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.95, 0.999), weight_decay=1e-6)
    scheduler = get_scheduler("cosine", optimizer, num_warmup_steps=2, num_training_steps=EPOCHS * len(data))

    def denoise(model, batch):
        images = batch[0]
        noise, times = torch.randn_like(images), torch.randint(noising.config.num_train_timesteps, (len(images),))
        guess = model(noising.add_noise(images, noise, times), times).sample
        return nn.functional.mse_loss(guess, noise), len(images)

    def plain(ranks):
        def after_update():
            scheduler.step()
            average.step(model.parameters())

        for _ in range(EPOCHS):
            yield {"loss": train(ranks, model, data, optimizer, denoise, after_update, clip_norm=1.0)}

    def pipe(iterate):
        def update_average(loss):
            average.step(model.parameters())

        learn = Learn(denoise) | ts.Optimize(optimizer, clip_norm=1.0, scheduler=scheduler)
        return learn | iterate(model, data) | update_average | ts.Epoch(EPOCHS)

    return Program(plain, pipe, lambda: {"model": model, "average": average, "optimizer": optimizer}, labels_of)
