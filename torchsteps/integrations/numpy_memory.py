"""The memory of NumPy's arrays and generators: reading it, and making such objects from bytes."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

_PART_BYTES = 2**24
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def is_class(cls: type, name: str) -> bool:
    """Whether it derives from NumPy's class of that name, such as ``ndarray``."""
    return issubclass(cls, getattr(sys.modules.get("numpy"), name, ()))


def is_plain_array(cls: type) -> bool:
    """Other subclasses, such as masked arrays, hold more than their elements."""
    return cls is sys.modules["numpy"].ndarray or cls is sys.modules["numpy"].memmap


def is_in_a_file(array: Any) -> bool:
    return is_class(type(array), "memmap")


def sample_of(array: Any, count: int) -> list[Any]:
    """The first elements, as a ring buffer is written from its start, and as many from all over."""
    return [array.flat[:count], array.flat[:: array.size // count + 1]]


def bytes_in_parts(array: Any) -> Iterator[Any]:
    """Flat arrays of uint8. An array with gaps is copied, but never all at once."""
    numpy = sys.modules["numpy"]
    rows = numpy.atleast_1d(array.T if array.flags.f_contiguous else array)
    step = max(1, _PART_BYTES * len(rows) // max(1, rows.nbytes))
    for start in range(0, len(rows), step):
        yield numpy.require(rows[start : start + step], requirements=["C", "W", "E"]).reshape(-1).view("uint8")


def address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def describe_dtype(dtype: Any) -> Any:
    return dtype.str if dtype.names is None else dtype.descr


def make_dtype(description: Any) -> Any:
    import numpy

    if isinstance(description, str):
        return numpy.dtype(description)
    fields = [(name, make_dtype(inner), *map(tuple, shape)) for name, inner, *shape in description]
    return numpy.dtype(fields)


def from_bytes(data: Any, description: Any, shape: Sequence[int], order: str, count: int) -> list[Any]:
    """That many arrays, each with its own memory."""
    import numpy

    dtype = make_dtype(description)
    if dtype.hasobject:  # Its bytes would be taken for addresses.
        raise ValueError("an array of bytes claims to hold Python objects")
    if not len(data):
        return [numpy.zeros(shape, dtype) for _ in range(count)]
    rows = numpy.frombuffer(data, dtype).reshape(count, -1)
    return [row.reshape(shape, order=order).copy(order) for row in rows]  # type: ignore[call-overload]


def scalars_as_array(scalars: list[Any]) -> Any:
    return sys.modules["numpy"].array(scalars, dtype=scalars[0].dtype)


def of_objects(shape: Sequence[int], items: Sequence[Any]) -> Any:
    import numpy

    return numpy.fromiter(items, dtype=object, count=len(items)).reshape(shape)


def view(memory: Any, like: Any, offset: int, strides: Sequence[int]) -> Any:
    return sys.modules["numpy"].ndarray(like.shape, like.dtype, memory, offset, strides)


def is_seeds_class(cls: type) -> bool:
    return cls is getattr(sys.modules.get("numpy.random"), "SeedSequence", None)


def seeds_of(generator: Any) -> Any:
    """The ``SeedSequence`` of a ``Generator``, or None."""
    seeds = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    return seeds if is_seeds_class(type(seeds)) else None


def new_seeds(state: dict[str, Any]) -> Any:
    import numpy

    return numpy.random.SeedSequence(**state)


def new_generator(class_name: str, bit_generator: str, seeds: Any) -> Any:
    import numpy

    if bit_generator not in _BIT_GENERATORS:
        raise ValueError(f"it holds a random generator of the unknown kind {bit_generator}")
    bits = getattr(numpy.random, bit_generator)(0 if seeds is None else seeds)
    return numpy.random.RandomState(bits) if class_name == "RandomState" else numpy.random.Generator(bits)
