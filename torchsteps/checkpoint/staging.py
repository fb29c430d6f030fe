"""Copying a run's state to host memory, which is all that training waits for."""

import math
import re
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..changes.tracker import Loss
from ..engine.context.context import running
from ..engine.context.place import Level
from ..engine.pieces import attached_state
from ..engine.pieces.inventory import Inventory
from ..engine.pieces.slot import Kind, declared, slot_of
from ..engine.pieces.updater import Updater, trained_by
from ..state import codec
from ..state.members import members
from ..storage import safetensors, saved_devices
from ..storage.journal import Journal
from ..support import keys, secrets
from ..support.keys import Manifest, State, Tag
from ..support.modules import is_optimizer, parameters_of, plain_namer
from ..support.tensors import is_sharded, local
from . import experiment, forms
from .memory import Memory

_MOST_VALUES = 4096  # A longer history goes to the journal, as saving all of it each time would slow the run down.


@dataclass
class Snapshot:
    """What one rank has to write."""

    manifest: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by file
    blocks: dict[str, Tensor] = field(default_factory=dict)  # of the history; they never change
    journal: tuple[list[int], list[Tensor]] | None = None  # the values that are new to it
    losses: list[Loss] = field(default_factory=list)  # what this rank cannot save
    left_out: set[str] = field(default_factory=set)  # the things that the run has left alone
    needs_format_2: bool = False
    shards: dict[str, Tensor] = field(default_factory=dict)  # not copied: torch.distributed.checkpoint does that
    finite: list[Tensor] = field(default_factory=list)  # these must be finite
    not_nan: list[Tensor] = field(default_factory=list)  # buffers, which may hold infinite masks and bounds


class Stager:
    """Copies tensors into host buffers that the next save uses again, as fresh memory is slow to touch."""

    def __init__(self) -> None:
        self._spare: dict[Any, list[Tensor]] = {}
        self._used: list[Tensor] = []
        self._seen: dict[Any, tuple[Tensor, Tensor]] = {}
        self.origins: dict[int, str] = {}  # the devices of the latest snapshot's tensors, by the id of the copy

    def copy(self, tensor: Tensor) -> Tensor:
        copy = self._copy(tensor := local(tensor.detach()))
        if not tensor.is_cpu:
            self.origins[id(copy)] = str(tensor.device)
        return copy

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_quantized or type(tensor) is not Tensor:
            return tensor.to("cpu", copy=True)
        same = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if same not in self._seen or tensor.is_conj() or tensor.is_neg():
            strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
            spare = self._spare.get((tensor.shape, strides, tensor.dtype))
            self._used.append(
                spare.pop() if spare else torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu")
            )
            # The source is held, or its address could come again for another tensor.
            self._seen[same] = self._used[-1].copy_(tensor), tensor
        return self._seen[same][0]

    def forget(self) -> None:
        """Tensors that were copied may now change."""
        self._seen = {}

    def done(self) -> None:
        """End a snapshot. Its buffers are not used again before the next begins."""
        self._spare = {}
        for buffer in self._used:
            self._spare.setdefault((buffer.shape, buffer.stride(), buffer.dtype), []).append(buffer)
        self._used, self._seen = [], {}


def switches(inventory: Inventory) -> dict[str, bool]:
    """What a run can switch that no ``state_dict`` holds: modes outside of passes, and ``requires_grad``."""
    resting, found = running.run.modes_at_rest, {}
    for name, module in inventory.modules.items():
        rename = plain_namer(module)
        found.update({f"{name}:{rename(f'{key}.')}": resting.get(m, m.training) for key, m in module.named_modules()})
        found.update({f"{name}:{rename(key)}": p.requires_grad for key, p in module.named_parameters()})
    return found


def parameter_names(optimizer: Any, names: dict[int, str]) -> list[list[str]]:
    return [
        [names.get(id(parameter), f"#{number}.{index}") for index, parameter in enumerate(group["params"])]
        for number, group in enumerate(optimizer.param_groups)
    ]


def require_saveable(inventory: Inventory) -> None:
    """Raise if some state could not be written, without copying any."""
    things = inventory.modules | inventory.objects
    states = {name: attached_state.own_state(piece) for name, piece in inventory.pieces.items()}
    states.update({name: item.state_dict() for name, item in things.items() if name not in inventory.incidental})
    for name, state in states.items():
        codec.encode(state, f"The state of {name}", lambda tensor: None)


