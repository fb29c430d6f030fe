"""torch's private names that concern several ranks. ``torch_private.py`` has all others."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from .patching import StandIn, standing_in

# Process groups


def shared_store() -> Any:
    """A key-value store that all ranks reach."""
    return torch.distributed.distributed_c10d._get_default_store()


def group_timeout(group: Any, device: torch.device | None) -> Any:
    """The one that it was made with, or None for torch's default."""
    for place in (torch.device("cpu"), device):
        with suppress(RuntimeError, AttributeError, TypeError):  # It has no backend there, or one without options.
            return group._get_backend(place).options._timeout
    return None


_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "irecv", "isend", "recv", "reduce", "scatter", "send")
_collective_watches: list[Callable[[str, Mapping[str, Any]], None]] = []


@functools.cache
def _watched_group_check() -> StandIn:
    """Each collective call begins with this check."""
    functions = torch.distributed.distributed_c10d
    original = functions._rank_not_in_group

    def check(group: Any) -> bool:
        caller = sys._getframe(1)
        if caller.f_code.co_name.startswith(_COLLECTIVES):
            for watch in _collective_watches[::-1]:
                watch(caller.f_code.co_name, caller.f_locals)
        return original(group)

    return StandIn(functions, "_rank_not_in_group", original, check)


@contextmanager
def before_collectives(watch: Callable[[str, Mapping[str, Any]], None]) -> Iterator[None]:
    """Inside, ``watch`` gets the name and the arguments of each collective call of ``torch.distributed``."""
    _collective_watches.append(watch)
    try:
        with standing_in([_watched_group_check()]):
            yield
    finally:
        _collective_watches.remove(watch)


# DDP

IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"  # the attribute of a module that names them


def exchanged_by(wrapper: Any) -> list[Tensor]:
    """The parameters in its buckets. Those that were frozen when it was made are not."""
    if any(getattr(layer, "sparse", None) is True for layer in wrapper.modules()):  # torch cannot list such buckets.
        return [parameter for parameter in wrapper._module_parameters if parameter.requires_grad]
    in_buckets = {id(x) for bucket in wrapper.reducer._get_zeros_like_grad_buckets() for x in bucket.parameters()}
    return [parameter for parameter in wrapper.module.parameters() if id(parameter) in in_buckets]


def expect_gradients(wrapper: Any, outputs: list[Tensor]) -> None:
    """Have it exchange those of the next backward pass, as after its own ``forward``."""
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward(outputs)


def lay_out_buckets(wrapper: Any) -> None:
    """After its first exchange, it puts the gradients in the order in which they have come. All ranks call this."""
    wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()


def has_final_buckets(wrapper: Any) -> bool:
    return bool(wrapper._has_rebuilt_buckets or looks_for_unused(wrapper))


def looks_for_unused(wrapper: Any) -> bool:
    return bool(wrapper.find_unused_parameters and not wrapper.static_graph)


def learn_static_graph(wrapper: Any, backward: Callable[[], None]) -> None:
    """With ``static_graph``, it takes its first backward pass as the pattern of all. That is to be this one."""
    if wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued:
        wrapper._static_graph_delay_allreduce_enqueued = True
        expect_gradients(wrapper, [])
        backward()
        wrapper.reducer._delay_all_reduce()


def hook_states(wrapper: Any) -> list[Any]:
    """What was registered with its communication hook."""
    return [state for _, state in wrapper._comm_hooks]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


# Pipelines and optimizers


def stage_class() -> type:
    stages: Any = sys.modules["torch.distributed.pipelining.stage"]
    return stages._PipelineStageBase  # type: ignore[no-any-return]


def steps_in_backward(redundancy_free: Any) -> bool:
    return bool(redundancy_free._overlap_with_ddp)


# FSDP


def _parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return list(filter(None, [state._fsdp_param_group]))  # Older releases have at most one.


def fully_sharded_parameters(module: Any) -> Iterator[tuple[list[Tensor], list[Any]]]:
    """Those that one call of ``fully_shard`` has taken, with the process groups over which it averages them."""
    for group in _parameter_groups(module):
        yield [parameter.sharded_param for parameter in group.fsdp_params], group.mesh_info.mesh.get_all_groups()
