"""Holding on to what a step has given while a step is called again."""

from typing import Any

import torch
from torch import Tensor

from ...support.containers import map_leaves
from ...support.tensors import is_dense
from ...support.transfers import is_remote, kept_inside
from ..context.context import running


def lasting(output: Any) -> Any:
    """``output``, with copies of its tensors that are on a device. What the step has logged is copied too.

    They may lie in the memory of a CUDA graph, which the next call of any such graph takes back.
    """
    run = running.run
    counts = run.loop.counts
    if run.loop.device.type == "cpu" or counts.is_traced or torch.compiler.is_dynamo_compiling():
        return output
    numbers: list[tuple[int, Tensor]] = []  # the copies that may be losses, after the address of the original

    def copied(leaf: Any) -> Any:
        if not is_remote(leaf) or leaf.requires_grad:  # Nothing is taken back before its backward pass.
            return leaf
        copy = leaf.clone()
        if type(leaf) is Tensor and is_dense(leaf) and leaf.numel() == 1:
            numbers.append((leaf.data_ptr(), copy))
        return copy

    output = map_leaves(copied, output)
    counts.note_copies(numbers)
    run.records.logged.update(kept_inside(run.records.logged))
    return output
