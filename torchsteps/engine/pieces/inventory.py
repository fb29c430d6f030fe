"""Everything in a pipeline that has state, each thing once, under names that outlast small changes to the pipe."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...results.values import join
from ...support import torch_private
from ...support.modules import is_metric, is_optimizer, plain_namer, refuse_flat_shards, unwrap
from . import attached_state, tree
from .attached_state import Held
from .piece import Piece
from .slot import role_of, slot_of


class Inventory:
    """A name is made of the branches above a piece and its class, so stateless ops come and go freely.

    Attributes:
        pieces: The pieces with parameters, buffers or extra state of their own.
        modules: The models, criteria and other plain modules, without compile or data-parallel wrappers.
        metrics: The torchmetrics, and the modules that hold some.
        objects: All else with a ``state_dict``: optimizers, schedulers, and whatever users' pieces hold.
        comparable: The pieces that have settings for a resume to compare.
        in_helpers: The names of what was found in helper objects, or outside the pipe.
        incidental: Those of them that may have nothing to do with the run, which is all but an iteration's modules.

    Args:
        root: The pipeline.
        outside: More things with a ``state_dict``, by name. They are incidental.
    """

    def __init__(self, root: Piece, outside: Mapping[str, Any] | None = None) -> None:
        self.pieces: dict[str, Piece] = {}
        self.modules: dict[str, nn.Module] = {}
        self.metrics: dict[str, nn.Module] = {}
        self.objects: dict[str, Any] = {}
        self.comparable: dict[str, Piece] = {}
        self.in_helpers: set[str] = set()
        self.incidental: set[str] = set()
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()
        # An iteration names its own module, even if a step holds that module too.
        self._found = sorted(_walk(root, ""), key=lambda entry: not role_of(entry[1]).goes_first)
        for stage in slot_of(root).late:
            self._found.sort(key=lambda entry: f"{entry[0]}/".startswith(f"{stage}/"))
        for in_helper in (False, True):  # A thing keeps its name, whichever helper object also leads to it.
            for path, piece, held in self._found:
                self._add(path, piece, [entry for entry in held if entry.is_in_helper is in_helper])
        self._outside = outside or {}
        for name, item in self._outside.items():
            if id(item := _plain(item)) not in self._names and _has_state(item):
                name = self._add_thing(name, item)
                self.incidental.add(name)
                self.in_helpers.add(name)

    def owners(self) -> dict[str, Any]:
        """Every piece, and all with a ``state_dict``, whether it has state or not. A function goes by its own name."""
        owners = {**self.modules, **self.metrics, **self.objects}
        named = set(map(id, owners.values()))

        def add(name: str, thing: Any) -> str:
            if id(thing) not in named:
                named.add(id(thing))
                owners[name := free_name(name, owners)] = thing
            return name

        for path, piece, held in self._found:
            if not role_of(piece).arranges:
                name = add(join(path, slot_of(piece).label), piece)
                for key, item, _ in held:
                    add(join(path if role_of(piece).goes_first else name, key), _plain(item))
        for name, item in self._outside.items():
            add(name, _plain(item))
        return owners

    @property
    def optimizers(self) -> dict[str, Any]:
        return {name: item for name, item in self.objects.items() if is_optimizer(item)}

    def take_in(self, names: Iterable[str]) -> None:
        """Count these pieces and modules as having state, since a run has given them their first tensors."""
        known = {*self.pieces, *self.modules, *self.metrics}
        missing = [name for name in names if name not in known]
        owners = self.owners() if missing else {}
        for name in missing:
            thing = owners.get(name)
            if isinstance(thing, Piece):
                self.pieces[name] = thing
            elif isinstance(thing, nn.Module):
                self.modules[name] = thing

    def leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            for things in (self.modules, self.metrics, self.objects):
                things.pop(name, None)

    def name_of(self, thing: Any) -> str | None:
        return self._names.get(id(_plain(thing)))

    def tensors(self) -> dict[str, Tensor]:
        """Each tensor of the modules' state and of the pieces' own parameters once, as ``owner:name``."""
        named: list[tuple[str, Any]] = []
        for owner, module in self.modules.items():
            rename = plain_namer(module)
            named += [(f"{owner}:{rename(key)}", value) for key, value in module.state_dict(keep_vars=True).items()]
        for owner, piece in self.pieces.items():
            named += [(f"{owner}:{key}", value) for key, value in piece.named_parameters(recurse=False)]
        unique = {id(value): (name, value) for name, value in named}
        return {name: value for name, value in unique.values() if isinstance(value, Tensor) and not is_lazy(value)}

    def _add(self, path: str, piece: Piece, held: list[Held]) -> None:
        role = role_of(piece)
        held = [entry._replace(item=_plain(entry.item)) for entry in held]
        held = [entry for entry in held if id(entry.item) not in self._names and _has_state(entry.item)]
        has_own = _has_own_state(piece)
        has_settings = type(piece).resume_settings is not Piece.resume_settings
        if role.arranges or not (held or has_own or has_settings):
            return
        own_name = slot_of(piece).label if role.accumulates else role.saved_as  # A torchmetric goes by its own class.
        key = self._names.get(id(piece)) or self._claim(join(path, own_name), piece)
        if has_own:
            self.pieces[key] = piece
        if has_settings:
            self.comparable[key] = piece
        for entry in held:
            self._add_held(path if role.goes_first else key, entry, role.goes_first)

    def _add_held(self, prefix: str, held: Held, is_of_an_iteration: bool) -> None:
        if id(held.item) in self._names:
            return
        name = self._add_thing(join(prefix, held.name), held.item)
        if held.is_in_helper:
            self.in_helpers.add(name)
            if not (is_of_an_iteration and isinstance(held.item, nn.Module)):
                self.incidental.add(name)

    def _add_thing(self, name: str, item: Any) -> str:
        name = self._claim(name, item)
        if not isinstance(item, nn.Module):
            self.objects[name] = item
            return name
        if attached_state.metric_states(item):
            self.metrics[name] = item
        if not is_metric(item):
            self.modules[name] = item
        return name

    def _claim(self, name: str, thing: Any) -> str:
        key = self._names[id(thing)] = free_name(name, self._taken)
        self._taken.add(key)
        return key


def free_name(name: str, taken: Container[str]) -> str:
    key, count = name, 1
    while key in taken:
        count += 1
        key = f"{name}#{count}"
    return key


def _plain(item: Any) -> Any:
    return unwrap(item) if isinstance(item, nn.Module) else item


def _walk(piece: Piece, path: str) -> Iterator[tuple[str, Piece, list[Held]]]:
    """Each piece with the branches and attributes above it, and what it holds besides pieces."""
    held = attached_state.stateful_attributes(piece)
    yield path, piece, [entry for entry in held if not _is_only_pieces(entry.item)]
    inner = [pair for name, item, _ in held for pair in tree.pieces_in(name, item)]
    unnamed = role_of(piece).arranges and not slot_of(piece).branches
    for name, child in tree.branches(piece).items() or inner:
        yield from _walk(child, path if unnamed else join(path, name))


def _is_only_pieces(item: Any) -> bool:
    is_holder = isinstance(item, (nn.ModuleList, nn.ModuleDict))
    return all(isinstance(child, Piece) for child in item.children()) if is_holder else isinstance(item, Piece)


def _has_state(item: Any) -> bool:
    if not isinstance(item, nn.Module):
        return True
    refuse_flat_shards(item, "save or copy")
    return bool(item.state_dict() or attached_state.metric_states(item))


def _has_own_state(piece: Piece) -> bool:
    has_parameters = next(piece.parameters(recurse=False), None) is not None
    return has_parameters or bool(torch_private.buffers(piece)) or attached_state.has_extra_state(piece)
