"""Reading shards in torch's pickled form as data. torch itself would unpickle anything in them."""

import enum
import pickle
import warnings
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from .file_names import PICKLED_SHARDS_INDEX, SHARDS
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


class PickledShards:
    """Those of one checkpoint."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self._metadata: Any = None

    def fill(self, key: str, target: Tensor) -> None:
        """Read this rank's part of a tensor."""
        # These are slow to import, and some builds of torch lack them.
        from torch.distributed.checkpoint.filesystem import FileSystemReader
        from torch.distributed.checkpoint.state_dict_loader import load

        metadata = self._checked_for(key, target)

        class CheckedReader(FileSystemReader):
            @override
            def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
                return metadata

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It remarks on being used by one process.
            load({key: target}, storage_reader=CheckedReader(self._saved.path / SHARDS), no_dist=True)

    def _checked_for(self, key: str, target: Tensor) -> Any:
        path = self._saved.file(PICKLED_SHARDS_INDEX)
        try:
            if self._metadata is None:
                with path.open("rb") as file:
                    self._metadata = _with_sound_files(_Unpickler(file).load(), self._saved)
            if getattr(self._metadata.state_dict_metadata.get(key), "size", None) != target.shape:
                raise ValueError(f"it has no tensor {key!r} of the shape {tuple(target.shape)}")
        except Exception as error:  # A broken pickle can raise any kind.
            raise self._saved.refusal(f"{PICKLED_SHARDS_INDEX} cannot be used: {error}") from None
        return self._metadata


def _with_sound_files(metadata: Any, saved: Saved) -> Any:
    for place in metadata.storage_data.values():
        if f"{SHARDS}/{place.relative_path}" not in saved.manifest.files:
            raise ValueError(f"it points to {place.relative_path!r}, which is not among the checkpoint's files")
        if place.transform_descriptors:
            raise ValueError("it asks for an extension of torch's")
    return metadata
