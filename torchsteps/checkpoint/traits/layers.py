"""The classes and settings of layers, criteria and metrics. Weights do not tell a Tanh from a ReLU."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ...engine.context.context import running
from ...engine.context.place import Place
from ...engine.pieces.inventory import Inventory, free_name
from ...engine.pieces.piece import Accumulator, Piece
from ...engine.pipes.metric import Metric
from ...ops.ema import EMA
from ...results.values import join
from ...state.find_modules import members
from ...steps import Step
from ...support import secrets, torch_private
from ...support.argument_checks import signature_of
from ...support.modules import is_metric
from ...support.tensors import is_dense
from ..module_files import module_state
from ..module_structure import plain_layers
from ..stage_names import stages_in
from .experiment import CLASS, Changes, simple_values

# By subject and then by layer: its class and settings. A layer that the run has made, replaced or removed has None.
Layers = dict[str, dict[str, dict[str, Any] | None]]
_NO_EFFECT = frozenset({"self", "inplace", "device", "validate_args"})  # These arguments leave the numbers as they are.
_MOST_SHOWN = 8  # numbers of a tensor


class Subject(NamedTuple):
    """Something whose layers are compared, if the checkpoint has it too."""

    name: str
    thing: Any
    gives: str | None = None  # the name, or the prefix of the names, whose values it computes
    piece: Piece | None = None  # the accumulator that holds its partial result


def subjects(inventory: Inventory) -> dict[str, Subject]:
    found = [Subject(name, module) for name, module in inventory.modules.items() if name not in inventory.incidental]
    for stage in stages_in(inventory):
        for path, member in members(stage.piece.module):
            if isinstance(member, nn.Module) and inventory.name_of(member) is None:
                found.append(Subject(join(stage.loop.stage, "module", path), member))
    places = running.run.places
    accumulators = Counter(place.scope.path for place in places if isinstance(place.piece, Accumulator))
    for place in places:
        if isinstance(place.piece, Step):
            found += _of_a_step(place, inventory)
        elif isinstance(place.piece, Accumulator):
            found += _of_an_accumulator(place, inventory, is_alone=accumulators[place.scope.path] == 1)
        elif isinstance(place.piece, EMA):
            found.append(Subject(str(inventory.name_of(place.piece)), place.piece))
    named: dict[str, Subject] = {}
    for subject in found:
        named[free_name(subject.name, named)] = subject
    return named


def _of_a_step(place: Place, inventory: Inventory) -> Iterator[Subject]:
    """Its criterion, and its modules with no state. Their names do not depend on the class of the step."""
    step, path = place.piece, place.scope.path
    prefix = place.scope.loop.prefix if place.scope.loop else None
    criterion = getattr(step, "criterion", None)
    for key, function in _functions(criterion):
        yield Subject(join(*path, "criterion", key), function, prefix)
    for key, child in step.named_children():
        if child is not criterion and inventory.name_of(child) is None and not isinstance(child, Piece):
            yield Subject(join(*path, "step", key), child)


def _functions(criterion: Any) -> list[tuple[str, Any]]:
    parts = {"": criterion}
    if isinstance(criterion, dict):
        parts = criterion
    elif isinstance(criterion, (list, tuple)):
        parts = {str(index): part for index, part in enumerate(criterion)}
    return [(str(key), part) for key, part in parts.items() if callable(part)]


def _of_an_accumulator(place: Place, inventory: Inventory, is_alone: bool) -> Iterator[Subject]:
    """One that has a branch to itself goes by the name of its result, so that another class under that name shows."""
    piece, result = place.piece, join(*place.scope.path)
    has_a_branch = is_alone and place.scope.loop is not None and result != place.scope.loop.prefix
    name = result if has_a_branch else inventory.name_of(piece)
    if name is None:
        return
    if not isinstance(piece, Metric):
        yield Subject(name, piece, result, piece)
        return
    for key, part in piece.metric.named_modules():  # A collection may gain and lose members.
        if is_metric(part):
            yield Subject(join(name, key), part, result, piece)


def describe(inventory: Inventory) -> Layers:
    return {name: _layers_of(subject.thing) for name, subject in subjects(inventory).items()}


def _layers_of(thing: Any) -> dict[str, dict[str, Any] | None]:
    if isinstance(thing, EMA):
        return {"": {CLASS: "EMA", "decay": thing.decay, "every": thing.every, "buffers": thing.average_buffers}}
    if isinstance(thing, Accumulator):
        return {"": {CLASS: type(thing).__name__}}
    if is_metric(thing):
        return {"": secrets.masked_values(_layer_traits(thing))}
    if isinstance(thing, nn.Module):
        return {prefix[:-1]: _layer_traits(layer) for prefix, layer in plain_layers(thing, remove_duplicate=False)}
    return {"": secrets.masked_values(_function_traits(thing))}


def _function_traits(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        return simple_values(function.keywords) | _function_traits(function.func)
    return {CLASS: str(getattr(function, "__name__", type(function).__name__))}


def _layer_traits(layer: nn.Module) -> dict[str, Any]:
    attributes, buffers = vars(layer), torch_private.buffers(layer)
    values = {}
    kind: type = type(layer)
    for name in _setting_names(kind, is_metric(layer)):
        if name in attributes:
            value = attributes[name]
            values[name] = value.__name__ if inspect.isroutine(value) else value
        elif name in buffers:
            values[name] = _in_brief(buffers[name])
    if isinstance(layer, LazyModuleMixin):  # It has 0 for the sizes that it does not know yet.
        values = {name: value for name, value in values.items() if type(value) is not int or value}
    return simple_values(values) | {CLASS: _class_name(layer)}


@functools.lru_cache(maxsize=1024)
def _setting_names(kind: type, with_own: bool) -> tuple[str, ...]:
    """The arguments of torch's layers. What a user's module holds besides is a plain attribute, and an edit wins."""
    names: list[str] = []
    for base in kind.__mro__:
        if "__init__" in vars(base) and (with_own or base.__module__.startswith("torch.nn.")):
            names += signature_of(vars(base)["__init__"]).parameters
    return tuple(name for name in dict.fromkeys(names) if name not in _NO_EFFECT)


def _in_brief(tensor: Tensor | None) -> Any:
    """Such as the weights of a loss's classes. Another machine may compute them with other rounding."""
    if tensor is None or not is_dense(tensor) or tensor.is_complex():
        return tensor
    values = tensor.detach().flatten().cpu().double()
    if len(values) <= _MOST_SHOWN:
        return f"[{', '.join(f'{value:.4g}' for value in values.tolist())}]"
    weights = torch.linspace(1, 2, len(values), dtype=values.dtype, device="cpu")
    return f"{len(values)} numbers with the weighted sum {float(values @ weights):.5g}"