def hand_stepped(inventory: Inventory) -> dict[str, Any]:
    """The optimizers that no ``Optimize`` has. Between batches, gradients may wait on their parameters."""
    pieces = (place.piece for place in running.run.places)
    ours = {id(tensor) for piece in pieces if isinstance(piece, Updater) for tensor in trained_by(piece)}
    return {name: x for name, x in inventory.optimizers.items() if ours.isdisjoint(map(id, parameters_of([x])))}


def _gradients(inventory: Inventory) -> dict[str, dict[int, Tensor]]:
    found = {
        name: {number: local(p.grad) for number, p in enumerate(parameters_of([optimizer])) if p.grad is not None}
        for name, optimizer in hand_stepped(inventory).items()
    }
    return {name: gradients for name, gradients in found.items() if gradients}


def take(memory: Memory, stager: Stager, journal: Journal) -> Snapshot:
    keeper, first_switches, first_forms = memory.keeper, memory.switches, memory.forms
    root, inventory = running.run.root, keeper.tracker.inventory()
    snapshot, first = Snapshot(), running.run.ranks.rank == 0
    attributes, left_out, snapshot.losses = keeper.take(inventory)
    tensors, stager.origins, snapshot.left_out = inventory.tensors(), {}, left_out
    inventory.leave_out(left_out)
    sharded = any(map(is_sharded, tensors.values()))

    def stage(tensor: Tensor) -> Any:
        if is_sharded(tensor):
            key = str(len(snapshot.shards))
            snapshot.shards[key] = tensor.detach()
            return codec.tagged(Tag.SHARD, (key, tuple(tensor.shape), tensor.dtype))
        return stager.copy(tensor) if first else None

    # The ops after Epoch see the same records on every rank.
    alike = {id(place.piece) for place in running.run.places if place.scope.level is Level.RECORD and not sharded}
    state = running.run.state
    is_long = sum(state.history.counts()) > _MOST_VALUES
    slot_of(root).runner.note_random()
    run = state.state_dict(with_values=first and not is_long)
    if first and is_long:
        snapshot.journal, journal.counts = state.history.since(journal.counts), state.history.counts()
    snapshot.blocks = run[keys.RUN_HISTORY].pop(keys.BLOCKS)
    own = {
        State.RUN: run if first else {name: run[name] for name in (keys.RUN_RANDOM, keys.RUN_STAGES)},
        State.PIECES: {
            name: attached_state.own_state(piece)
            for name, piece in inventory.pieces.items()
            if first or id(piece) not in alike
        },
        State.METRICS: {name: attached_state.metric_states(module) for name, module in inventory.metrics.items()},
    }
    if gradients := _gradients(inventory):
        own[State.GRADIENTS] = gradients
    if not first and not sharded:  # A buffer or an environment is each rank's own.
        objects = {name: x for name, x in inventory.objects.items() if not (is_optimizer(x) or hasattr(x, "optimizer"))}
        own |= {State.OBJECTS: {name: item.state_dict() for name, item in objects.items()}} if objects else {}
    try:
        snapshot.state = codec.encode(own, "The state", stager.copy)
        if running.run.training_optimizers:
            stager.forget()
        with running.run.evaluation_weights():
            objects = {name: item.state_dict() for name, item in inventory.objects.items()}
            frozen = memory.frozen.unchanged(inventory) if memory.frozen and first else None
            shared = {State.OBJECTS: codec.encode(objects, "The state", stage)}
            shared |= _weights(inventory, snapshot, stage, frozen)
    finally:
        stager.done()
    if first:
        names = {id(tensor): name for name, tensor in tensors.items()}
        now = switches(inventory)
        snapshot.state |= {
            **shared,
            State.PARAMETERS: {name: parameter_names(item, names) for name, item in inventory.optimizers.items()},
            State.SWITCHES: {name: value for name, value in now.items() if first_switches.get(name, value) != value},
            State.PROGRESS: codec.encode({loop.stage: loop.progress.state_dict() for loop in running.run.loops}),
        }
        snapshot.manifest.update(_summary(inventory))
    else:
        snapshot.blocks = {}
    added = {State.ATTRIBUTES: attributes, State.FORMS: first and forms.changed(first_forms, forms.describe(inventory))}
    snapshot.state |= {part: content for part, content in added.items() if content}
    if (home := running.run.between_stages.device).type != "cpu" or stager.origins:
        parts = (part for part in (State.PIECES, State.OBJECTS) if part in snapshot.state)
        places = {part: saved_devices.places(snapshot.state[part], stager.origins) for part in parts}
        snapshot.state[State.DEVICES] = keys.DEVICES.pack(str(home), places)
    has_outside = any(inventory.name_of(x) not in (None, *left_out) for x in keeper.tracker.baseline.outside.values())
    has_new_state = any(declared(piece, "needs_format_2", bool)() for piece in inventory.pieces.values())
    has_new_state |= bool(memory.frozen or running.run.stops.steps or state.closed_at or state.recovery.actions)
    snapshot.needs_format_2 = bool(has_outside or has_new_state or gradients or any(added.values()) or snapshot.journal)
    return snapshot


