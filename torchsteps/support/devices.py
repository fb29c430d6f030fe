"""What a device can do."""

import functools
from typing import Any

import torch
import torch.distributed as dist

CPU = torch.device("cpu")
# Where torch's fused optimizers give what the others do. No call tells that.
FUSED_DTYPES = {
    "cpu": (torch.float32, torch.float64),
    "cuda": (torch.float32, torch.float64, torch.float16, torch.bfloat16),
}
EXAMPLES = "'cpu' or 'cuda:0'"


def accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def _module() -> Any:
    device = accelerator()
    return None if device is None else torch.get_device_module(device)


def started() -> Any:
    """The module of the accelerator, if it is in use. Asking an idle one for its state would start it."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    module = torch.get_device_module(device)
    return module if getattr(module, "is_initialized", module.is_available)() else None


def count() -> int:
    return 0 if (module := _module()) is None else int(module.device_count())


def current_index() -> int:
    return int(getattr(_module(), "current_device", int)())


def make_current(device: torch.device) -> None:
    getattr(torch.get_device_module(device), "set_device", torch.accelerator.set_device_index)(device.index)


def synchronize(index: int | None = None) -> None:
    """Wait until this device of the accelerator, or else the current one, has done all its work."""
    module = started()
    if module is None:
        return
    if module.device_count() > 1:
        module.synchronize(index)
    else:
        module.synchronize()  # Where there can be only one, it takes no index.


def mark(device: torch.device) -> Any:
    """An event that comes when the device has done what this thread has given it so far."""
    event = torch.Event(device)  # type: ignore[attr-defined]
    event.record(torch.accelerator.current_stream(device))
    return event


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def has_streams(device: torch.device) -> bool:
    """On such an accelerator, torch does not use the host's memory again while a copy is still to read it."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Stream")


def generator(device: torch.device) -> torch.Generator:
    """A new one for the device, or for the CPU if the device has only its global one."""
    try:
        return torch.Generator(device)
    except RuntimeError:
        return torch.Generator()


def seed(n: int) -> None:
    if (module := _module()) is not None:
        module.manual_seed(n)


def set_state_in_place(index: int, state: torch.Tensor) -> None:
    """Give a started device's generator a state, and leave cuDNN's dropout as it is.

    Setting a generator makes that start again. So this sets a second one, which shares the state of the first.
    """
    module = started()
    try:
        twin = module.default_generators[index].graphsafe_get_state()
    except (AttributeError, RuntimeError):  # This kind of device has no such thing.
        module.set_rng_state(state, index)
    else:
        twin.set_state(state)


def restart_rnn_dropout() -> None:
    """Make cuDNN's dropout follow from the present states of the generators."""
    if module := started():
        for index in range(module.device_count()):
            module.set_rng_state(module.get_rng_state(index), index)


def rewind_generators() -> None:
    """Put the generators of an accelerator that has just started where they began."""
    if module := started():
        getattr(module, "manual_seed_all", module.manual_seed)(getattr(module, "initial_seed", torch.initial_seed)())


def backend(device: torch.device | None) -> str:
    """For a process group. gloo serves where the device's own library is missing, as NCCL is on Windows."""
    own = dist.Backend.default_device_backend_map.get(device.type, "gloo") if device else "gloo"
    return f"cpu:gloo,{device.type}:{own}" if device and own != "gloo" and dist.is_backend_available(own) else "gloo"


def has_collectives(device: torch.device, group: Any) -> bool:
    """All ranks must ask."""
    try:
        dist.all_reduce(torch.zeros(1, device=device), group=group)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or "device type" in str(error):
            return False
        raise
    return True


def name_of(device: torch.device) -> str:
    """With its make, where torch tells that."""
    make = getattr(torch.get_device_module(device), "get_device_name", None) if device.type != "meta" else None
    return f"{device} ({make(device)})" if make and device.type != "cpu" else str(device)
