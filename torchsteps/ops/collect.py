"""Joining the outputs of a pass."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.context.context import running
from ..engine.pieces.piece import Accumulator
from ..engine.pieces.slot import role
from ..engine.protocols import EXTRA_STATE, MergesRanks
from ..integrations.numpy import is_array
from ..integrations.tensordict import is_tensordict
from ..results.values import NOTHING, by_key
from ..support.argument_checks import available, check_device
from ..support.containers import map_leaves, named_items, rebuild
from ..support.errors import PipeError, warn
from . import joining


class _Batch(NamedTuple):
    """What ``Collect`` keeps of one batch. It is saved as a plain tuple."""

    turn: int
    value: Any
    samples: int | None = None  # only if a list in the value may have an item for each


@role(must_report=True, collects=True, takes_16_bits=True)
class Collect(Accumulator, MergesRanks):
    """Joins the tensors of a pass along their first dimension, in the data's order, over all ranks.

    Tuples and dicts are joined item by item. Scalars are stacked, and lists with an item for each sample are
    chained.

    Args:
        device: Where to keep the tensors, such as ``"cpu"`` to save GPU memory. The default is where they are.

    >>> logits, labels = (valid | ts.Select(1, 2) | ts.Collect())()
    >>> logits.shape, labels.shape
    (torch.Size([32, 3]), torch.Size([32]))
    """

    def __init__(self, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.device = None if device is None else check_device("device", device)
        self._parts: list[_Batch] = []

    def setup(self) -> None:
        if self.device is not None:
            available(self.device)

    def forward(self, /, *args: Any, **kwargs: Any) -> None:
        """Keep a copy of one batch's output."""
        if args and kwargs:
            value: Any = by_key(args, kwargs)
        else:
            value = kwargs or (args[0] if len(args) == 1 else args)
        if value is None:
            raise PipeError("Collect got None: the step returned nothing. End its forward with a return.")
        loop = running.run.loop
        may_hold_samples = any(joining.may_hold_samples(item, loop.samples) for item in (*args, *kwargs.values()))
        # A copy, as a view would keep its whole base alive and could change with it.
        value = self._moved(_without_tensordicts(value), self.device, copy=True)
        if running.run.root and loop.batches_begun == 1 and joining.has_samples_second(value, loop.samples):
            warn(
                f"Collect joins along the first dimension, but in stage {loop.stage!r} it gets a tensor whose second "
                f"has the batch's {loop.samples} samples. If time comes first in it, give it .transpose(0, 1)."
            )
        self._parts.append(_Batch(loop.batches_done, value, loop.samples if may_hold_samples else None))

    def _moved(self, value: Any, device: torch.device | None, copy: bool = False) -> Any:
        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.detach().to(device, copy=copy)
            return leaf.copy() if copy and is_array(leaf) else leaf

        return map_leaves(move, value)

    def finish(self) -> Any:
        """Return the joined outputs, and start again."""
        context = self.context
        shares = context.gather(list(self._parts))
        self._parts.clear()
        parts = sorted(itertools.chain(*shares), key=lambda part: part.turn)
        if not parts:
            return NOTHING
        joined = joining.join([part.value for part in parts], [part.samples for part in parts])
        if len(shares) > 1:
            joined = self._moved(joined, self.device or context.device)
        return joined

    def get_extra_state(self) -> Any:
        return [(part.turn, _plain(part.value), part.samples) for part in self._parts]

    def set_extra_state(self, state: Any) -> None:
        device = self.device or self.context.device
        self._parts = [
            part._replace(value=self._moved(part.value, device)) for part in itertools.starmap(_Batch, state)
        ]

    def take_over(self, saved: list[dict[str, Any]]) -> None:
        """:meta private:"""
        self.set_extra_state([part for state in saved for part in state[EXTRA_STATE]])


def _without_tensordicts(value: Any) -> Any:
    """They become dicts. One has a fixed length, and a ``state_dict`` for which a checkpoint would save it apart."""
    if isinstance(value, (tuple, list)):
        items = [_without_tensordicts(item) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else rebuild(value, items)
    if isinstance(value, Tensor) or (named := named_items(value)) is None:
        return value
    if is_tensordict(value):
        return _plain(value)
    changed = {key: _without_tensordicts(item) for key, item in named.items()}
    return value if all(changed[key] is item for key, item in named.items()) else rebuild(value, changed)


def _plain(value: Any) -> Any:
    """Dataclasses as dicts, which can be saved."""
    if (items := named_items(value)) is not None:
        return {key: _plain(item) for key, item in items.items()}
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value
