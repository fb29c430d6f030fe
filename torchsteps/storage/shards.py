"""Reading the files of ``torch.distributed.checkpoint`` as data. torch itself would unpickle anything in them."""

import enum
import pickle
import warnings
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from .file_names import SHARDS, SHARDS_METADATA
from .store import Saved

# BytesStorageMetadata is left out: it marks an item that is a pickle of its own, and we store only tensors.
_ADMITTED = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


class _Unpickler(pickle.Unpickler):
    @override
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name in ("Path", "PosixPath", "WindowsPath"):
            return lambda *parts: None  # where the shards were written, which nothing needs
        if (module, name) == ("builtins", "getattr"):
            return _member_of
        if name not in _ADMITTED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {f'{module}.{name}'!r}, which is not among torch's own classes")
        return super().find_class(module, name)


def _member_of(cls: Any, name: str) -> enum.Enum:
    """Python before 3.11.5 pickles one with ``getattr``, which could get at anything."""
    if not isinstance(cls, enum.EnumType) or name not in cls.__members__:
        raise pickle.UnpicklingError(f"it asks for the attribute {name!r}, which is no member of an enum")
    member: enum.Enum = cls[name]
    return member


def fill(saved: Saved, tensors: dict[str, Tensor], group: Any) -> None:
    """Read the shards of these keys into the tensors. With a process group, all its ranks call this."""
    # These are slow to import, and some builds of torch lack them.
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    class CheckedReader(FileSystemReader):
        @override
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    path = saved.file(SHARDS_METADATA)
    try:
        with path.open("rb") as file:
            metadata = _Unpickler(file).load()
        _check(metadata, saved, tensors)
    except Exception as error:  # A broken pickle can raise any kind.
        raise saved.refusal(f"{SHARDS_METADATA} cannot be used: {error}") from None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It remarks on being used by one process.
        load(tensors, storage_reader=CheckedReader(path.parent), process_group=group, no_dist=group is None)


def _check(metadata: Any, saved: Saved, tensors: dict[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        entry = metadata.state_dict_metadata.get(key)
        if getattr(entry, "size", None) != tensor.shape:
            raise ValueError(f"it has no tensor {key!r} of the shape {tuple(tensor.shape)}")
    for place in metadata.storage_data.values():
        if f"{SHARDS}/{place.relative_path}" not in saved.manifest.files:
            raise ValueError(f"it points to {place.relative_path!r}, which is not among the checkpoint's files")
        if place.transform_descriptors:
            raise ValueError("it asks for an extension of torch's")
