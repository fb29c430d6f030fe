"""Upgrades a checkpoint of an earlier format as it is opened. No other file knows that there were any.

The files stay as they are. A field that was added later needs nothing here if its default is right for a checkpoint
without it. ``tests/checkpoint/test_released.py`` resumes stored runs of each format.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch

from ..state import codec, kinds
from ..state.nodes import OF_A_WRAPPER
from ..support import secrets, torch_private
from .file_names import PICKLED_SHARDS_INDEX
from .manifest import Manifest
from .own_files import saved_config

_LOSS_OF_A_TRAINER = re.compile(r"(^|/)(TrainStep|SearchStep)/criterion$")
_WRAPPER_CLASS = re.compile(r"^(FSDP)?(Checkpoint|Offload)Wrapper$")
_IN_WRAPPER = re.compile(r"\._checkpoint_wrapped_module\b")


def upgrade_manifest(content: dict[str, Any]) -> Manifest:
    """The present form of a sound manifest."""
    manifest = Manifest.from_json(content)
    manifest.has_pickled_shards = PICKLED_SHARDS_INDEX in manifest.files
    if manifest.format < 3:
        _mask_secrets(manifest)
        _upgrade_names_of_parameters(manifest)
        if "seed" not in content:  # Format 1 gained that key after release 0.1.0.
            _note_what_the_first_release_lacks(manifest)
    return manifest


def upgrade_state(content: dict[str, Any], manifest: Manifest, checkpoint: Path) -> dict[str, Any]:
    """The present form of a state file or a rank's file, before its tagged values are decoded."""
    if not manifest.has_strides and not _is_of_a_trainer(manifest, checkpoint):
        # Release 0.1.0 has the script's seed only here. A Trainer may have drawn its own, which is not the script's.
        manifest.seed = content["run"].get("seed", manifest.seed)
    if manifest.format < 3:
        _upgrade_attributes(content, manifest)
        _upgrade_names_of_layers(content)
    return content


def _with_plain_names(by_name: dict[str, Any]) -> dict[str, Any]:
    """The names of layers and parameters had ``checkpoint_wrapper`` in them."""
    return {torch_private.without_activation_wrappers(name): value for name, value in by_name.items()}


def _upgrade_names_of_parameters(manifest: Manifest) -> None:
    for name in manifest.experiment.keys() & manifest.modules.keys():
        for key in manifest.experiment[name]:
            manifest.wrapped_layers += [f"{name}.{key[: found.start()]}" for found in _IN_WRAPPER.finditer(key)]
        manifest.experiment[name] = _with_plain_names(manifest.experiment[name])


def _upgrade_names_of_layers(content: dict[str, Any]) -> None:
    content["switches"] = _with_plain_names(content.get("switches", {}))
    content["forms"] = {module: _with_plain_names(forms) for module, forms in content.get("forms", {}).items()}


def _mask_secrets(manifest: Manifest) -> None:
    """The settings of pieces, and the reason for a stop, were not always masked."""
    for name in manifest.experiment.keys() - manifest.modules.keys() - manifest.settings.keys():
        manifest.experiment[name] = secrets.masked_values(manifest.experiment[name])
    if manifest.stop_reason is not None:
        manifest.stop_reason = secrets.masked(manifest.stop_reason)


def _note_what_the_first_release_lacks(manifest: Manifest) -> None:
    manifest.has_strides = False  # It stored all tensors as contiguous.
    manifest.has_all_modules = False

    # Its Trainer did not train the parameters of the loss function, so the optimizers may hold more tensors now.
    for name in filter(_LOSS_OF_A_TRAINER.search, manifest.experiment):
        manifest.optional_parameters += [f"{name}:{key}" for key in manifest.experiment[name]]
    if manifest.optional_parameters:
        for name, settings in manifest.settings.items():
            settings.pop("tensors", None)
            manifest.experiment.get(name, {}).pop("tensors", None)


def _is_of_a_trainer(manifest: Manifest, checkpoint: Path) -> bool:
    return any(map(_LOSS_OF_A_TRAINER.search, manifest.modules)) or bool(saved_config(checkpoint.parent)[1])


# Format 2 packed plain attributes one value at a time. Their addresses still lead to the same things.

