"""Tensors in a safetensors file."""

import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.complex64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


def can_hold(value: Any) -> bool:
    return type(value) is Tensor and value.dtype in _DTYPES and value.layout is torch.strided


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write tensors that are on the CPU. Unlike ``safetensors.torch.save_file``, this takes tied weights."""
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}  # These own the memory that is read.
    specs = {name: _spec(tensor) for name, tensor in contiguous.items()}
    path.touch()
    mode = stat.S_IMODE(path.stat().st_mode)
    try:
        safetensors.serialize_file(specs, path, {"format": "pt"})
    except safetensors.SafetensorError as error:  # as on a full disk
        raise OSError(f"{path.name}: {error}") from None
    if stat.S_IMODE(path.stat().st_mode) != mode:  # The library makes a file that only its owner can read.
        path.chmod(mode)


def _spec(tensor: Tensor) -> safetensors.TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return safetensors.TensorSpec(dtype=dtype, shape=tensor.shape, data_ptr=tensor.data_ptr(), data_len=tensor.nbytes)


def read(path: Path) -> dict[str, Tensor]:
    """The file is not mapped into memory, as it may be deleted while the tensors are in use."""
    try:
        with torch.device("cpu"), safetensors.safe_open(path, "pt", backend="pread") as file:
            tensors: dict[str, Tensor] = file.get_tensors()
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} cannot be read: {error}") from None
    return tensors
