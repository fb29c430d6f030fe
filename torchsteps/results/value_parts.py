"""Values of several numbers, of which the history and the writers get each under a name of its own."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ..integrations.numpy import is_array
from ..support.scalars import as_scalar, is_scalar
from ..support.tensors import is_dense

MOST_CLASSES = 256
REAL, IMAGINARY = "real", "imag"


def is_complex(value: Any) -> bool:
    """Whether ``value`` is one complex number, in Python, NumPy or torch."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and value.is_complex()
    if is_array(value):
        return bool(value.ndim == 0 and value.dtype.kind == "c")
    return isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)


def complex_parts(name: str, value: Any) -> dict[str, Any]:
    """The two real numbers of a complex one. Tensors stay on their device."""
    return {f"{name}/{REAL}": value.real, f"{name}/{IMAGINARY}": value.imag}


def numbers_of_result(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The numbers inside a metric's result: one for each class of a short vector, and those of a mapping."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            if is_number(as_scalar(item)):
                yield f"{name}/{key}", item
            else:
                yield from numbers_of_result(f"{name}/{key}", item)
    elif is_per_class(value):
        items = value if isinstance(value, (list, tuple)) else value.tolist()
        yield from ((f"{name}/{index}", item) for index, item in enumerate(items))


def whole_of(name: str, values: Mapping[str, Any]) -> str | None:
    """If this names the value of one class, the name that all classes have together in ``values``."""
    whole, _, index = name.rpartition("/")
    return whole if index.isdecimal() and is_per_class(values.get(whole)) else None


def is_number(value: Any) -> bool:
    """Whether ``value`` is one real or complex number."""
    return is_scalar(value) or is_complex(value)


def is_per_class(value: Any) -> bool:
    """Whether ``value`` is a tensor, an array or a list of a few numbers."""
    if isinstance(value, (list, tuple)):
        return 1 < len(value) <= MOST_CLASSES and all(map(is_number, value))
    has_numbers = is_dense(value) if isinstance(value, Tensor) else is_array(value) and value.dtype.kind in "biufc"
    return bool(has_numbers and value.ndim == 1 and 1 < len(value) <= MOST_CLASSES)
