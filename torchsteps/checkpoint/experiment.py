"""What makes a run this experiment and not another, and how two of them differ."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from ..engine.pieces.inventory import Inventory
from ..engine.pieces.slot import declared, label_of
from ..support import keys, secrets
from ..support.errors import PipeError, as_builtin, is_config
from ..support.keys import Manifest, Setting
from ..support.modules import is_optimizer, plain_namer
from ..support.tensors import to_python

Traits = dict[str, dict[str, Any]]

# These choose an implementation, which may follow the device.
KERNEL_FLAGS = ("fused", "foreach", "capturable")
_FOLLOW_RANKS = (Setting.BATCH_SIZE, Setting.ACCUMULATE, Setting.LENGTH_IN_BATCHES, Setting.BATCHES)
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
        traits[name] = {rename(key): Setting.LAZY if is_lazy(p) else trait_of(p) for key, p in parameters}
    for name, piece in inventory.comparable.items():
        own = declared(piece, "resume_settings")()
        try:
            traits[name] = json.loads(
                json.dumps(as_builtin({**own}), default=lambda value: value.tolist()), parse_constant=str
            )
        except (TypeError, AttributeError):
            raise PipeError(
                f"{label_of(piece)}.resume_settings must return a dict of numbers, strings, booleans, None and lists "
                f"of those, not {own!r}."
            ) from None
        traits[name] = secrets.masked_values(traits[name])
    return json.loads(json.dumps({**traits, **settings(inventory)}))  # type: ignore[no-any-return]


def settings(inventory: Inventory) -> Traits:
    """The traits that a run may change as it goes."""
    traits: Traits = {}
    for name, item in inventory.objects.items():
        if is_optimizer(item):
            traits[name] = {Setting.CLASS: type(item).__name__, **dict(_optimizer_settings(item))}
        elif isinstance(item, LRScheduler):
            public = {key: value for key, value in vars(item).items() if not key.startswith(("_", "last_"))}
            traits[name] = {Setting.CLASS: type(item).__name__, **dict(_simple(public))}
    return traits


def _optimizer_settings(optimizer: Any) -> Iterator[tuple[str, Any]]:
    for number, group in enumerate(optimizer.param_groups):
        # Under a scheduler, the rate that the user chose is the initial one.
        chosen = {**group, "lr": group.get("initial_lr", group.get("lr")), Setting.TENSORS: len(group["params"])}
        for key, value in _simple(chosen):
            if key not in (*KERNEL_FLAGS, "initial_lr"):
                yield setting_name(key, number), value


def _simple(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        value = as_builtin(value) if is_config(value) else value
        several = isinstance(value, (tuple, list))
        items = [to_python(item) for item in (value if several else [value])] if key != "params" else [Tensor]
        if key != "param_names" and all(item is None or isinstance(item, (bool, int, float, str)) for item in items):
            items = [item if not isinstance(item, float) or abs(item) < float("inf") else str(item) for item in items]
            yield key, items if several else items[0]


def differences(
    manifest: dict[str, Any], now: Traits, ranks: int, distant: Collection[str], saved_weights: Traits
) -> dict[tuple[str, str], str]:
    """For each thing and trait that differs from a saved run's, a line that says how.

    A checkpoint may lack what is ``distant``, as the search for state did not always reach that far. A script may build
    a module or an optimizer as the saved run began with it, or as the run had made it by the time of the save.

    Args:
        saved_weights: The traits of the saved tensors, for each module that these fit.
    """
    began, found = manifest[Manifest.EXPERIMENT], {}
    for name in dict.fromkeys([*began, *(name for name in now if name not in distant)]):
        if name not in now and name.startswith(f"{keys.OUTSIDE}/"):
            continue
        if name not in began and (name in manifest[Manifest.MODULES] or name in manifest[Manifest.SETTINGS]):
            continue
        if name not in now or name not in began:
            found[name, ""] = f"{name} is {'only in the checkpoint' if name in began else 'not in the checkpoint'}"
            continue
        # A script may also bring its optimizer as the saved run left it, as a notebook does.
        old, latest, new = began[name], manifest[Manifest.SETTINGS].get(name, {}), now[name]
        if name in saved_weights:
            latest = dict.fromkeys(old, "absent") | saved_weights[name]
        for key in [Setting.CLASS] if old.get(Setting.CLASS) != new.get(Setting.CLASS) else dict.fromkeys([*old, *new]):
            was, value = old.get(key, "absent"), new.get(key, "absent")
            # Another release of torch may give an optimizer other options.
            excused = Setting.LAZY in (was, value) or (
                Setting.CLASS in old and "absent" in (was, value) and Setting.TENSORS not in key
            )
            excused |= ranks != manifest[Manifest.RANKS] and key in _FOLLOW_RANKS
            excused |= secrets.masked_values({key: was}) == {key: value}  # An older manifest has it unmasked.
            if value not in (was, latest.get(key, was)) and not excused:
                found[name, key] = f"{name}: {key} was {was}, and is now {value}"
    return found


def in_words(differences: Iterable[str]) -> str:
    lines = list(dict.fromkeys(filter(None, differences)))
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "".join(f"\n  - {line}" for line in lines[:_SHOWN] + more)