_CONTAINERS = {
    "list": ("List", "builtins:list"),
    "set": ("Set", "builtins:set"),
    "dict": ("Dict", "builtins:dict"),
    "deque": ("Deque", "collections:deque"),
    "Counter": ("Dict", "collections:Counter"),
    "OrderedDict": ("Dict", "collections:OrderedDict"),
    "defaultdict": ("DefaultDict", "collections:defaultdict"),
}
_GENERATORS = {"torch": "torch._C:Generator", "python": "random:Random", "RandomState": "numpy.random:RandomState"}


def _upgrade_attributes(content: dict[str, Any], manifest: Manifest) -> None:
    if saved := content.get("attributes"):
        content["attributes"] = _OldPack(saved["pack"], manifest).upgraded(saved["pieces"])
    for piece in content.get("pieces", {}).values():
        start_of_cycle = _inside(piece, "_extra_state", "feed", "opening")
        if _inside(start_of_cycle, "attributes", "tree"):
            start_of_cycle["attributes"] = _OldPack(start_of_cycle["attributes"], manifest).upgraded([])


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _rows(columns: list[Any]) -> Any:
    """One row of the values of these columns."""
    values = ["mixed", ["json", list(range(len(columns)))], columns]
    return ["rows", ["json", [len(columns)]], values]


def _tuple(*columns: Any) -> Any:
    return ["tuples", "builtins:tuple", _rows(list(columns))]


def _class_name(name: str) -> str:
    return name.replace("torchsteps.core.results.", "torchsteps.results.")


