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


def synchronize() -> None:
    """Wait until the accelerator has done all its work."""
    if module := started():
        module.synchronize()


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def stages_uploads(device: torch.device) -> bool:
    """Whether a copy that does not block has read its source when it returns. So it is on devices with streams."""
    return hasattr(getattr(torch, device.type, None), "Stream")


def generator(device: torch.device) -> torch.Generator:
    """A new one for the device, or for the CPU if the device has only its global one."""
    try:
        return torch.Generator(device)
    except RuntimeError:
        return torch.Generator()


def seed(n: int) -> None:
    if (module := _module()) is not None:
        module.manual_seed(n)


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
