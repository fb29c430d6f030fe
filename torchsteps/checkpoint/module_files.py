"""Sorting the state of modules into safetensors files, each tensor once."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..state import codec
from ..storage import weight_files
from ..storage.manifest import ModuleEntry
from ..support.modules import plain_namer


def module_state(module: nn.Module) -> dict[str, Any]:
    """The live entries of its ``state_dict``, by their names with no wrapper. A lazy tensor is none yet."""
    rename = plain_namer(module)
    return {rename(key): value for key, value in module.state_dict(keep_vars=True).items() if not is_lazy(value)}


class ModuleFiles:
    """Takes one module after another.

    Args:
        stage: Gives what is written for a tensor, from its name and itself.
        frozen: With ``frozen=False``, the digests of the tensors to leave out, by their id.
    """

    def __init__(self, stage: Callable[[str, Tensor], Any], frozen: dict[int, str] | None) -> None:
        self._stage = stage
        self._frozen = frozen
        self._keys: dict[str, dict[int, str]] = {}  # of the earlier modules' tensors, by their id
        self.weights: dict[str, dict[str, Tensor]] = {}  # by file
        self.rest: dict[str, dict[str, Any]] = {}  # what the files cannot hold
        self.entries: dict[str, ModuleEntry] = {}
        self.digests: dict[str, dict[str, str]] = {}
        self.tensors: list[tuple[Tensor, Any]] = []  # each that is stored, and what is written for it

    def add(self, name: str, state: dict[str, Any]) -> None:
        state = self._without_frozen(name, state)
        same_as = self._stored_elsewhere(name, state)
        in_file, rest = {}, {}
        for key, value in state.items():
            if key in same_as:
                continue
            written = codec.encode(
                value, f"The state of {name}[{key!r}]", functools.partial(self._stage, f"{name}:{key}")
            )
            if weight_files.can_hold(written):
                in_file[key] = written
            else:
                rest[key] = written
            if isinstance(value, Tensor):
                self.tensors.append((value, written))
        file = None
        if in_file:
            file = self._file_name(name)
            self.weights[file] = in_file
        self.rest[name] = rest
        self.entries[name] = ModuleEntry(file, same_as, bool(rest))

    def _without_frozen(self, name: str, state: dict[str, Any]) -> dict[str, Any]:
        frozen = self._frozen or {}
        if digests := {key: frozen[id(value)] for key, value in state.items() if id(value) in frozen}:
            self.digests[name] = digests
        return {key: value for key, value in state.items() if key not in digests}

    def _stored_elsewhere(self, name: str, state: dict[str, Any]) -> dict[str, list[str]]:
        """For a key, the module and the key under which its tensor is stored.

        A part of an earlier module, or a wrapper around one, is not stored again. With ``frozen=False`` a file is no
        whole ``state_dict`` anyway, so tied weights are in it once.
        """
        own = {id(value): key for key, value in reversed(state.items()) if isinstance(value, Tensor)}
        sources = {other: keys for other, keys in self._keys.items() if _is_nested(set(keys), set(own))}
        if self._frozen is not None:
            sources[name] = own
        self._keys[name] = own
        found: dict[str, list[str]] = {}
        for other, keys in sources.items():
            for key, value in state.items():
                if id(value) in keys and (other, keys[id(value)]) != (name, key):
                    found.setdefault(key, [other, keys[id(value)]])
        return found

    def _file_name(self, name: str) -> str:
        stem = re.sub(r"[^a-z0-9_.-]+", "_", name.lower().replace("/", ".")).strip(".")[:100] or "module"
        if sys.platform == "win32" and re.match(r"(aux|con|nul|prn|com\d|lpt\d)(\.|$)", stem):  # names of devices
            stem = f"_{stem}"
        if f"{stem}.safetensors" in self.weights:
            stem = f"{stem}.{len(self.weights)}"
        return f"{stem}.safetensors"


def _is_nested(first: set[int], second: set[int]) -> bool:
    return first <= second or second <= first