def _weights(inventory: Inventory, snapshot: Snapshot, stage: Any, frozen: dict[int, str] | None) -> dict[str, Any]:
    """Sort the modules' state into safetensors files, and return what those cannot hold.

    With ``frozen`` a file is no whole ``state_dict`` anyway, so tied weights are in it once.
    """
    rest: dict[str, dict[str, Any]] = {}
    listed = snapshot.manifest[Manifest.MODULES] = {}
    earlier: dict[str, dict[int, str]] = {}
    for name, module in inventory.modules.items():
        rename = plain_namer(module)
        state = {rename(k): v for k, v in module.state_dict(keep_vars=True).items() if not is_lazy(v)}
        if frozen and (digests := {key: frozen[id(value)] for key, value in state.items() if id(value) in frozen}):
            snapshot.manifest.setdefault(Manifest.FROZEN, {})[name] = digests
            state = {key: value for key, value in state.items() if key not in digests}
        ids = {id(value): key for key, value in state.items() if isinstance(value, Tensor)}
        # A part of an earlier module, or a wrapper around one, is not stored again.
        related = [
            (other, keys) for other, keys in earlier.items() if keys.keys() <= ids.keys() or ids.keys() <= keys.keys()
        ]
        same_as = {key: [o, keys[id(v)]] for key, v in state.items() for o, keys in reversed(related) if id(v) in keys}
        if frozen is not None:
            firsts = {id(value): key for key, value in reversed(state.items()) if isinstance(value, Tensor)}
            same_as = {
                key: [name, firsts[id(x)]] for key, x in state.items() if firsts.get(id(x), key) != key
            } | same_as
        earlier[name], rest[name] = ids, {}
        held: dict[str, Tensor] = {}
        for key, value in state.items():
            if key not in same_as:
                staged = codec.encode(value, f"The state of {name}[{key!r}]", stage)
                (held if safetensors.can_hold(staged) else rest[name])[key] = staged
                checked = snapshot.finite if isinstance(value, nn.Parameter) else snapshot.not_nan
                if is_sharded(value):
                    checked.append(local(value.detach()).sum(dtype=torch.float32).cpu())
                elif isinstance(staged, Tensor):
                    checked.append(staged)
        file = _file_name(name, snapshot.weights) if held else None
        listed[name] = keys.MODULE_ENTRY.pack(file, same_as, bool(rest[name]))
        if file:
            snapshot.weights[file] = held
    return {State.MODULES: rest}


def _file_name(name: str, taken: dict[str, Any]) -> str:
    stem = re.sub(r"[^a-z0-9_.-]+", "_", name.lower().replace("/", ".")).strip(".")[:100] or "module"
    if sys.platform == "win32" and re.match(r"(aux|con|nul|prn|com\d|lpt\d)(\.|$)", stem):  # names of devices
        stem = f"_{stem}"
    return f"{stem}.safetensors" if f"{stem}.safetensors" not in taken else f"{stem}.{len(taken)}.safetensors"


def _summary(inventory: Inventory) -> dict[str, Any]:
    state, stages = running.run.state, {}
    for place in running.run.places:
        if slot_of(place.piece).makes is Kind.STAGE and place.scope.loop:
            found = {path: inventory.name_of(member) for path, member in members(place.piece.module)}
            stages[place.scope.loop.stage] = {path: name for path, name in found.items() if name}
    last, reason = state.history.last(), running.run.stops.reason
    return {
        Manifest.RUN_ID: state.run_id,
        Manifest.EPOCH: state.epoch,
        Manifest.STEP: state.step,
        Manifest.METRICS: {name: value if math.isfinite(value) else str(value) for name, value in last.items()},
        Manifest.STOP_REASON: reason and secrets.masked(reason),
        Manifest.FINISHED: running.run.stops.finished,
        Manifest.RANKS: running.run.ranks.size,
        Manifest.STAGES: stages,
        Manifest.SETTINGS: experiment.settings(inventory),
    }
