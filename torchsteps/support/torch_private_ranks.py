"""torch's private names that concern several ranks. ``torch_private.py`` has all others."""

import copy
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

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
    if not has_final_buckets(wrapper):
        wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()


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
    """What was registered with its communication hook, unless that is only a process group."""
    states = [state for _, state in wrapper._comm_hooks]
    return [x for x in states if x is not None and not isinstance(x, torch.distributed.ProcessGroup)]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


# Pipelines, optimizers and meshes


def stage_class() -> type:
    stages: Any = sys.modules["torch.distributed.pipelining.stage"]
    return stages._PipelineStageBase  # type: ignore[no-any-return]


def sequence_cutter() -> tuple[Any, str]:
    """The module and the name of the function with which context parallelism takes a rank's part of a batch."""
    from torch.distributed.tensor.experimental import context_parallel

    return sys.modules[inspect.unwrap(context_parallel).__globals__["__name__"]], "_context_parallel_buffers"


def steps_in_backward(redundancy_free: Any) -> bool:
    return bool(redundancy_free._overlap_with_ddp)


@contextmanager
def without_hints_on_meshes() -> Iterator[None]:
    """torch warns that a reduction over two dimensions takes two calls. For one number that is no loss."""
    logger = logging.getLogger("torch.distributed.tensor._redistribute")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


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


def has_divide_factor(module: Any) -> bool:
    """Whether the script has said by what the sum of the ranks' gradients is divided."""
    return any(group.gradient_divide_factor is not None for group in _parameter_groups(module))


def flat_parameters(wrapper: Any) -> tuple[list[Tensor], list[Any]]:
    """The same for ``FullyShardedDataParallel``. It shards over the first group."""
    flat = [parameter for parameter in wrapper.parameters() if getattr(parameter, "_fsdp_flattened", False)]
    return flat, list(filter(None, [wrapper.process_group, getattr(wrapper, "_inter_node_pg", None)]))


def copy_fully_sharded(model: nn.Module) -> nn.Module:
    """``copy.deepcopy`` refuses such a model. So it is copied as it was before ``fully_shard``, and sharded again."""
    from torch.distributed.fsdp import FSDPModule, fully_shard

    wrapped = [module for module in model.modules() if isinstance(module, FSDPModule)]
    states = list(dict.fromkeys(module._get_fsdp_state() for module in reversed(wrapped)))
    groups = [group for state in states for group in _parameter_groups(state._modules[0])]
    shards = [shard for group in groups for shard in group.fsdp_params]
    copies: dict[int, Any] = {id(shard.sharded_param): _before_fully_shard(shard) for shard in shards}
    with _without_fsdp(wrapped, states):
        twin = copy.deepcopy(model, copies)
    for state in states:
        modules = [copies[id(module)] for module in state._modules]
        fully_shard(modules if len(modules) > 1 else modules[0], **_arguments_of(state, groups, copies))
    _give_values(twin, model)
    return twin


def _give_values(twin: nn.Module, model: nn.Module) -> None:
    values = {name: x.detach().clone() for name, x in model.named_parameters()}
    for name, parameter in twin.named_parameters():
        if parameter.is_meta:
            torch.utils.swap_tensors(parameter, nn.Parameter(values[name], parameter.requires_grad))
    for module in twin.modules():
        if isinstance(module, _fsdp_module()):
            for group in _parameter_groups(module):
                for shard in group.fsdp_params:
                    shard.reset_sharded_param()


def _before_fully_shard(shard: Any) -> nn.Parameter:
    """A parameter with no values, whole or under tensor parallelism."""
    from torch.distributed.tensor import DTensor

    parameter = shard.sharded_param
    empty = torch.empty(shard._orig_size, dtype=parameter.dtype, device="meta")
    if shard.is_dtensor:
        spec = getattr(shard, "_unsharded_dtensor_spec", None) or shard._tp_spec
        empty = DTensor.from_local(empty, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
    return nn.Parameter(empty, parameter.requires_grad)


@contextmanager
def _without_fsdp(modules: list[Any], states: list[Any]) -> Iterator[None]:
    """Inside, the modules have their own classes, and neither FSDP's hooks nor its attributes."""
    ids = _hook_ids(modules, states)
    layers = dict.fromkeys(layer for module in modules for layer in module.modules())
    kept = [(layer, type(layer), dict(vars(layer))) for layer in layers]
    try:
        for layer in layers:
            vars(layer).update(_attributes_without_fsdp(layer, ids))
        for module in modules:
            module.__class__ = next(x for x in type(module).__mro__ if not issubclass(x, _fsdp_module()))
        yield
    finally:
        for layer, kind, attributes in kept:
            layer.__class__ = kind
            vars(layer).update(attributes)


def _hook_ids(modules: list[Any], states: list[Any]) -> set[int]:
    handles = [x for state in states for x in (state._pre_forward_hook_handle, state._post_forward_hook_handle)]
    for group in (group for module in modules for group in _parameter_groups(module)):
        handles += group._module_to_pre_save_state_dict_hook_handle.values()
        handles += group._module_to_pre_load_state_dict_hook_handle.values()
        handles += [shard._post_load_hook_handle for shard in group.fsdp_params]
    return {one.id for handle in handles for one in getattr(handle, "handles", [handle])}


def _attributes_without_fsdp(layer: nn.Module, hook_ids: set[int]) -> dict[str, Any]:
    changed = {}
    for name, value in vars(layer).items():
        if name.startswith("__composable_api_"):
            changed[name] = type(value)()
        elif name in _HOOK_TABLES:
            changed[name] = type(value)((key, hook) for key, hook in value.items() if key not in hook_ids)
    return changed


_HOOK_TABLES = {name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict)}


def _fsdp_module() -> type:
    return sys.modules["torch.distributed.fsdp"].FSDPModule  # type: ignore[no-any-return]


def _arguments_of(state: Any, all_groups: list[Any], copies: dict[int, Any]) -> dict[str, Any]:
    """Those of the call of ``fully_shard`` that has made this state, for the copy."""
    groups = _parameter_groups(state._modules[0])
    placements = {copies[id(x.sharded_param)]: x.fsdp_placement for group in groups for x in group.fsdp_params}
    own = {copies[id(shard.sharded_param)] for group in groups for shard in group.fsdp_params}
    inside = (parameter for module in state._modules for parameter in copies[id(module)].parameters())
    like = groups[0] if groups else all_groups[0]
    return {
        "mesh": like.mesh_info.mesh,
        "mp_policy": state._mp_policy,
        "offload_policy": like.offload_policy,
        "shard_placement_fn": placements.get,
        "ignored_params": {parameter for parameter in inside if parameter not in own},
    }
