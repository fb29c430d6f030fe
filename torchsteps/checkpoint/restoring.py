"""Putting a checkpoint's state back into a pipeline."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from ..base import keys
from ..base.errors import CheckpointError, warn
from ..base.keys import File, Manifest, Setting, State
from ..base.modules import is_optimizer, parameters_of, plain_namer
from ..core.context.context import running
from ..core.piece import attached_state
from ..core.piece.inventory import Inventory
from ..core.piece.piece import Piece
from ..core.piece.slot import declared, slot_of
from ..storage import store
from . import experiment, weights
from .snapshot import parameter_names

Changes = Collection[tuple[str, str]]  # the things and traits in which the user has chosen to differ


def restore(inventory: Inventory, saved: store.Saved, changes: Changes, force: bool) -> set[str]:
    """Returns the names of the modules and objects that the checkpoint holds."""
    run, tensors = running.run, inventory.tensors()
    shards = weights.Shards(saved, tensors.values(), run.ranks.control)
    state = saved.read(shard=shards)
    shards.fill()
    same_ranks = saved.manifest[Manifest.RANKS] == run.ranks.size
    if same_ranks and run.ranks.rank:
        for part, own in saved.read(File.RANK.format(run.ranks.rank)).items():
            state[part].update(own)
    changed = {name for name, _ in changes}

    for name, module in inventory.modules.items():
        if name in saved.manifest[Manifest.MODULES]:
            weights.put(module, weights.read(saved, name, state[State.MODULES]), resize=name not in changed)
    _set_switches(inventory, state[State.SWITCHES])
    tensors = inventory.tensors()  # Lazy modules have theirs only now.
    # Optimizers first: a scheduler that is rebuilt for a longer run reads them.
    for name, item in sorted(inventory.objects.items(), key=lambda pair: not is_optimizer(pair[1])):
        keep = {key for thing, key in changes if thing == name}
        if name in state[State.OBJECTS] and not keep & {Setting.CLASS, ""}:
            if is_optimizer(item):
                _load_optimizer(item, name, state, tensors, changes)
            else:
                _load_object(item, state[State.OBJECTS][name], keep, rates_changed=bool(_rates(changes)))
    for name, piece in inventory.pieces.items():
        if name in state[State.PIECES]:
            errors = _load_piece(name, piece, state[State.PIECES][name], saved.manifest[Manifest.RANKS], changes)
            if errors and not force:
                raise CheckpointError(
                    f"The saved state of {name} does not fit it: {' '.join(errors)} "
                    'Use another folder, or go on without that state with Checkpoint(..., resume="force").'
                )
        elif run.ranks.rank == 0 and name not in changed:
            warn(f"{saved.path} holds no state for {name}, which starts anew.")
    held = {*saved.manifest[Manifest.MODULES], *state[State.OBJECTS], *state[State.METRICS]}
    for name in sorted(inventory.distant - inventory.incidental - held) if run.ranks.rank == 0 else ():
        warn(f"{saved.path} holds no state for {name}. It starts anew, but for parameters that an Optimize has saved.")
    unknown = sorted(held - changed - {*inventory.modules, *inventory.objects, *state[State.METRICS]})
    if unknown and run.ranks.rank == 0:
        warn(
            f"{saved.path} holds state for {', '.join(unknown)}, which this pipe lacks. If the run has made that as it "
            "went, make it before run(), or the resume is not exact."
        )
    for name, module in inventory.metrics.items():
        if same_ranks:
            attached_state.load_metric_states(module, state[State.METRICS].get(name, {}))
    run.state.load_state_dict(saved.run_state(state[State.RUN]))
    run.state.resumed_from = str(saved.path)
    return held


def _rates(changes: Changes) -> list[str]:
    return [key for _, key in changes if key.split()[:1] == ["lr"]]


def _set_switches(inventory: Inventory, switches: dict[str, bool]) -> None:
    for name, module in inventory.modules.items() if switches else ():
        rename = plain_namer(module)
        for key, part in module.named_modules():
            part.training = switches.get(f"{name}:{rename(f'{key}.')}", part.training)
        for key, parameter in module.named_parameters():
            parameter.requires_grad_(switches.get(f"{name}:{rename(key)}", parameter.requires_grad))


def _load_optimizer(
    optimizer: Any, name: str, checkpoint: dict[str, Any], tensors: dict[str, Tensor], changes: Changes
) -> None:
    """Match the saved state to the parameters by name, and keep the settings that the user has changed."""
    state, saved_names = checkpoint[State.OBJECTS][name], checkpoint[State.PARAMETERS][name]
    keep, reshaped = {key for thing, key in changes if thing == name}, {f"{thing}:{key}" for thing, key in changes}
    names = {id(tensor): name for name, tensor in tensors.items()}
    held = {name for group in parameter_names(optimizer, names) for name in group}
    for group in saved_names[len(optimizer.param_groups) :]:  # The run added these as it went.
        if all(name in tensors and name not in held for name in group) and not keep:
            optimizer.add_param_group({"params": [tensors[name] for name in group]})
    if state.keys() != {"state", "param_groups"}:
        optimizer.load_state_dict(state)
        return
    ids = [number for group in state["param_groups"] for number in group["params"]]
    saved_ids = dict(zip((name for group in saved_names for name in group), ids, strict=True))
    new = optimizer.state_dict()
    new["state"] = {key: value for key, value in state["state"].items() if not isinstance(key, int)}
    now = zip(
        parameters_of([optimizer]), (name for group in parameter_names(optimizer, names) for name in group), strict=True
    )
    unnamed = [name for group in parameter_names(optimizer, {}) for name in group]  # as saved, if no module had it
    for number, (parameter, name) in enumerate(now):
        entry = state["state"].get(saved_ids.get(name, saved_ids.get(unnamed[number])))
        if entry is not None and name not in reshaped:
            new["state"][number] = {key: weights.like(value, parameter) for key, value in entry.items()}
    for number, (group, old) in enumerate(zip(new["param_groups"], state["param_groups"], strict=False)):
        ours = {key for key in group if experiment.setting_name(key, number) in keep}
        ours |= {"params", "param_names", *experiment.KERNEL_FLAGS}
        if "lr" in ours:
            ours.add("initial_lr")
            if old.get("initial_lr") and "initial_lr" in group:  # The schedule goes on, from the new rate.
                group["lr"] = old["lr"] * group["initial_lr"] / old["initial_lr"]
        group.update({key: value for key, value in old.items() if key not in ours})
    optimizer.load_state_dict(new)


def _load_object(item: Any, state: Any, keep: set[str], rates_changed: bool) -> None:
    if isinstance(state, dict) and (keep or rates_changed):
        current = item.state_dict()
        keep = keep | ({"base_lrs", keys.SCHEDULE_ORIGINAL} if rates_changed else set())
        state = {**state, **{key: current[key] for key in keep if key in current}}
        if rates_changed and keys.SCHEDULE_ORIGINAL in state:
            state[keys.SCHEDULE_TOTAL] = None  # A planned scheduler is then built anew, and moved on to its step.
    item.load_state_dict(state)


def _load_piece(name: str, piece: Piece, state: dict[str, Any], ranks: int, changes: Changes) -> list[str]:
    run = running.run
    if slot_of(piece).accumulates and ranks != run.ranks.size:
        return []  # It holds what one rank of the old number had seen.
    with run.at(run.place_of(piece)):
        if (changes or ranks != run.ranks.size) and (adapt := declared(piece, "set_changed_state")):
            adapt(state.pop(keys.EXTRA_STATE), {key for thing, key in changes if thing == name}, ranks)
        return attached_state.load_own_state(piece, state, run.loop.device)
