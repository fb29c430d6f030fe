"""Weights in safetensors files."""

import os

import pytest
import safetensors.torch
import torch

from torchsteps.storage import weight_files

DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64 int64 int32 int16 int8 uint8 bool"


def described(tensors):
    return {name: (x.dtype, x.device, x.shape, x.to(torch.complex128).tolist()) for name, x in tensors.items()}


def test_every_dtype_and_shape_comes_back_also_under_another_default_device(tmp_path):
    table = torch.arange(6).view(2, 3)
    tensors = {name: table.to(getattr(torch, name)) for name in DTYPES.split()}
    tensors |= {"tied": table, "turned": table.T, "row": table[1], "scalar": table[1, 1], "empty": torch.empty(0, 2)}
    assert all(map(weight_files.can_hold, tensors.values()))
    weight_files.write(tmp_path / "file", tensors)

    with torch.device("meta"):
        found = weight_files.read(tmp_path / "file")
    assert described(safetensors.torch.load_file(tmp_path / "file")) == described(tensors)
    (tmp_path / "file").write_bytes(b"")  # What has been read does not depend on the file.
    assert described(found) == described(tensors)


def test_whoever_may_read_the_other_files_may_read_the_weights(tmp_path):
    before = os.umask(0o027)
    try:
        weight_files.write(tmp_path / "file", {"x": torch.ones(1)})
    finally:
        os.umask(before)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640


def test_a_file_that_is_cut_short_is_an_os_error(tmp_path):
    weight_files.write(tmp_path / "file", {"x": torch.ones(9)})
    os.truncate(tmp_path / "file", (tmp_path / "file").stat().st_size - 4)
    with pytest.raises(OSError, match="cannot be read"):
        weight_files.read(tmp_path / "file")
