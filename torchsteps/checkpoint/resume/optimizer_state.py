"""Matching the saved state of an optimizer to its parameters by name."""

import warnings
from collections.abc import Collection, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...support.modules import is_optimizer, load_state, parameters_of, state_of
from ...support.tensors import laid_out_like, local
from ..parameter_names import Groups, ParameterNames, is_unnamed
from ..saved_weights import like
from ..traits.experiment import KERNEL_FLAGS, setting_name


class KnownLayout(NamedTuple):
    """What a checkpoint tells of its tensors, besides their values."""

    devices: bool
    strides: bool


def _paired(saved: Groups, live: Groups) -> Groups:
    """The saved names. Where a parameter has no name on one side, it is the live one that has its place."""
    known = {name for group in live for name in group}
    found = [list(group) for group in saved]
    for old, new in zip(found, live, strict=False):
        for index, (was, name) in enumerate(zip(old, new, strict=False)):
            if is_unnamed(was) or (is_unnamed(name) and was not in known):
                old[index] = name
    return found


def misfits(live: Groups, saved: Groups, known: Container[str], is_ahead: bool) -> list[str]:
    """Why the parameters of an optimizer are not the saved ones. Those that the run has added are added again.

    Args:
        known: The names of all tensors that the pipe has.
        is_ahead: Whether the optimizer is further on than the checkpoint, so that its groups are put back.
    """
    held = {name for group in live for name in group}
    saved = _paired(saved, live)
    found = []
    for number, group in enumerate(saved):
        there = set(live[number]) if number < len(live) else set()
        for name in group:
            can_be_added = name in known and (is_ahead or name not in held)
            if name not in there and not can_be_added:
                found.append(f"{name} is in its group {number} only in the checkpoint")
    return found if is_ahead else found + _only_here(live, saved)


def _only_here(live: Groups, saved: Groups) -> list[str]:
    places = {(number, name) for number, group in enumerate(saved) for name in group}
    return [
        f"{name} is in its group {number} only here"
        for number, group in enumerate(live)
        for name in group
        if (number, name) not in places
    ]


