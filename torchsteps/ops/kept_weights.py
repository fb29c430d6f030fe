"""Copies of all that a pipe trains, to put back later."""

from collections.abc import Container

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..drivers.iteration.iteration import Iteration, bare_tensors
from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..engine.pieces.piece import Piece
from ..engine.pieces.tree import all_pieces
from ..engine.pieces.updater import Updater, trained_by
from ..steps import Step
from ..support.modules import parameters_of
from ..support.tensors import copy_into, is_dense, local
from ..support.transfers import downloaded

Weights = dict[str, Tensor]


def live(inventory: Inventory, root: Piece) -> Weights:
    """The tensors of the modules and steps, and those that are trained with no module around them. Each once."""
    named = inventory.tensors()
    others: Weights = {}
    for owner, piece in inventory.pieces.items():
        if isinstance(piece, Step):
            others |= {f"{owner}:{key}": buffer for key, buffer in piece.named_buffers(recurse=False)}
        elif isinstance(piece, Iteration):
            others |= {f"{owner}:#{key}": tensor for key, tensor in bare_tensors(piece.module).items()}
    holders = {owner: parameters_of([optimizer]) for owner, optimizer in inventory.optimizers.items()}
    updaters = [piece for piece in all_pieces(root) if isinstance(piece, Updater)]
    holders |= {f"#{number}": trained_by(updater) for number, updater in enumerate(updaters)}
    for owner, tensors in holders.items():
        others |= {f"{owner}:#{number}": tensor for number, tensor in enumerate(tensors)}
    known = set(map(id, named.values()))
    for name, tensor in others.items():
        if id(tensor) not in known and not is_lazy(tensor):
            known.add(id(tensor))
            named[name] = tensor
    return named


def of_the_run() -> Weights:
    root = running.run.root
    return live(Inventory(root), root)


def frozen_names(tensors: Weights) -> set[str]:
    """Those that ``Checkpoint(frozen=False)`` leaves out, as they are still what the script has made them."""
    saver = running.run.saver
    left_out = saver.left_out() if saver else ()
    return {name for name, tensor in tensors.items() if id(tensor) in left_out}


def copy(tensors: Weights, but: Container[str] = ()) -> Weights:
    """This rank's part of each, in host memory."""
    return downloaded({name: local(x.detach()) for name, x in tensors.items() if name not in but})


def fits(value: Tensor, tensor: Tensor) -> bool:
    """A buffer may have grown."""
    return value.shape == local(tensor).shape or not (isinstance(tensor, nn.Parameter) or tensor.requires_grad)


def put(weights: Weights, tensors: Weights) -> None:
    with torch.no_grad():
        for name in weights.keys() & tensors.keys():
            value, tensor = weights[name], tensors[name]
            if value.shape != local(tensor).shape:
                tensor.data = value.to(tensor.device, copy=True)
            elif is_dense(value):
                copy_into(local(tensor.detach()), value)
            else:
                local(tensor.detach()).copy_(value)
