"""A record's values, sorted into the kinds that trackers know."""

import io
import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..integrations.numpy import is_array
from ..results.value_parts import complex_parts, is_complex
from ..support import secrets
from ..support.errors import PipeError
from ..support.scalars import as_scalar, is_scalar, to_python
from ..support.tensors import describe

BINS = 64
GRID = 64  # the most pictures of a batch that are shown
_CHANNELS = (1, 3, 4)


class Histogram(NamedTuple):
    """``counts[i]`` values lie between ``edges[i]`` and ``edges[i + 1]``."""

    counts: list[int]
    edges: list[float]
    total: float
    squares: float


class Entry:
    """What a writer gets for one record. Images and histograms are only made for a writer that asks for them.

    Attributes:
        index: How many records came before it in the run.
        epoch: The epoch that it comes from, counted from 0.
        step: The optimizer steps made so far.
        scalars: The numbers, by name. A complex one is there as ``name/real`` and ``name/imag``.
        texts: The strings, by name. A list of them has one on each line.

    >>> entry = ts.writers.Entry({"loss": torch.tensor(0.5), "errors": torch.arange(8.0)}, step=4)
    >>> entry.scalars, sum(entry.histograms["errors"].counts)
    ({'loss': 0.5}, 8)
    """

    def __init__(self, values: Mapping[str, Any], epoch: int = 0, step: int = 0, index: int = 0) -> None:
        if not hasattr(values, "items"):
            raise PipeError(f"An Entry takes a mapping of names to values, not {describe(values)}.")
        self.epoch, self.step, self.index = epoch, step, index
        self.scalars: dict[str, float] = {}
        self.texts: dict[str, str] = {}
        self._others: dict[str, Any] = {}
        self._refused: dict[str, str] = {}
        for name, value in flatten(values):
            if is_scalar(value := as_scalar(value)):
                number = to_python(value)
                self.scalars[name] = int(number) if isinstance(number, numbers.Integral) else float(number)
            elif is_complex(value):
                self.scalars.update(complex_parts(name, complex(value)))
            elif isinstance(value, str):
                self.texts[name] = _encodable(secrets.masked_text(name, value))
            elif isinstance(value, (list, tuple)) and value and all(isinstance(item, str) for item in value):
                self.texts[name] = _encodable(secrets.masked_text(name, "\n".join(value)))
            elif value is not None and f"{name}/0" not in values:  # That is the first of its classes.
                self._others[name] = value

    @cached_property
    def images(self) -> dict[str, Any]:
        """As PIL images: figures, PIL images, and arrays that are shaped like a picture or a batch of pictures."""
        return self._convert(_image, pictures=True)

    @cached_property
    def histograms(self) -> dict[str, Histogram]:
        """The ``counts`` and ``edges`` of the finite values of all other arrays and lists of numbers."""
        return self._convert(_histogram, pictures=False)

    def _convert(self, convert: Callable[[Any], Any], pictures: bool) -> dict[str, Any]:
        results = {}
        for name, value in self._others.items():
            try:
                if _is_picture(value) == pictures and (result := convert(value)) is not None:
                    results[name] = result
            except Exception as error:  # One odd value must not cost the log the others.
                self._refused[name] = f"{describe(value)} ({type(error).__name__}: {error})"
        return results


def not_numbers(entry: Entry) -> list[str]:
    """The names of its tensors that are no scalars."""
    return [name for name, value in entry._others.items() if isinstance(value, Tensor)]


def refused(entry: Entry) -> dict[str, str]:
    """The values that it could not convert, and why."""
    return entry._refused


def flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, their names joined with a slash."""
    for key, value in values.items():
        name = prefix + _encodable(str(key))
        if isinstance(value, Mapping):
            yield from flatten(value, f"{name}/")
        else:
            yield name, value


def png(image: Any) -> bytes:
    image.save(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_picture(value: Any) -> bool:
    if _is_a(value, "matplotlib.figure", "Figure") or _is_a(value, "PIL.Image", "Image"):
        return True
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return len(shape) in (3, 4) and 0 not in shape and (shape[-3] in _CHANNELS or shape[-1] in _CHANNELS)


def _tensor(value: Any) -> Tensor:
    if is_array(value):
        value = torch.from_numpy(value.copy())  # torch takes no view that is reversed or read-only.
    tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
    if tensor.is_complex():
        raise TypeError("complex numbers have no order")
    return tensor.detach().cpu()


def _image(value: Any) -> Any:
    from PIL import Image

    if isinstance(value, Image.Image):
        return value if value.mode in ("L", "RGB", "RGBA") else value.convert("RGBA")
    if not hasattr(value, "shape"):
        buffer = io.BytesIO()
        value.savefig(buffer, format="png")
        return Image.open(buffer).convert("RGB")
    batch = _tensor(value[:GRID] if value.ndim == 4 else value[None])
    batch = _to_bytes(batch.permute(0, 2, 3, 1) if batch.shape[1] in _CHANNELS else batch)
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    batch = torch.cat([batch, batch.new_zeros(rows * columns - count, height, width, channels)])
    grid = batch.reshape(rows, columns, height, width, channels).transpose(1, 2)
    return Image.fromarray(grid.reshape(rows * height, columns * width, channels).squeeze(2).numpy())


def _to_bytes(pixels: Tensor) -> Tensor:
    if pixels.dtype is torch.uint8:
        return pixels
    pixels = pixels.double()
    finite = pixels[pixels.isfinite()]
    if len(finite) and (finite.min() < 0 or finite.max() > 1):
        pixels = (pixels - finite.min()) / (finite.max() - finite.min())
    return (pixels.nan_to_num(0).clamp(0, 1) * 255).round().to(torch.uint8)


def _histogram(value: Any) -> Histogram | None:
    values = _tensor(value).flatten().double()
    values = values[values.isfinite()]
    if not len(values):
        return None
    counts, edges = torch.histogram(values, bins=BINS)
    return Histogram(counts.long().tolist(), edges.tolist(), values.sum().item(), values.square().sum().item())
