"""Putting a checkpoint's state back into a pipeline, once it is known to fit."""

import re
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...changes.keeper import Keeper
from ...engine.context.context import running
from ...engine.pieces import attached_state
from ...engine.pieces.inventory import Inventory
from ...engine.pieces.piece import Piece
from ...engine.pieces.slot import declared, slot_of
from ...storage import store
from ...storage.saved_devices import Devices
from ...support import keys, torch_private
from ...support.errors import warn
from ...support.keys import File, Manifest, Setting, State
from ...support.modules import is_optimizer, parameters_of, plain_namer
from ...support.tensors import laid_out_like, local
from .. import experiment, forms, saved_weights, schedules
from ..staging import parameter_names
from .other_ranks import hand_over

_TRAINERS_LOSS = re.compile(rf"(^|/)({keys.Piece.TRAIN_STEP}|{keys.Piece.SEARCH_STEP})/criterion:")
Changes = Collection[tuple[str, str]]  # the things and traits in which the user has chosen to differ


class _Known(NamedTuple):
    """What a checkpoint tells of its tensors, besides their values."""

    devices: bool
    strides: bool


class Resume:
    """A checkpoint, read and held against the live objects. Nothing changes before :meth:`apply`."""

    def __init__(self, inventory: Inventory, saved: store.Saved, keeper: Keeper) -> None:
        run, self._inventory, self._saved, self._keeper = running.run, inventory, saved, keeper
        shards, home = (
            saved_weights.Shards(saved, inventory.tensors().values(), run.ranks.control),
            run.between_stages.device,
        )
        self.state = state = saved.read(shard=shards, home=home)
        shards.fill()
        self._devices = Devices(keys.DEVICES.unpack(state[State.DEVICES])[0] if State.DEVICES in state else None, home)
        # Checkpoints came to hold strides when they came to hold the seed.
        self._known = _Known(State.DEVICES in state and self._devices.are_alike, Manifest.SEED in saved.manifest)
        self._same_ranks = saved.manifest[Manifest.RANKS] == run.ranks.size
        if self._same_ranks and run.ranks.rank:
            own = saved.read(File.RANK.format(run.ranks.rank), home=home)
            state |= {part: own.pop(part, None) for part in (State.ATTRIBUTES, State.GRADIENTS)}
            for part in own.keys() - {State.DEVICES}:
                state[part].update(own[part])
        self.forms: forms.Forms = state.get(State.FORMS, {})
        self._weights, self._misfits = dict[str, Any](), dict[str, list[str]]()
        self.other_base: list[str] = []
        for name, module in inventory.modules.items():
            if name in saved.manifest[Manifest.MODULES]:
                (base, others), own = saved_weights.of_the_base(saved, name, module), self.forms.get(name, {})
                self._weights[name] = base | saved_weights.read(saved, name, state[State.MODULES])
                self.other_base += others
                self._misfits[name] = saved_weights.misfits(module, self._weights[name], forms.buffers_in(module, own))
                self._misfits[name] += forms.misfits(module, own)
        self._plan = keeper.plan(state.get(State.ATTRIBUTES), inventory, self._devices, self._same_ranks)
        self._held = {*saved.manifest[Manifest.MODULES], *state[State.OBJECTS], *state[State.METRICS]}

    def fitting_weights(self) -> experiment.Traits:
        return {
            name: {key: experiment.trait_of(value) for key, value in saved.items() if isinstance(value, Tensor)}
            for name, saved in self._weights.items()
            if not self._misfits[name]
        }

    def with_new_losses(self) -> list[str]:
        """The optimizers that now also train a ``Trainer``'s loss function, which release 0.1.0 left as it was."""
        inventory, found = self._inventory, []
        names = {id(tensor): name for name, tensor in inventory.tensors().items()}
        for name, optimizer in inventory.optimizers.items() if Manifest.SEED not in self._saved.manifest else ():
            live = [key for group in parameter_names(optimizer, names) for key in group]
            saved = [key for group in self.state[State.PARAMETERS].get(name, []) for key in group]
            if live != saved == [key for key in live if not _TRAINERS_LOSS.search(key)]:
                found.append(name)
        return found

    def _unknown(self) -> list[str]:
        known = {*self._inventory.modules, *self._inventory.objects, *self.state[State.METRICS]}
        return sorted(name for name in self._held - known if not self._keeper.tracker.is_ignored(name))

    def _made_by_the_run(self) -> list[str]:
        manifest = self._saved.manifest
        described = {*manifest[Manifest.MODULES], *manifest[Manifest.SETTINGS]} - manifest[Manifest.EXPERIMENT].keys()
        return [name for name in self._unknown() if name in described]

    def misfits(self, changes: Changes) -> list[str]:
        """Where the saved state and the live objects do not fit, apart from the things that have ``changes``."""
        inventory, state, found = self._inventory, self.state, dict(self._misfits)
        found |= {name: ["it is only in the checkpoint"] for name in self._made_by_the_run()}
        for name, piece in inventory.pieces.items():
            found[name] = (
                attached_state.own_misfits(piece, state[State.PIECES][name]) if name in state[State.PIECES] else []
            )
        names = {id(tensor): name for name, tensor in inventory.tensors().items()}
        for name, optimizer in inventory.optimizers.items() if not changes and not any(found.values()) else ():
            if name not in self.with_new_losses():
                found[name] = _optimizer_misfits(optimizer, state[State.PARAMETERS].get(name, []), names)
        changed = {name for name, _ in changes}
        return [
            f"{name}: {line}" for name, lines in found.items() if name not in changed for line in lines
        ] + self._plan.misfits

    def _forced(self) -> set[tuple[str, str]]:
        """The modules that do not fit, and the parameters whose optimizer state then has another shape."""
        found = {(name, "") for name, lines in self._misfits.items() if lines}
        for name, tensor in self._inventory.tensors().items():
            owner, _, key = name.rpartition(":")
            saved = (self._weights.get(owner) or self.state[State.PIECES].get(owner, {})).get(key)
            if isinstance(tensor, nn.Parameter) and isinstance(saved, Tensor) and saved.shape != tensor.shape:
                found.add((owner, key))
        return found

    def apply(
        self,
        changes: Changes,
        held: dict[str, schedules.Held],
        added: Collection[str],
        first_switches: dict[str, bool] | None,
    ) -> None:
        """``added`` has no saved state, and needs none. With ``first_switches``, the live objects are further on."""
        run, inventory, state = running.run, self._inventory, self.state
        changes = {*changes, *self._forced()}
        changed = {name for name, _ in changes}
        # An open window fits new rates and the like, but no other parameters or data.
        reshapes = any(name not in inventory.objects or not key or Setting.TENSORS in key for name, key in changes)
        replay = schedules.Replay(held, {name for name, key in changes if key == Setting.RATES})
        while self._weights:
            name, saved = self._weights.popitem()
            if name not in changed:
                forms.put(inventory.modules[name], self.forms.get(name, {}), self._devices)
            saved_weights.put(inventory.modules[name], saved, resize=name not in changed)
        _set_switches(inventory, {**(first_switches or {}), **state[State.SWITCHES]})
        self._load_objects(changes, but=replay.held)
        self._keeper.put(self._plan, self._held, self._saved.place, goes_back=first_switches is not None)
        for name, piece in inventory.pieces.items():
            if name in state[State.PIECES]:
                if self._known.strides and not changes:
                    forms.put_own_buffers(piece, state[State.PIECES][name])
                own = changes if name in changed or reshapes else ()
                _load_piece(name, piece, dict(state[State.PIECES][name]), self._saved.manifest[Manifest.RANKS], own)
        for name, module in inventory.metrics.items() if self._same_ranks else ():
            attached_state.load_metric_states(module, state[State.METRICS].get(name, {}))
        hand_over(inventory, self._saved, state)
        if run.ranks.rank == 0:
            self._warn_of_gaps({*changed, *added})
        run.state.load_state_dict(self._saved.run_state(state[State.RUN]))
        run.state.resumed_from = self._saved.place
        replay.finish(state[State.OBJECTS])

    def _load_objects(self, changes: Changes, but: Collection[str]) -> None:
        inventory, state = self._inventory, self.state
        tensors = inventory.tensors()  # Lazy modules have theirs only now.
        # Optimizers first: a scheduler that is rebuilt for a longer run reads them.
        for name, item in sorted(inventory.objects.items(), key=lambda pair: not is_optimizer(pair[1])):
            keep = {key for thing, key in changes if thing == name}
            if name not in state[State.OBJECTS] or keep & {Setting.CLASS, ""} or name in but:
                continue
            if is_optimizer(item):
                began = self._saved.manifest[Manifest.EXPERIMENT].get(name, {})
                _load_optimizer(item, name, state, tensors, changes, self._known, began)
                if not changes:
                    _put_gradients(item, (state.get(State.GRADIENTS) or {}).get(name, {}))
            else:
                _load_object(item, state[State.OBJECTS][name], keep, bool(_rates(changes)) or Setting.RATES in keep)

    def _warn_of_gaps(self, changed: set[str]) -> None:
        inventory, path = self._inventory, self._saved.place
        for name in inventory.pieces:
            if name not in self.state[State.PIECES] and name not in changed:
                warn(f"{path} holds no state for {name}, which starts anew.")
        for name in sorted(inventory.distant - inventory.incidental - self._held - changed):
            warn(f"{path} holds no state for {name}. It starts anew, but for parameters that an Optimize has saved.")
        if unknown := [name for name in self._unknown() if name not in changed and name not in self._made_by_the_run()]:
            warn(
                f"{path} holds state for {', '.join(unknown)}, which this pipe lacks. If the run has made that as it "
                "went, make it before run(), or the resume is not exact."
            )


