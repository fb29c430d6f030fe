"""DINO: a student learns what a momentum teacher makes of other crops. The teacher stays in train mode.

The rate, the weight decay and the teacher's momentum follow cosines, and the last layer waits for one epoch.
"""

import copy
import math

import torch
import torch.distributed as dist
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import labels_of
from tests.zoo.programs.pictures import picture_folder

EPOCHS, STEPS, OUTPUTS, CLIP = 2, 8, 12, 3.0


def cosine(start, end, step):
    return end + (start - end) * (1 + math.cos(math.pi * step / STEPS)) / 2


class Crops:
    """Two large crops and two small ones."""

    def __init__(self):
        colour = [transforms.RandomHorizontalFlip(), transforms.ColorJitter(0.4, 0.4, 0.2, 0.1), transforms.ToTensor()]
        self.large = transforms.Compose([transforms.RandomResizedCrop(16, scale=(0.4, 1)), *colour])
        self.small = transforms.Compose([transforms.RandomResizedCrop(8, scale=(0.05, 0.4)), *colour])

    def __call__(self, image):
        return [self.large(image), self.large(image), self.small(image), self.small(image)]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "num_classes": 0}
        self.backbone = VisionTransformer(**sizes, drop_path_rate=0.1, dynamic_img_size=True)
        self.head = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 8))
        self.last_layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, OUTPUTS, bias=False))

    def forward(self, crops):
        features = [self.backbone(torch.cat(crops[start : start + 2])) for start in range(0, len(crops), 2)]
        return self.last_layer(normalize(self.head(torch.cat(features)))).chunk(len(crops))


class Distillation(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(OUTPUTS))

    def forward(self, of_student, of_teacher):
        terms = []
        for view, output in enumerate(of_teacher):
            target = ((output - self.centre) / 0.04).softmax(dim=1)
            guesses = [guess for other, guess in enumerate(of_student) if other != view]
            terms += [-(target * (guess / 0.1).log_softmax(dim=1)).sum(dim=1).mean() for guess in guesses]
        mean = torch.cat(of_teacher).mean(dim=0)
        if dist.is_initialized():
            dist.all_reduce(mean)
            mean /= dist.get_world_size()
        self.centre = 0.9 * self.centre + 0.1 * mean
        return sum(terms) / len(terms)


def set_rates(optimizer, step):
    for group in optimizer.param_groups:
        group["lr"] = cosine(1e-3, 1e-5, step)
    optimizer.param_groups[0]["weight_decay"] = cosine(0.04, 0.4, step)


def clip_each(student, epoch):
    for parameter in student.parameters():
        nn.utils.clip_grad_norm_(parameter, CLIP)
    if epoch == 0:
        student.last_layer.zero_grad()


@torch.no_grad()
def follow(teacher, student, step):
    for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
        old.lerp_(new, 1 - cosine(0.9, 1, step))


class Learn(ts.steps.Train):
    def forward(self, networks, crops, _):
        student, teacher = networks
        return self.criterion(student(crops), teacher(crops[:2]))


class Update(ts.Optimize):
    def __init__(self, optimizer, student, teacher):
        super().__init__(optimizer)
        self.student, self.teacher = student, teacher

    def clip(self):
        clip_each(self.student, self.context.epoch)

    def step(self, closure=None):
        set_rates(self.optimizer, self.context.step)
        super().step(closure)
        follow(self.teacher, self.student, self.context.step)


def build():
    pictures = ImageFolder(picture_folder("train", 16), Crops())
    data = DataLoader(pictures, batch_size=4, shuffle=True, num_workers=2, drop_last=True)
    student, criterion = Network(), Distillation()
    teacher = copy.deepcopy(student).requires_grad_(False)
    groups = [
        {"params": [weight for weight in student.parameters() if weight.ndim > 1]},
        {"params": [weight for weight in student.parameters() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups)

    def plain(ranks):
        step = 0
        for epoch in range(EPOCHS):
            losses = []
            for crops, labels in ranks.share(data):
                set_rates(optimizer, step)
                loss = criterion(student(crops), teacher(crops[:2]))
                optimizer.zero_grad()
                loss.backward()
                ranks.average(optimizer, len(labels))
                clip_each(student, epoch)
                optimizer.step()
                follow(teacher, student, step)
                losses.append((loss.item(), len(labels)))
                step += 1
            yield {"loss": ranks.mean(losses)}

    def pipe(iterate):
        learn = Learn(criterion) | Update(optimizer, student, teacher)
        return learn | iterate((student, teacher), data) | ts.Epoch(EPOCHS)

    def state():
        return {"student": student, "teacher": teacher, "criterion": criterion, "optimizer": optimizer}

    return Program(plain, pipe, state, labels_of)