class _OldPack:
    def __init__(self, pack: dict[str, Any], manifest: Manifest) -> None:
        self._pack = pack
        self._top, self._table = json.loads(pack["tree"])
        # The manifest does not show a wrapper around a whole model, or around a layer with no parameters.
        changed = [owner + path for owner, path, class_name, *_ in self._top if _WRAPPER_CLASS.search(class_name)]
        self._wrapped_layers = manifest.wrapped_layers + changed
        self._batches: list[Any] = [None] * len(self._table)
        self._views: list[Any] = []

    def upgraded(self, free_to_go: list[str]) -> dict[str, Any]:
        """``free_to_go`` are the names of the pieces and of the logs."""
        for number, entry in enumerate(self._table):
            if entry[0] == "view":
                _, entry, base, *placement = entry
                self._views.append([number, self._value(base), placement])
            self._batches[number] = [number, 1, *self._batch(*entry)]
        logs = {name for name in free_to_go if name.startswith("outside/")}
        changes = [self._change(*change, is_log=change[0] in logs) for change in self._top]
        top: Any = changes, {name: "" for name in free_to_go if name not in logs}, {}
        tree = json.dumps([top, self._batches, self._views])
        return {"tree": tree, "bytes": self._pack["bytes"], "tensors": self._pack["tensors"]}

    def _address(self, old: str) -> str:
        """An activation wrapper had the name that its layer has now."""
        wrappers = [name for name in self._wrapped_layers if f"{old}.".startswith(f"{name}.")]
        end = max(map(len, wrappers), default=0)
        is_of_the_wrapper = end and not _IN_WRAPPER.match(old, end)
        return _IN_WRAPPER.sub("", old[:end] + OF_A_WRAPPER + old[end:] if is_of_the_wrapper else old)

    def _change(self, *old: Any, is_log: bool) -> Any:
        owner, path, class_name, is_per_rank, action, key, was, value = old
        address, side = self._address(owner + path), "main"
        if address.endswith(".__dict__"):  # of a container's subclass
            address, side = address.removesuffix(".__dict__"), "Object"
        facts = {"per rank": is_per_rank, "optional": is_log or action == "optional", "buffer": action == "buffer"}
        notes = [note for note, holds in facts.items() if holds]
        if action == "fill":
            began = None if value[0] == "table" else was
            return [address, class_name, side, action, None, began, self._contents(address, was, value), notes]
        if was is not True:
            notes.append("new")
        if action == "delete":
            return [address, class_name, side, action, ["json", [key]], None, None, notes]
        return [address, class_name, side, "set", ["json", [key]], None, self._value(value), notes]

    def _contents(self, address: str, was: Any, value: list[Any]) -> Any:
        if type(was) is int:  # The order of a list of samples stands for them.
            order = self._numbers_in(self._table[value[1]])
            rows = ["rows", ["json", [len(order)]], ["items", address, ["json", order]]]
            return self._new("List", "builtins:list", None, [["List", None, rows]])
        if value[0] == "generator":
            return self._value(value[3])
        twin = self._new(*self._batch(*value))
        return _tuple(twin, self._literal(tuple(was))) if value[0] == "table" else twin

    def _numbers_in(self, tensor: list[Any]) -> list[int]:
        if tensor[0] == "tensor":
            return self._pack["tensors"][tensor[-1]].tolist()  # type: ignore[no-any-return]
        start, size = tensor[-2:]
        return self._pack["bytes"][start : start + size].clone().view(torch.int64).tolist()  # type: ignore[no-any-return]

    def _new(self, *batch: Any) -> Any:
        self._batches.append([len(self._batches), 1, *batch])
        return ["made", ["json", [len(self._batches) - 1]]]

    def _row(self, values: list[Any]) -> Any:
        return _rows(list(map(self._value, values)))

    def _value(self, old: Any) -> Any:
        match old:
            case ["@", number]:
                return ["made", ["json", [number]]]
            case ["known", address, class_name]:
                return ["known", [[self._address(address), class_name]]]
            case ["tuple" | "frozenset" as name, items]:
                return ["tuples", f"builtins:{name}", self._row(items)]
            case ["namedtuple", class_name, items]:
                return ["tuples", _class_name(class_name), self._row(items)]
            case ["enum", class_name, value]:
                return ["values", "Member", class_name, self._value(value)]
            case ["method", owner, name]:
                return ["values", "Bound", None, _tuple(self._value(owner), ["json", [name]])]
            case ["scalar", dtype, _, _, start, size]:
                return ["scalars", [dtype, [1], "C", start, size]]
            case ["plain", number]:  # In a cursor, it has been encoded three times.
                return self._literal(codec.decode(codec.decode(codec.decode(self._pack["others"][number]))))
        return ["json", [old]]

    def _literal(self, value: Any) -> Any:
        if type(value) is tuple:
            return _tuple(*map(self._literal, value))
        if type(value) is list:
            return self._new("List", "builtins:list", None, [["List", None, _rows(list(map(self._literal, value)))]])
        kind = kinds.kinds_of(value)[0]
        if isinstance(kind, kinds.Simple):
            return ["values", kind.name, None, self._literal(kind.take_apart(value))]
        return ["json", [value]]

    def _batch(self, tag: str, *rest: Any) -> list[Any]:
        """The kind, the class, the data and the parts of one thing."""
        if tag in _CONTAINERS:
            return self._container(tag, *rest)
        if tag == "object":
            return self._object(*rest)
        if tag in ("tensor", "small"):
            trained, device, strides, *place = rest
            dtype, shape, start, size = place if tag == "small" else ("", [], place[0], None)
            class_name = "torch.nn.parameter:Parameter" if trained > 1 else "torch:Tensor"
            return [
                "Dense",
                class_name,
                ["tensors", [dtype, shape, strides, device, trained % 2 == 1, start, size]],
                [],
            ]
        if tag == "array":
            return ["Array", None, ["arrays", rest], []]
        if tag == "objects":
            return ["Array", None, _tuple(self._literal(tuple(rest[0])), self._value(["tuple", rest[1]])), []]
        if tag == "table":
            return ["Table", None, self._value(["tuple", rest[0]]), []]
        if tag == "bytearray":
            return ["Buffer", None, _tuple(["json", [None]], ["bytes", ["json", [rest[1]]], *rest]), []]
        name, option, state = rest
        device = ["json", [option if name == "torch" else None]]
        return ["Generator", _GENERATORS.get(name, "numpy.random:Generator"), _tuple(device, self._value(state)), []]

    def _container(self, base: str, option: Any, items: list[Any], values: list[Any] | None) -> list[Any]:
        kind, class_name = _CONTAINERS[base]
        parts = [None, self._row(items)] if values is None else [self._row(items), self._row(values)]
        return [kind, class_name, self._value(option), [[kind, *parts]]]

    def _object(self, class_name: str, names: list[str], values: list[Any], contents: Any) -> list[Any]:
        kind, _, data, parts = self._container(*contents) if contents else ("Object", None, None, [])
        if names:
            parts.append(["Object", self._row(names), self._row(values)])
        return [kind, _class_name(class_name), data, parts]
