"""A backend for ``torch.compile`` that treats memory as ``mode="reduce-overhead"`` does, on the stand-in.

What a call gives, and the gradients from its backward pass, lie in the graphs' memory. The next call takes that back,
unless a backward pass is still to come. See ``torch/_inductor/cudagraph_trees.py``.
"""

import types

import torch

from tests.devices import standin

_pool = types.SimpleNamespace(storages=[], awaits_backward=False)


def _in_pool(tensor):
    copy = tensor.clone()
    _pool.storages.append(copy.untyped_storage())  # Autograd would copy a gradient that anyone else holds.
    return copy


class _Input(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        _pool.awaits_backward = False
        return _in_pool(gradient)


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def backend(graph, examples):
    def call(*inputs):
        if not _pool.awaits_backward:
            while _pool.storages:
                _pool.storages.pop().is_overwritten = True
        inputs = [_Input.apply(value) if _is_on_device(value) and value.requires_grad else value for value in inputs]
        outputs = graph(*inputs)
        _pool.awaits_backward = any(value.requires_grad for value in outputs if _is_on_device(value))
        return standin.tree_map(lambda value: _in_pool(value) if _is_on_device(value) else value, outputs)

    return call