def _optimizer_misfits(optimizer: Any, saved: list[list[str]], names: dict[int, str]) -> list[str]:
    """A group that the run has added is added again. Parameters that no module holds have no name to go by."""
    live, known = parameter_names(optimizer, names), set(names.values())
    if any(name.startswith("#") for group in (*live, *saved) for name in group):
        return []
    found = [
        f"{name} is in its group {n} only in the checkpoint"
        for n, group in enumerate(saved)
        for name in group
        if (name not in live[n] if n < len(live) else name not in known or any(name in x for x in live))
    ]
    return found + [
        f"{name} is in its group {n} only here"
        for n, group in enumerate(live)
        for name in group
        if saved and (n >= len(saved) or name not in saved[n])
    ]


def _put_gradients(optimizer: Any, gradients: dict[int, Tensor]) -> None:
    for number, parameter in enumerate(parameters_of([optimizer])) if gradients else ():
        parameter.grad = None
        if number in gradients and gradients[number].layout is not torch.strided:
            parameter.grad = gradients[number].to(parameter.device)
        elif number in gradients and gradients[number].shape == local(parameter).shape:
            parameter.grad = torch.empty_like(parameter.detach())
            local(parameter.grad).copy_(gradients[number])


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
    optimizer: Any,
    name: str,
    checkpoint: dict[str, Any],
    tensors: dict[str, Tensor],
    changes: Changes,
    known: _Known,
    began: dict[str, Any],
) -> None:
    """Match the saved state to the parameters by name, and keep the settings that the user has changed."""
    state, saved_names = checkpoint[State.OBJECTS][name], checkpoint[State.PARAMETERS][name]
    keep, reshaped = {key for thing, key in changes if thing == name}, {f"{thing}:{key}" for thing, key in changes}
    names = {id(tensor): name for name, tensor in tensors.items()}
    held = {name for group in parameter_names(optimizer, names) for name in group}
    for group in saved_names[len(optimizer.param_groups) :]:  # The run added these as it went.
        if all(name in tensors and name not in held for name in group) and not keep:
            optimizer.add_param_group({"params": [tensors[name] for name in group]})
    for group, live, old in zip(optimizer.param_groups, parameter_names(optimizer, names), saved_names, strict=False):
        if live != old and sorted(live) == sorted(old):  # Pruning reorders them, and a norm sums in that order.
            group["params"][:] = [group["params"][live.index(name)] for name in old]
    if checkpoint[State.RUN][Manifest.STEP]:
        setattr(optimizer, torch_private.STEPPED, True)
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
            new["state"][number] = {key: saved_weights.like(value, parameter) for key, value in entry.items()}
    for number, (group, old) in enumerate(zip(new["param_groups"], state["param_groups"], strict=False)):
        ours = {key for key in group if experiment.setting_name(key, number) in keep}
        ours |= {"params", "param_names", *experiment.KERNEL_FLAGS}
        if "lr" in ours:
            ours.add("initial_lr")
            if old.get("initial_lr") and "initial_lr" in group:  # The schedule goes on, from the new rate.
                group["lr"] = old["lr"] * group["initial_lr"] / old["initial_lr"]
            elif "initial_lr" not in old and (first := began.get(experiment.setting_name("lr", number))):
                group["lr"] = group["lr"] * (old["lr"] / first)  # ReduceLROnPlateau notes no initial rate.
        group.update({key: value for key, value in old.items() if key not in ours})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")  # That is undone below.
        optimizer.load_state_dict(new)
    # Fused kernels pair a parameter and its state by their order in memory.
    is_fused = "fused" in type(optimizer).__name__.lower() or any(x.get("fused") for x in optimizer.param_groups)
    for number, parameter in enumerate(parameters_of([optimizer])):
        loaded = optimizer.state[parameter] if number in new["state"] and parameter in optimizer.state else {}
        for key in new["state"][number].keys() & loaded.keys() - {"step"} if loaded else ():
            loaded[key] = _uncast(loaded[key], new["state"][number][key], known.devices)
            if isinstance(loaded[key], Tensor) and (is_fused or not known.strides):
                loaded[key] = laid_out_like(loaded[key], parameter)


