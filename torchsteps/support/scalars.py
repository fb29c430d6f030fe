"""Single numbers, whether they are Python's, NumPy's or torch's."""

import numbers
from typing import Any

from torch import Tensor

from ..integrations.numpy import is_array, is_real_number


def is_scalar(value: Any) -> bool:
    """Whether ``value`` is one real number, in Python, NumPy or torch."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.is_complex()
    return isinstance(value, numbers.Real) or is_real_number(value)


def as_scalar(value: Any) -> Any:
    """A vector of one number as a scalar; anything else as it is."""
    is_one = (isinstance(value, Tensor) and not value.is_nested) or is_array(value)
    return value[0] if is_one and value.shape == (1,) and is_scalar(value[0]) else value


def to_python(value: Any) -> Any:
    """A scalar as a Python number; anything else as it is."""
    return value.item() if hasattr(value, "item") and is_scalar(value) else value
