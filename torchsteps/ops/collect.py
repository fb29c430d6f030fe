"""Joining the outputs of a pass."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..base.errors import PipeError
from ..base.tensors import map_leaves, named_items, rebuild
from ..core.context.context import running
from ..core.piece.piece import Accumulator
from ..core.results.values import NOTHING, Args, by_key


class Collect(Accumulator):
    """Joins the tensors of a pass along their first dimension, in the data's order, over all ranks.

    Tuples and dicts are joined item by item. Scalars are stacked, and lists of other things are chained.

    Args:
        device: Where to keep the tensors, such as ``"cpu"`` to save GPU memory. The default is where they are.

    >>> logits, labels = (valid | ts.Select(1, 2) | ts.Collect())()
    >>> logits.shape, labels.shape
    (torch.Size([32, 3]), torch.Size([32]))
    """

    def __init__(self, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.device = None if device is None else torch.device(device)
        self._parts: list[tuple[int, Any]] = []

    def forward(self, /, *args: Any, **kwargs: Any) -> None:
        """Keep a copy of one batch's output."""
        if args and kwargs:
            value: Any = by_key(args, kwargs)
        else:
            value = kwargs or (args[0] if len(args) == 1 else args)
        if value is None:
            raise PipeError("Collect got None: the step returned nothing. End its forward with a return.")
        # A copy, as a view would keep its whole base alive and could change with it.
        self._parts.append((running.run.loop.batches_done, self._moved(value, self.device, copy=True)))

    def _moved(self, value: Any, device: torch.device | None, copy: bool = False) -> Any:
        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.detach().to(device, copy=copy)
            return leaf.copy() if copy and _is_array(leaf) else leaf

        return map_leaves(move, value)

    def finish(self) -> Any:
        """Return the joined outputs, and start again."""
        context = self.context
        shares = context.gather(list(self._parts))
        self._parts.clear()
        parts = [value for _, value in sorted(itertools.chain(*shares), key=lambda part: part[0])]
        if not parts:
            return NOTHING
        joined = _join(parts)
        if context.world_size > 1:
            joined = self._moved(joined, self.device or context.device)
        return joined

    def get_extra_state(self) -> Any:
        return [(turn, _plain(value)) for turn, value in self._parts]

    def set_extra_state(self, state: Any) -> None:
        self._parts = [(turn, self._moved(value, self.device or self.context.device)) for turn, value in state]


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray"


def _plain(value: Any) -> Any:
    """Dataclasses as dicts, which can be saved."""
    if (items := named_items(value)) is not None:
        return {key: _plain(item) for key, item in items.items()}
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _join(parts: list[Any]) -> Any:
    # Parts from before a resume are plain tuples and dicts, so the last one gives the type.
    last = parts[-1]
    if isinstance(last, Tensor):
        if len({part.shape[1:] for part in parts}) > 1:
            shapes = list(dict.fromkeys(tuple(part.shape) for part in parts))[:4]
            raise PipeError(
                f"Collect cannot join tensors whose shapes differ beyond the first dimension: {shapes}. "
                "Pad them in the step, or hand Collect lists, as from tensor.tolist()."
            )
        return torch.cat([torch.atleast_1d(part.to(last.device)) for part in parts])  # type: ignore[no-untyped-call]
    if (items := named_items(last)) is not None:
        rows = [named_items(part) or {} for part in parts]
        if odd := [list(row) for row in rows if set(row) != set(items)]:
            raise PipeError(
                f"Collect cannot join outputs whose keys differ: {odd[0]} and {list(items)}. "
                "Give each key a Select and a Collect of its own."
            )
        return rebuild(last, {key: _join([row[key] for row in rows]) for key in items})
    if isinstance(last, list) and not _is_record(parts):
        return list(itertools.chain(*parts))
    if isinstance(last, (tuple, list)):
        if not _is_record(parts) and (len({len(part) for part in parts}) > 1 or all(isinstance(x, str) for x in last)):
            return list(itertools.chain(*parts))
        return rebuild(last, [_join(list(column)) for column in zip(*parts, strict=True)])
    if isinstance(last, Args):
        return _join([(*part.args, *part.kwargs.values()) for part in parts])
    if _is_array(last):
        import numpy

        return numpy.concatenate([numpy.atleast_1d(part) for part in parts])
    if isinstance(last, (bool, int, float)):
        return torch.tensor(parts, dtype=torch.float64 if isinstance(last, float) else None)
    return None if last is None else parts


def _is_record(parts: list[Any]) -> bool:
    """Whether these sequences hold one field in each position, as a batch does, and not one sample."""
    return len({len(part) for part in parts}) == 1 and any(isinstance(item, Tensor) for item in parts[-1])
