"""Training with plain PyTorch. Each function trains a model on a task, and returns the last epoch's metrics."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from .tasks import residual


def ordinary(model, task):
    criterion, optimizer, loader = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters()), task.loader()
    for _ in range(task.epochs):
        total = correct = 0
        for inputs, labels in loader:
            logits = model(inputs)
            loss = criterion(logits, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() * len(labels)
            correct += (logits.argmax(1) == labels).sum().item()
    return {"loss": total / len(task.dataset), "accuracy": correct / len(task.dataset)}


def physics(model, task):
    optimizer, loader = torch.optim.Adam(model.parameters()), task.loader()
    for _ in range(task.epochs):
        total = 0
        for (points,) in loader:
            loss = residual(model, points)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() * len(points)
    return {"loss": total / len(task.dataset)}


def tuned(model, task):
    """Batches by indexing, fused Adam, and metrics worked out once an epoch."""
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), fused=True)
    inputs, labels = task.dataset.tensors
    for _ in range(task.epochs):
        order, losses, outputs = loader_order(len(labels)).to(labels.device), [], []
        batches = order.split(task.batch_size)
        for rows in batches:
            logits = model(inputs.index_select(0, rows))
            loss = criterion(logits, labels.index_select(0, rows))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            outputs.append(logits.detach())
        total = (torch.stack(losses).cpu() * torch.tensor([len(rows) for rows in batches])).sum().item()
        correct = (torch.cat(outputs).argmax(1) == labels[order]).sum().item()
    return {"loss": total / len(labels), "accuracy": correct / len(labels)}


def loader_order(count):
    """The order that a shuffled DataLoader would take: it draws a seed for its workers, and then the sampler's."""
    seeds = [int(torch.empty((), dtype=torch.int64).random_()) for _ in range(2)]
    return torch.randperm(count, generator=torch.Generator().manual_seed(seeds[1]))


def data_parallel(model, task):
    """The ordinary loop under DDP. The ranks add up their metrics once an epoch."""
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters())
    model, sampler = DistributedDataParallel(model), DistributedSampler(task.dataset)
    loader = DataLoader(task.dataset, task.batch_size, sampler=sampler)
    for epoch in range(task.epochs):
        sampler.set_epoch(epoch)
        total = correct = count = 0
        for inputs, labels in loader:
            logits = model(inputs)
            loss = criterion(logits, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() * len(labels)
            correct += (logits.argmax(1) == labels).sum().item()
            count += len(labels)
        sums = torch.tensor([total, correct, count], dtype=torch.float64)
        dist.all_reduce(sums)
    return {"loss": sums[0] / sums[2], "accuracy": sums[1] / sums[2]}
