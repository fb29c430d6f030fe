"""NumPy's arrays, numbers and random generators."""

import ctypes
import sys
from typing import Any

_MT_BYTES = 625 * 4  # 624 words, and the place in them


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_plain_array(value: Any) -> bool:
    """One of real numbers, and of no subclass."""
    is_exact = is_array(value) and type(value) is sys.modules["numpy"].ndarray
    return is_exact and value.dtype.kind in "biuf" and value.dtype.isnative


def is_real_number(value: Any) -> bool:
    """Whether this is a scalar, or an array with no dimensions, of a real or boolean dtype."""
    kind = getattr(getattr(value, "dtype", None), "kind", "")
    return kind in ("b", "i", "u", "f") and getattr(value, "ndim", None) == 0


def as_python(value: Any) -> Any:
    """One real number or string of NumPy as Python's own. All else stays the same object."""
    is_single = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0 and hasattr(value, "item")
    return value.item() if is_single and value.dtype.kind in "biufU" else value


def concatenate(arrays: list[Any]) -> Any:
    """Along the first dimension. An array with no dimensions counts as one row."""
    numpy = sys.modules["numpy"]
    return numpy.concatenate([numpy.atleast_1d(array) for array in arrays])


def array_of(dtype: str, content: bytes) -> Any:
    return sys.modules["numpy"].frombuffer(content, dtype).copy()


def global_generator() -> Any:
    """``numpy.random``, or None. torch imports NumPy wherever it is installed."""
    return getattr(sys.modules.get("numpy"), "random", None)


def words_of_global_generator() -> bytes | None:
    """They change with each draw, and are twenty times as quick to read as its state. None if it is of another kind."""
    generator = global_generator()
    source = generator.get_bit_generator()
    return ctypes.string_at(source.ctypes.state_address, _MT_BYTES) if type(source) is generator.MT19937 else None


def source_of_seeds() -> tuple[Any, str] | None:
    """The module and the name of the function that is asked for some bits by a generator that is given no seed."""
    generator = global_generator()
    return generator and (generator.bit_generator, "randbits")


def is_generator_class(kind: type) -> bool:
    return str(kind.__module__).startswith("numpy.random") and hasattr(kind, "standard_normal")


def generator_state(generator: Any) -> Any:
    """That of a ``Generator``, of a ``RandomState`` or of ``numpy.random``."""
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_generator_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
