"""Joining what several ranks have gathered in a torchmetrics metric, into the state that one process would have."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...integrations import torchmetrics
from ...support.containers import map_leaves
from ...support.errors import PipeError
from ...support.modules import is_metric

Growth = list[tuple[int, int]]  # the turns in which a state has grown, each with its length afterwards
Share = dict[str, dict[str, Any]]  # of one rank: a PartShare for each metric inside a metric


class PartShare(NamedTuple):
    """What one rank has gathered in one metric. Both go by the names of the states."""

    states: dict[str, Any]
    growth: dict[str, Growth]


def parts_of(metric: nn.Module) -> dict[str, Any]:
    """The metric itself and those inside it, but for any that the user has told how to meet other ranks."""
    found = {name: part for name, part in metric.named_modules() if is_metric(part, ("Metric",))}
    return {name: part for name, part in found.items() if part.sync_on_compute and part.dist_sync_fn is None}


def growing_states(metric: nn.Module) -> list[tuple[str, str]]:
    """Those that keep an entry for each sample or batch, by the names of their metric and their own."""
    parts = parts_of(metric).items()
    return [(name, key) for name, part in parts for key in part.metric_state if torchmetrics.grows(part, key)]


def share_of(metric: nn.Module, saved: dict[str, Any], growth: dict[tuple[str, str], Growth]) -> Share:
    """``saved`` has the metric's states as a checkpoint holds them. A part that has seen nothing is left out."""
    share = {}
    for name, part in parts_of(metric).items():
        if name not in saved:
            continue
        updates, states = torchmetrics.MetricState(**saved[name])
        # A wrapper does not count its updates.
        if updates or not all(_is_as_new(part, key, value) for key, value in states.items()):
            share[name] = PartShare(states, {key: growth.get((name, key), []) for key in states})._asdict()
    return share


@contextmanager
def joined(metric: nn.Module, shares: list[Share]) -> Iterator[None]:
    """Inside, the metric has the states of all the shares."""
    own = [(part, part.metric_state) for part in parts_of(metric).values()]
    try:
        for name, part in parts_of(metric).items():
            if held := [PartShare(**share[name]) for share in shares if name in share]:
                _join_into(part, held)
        yield
    finally:
        # Some states outlast a reset, as the features of real images can. They must not come to count twice.
        for part, states in own:
            for key, value in states.items():
                setattr(part, key, value)


def _join_into(part: Any, shares: list[PartShare]) -> None:
    in_order = all(_grow_together(share.states, share.growth) for share in shares)
    for key, own in part.metric_state.items():
        device = "cpu" if part.compute_on_cpu and isinstance(own, list) else part.device
        values = [moved(share.states[key], device) for share in shares]
        if len(values) == 1:
            setattr(part, key, values[0])
        elif torchmetrics.grows(part, key):
            if in_order:
                values = _by_turn(values, [share.growth[key] for share in shares])
            setattr(part, key, _chained(values))
        else:
            setattr(part, key, _reduced(part, key, values))


def _is_as_new(part: Any, key: str, value: Any) -> bool:
    default = torchmetrics.defaults(part).get(key)
    if isinstance(value, Tensor) and isinstance(default, Tensor):
        return torch.equal(value.cpu(), default.cpu())
    return isinstance(value, list) and not value


def moved(value: Any, device: Any) -> Any:
    """``value`` with all its tensors on the device."""
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, value)


def _grow_together(states: dict[str, Any], growth: dict[str, Growth]) -> bool:
    """Whether the entries of several states still belong together once each is cut up by turns."""
    filled = [key for key, value in states.items() if growth[key] or (isinstance(value, list) and value)]
    return len({tuple(turn for turn, _ in growth[key]) for key in filled}) <= 1


def _by_turn(values: list[Any], growths: list[Growth]) -> list[Any]:
    """What each batch has added, in the order in which one process would have had the batches."""
    pieces = []
    for value, growth in zip(values, growths, strict=True):
        turns = [turn for turn, _ in growth] or [-1]
        cuts = [length for _, length in growth[:-1]]
        for turn, start, end in zip(turns, [0, *cuts], [*cuts, None], strict=True):
            pieces.append((turn, value[start:end]))
    return [piece for _, piece in sorted(pieces, key=lambda pair: pair[0])]


def _chained(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], list):
        return [entry for piece in pieces for entry in piece]
    # An empty tensor need not have the shape or dtype of the others.
    return torch.cat([piece for piece in pieces if len(piece)] or pieces[:1])


def _reduced(part: Any, key: str, values: list[Tensor]) -> Any:
    try:
        stacked = torch.stack(torch.broadcast_tensors(*values))  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise PipeError(
            f"The state {key!r} of {type(part).__name__} has the shapes {[tuple(x.shape) for x in values]} on the "
            "ranks, which cannot be joined. Give it one shape, or make it a list: add_state(name, default=[])."
        ) from error
    reduction = torchmetrics.reduction_of(part, key)
    if reduction is None:
        return stacked
    if torchmetrics.is_summed(part, key):  # Each rank has begun with the default, which must count once.
        return reduction(stacked) - (len(values) - 1) * torchmetrics.defaults(part)[key].to(stacked)
    return reduction(stacked)