class OptimizerLoader:
    """Loads one optimizer, in the order of its methods.

    Args:
        saved_names: Those of its parameters in the checkpoint.
        own_settings: The settings in which the script differs, and which it keeps.
    """

    def __init__(
        self, optimizer: Any, names: ParameterNames, saved_names: Groups, own_settings: Collection[str]
    ) -> None:
        self._optimizer = optimizer
        self._names = names
        self._saved_names = _paired(saved_names, names.of(optimizer))
        self._own_settings = own_settings

    def take_back_groups(self, state: Any) -> None:
        """Remove the groups, parameters and settings that the run has added since the save."""
        groups = self._optimizer.param_groups
        held = parameters_of([self._optimizer])
        tensors = self._names.tensors | dict(zip(self._flat_names(), held, strict=True))
        del groups[len(self._saved_names) :]
        for group, names in zip(groups, self._saved_names, strict=False):
            group["params"][:] = [tensors[name] for name in names if name in tensors]
        for group, old in zip(groups, state.get("param_groups", ()), strict=False):
            for key in group.keys() - old.keys() - getattr(self._optimizer, "defaults", {}).keys():
                del group[key]
        for parameter in set(held).difference(parameters_of([self._optimizer])):
            parameter.grad = None
            _live_state(self._optimizer).pop(parameter, None)

    def arrange_groups(self) -> None:
        """Add what the run had added, and put the parameters in the saved order, in which a norm sums them."""
        optimizer, tensors = self._optimizer, self._names.tensors
        free = set() if self._own_settings else tensors.keys() - self._flat_names()
        for group, live, old in zip(optimizer.param_groups, self._names.of(optimizer), self._saved_names, strict=False):
            if live != old and set(live) <= set(old) <= free.union(live):
                by_name = tensors | dict(zip(live, group["params"], strict=True))
                group["params"][:] = [by_name[name] for name in old]
        for names in self._saved_names[len(optimizer.param_groups) :]:
            if free.issuperset(names):
                optimizer.add_param_group({"params": [tensors[name] for name in names]})

    def load(self, state: Any, reshaped: Container[str], first_settings: dict[str, Any], known: KnownLayout) -> None:
        """``reshaped`` names the parameters whose state no longer fits. The saved run began with ``first_settings``."""
        optimizer = self._optimizer
        if state.keys() != {"state", "param_groups"}:
            optimizer.load_state_dict(state)
            return
        new = state_of(optimizer)
        new["state"] = self._by_present_number(state, reshaped)
        for number, (group, old) in enumerate(zip(new["param_groups"], state["param_groups"], strict=False)):
            self._merge_group(number, group, old, first_settings.get(setting_name("lr", number)))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")  # That is undone below.
            load_state(optimizer, new)
        self._undo_casts(new["state"], known)

    def _flat_names(self) -> list[str]:
        return [name for group in self._names.of(self._optimizer) for name in group]

    def _by_present_number(self, state: Any, reshaped: Container[str]) -> dict[Any, Any]:
        saved_names = (name for group in self._saved_names for name in group)
        saved_numbers = (number for group in state["param_groups"] for number in group["params"])
        entries = {name: state["state"].get(number) for name, number in zip(saved_names, saved_numbers, strict=True)}
        found = {key: value for key, value in state["state"].items() if not isinstance(key, int)}
        parameters = parameters_of([self._optimizer])
        for number, name in enumerate(self._flat_names()):
            if entries.get(name) is not None and name not in reshaped:
                found[number] = {key: like(value, parameters[number]) for key, value in entries[name].items()}
        return found

    def _merge_group(self, number: int, group: dict[str, Any], old: dict[str, Any], first_rate: float | None) -> None:
        kept = {key for key in group if setting_name(key, number) in self._own_settings}
        kept |= {"params", "param_names", *KERNEL_FLAGS}
        if "lr" in kept:  # The schedule continues, from the new rate.
            kept.add("initial_lr")
            if old.get("initial_lr") and "initial_lr" in group:
                group["lr"] = old["lr"] * group["initial_lr"] / old["initial_lr"]
            elif "initial_lr" not in old and first_rate:  # ReduceLROnPlateau notes no initial rate.
                group["lr"] = group["lr"] * (old["lr"] / first_rate)
        group.update({key: value for key, value in old.items() if key not in kept})

    def _undo_casts(self, saved: dict[Any, Any], known: KnownLayout) -> None:
        """torch gives each tensor of the state the dtype and device of its parameter."""
        optimizer = self._optimizer
        follows_parameter = _is_fused(optimizer) or not known.strides
        state = _live_state(optimizer)
        for number, parameter in enumerate(parameters_of([optimizer])):
            if number not in saved or parameter not in state:
                continue
            loaded = state[parameter]
            for key in saved[number].keys() & loaded.keys() - {"step"}:
                loaded[key] = _uncast(loaded[key], saved[number][key], known.devices)
                if isinstance(loaded[key], Tensor) and follows_parameter:
                    loaded[key] = laid_out_like(loaded[key], parameter)


def _live_state(optimizer: Any) -> Any:
    """By parameter. A wrapper may leave it to the optimizer inside."""
    holders = (optimizer, *filter(is_optimizer, getattr(optimizer, "__dict__", {}).values()))
    return next((holder.state for holder in holders if hasattr(holder, "state")), {})


def _is_fused(optimizer: Any) -> bool:
    """Fused kernels pair a parameter and its state by their order in memory."""
    return "fused" in type(optimizer).__name__.lower() or any(group.get("fused") for group in optimizer.param_groups)


def _uncast(loaded: Any, saved: Any, knows_devices: bool) -> Any:
    if type(loaded) is not type(saved):
        return loaded
    if type(saved) is Tensor:
        return saved if knows_devices else saved.to(loaded.device)
    if type(saved) is dict and loaded.keys() == saved.keys():
        return {key: _uncast(item, saved[key], knows_devices) for key, item in loaded.items()}
    if type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(_uncast(item, old, knows_devices) for item, old in zip(loaded, saved, strict=True))
    return loaded


def put_gradients(optimizer: Any, gradients: dict[int, Tensor]) -> None:
    """Those that wait for its next step, by the number of their parameter."""
    for number, parameter in enumerate(parameters_of([optimizer])):
        parameter.grad = None
        saved = gradients.get(number)
        if saved is None:
            continue
        if saved.layout is not torch.strided:
            parameter.grad = saved.to(parameter.device)
        elif saved.shape == local(parameter).shape:
            parameter.grad = torch.empty_like(parameter.detach())
            local(parameter.grad).copy_(saved)
