"""The safetensors file format: a length, a JSON header, and the tensors' bytes.

The ``safetensors`` package opens these files. Writing them here takes no second copy of the weights, and lets
tied weights stand under each of their names, which that package refuses.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..support.tensors import raw_bytes

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def can_hold(value: Any) -> bool:
    return type(value) is Tensor and value.dtype in _CODES and value.layout is torch.strided


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write tensors that are on the CPU."""
    # The widest first, so that each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            if tensor.numel():
                contiguous = tensor.contiguous()
                file.write(raw_bytes(contiguous))


def read(path: Path) -> dict[str, Tensor]:
    tensors = {}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            tensor = tensors[name] = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="cpu")
            file.seek(start + entry["data_offsets"][0])
            if tensor.numel() and file.readinto(raw_bytes(tensor)) != tensor.nbytes:
                raise OSError(f"{path} ends inside the tensor {name!r}")
    return tensors
