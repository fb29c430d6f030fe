"""Functions of libraries that open a file from compiled code, or keep an ``open`` of their own.

A trial run must lead them to its scratch folder one by one. To teach it another, add a line.
"""

from typing import NamedTuple


class FileFunction(NamedTuple):
    module: str
    name: str
    position: int  # of the path among its arguments
    keyword: str = ""


READERS = [
    FileFunction("cv2", "imread", 0, "filename"),
    FileFunction("numpy", "genfromtxt", 0, "fname"),
    FileFunction("numpy", "loadtxt", 0, "fname"),
    FileFunction("pandas", "read_parquet", 0, "path"),
    FileFunction("pyarrow.parquet", "read_table", 0, "source"),
    FileFunction("safetensors", "safe_open", 0, "filename"),
    FileFunction("torch", "load", 0, "f"),
    FileFunction("torch", "jit.load", 0, "f"),
    FileFunction("torch", "PyTorchFileReader.__init__", 1),
    FileFunction("torchvision.io", "decode_image", 0, "input"),
    FileFunction("torchvision.io", "read_file", 0, "path"),
]
WRITERS = [
    FileFunction("cv2", "imwrite", 0, "filename"),
    FileFunction("h5py.h5f", "create", 0, "name"),
    FileFunction("numpy", "savetxt", 0, "fname"),
    FileFunction("pandas", "DataFrame.to_parquet", 1, "path"),
    FileFunction("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
    FileFunction("safetensors", "serialize_file", 1, "filename"),
    FileFunction("torch", "PyTorchFileWriter.__init__", 1),
    FileFunction("torch", "ScriptFunction.save", 1, "filename"),
    FileFunction("torch", "ScriptModule.save", 1, "filename"),
    FileFunction("torchvision.io", "write_file", 0, "filename"),
]
HDF5_OPEN = FileFunction("h5py.h5f", "open", 0, "name")  # It reads or changes the file, as its flags say.
HDF5_READ_WRITE = 1  # the flag ACC_RDWR, which is the default
