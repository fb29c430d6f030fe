"""Train a tiny Llama on Python's help text. Start it with torchrun."""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset
from transformers import LlamaConfig, LlamaForCausalLM

import torchsteps as ts

LENGTH, BATCH_SIZE = 64, 8  # the bytes in a row, and the rows in a batch of one data rank
CLIP_NORM = 1.0


class HelpText(IterableDataset):
    """A stream of rows, in which each byte is a token. It can say where it is."""

    def __init__(self, rows):
        self.text = " ".join(" ".join(topics.values()).split()).encode()
        self.rows, self.place = rows, 0

    def __iter__(self):
        while self.place < self.rows:
            start = self.place * LENGTH
            self.place += 1
            yield torch.tensor(list(self.text[start : start + LENGTH]))
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def new_loader(rows, batch_size):
    return DataLoader(ts.Shuffled(HelpText(rows), buffer=rows // 4), batch_size)


def new_model():
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=LENGTH,
    )
    return LlamaForCausalLM(config)


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-5)


def spread(model, mesh):
    """All of this is torch's own: tensor parallelism first, and then FSDP2."""
    plan = {
        "self_attn.q_proj": ColwiseParallel(),
        "self_attn.k_proj": ColwiseParallel(),
        "self_attn.v_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    for layer in model.model.layers:
        if mesh["tp"].size() > 1:
            parallelize_module(layer, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])


class Learn(ts.steps.Train):
    def forward(self, module, tokens):
        return module(tokens, labels=tokens, use_cache=False).loss


def main(folder, mesh_shape, rows, save_every):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", tuple(mesh_shape), mesh_dim_names=("dp", "tp"))
    ts.seed(0)
    model = new_model()
    spread(model, mesh)
    optimizer = new_optimizer(model)

    train = Learn() | ts.Optimize(optimizer, clip_norm=CLIP_NORM) | ts.Iteration(model, new_loader(rows, BATCH_SIZE))
    (train | ts.Epoch(1) | ts.Checkpoint(folder, every=save_every)).run()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where the checkpoints go")
    parser.add_argument("--mesh-shape", type=int, nargs=2, default=[2, 2], metavar=("DP", "TP"))
    parser.add_argument("--rows", type=int, default=4800, help="how much of the text to read")
    parser.add_argument("--save-every", type=int, default=100, help="the steps between two checkpoints")
    main(**vars(parser.parse_args()))
