"""The names in the saved state of plain attributes and metrics."""

from collections.abc import Mapping
from typing import Any


class Fields:
    """The keys of a saved dict that is written and read as a whole."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def pack(self, *values: Any) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def unpack(self, saved: Mapping[str, Any]) -> list[Any]:
        return [saved[name] for name in self.names]


class Tag:
    """How values are marked that ``torch.load(weights_only=True)`` would refuse."""

    TYPE, VALUE = "__type__", "value"
    INT, INTS, BYTES, RANGE, PATH, DATETIME, NUMPY = "int", "ints", "bytes", "range", "Path", "datetime", "numpy"
    DICT, COUNTER, DEFAULTDICT, ORDERED_DICT = "dict", "Counter", "defaultdict", "OrderedDict"
    DEQUE, SET, FROZENSET, SHARD = "deque", "set", "frozenset", "shard"


class Packed:
    """How the values of plain attributes are marked."""

    ENTRY, KNOWN, METHOD, PLAIN, TUPLE, FROZENSET, ENUM = "@", "known", "method", "plain", "tuple", "frozenset", "enum"
    TENSOR, SMALL_TENSOR, ARRAY, OBJECT_ARRAY, SCALAR = "tensor", "small", "array", "objects", "scalar"
    GENERATOR, BYTEARRAY, NAMED_TUPLE, OBJECT = "generator", "bytearray", "namedtuple", "object"
    TABLE, VIEW = "table", "view"
    TORCH, PYTHON, LEGACY_NUMPY = "torch", "python", "RandomState"  # generators; NumPy's others go by their class
    SET, BUFFER, OPTIONAL, DELETE, FILL = "set", "buffer", "optional", "delete", "fill"  # what the run did


class Random:
    PYTHON, TORCH, NUMPY, DEVICES = "python", "torch", "numpy", "devices"
    HOME = "home"  # the index of the device that the run was on


EXTRA_STATE, METRIC_STATES = "_extra_state", "_metric_states"
OUTSIDE = "outside"  # begins the names of what code reaches by a variable, and of what Checkpoint(also=) names
DATA = "data"
PACK = Fields("tree", "bytes", "tensors", "others")
ATTRIBUTE_STATE = Fields("pack", "pieces")
TORCHMETRIC = Fields("updates", "state")
