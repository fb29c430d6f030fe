"""A decoder of the usual kind, and two ways to spread it over the ranks."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

HEAD_WIDTH = 32


class Size(NamedTuple):
    width: int
    layers: int
    words: int


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm = nn.RMSNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        normed = self.attention_norm(x)
        heads = [_as_heads(layer(normed)) for layer in (self.query, self.key, self.value)]
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x))))


def _as_heads(x):
    """Under tensor parallelism a rank has only some of them."""
    return x.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)


class Transformer(nn.Module):
    """It returns its loss at guessing each next token."""

    def __init__(self, size):
        super().__init__()
        self.embed = nn.Embedding(size.words, size.width)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.layers)))
        self.norm = nn.RMSNorm(size.width)
        self.head = nn.Linear(size.width, size.words, bias=False)
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, tokens):
        logits = self.head(self.norm(self.blocks(self.embed(tokens[:, :-1]))))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@functools.cache
def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def with_fsdp(model):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=_mesh())
    return model


def with_tensor_parallelism(model):
    """Only the weights of the norms stay whole."""
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.query": ColwiseParallel(),
        "blocks.*.key": ColwiseParallel(),
        "blocks.*.value": ColwiseParallel(),
        "blocks.*.out": RowwiseParallel(),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, _mesh(), plan)


@torch.no_grad()
def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


@torch.no_grad()
def own_part(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor.detach()
