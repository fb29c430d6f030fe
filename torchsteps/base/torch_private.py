"""The one home of torch's private names. If a release of torch lacks one, a public call takes its place."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import hooks
from torch.utils.data import DataLoader

from .tensors import checksum


def _either(private: Callable[[], Any], public: Any) -> Any:
    try:
        return private()
    except AttributeError:
        return public


set_grad_enabled = _either(lambda: torch._C._set_grad_enabled, torch.set_grad_enabled)
# Without it, pieces are named in torch's profiler only under run(profile=True).
profiler_enabled = _either(lambda: torch._C._autograd._profiler_enabled, None)
BATCH_NORMS = _either(
    lambda: nn.modules.batchnorm._BatchNorm, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
)
DROPOUTS = _either(
    lambda: nn.modules.dropout._DropoutNd,
    (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout),
)
# Its next_id grows whenever any hook is registered.
hook_counter: Any = hooks.RemovableHandle if hasattr(hooks.RemovableHandle, "next_id") else SimpleNamespace(next_id=0)


def may_have_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than calling its ``forward``."""
    try:
        own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
        shared = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
        hooked = any(own) or any(shared) or module._compiled_call_impl is not None
        return hooked or hook_counter is not hooks.RemovableHandle
    except AttributeError:
        return True


def children(module: nn.Module) -> dict[str, Any]:
    """Like ``named_children``, but a child that is held twice comes twice."""
    try:
        return module._modules
    except AttributeError:
        return {name: part for name, part in module.named_modules(remove_duplicate=False) if name and "." not in name}


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module that ``torch.compile`` has wrapped in this one."""
    inner = children(module).get("_orig_mod")
    return next(module.children()) if inner is None and type(module).__name__ == "OptimizedModule" else inner


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers, also those that are None."""
    try:
        return module._buffers
    except AttributeError:
        # dir() lists every registered name, and of those only a buffer takes a plain tensor.
        empty = [name for name in set(dir(module)) - {*dir(type(module)), *vars(module)} if _is_empty(module, name)]
        return {**dict(module.named_buffers(recurse=False, remove_duplicate=False)), **dict.fromkeys(empty)}


def _is_empty(module: nn.Module, name: str) -> bool:
    if getattr(module, name) is not None:
        return False
    try:
        setattr(module, name, torch.empty(0))
    except TypeError:
        return False
    setattr(module, name, None)
    return True


def unsaved_buffers(module: nn.Module) -> Collection[str]:
    """The names of the module's buffers that are not persistent."""
    try:
        return module._non_persistent_buffers_set
    except AttributeError:
        filled = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        return filled.keys() - nn.Module.state_dict(module).keys() if filled else ()


