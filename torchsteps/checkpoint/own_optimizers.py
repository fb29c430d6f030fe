"""Finding the optimizers of whose state each rank keeps another part, as a distributed Muon does."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..ranks.group import Ranks
from ..state.digest import digest
from ..support.containers import map_leaves
from ..support.modules import is_redundancy_free, parameters_of
from ..support.tensors import checksum, is_dense, spread
from ..support.transfers import downloaded
from . import parts
from .parameter_names import ParameterNames

_SAMPLE = 256  # numbers of each tensor
_OF_PARAMETERS = ("params", "param_names")  # the keys of a group that are no settings
_Subject = tuple[str, str]  # the name of an optimizer, and that of a parameter or ""


def find(inventory: Inventory, names: ParameterNames, own: Container[int], ranks: Ranks | None) -> list[str]:
    """The names of those whose state differs between ranks with the same weights.

    Args:
        own: The ids of the parameters that are each rank's own, whose state is saved by each anyway.
        ranks: All ranks, which all call this. With None, each optimizer that might differ is taken to.
    """
    run, mesh = running.run, running.run.mesh
    if mesh.world.size == 1:
        return []
    of_stages = {id(optimizer) for stage in run.stages for optimizer in stage.optimizers}  # All ranks have those.
    doubtful = {name: x for name, x in inventory.optimizers.items() if id(x) in of_stages and _may_differ(x)}
    if ranks is None:
        return list(doubtful) if mesh.alike.size > 1 else []
    if not (doubtful or mesh.has_parts or run.holders.has_own):  # Otherwise another rank may have one.
        return []
    states: dict[_Subject, Any] = {}
    for name, optimizer in doubtful.items():
        states |= {(name, key): state for key, state in _by_parameter(optimizer, names, own).items()}
    return _differing(mesh.parts, ranks.gather(_marks(states)))


def _differing(part_of_each: list[int], of_all: list[dict[_Subject, list[Any]]]) -> list[str]:
    first: dict[tuple[int, _Subject], Any] = {}
    found = set()
    for part, marks in zip(part_of_each, of_all, strict=True):
        for subject, mark in marks.items():
            if first.setdefault((part, subject), mark) != mark:
                found.add(subject[0])
    return sorted(found)


def _may_differ(optimizer: Any) -> bool:
    """torch's own make the same state of the same gradients. The parts of a ZeRO optimizer are saved as such."""
    is_of_torch = any(type(optimizer) is kind for kind in vars(torch.optim).values())
    return not (is_of_torch or is_redundancy_free(optimizer))


def _by_parameter(optimizer: Any, names: ParameterNames, own: Container[int]) -> dict[str, Any]:
    """Its state for each parameter that ranks have in common. What belongs to none is under ""."""
    state = optimizer.state_dict()
    if not parts.has_state_by_parameter(state):
        return {"": state}
    settings = [{key: x for key, x in group.items() if key not in _OF_PARAMETERS} for group in state["param_groups"]]
    by_number = parts.names_by_number(state, names.of(optimizer))
    found = {"": [settings, [entry for key, entry in state["state"].items() if key not in by_number]]}
    for (number, name), parameter in zip(by_number.items(), parameters_of([optimizer]), strict=False):
        if id(parameter) not in own:
            found[name] = state["state"].get(number, {})
    return found


def _marks(states: dict[_Subject, Any]) -> dict[_Subject, list[Any]]:
    """Of a tensor only a sample counts, and of a DTensor nothing, as its shards always differ."""
    tensors: dict[tuple[_Subject, int], Tensor] = {}
    for subject, state in states.items():
        leaves: list[Any] = []
        map_leaves(leaves.append, state)
        plain = [leaf for leaf in leaves if type(leaf) is Tensor and is_dense(leaf)]
        tensors |= {(subject, number): tensor for number, tensor in enumerate(plain)}
    samples = downloaded({key: spread(tensor, _SAMPLE) for key, tensor in tensors.items()})
    marks: dict[_Subject, list[Any]] = {subject: [digest(state, torch.is_tensor)] for subject, state in states.items()}
    for (subject, number), sample in samples.items():
        marks[subject].append((tuple(tensors[subject, number].shape), checksum(sample)))
    return marks