def _uncast(loaded: Any, saved: Any, knows_devices: bool) -> Any:
    """torch casts each tensor of an optimizer's state to the dtype and device of its parameter."""
    if type(loaded) is type(saved) is Tensor:
        return saved if knows_devices else saved.to(loaded.device)
    if type(loaded) is type(saved) is dict and loaded.keys() == saved.keys():
        return {key: _uncast(item, saved[key], knows_devices) for key, item in loaded.items()}
    if type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(_uncast(*pair, knows_devices) for pair in zip(loaded, saved, strict=True))
    return loaded


def _load_object(item: Any, state: Any, keep: set[str], rates_changed: bool) -> None:
    if isinstance(state, dict) and (keep or rates_changed):
        current = item.state_dict()
        keep = keep | ({"base_lrs", keys.SCHEDULE_ORIGINAL} if rates_changed else set())
        state = {**state, **{key: current[key] for key in keep if key in current}}
        if rates_changed and keys.SCHEDULE_ORIGINAL in state:
            state[keys.SCHEDULE_TOTAL] = None  # A planned scheduler is then built anew, and moved on to its step.
    item.load_state_dict(state)


def _load_piece(name: str, piece: Piece, state: dict[str, Any], ranks: int, changes: Changes) -> None:
    run = running.run
    if slot_of(piece).accumulates and ranks != run.ranks.size:
        return  # It holds what one rank of the old number had seen.
    with run.at(run.place_of(piece)):
        if (changes or ranks != run.ranks.size) and (adapt := declared(piece, "set_changed_state")):
            adapt(state.pop(keys.EXTRA_STATE), {key for thing, key in changes if thing == name}, ranks)
        attached_state.load_own_state(piece, state, run.loop.device)