def before_loading(cls: type[nn.Module], prepare: Callable[[Any, dict[str, Any], str], list[str]]) -> None:
    """Have ``load_state_dict`` first call ``prepare(module, state, prefix)``, which returns the keys that it misses."""
    parent: Any = nn.Module

    def load_own(self: Any, state: dict[str, Any], prefix: str, *args: Any) -> None:
        args[2].extend(prepare(self, state, prefix))
        super(cls, self)._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]

    def load_all(self: Any, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        state, missing = dict(state_dict), []
        for path, part in self.named_modules(remove_duplicate=False):
            missing += prepare(part, state, f"{path}.".lstrip(".")) if isinstance(part, cls) else []
        if strict and missing:
            raise RuntimeError(f"Missing key(s) in state_dict: {', '.join(missing)}.")
        return parent.load_state_dict(self, state, strict, assign)

    private = hasattr(parent, "_load_from_state_dict")
    setattr(cls, *(("_load_from_state_dict", load_own) if private else ("load_state_dict", load_all)))


def before_moving(cls: type[nn.Module], prepare: Callable[[Any, Callable[[Tensor], Tensor]], None]) -> None:
    """Have ``to`` and its kin first call ``prepare(module, convert)``."""

    def move_own(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        prepare(self, fn)
        return super(cls, self)._apply(fn, recurse)  # type: ignore[misc]

    def move_all(self: Any, *args: Any, **kwargs: Any) -> Any:
        for part in self.modules():
            if isinstance(part, cls):
                prepare(part, lambda tensor: tensor.to(*args, **kwargs))
        return nn.Module.to(self, *args, **kwargs)

    setattr(cls, *(("_apply", move_own) if hasattr(nn.Module, "_apply") else ("to", move_all)))


def version(tensor: Tensor) -> int:
    """A number that changes when the tensor is changed in place."""
    try:
        return 0 if tensor.is_inference() else tensor._version
    except AttributeError:
        return checksum(tensor)


def hooks_of(module: nn.Module) -> list[Any]:
    """The functions that run around the module's forward and backward."""
    tables = (table for name, table in vars(module).items() if name.endswith("ward_hooks") or "ward_pre_h" in name)
    return [hook for table in tables if isinstance(table, dict) for hook in table.values()]


STEPPED = "_opt_called"  # A scheduler warns if it does not find this attribute on its optimizer.


def has_plain_iterator(loader: DataLoader[Any]) -> bool:
    """Whether the loader reads its data as torch's own class does."""
    kind = type(loader)
    plain = _either(lambda: kind._get_iterator is DataLoader._get_iterator, kind is DataLoader)
    return bool(plain) and kind.__iter__ is DataLoader.__iter__


def report_dead_workers() -> None:
    """Set the handler of SIGCHLD that a loader sets once it has started its workers."""
    _either(lambda: torch.utils.data._utils.signal_handling._set_SIGCHLD_handler(), None)


def shared_store(group: Any) -> Any:
    """A key-value store that all ranks of the process group reach."""
    return _either(lambda: torch.distributed.distributed_c10d._get_default_store(), None) or group.get_group_store()


def group_timeout(group: Any, device: torch.device | None) -> Any:
    """The one that it was made with, or None for torch's default."""
    for place in (torch.device("cpu"), device):
        with suppress(RuntimeError, AttributeError, TypeError):
            return group._get_backend(place).options._timeout
    return None


_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "irecv", "isend", "recv", "reduce", "scatter", "send")


@contextmanager
def before_collectives(watch: Callable[[str, Mapping[str, Any]], None]) -> Iterator[None]:
    """Inside, ``watch`` gets the name and the arguments of each collective call of ``torch.distributed``."""
    functions, check = torch.distributed.distributed_c10d, "_rank_not_in_group"  # They all begin with that check.

    def replacing(name: str, original: Any) -> Any:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            caller: Any = sys._getframe(1)
            while caller.f_code is call.__code__:  # type: ignore[attr-defined]  # Each stage has a watch of its own.
                caller = caller.f_back
            if name != check:
                watch(name, inspect.signature(original).bind(*args, **kwargs).arguments)
            elif caller.f_code.co_name.startswith(_COLLECTIVES):
                watch(caller.f_code.co_name, caller.f_locals)
            return original(*args, **kwargs)

        return call

    # The public names serve too, but not for code that has imported the functions from there before.
    public = [name for name, item in vars(torch.distributed).items() if type(item) is type(replacing)]
    private = hasattr(functions, check)
    with ExitStack() as stack:
        for name in [check] if private else [name for name in public if name.startswith(_COLLECTIVES)]:
            owner = functions if private else torch.distributed
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacing(name, getattr(owner, name)))
        yield


# On a small model, the Python around backward, step and zero_grad costs more than all of this library. The functions
# below leave it out where it would do nothing.

_optimizers = sys.modules[Optimizer.__module__]
_STEP_WRAPPER = _either(lambda: Optimizer.profile_hook_step(lambda: None).__code__, object())
_BACKWARD = Tensor.backward
_run_engine = _either(lambda: torch.autograd.graph._engine_run_backward, None)
_ones: dict[torch.dtype, Tensor] = {}


def backward(loss: Tensor) -> None:
    """``loss.backward()``."""
    plain = type(loss) is Tensor and Tensor.backward is _BACKWARD and not torch.overrides.has_torch_function_unary(loss)
    one = _ones.get(loss.dtype) if plain and loss.is_cpu and not loss.ndim else None
    if one is not None and not one._version:  # A hook may have changed it in place.
        _run_engine((loss,), (one,), False, False, (), allow_unreachable=True, accumulate_grad=True)
        return
    loss.backward()
    if plain and _run_engine and loss.is_cpu and hasattr(loss, "_version"):
        _ones[loss.dtype] = torch.ones((), dtype=loss.dtype, device="cpu")


def step(optimizer: Optimizer) -> None:
    """``optimizer.step()``. Its wrapper calls hooks and names the step for a profiler."""
    method: Any = type(optimizer).step
    own = vars(optimizer)
    try:
        wrapped = (
            getattr(method, "__code__", None) is not _STEP_WRAPPER
            or "step" in own
            or own["_optimizer_step_pre_hooks"]
            or own["_optimizer_step_post_hooks"]
            or _optimizers._global_optimizer_pre_hooks
            or _optimizers._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
    except (AttributeError, KeyError):
        wrapped = True
    if wrapped:
        optimizer.step()
    else:
        method.__wrapped__(optimizer)


def zero_grad(optimizer: Optimizer) -> None:
    """``optimizer.zero_grad()``."""
    if type(optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(optimizer):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
    else:
        optimizer.zero_grad()
