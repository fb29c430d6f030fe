"""The shapes and settings that make a run this experiment, and how those of two runs differ."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from ...engine.pieces.inventory import Inventory
from ...engine.pieces.piece import Piece
from ...engine.pieces.slot import label_of
from ...integrations.omegaconf import is_config
from ...state.nodes import OUTSIDE
from ...storage.manifest import Manifest
from ...support import secrets
from ...support.argument_checks import as_builtin
from ...support.errors import PipeError
from ...support.modules import is_optimizer, is_redundancy_free, plain_namer
from ...support.scalars import to_python

Traits = dict[str, dict[str, Any]]  # by the name of a thing, and then of its trait
Changes = dict[tuple[str, str], str]  # for a thing and a trait, how it differs; the trait "" is the thing as a whole

CLASS = "class"
TENSORS = "tensors"  # how many an optimizer's group has
BATCH_SIZE = "batch size"
LENGTHS = ("data length in batches", "data length in samples")
KERNEL_FLAGS = ("fused", "foreach", "capturable")  # These choose an implementation, which may follow the device.

_FOLLOW_RANKS = (BATCH_SIZE, "accumulate", "data length in batches", "batches")
_LAZY = "lazy"
_ABSENT = "absent"
_SHOWN = 8


def setting_name(key: str, group: int) -> str:
    return f"{key} of group {group}" if group else key


def trait_of(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype}"


def describe(inventory: Inventory) -> Traits:
    """For each module, optimizer, scheduler and loop, its traits as JSON values."""
    traits: Traits = {}
    for name, module in inventory.modules.items():
        rename = plain_namer(module)
        parameters = module.named_parameters(remove_duplicate=False)
        traits[name] = {rename(key): _LAZY if is_lazy(p) else trait_of(p) for key, p in parameters}
    for name, piece in inventory.comparable.items():
        traits[name] = _piece_settings(piece)
    return json.loads(json.dumps(traits | settings(inventory)))  # type: ignore[no-any-return]


def _piece_settings(piece: Piece) -> Any:
    own = type(piece).resume_settings(piece)
    try:
        text = json.dumps(as_builtin({**own}), default=lambda value: value.tolist())
    except (TypeError, AttributeError):
        raise PipeError(
            f"{label_of(piece)}.resume_settings must return a dict of numbers, strings, booleans, None and lists "
            f"of those, not {own!r}."
        ) from None
    return secrets.masked_values(json.loads(text, parse_constant=str))


def settings(inventory: Inventory) -> Traits:
    """The traits that a run may change as it goes."""
    traits: Traits = {}
    for name, item in inventory.objects.items():
        if is_optimizer(item):
            kind = type(item.optim if is_redundancy_free(item) else item)  # Either can load the other's state.
            traits[name] = {CLASS: kind.__name__, **dict(_optimizer_settings(item))}
        elif isinstance(item, LRScheduler):
            public = {key: value for key, value in vars(item).items() if not key.startswith(("_", "last_"))}
            traits[name] = {CLASS: type(item).__name__, **simple_values(public)}
            optimizer = inventory.name_of(public.get("optimizer"))
            if optimizer is not None and optimizer not in inventory.incidental:
                traits[name]["optimizer"] = optimizer
    return traits


def _optimizer_settings(optimizer: Any) -> Iterator[tuple[str, Any]]:
    for number, group in enumerate(optimizer.param_groups):
        left_out = (*KERNEL_FLAGS, "params", "param_names", "initial_lr")
        chosen = {key: value for key, value in group.items() if key not in left_out}
        chosen["lr"] = group.get("initial_lr", group.get("lr"))  # Under a scheduler, the user chose the initial one.
        chosen[TENSORS] = len(group["params"])
        for key, value in simple_values(chosen).items():
            yield setting_name(key, number), value


def simple_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are numbers, strings, None or flat lists of them, as JSON values."""
    found = {}
    for key, value in values.items():
        if value is None or type(value) in (bool, int, str):
            found[key] = value
            continue
        value = as_builtin(value) if is_config(value) else value
        is_list = isinstance(value, (tuple, list))
        items = list(map(_as_json, value)) if is_list else [_as_json(value)]
        if all(isinstance(item, int | float | str | None) for item in items):
            found[key] = items if is_list else items[0]
    return found


def _as_json(value: Any) -> Any:
    value = to_python(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def differences(
    manifest: Manifest, now: Traits, ranks: int, optional: Collection[str], saved_weights: Traits
) -> Changes:
    """How the script differs from a saved run.

    A script may build a module or an optimizer as the saved run began with it. Or it may bring it as the run had made
    it by the time of the save, as a notebook does.

    Args:
        ranks: Among how many the batches are now shared out.
        optional: The things that the checkpoint need not hold.
        saved_weights: The traits of the saved tensors, for each module that these fit.
    """
    began, at_the_save = manifest.experiment, manifest.settings
    excused = _FOLLOW_RANKS if ranks != manifest.mesh_or_copies().data_ranks else ()
    may_be_new = {*optional, *manifest.modules, *at_the_save}
    found: Changes = {}
    for name in began | now:
        if name not in now:
            if not name.startswith(OUTSIDE):
                found[name, ""] = f"{name} is only in the checkpoint"
        elif name not in began:
            if name not in may_be_new:
                found[name, ""] = f"{name} is not in the checkpoint"
        else:
            latest = at_the_save.get(name, {})
            if name in saved_weights:
                latest = dict.fromkeys(began[name], _ABSENT) | saved_weights[name]
            for key, was, value in _other_traits(began[name], latest, now[name]):
                if key not in excused:
                    found[name, key] = f"{name}: {key} was {was}, and is now {value}"
    return found


def _other_traits(old: dict[str, Any], latest: dict[str, Any], new: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for key in _comparable(old, new):
        was, value = old.get(key, _ABSENT), new.get(key, _ABSENT)
        if value not in (was, latest.get(key, was)) and _LAZY not in (was, value):
            yield key, was, value


def _comparable(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    if old.get(CLASS) != new.get(CLASS):
        return [CLASS]
    if CLASS not in old:
        return list(old | new)
    # Another release of torch may give an optimizer other options. But a group that comes or goes counts.
    return [key for key in old | new if (key in old and key in new) or (TENSORS in key and TENSORS in old)]


def in_words(differences: Iterable[str]) -> str:
    lines = list(dict.fromkeys(filter(None, differences)))
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"and {len(lines) - _SHOWN} more"]
    return "".join(f"\n  - {line}" for line in lines)