def _class_name(layer: nn.Module) -> str:
    """As it is before sharding or scripting, and after a lazy layer's first batch."""
    if isinstance(layer, torch.jit.ScriptModule):
        return str(layer.original_name)
    if isinstance(layer, LazyModuleMixin) and layer.cls_to_become is not None:
        return layer.cls_to_become.__name__
    return next(base.__name__ for base in type(layer).__mro__ if not base.__module__.startswith("torch.distributed."))


def left_alone(first: Layers, now: Layers) -> Layers:
    """``first`` without what the run has changed. That is state, and says nothing about the script."""
    found: Layers = {}
    for name, layers in first.items():
        present = now.get(name, {})
        found[name] = {path: _in_common(layers.get(path), present.get(path)) for path in layers | present}
    return found


def _in_common(first: dict[str, Any] | None, now: dict[str, Any] | None) -> dict[str, Any] | None:
    if first == now:
        return first
    if first is None or now is None or first[CLASS] != now[CLASS]:
        return None
    return {key: value for key, value in first.items() if key in now and now[key] == value}


def differences(saved: Layers, now: Layers) -> Changes:
    """By the name of the subject. The trait is ``CLASS`` if the layers themselves differ."""
    found: Changes = {}
    for name in filter(saved.__contains__, now):
        for path in saved[name] | now[name]:
            old = saved[name].get(path, {CLASS: "absent"})
            new = now[name].get(path) or {CLASS: "absent"}
            where = f"{name}: layer {path}" if path else name
            if old is None:
                continue
            if not _is_same_class(old[CLASS], new[CLASS]):
                found.setdefault((name, CLASS), f"{where} was {old[CLASS]}, and is now {new[CLASS]}")
                continue
            for key, was in old.items():  # Another release of torch may have other settings.
                if key != CLASS and new.get(key, was) != was:
                    found[name, f"{path}.{key}".lstrip(".")] = f"{where}: {key} was {was}, and is now {new[key]}"
    return found


def tensors_among(inventory: Inventory, changes: Changes) -> set[int]:
    """The ids of the changed settings that are buffers. A load must leave them alone."""
    if not changes:
        return set()
    things = {name: subject.thing for name, subject in subjects(inventory).items()}
    found = [module_state(things[name]).get(key) for name, key in changes if isinstance(things[name], nn.Module)]
    return {id(value) for value in found if isinstance(value, Tensor)}


def _is_same_class(old: str, new: str) -> bool:
    """A script for several ranks converts its BatchNorm layers."""
    names = {old, new}
    return old == new or ("SyncBatchNorm" in names and all("BatchNorm" in name for name in names))
