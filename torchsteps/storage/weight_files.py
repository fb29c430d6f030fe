"""Tensors in a safetensors file."""

import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def can_hold(value: Any) -> bool:
    return type(value) is Tensor and value.dtype in _DTYPES.values() and value.layout is torch.strided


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


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file is not mapped into memory, as it may be deleted while the tensors are in use."""
    try:
        with torch.device("cpu"), safetensors.safe_open(path, "pt", backend="pread") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} cannot be read: {error}") from None


def read(path: Path) -> dict[str, Tensor]:
    with _opened(path) as file:
        tensors: dict[str, Tensor] = file.get_tensors()
    return tensors


def read_part(path: Path, key: str, where: tuple[slice, ...]) -> Tensor:
    with _opened(path) as file:
        part: Tensor = file.get_slice(key)[where] if where else file.get_tensor(key)
    return part


def forms(path: Path) -> dict[str, tuple[list[int], torch.dtype]]:
    """The shape and the dtype of each tensor."""
    with _opened(path) as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 - it is no dict
        return {key: (one.get_shape(), _DTYPES[one.get_dtype()]) for key, one in slices.items()}
