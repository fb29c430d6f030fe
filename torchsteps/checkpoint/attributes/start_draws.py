"""What a script may have drawn at random before its run, and the run has left alone, such as a fixed projection.

The next process may draw something else. A resume puts the saved values back only where that cannot beat an edit: the
code and the command line are the same, the seed is not, and what differs looks like another draw of the same kind.
"""

import functools
import hashlib
import math
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine.pieces.inventory import Inventory
from ...integrations.numpy import is_plain_array
from ...state import kinds, packages
from ...state.kind_bases import ABSENT, pairs
from ...state.nodes import WHOLE, Change, Side
from ...support import randomness
from ...support.tensors import copy_into, is_dense, spread
from . import start_values
from .outside_state_dicts import Incidentals
from .run_snapshot import RunSnapshot

# Bytes in a checkpoint, the smallest first. The others get only a mark. A script may also have drawn its seed.
_MOST_BYTES, _MOST_BYTES_WITH_A_SEED = 2**25, 2**18
_BYTES_OF_AN_ENTRY = 1024
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 32, 2**16  # by which to judge
_MOST_ERRORS = 5  # standard errors
_SMALLEST_SEED = 2**23  # above all ids of processes
_INTERPRETER = uuid.uuid4().hex


class SavedDraws(NamedTuple):
    script: str  # a mark of its code, its command line and its samples, which may follow from what it has drawn
    process: str  # Within one, the same code may well build another run.
    seed: int | None
    marks: dict[str, str]
    values: dict[str, list[Any]]


class _Draw(NamedTuple):
    mark: str
    values: list[Any]  # tensors, an array, a list or a seed. None of them, if they cannot be put back.
    side: Side | None = None  # A module has none.
    key: Any = WHOLE


class StartDraws:
    """Serves one ``run()``."""

    def __init__(self, snapshot: RunSnapshot, incidentals: Incidentals) -> None:
        self._snapshot, self._incidentals = snapshot, incidentals
        self._seed = torch.initial_seed() if randomness.is_seeded() else None
        self._script = _mark_of_script(snapshot)
        self.look_again()

    def look_again(self) -> None:
        """For when the snapshot has grown, or has another start."""
        self._numbers = _numbers_in(self._snapshot)

    def _find(self, inventory: Inventory, changes: Iterable[Change] = ()) -> dict[str, _Draw]:
        found = dict(_seeds_in(self._snapshot)) | _left_alone(self._numbers, changes)
        for name, mark in self._incidentals.marks().items():
            found[name] = _Draw(mark, _weights_of(inventory.modules.get(name)))
        return {name: draw for name, draw in found.items() if not self._snapshot.is_ignored(name)}

    def to_save(self, inventory: Inventory, changes: Iterable[Change]) -> dict[str, Any]:
        draws = self._find(inventory, changes)
        if not draws:
            return {}
        sizes = {name: sum(map(_size_of, draw.values)) for name, draw in draws.items()}
        values, room = {}, _MOST_BYTES if self._seed is None else _MOST_BYTES_WITH_A_SEED
        for name in sorted(sizes, key=sizes.__getitem__):
            room -= sizes[name]
            if room >= 0 and draws[name].values:
                values[name] = draws[name].values
        marks = {name: draw.mark for name, draw in draws.items()}
        return SavedDraws(self._script, _process(), self._seed, marks, values)._asdict()

    def load(self, stored: Mapping[str, Any], inventory: Inventory, is_edited: bool) -> list[str]:
        """Put back what was drawn, unless anything looks edited, as they may be related. Returns what to warn of."""
        saved = SavedDraws(**stored)
        draws = self._find(inventory)
        others = [name for name, mark in saved.marks.items() if name in draws and draws[name].mark != mark]
        is_same_script = saved.script == self._script and saved.process != _process() and not is_edited
        drawn = _drawn_among(others, saved, draws) if is_same_script else []
        has_same_seed = saved.seed is not None and saved.seed == self._seed
        if has_same_seed and any(draws[name].key is WHOLE for name in drawn):
            return others  # NumPy may have had no seed, or a file may have other weights now.
        for name in drawn:
            self._put_back(name, draws[name], saved.values[name], inventory)
        if drawn:
            self._seed = saved.seed
            self.look_again()
        return [] if has_same_seed else sorted(set(others) - set(drawn))

    def _put_back(self, name: str, draw: _Draw, values: list[Any], inventory: Inventory) -> None:
        """From now on these count as what the script gave."""
        side = draw.side
        if side is None:
            for weight, value in zip(draw.values, values, strict=True):
                copy_into(weight, value)
            self._incidentals.note_start(inventory, [name])
            return
        side.put(draw.key, values[0])
        if draw.key is not WHOLE:
            side.before[draw.key] = values[0]
            return
        side.kept = None
        if type(side.thing) is list:
            side.before = side.parts()
        self._snapshot.note_contents([side])


def _numbers_in(snapshot: RunSnapshot) -> list[_Draw]:
    """The tensors, arrays and long lists of numbers, but for samples."""
    found, samplers = [], set(map(id, snapshot.samplers))
    for side in snapshot.sides:
        node = side.node
        if node.holds_samples or (node.unit is not None and node.unit.is_tool):
            continue
        if type(side.thing) is list and _is_list_of_numbers(side.before):
            mark, values = start_values.mark_of(side.before), [side.before]
        elif _is_tensor_or_array(side) and not _is_typed(side):
            mark = start_values.mark_of(repr(side.full_mark))
            values = [side.thing] if _holds_numbers(side.thing) else []
        else:
            continue
        goes_with_samples = any(id(step.thing) in samplers for step in (node.root, *node.path()))
        found.append(_Draw(mark, [] if goes_with_samples else values, side))
    return found


def _is_tensor_or_array(side: Side) -> bool:
    return isinstance(side.kind, (kinds.Dense, kinds.Array))


def _is_list_of_numbers(items: Any) -> bool:
    return _FEWEST_ELEMENTS <= len(items) <= _MOST_ELEMENTS and {int, float, bool}.issuperset(map(type, items))


def _is_typed(side: Side) -> bool:
    """A mask or a few small integers may be drawn too."""
    return side.first_text is not None and not start_values.has_only_integers(side.first_text)


def _left_alone(draws: list[_Draw], changes: Iterable[Change]) -> dict[str, _Draw]:
    """One that the run has only moved to a device comes from the script too."""
    changes = [change for change in changes if not start_values.is_converted(change)]
    gone = {id(change.first) for change in changes if change.key is not WHOLE}
    gone.update(id(change.side.thing) for change in changes if change.key is WHOLE or type(change.side.thing) is list)
    found = {}
    for draw in draws:
        assert draw.side is not None
        node = draw.side.node
        if node.address is not None and not any(id(step.thing) in gone for step in (node.root, *node.path())):
            found[node.address] = draw
    return found


def _size_of(value: Any) -> int:
    return _BYTES_OF_AN_ENTRY + (8 * len(value) if type(value) is list else getattr(value, "nbytes", 0))


def _holds_numbers(thing: Any) -> bool:
    if isinstance(thing, Tensor):
        return type(thing) in (Tensor, torch.nn.Parameter) and is_dense(thing) and not thing.is_complex()
    return is_plain_array(thing)


def _weights_of(module: torch.nn.Module | None) -> list[Any]:
    weights = [] if module is None else [*module.parameters(), *module.buffers()]
    return [weight.detach() for weight in weights] if all(map(_holds_numbers, weights)) else []


def _seeds_in(snapshot: RunSnapshot) -> Iterator[tuple[str, _Draw]]:
    """The long numbers in samplers. A seed for torch is no seed for the clock, or for Python's generator."""
    for sampler in snapshot.samplers:
        node = snapshot.nodes.get(id(sampler))
        if node is None or not node.sides:
            continue
        side = node.sides[0]
        for key, value in pairs(side.before):
            if key not in side.changed and _may_be_a_seed(value):
                yield str(node.name_of(key)), _Draw(str(value), [value], side, key)


def _may_be_a_seed(value: Any) -> bool:
    """A size is round: it has few digits before its zeros, in decimal or in binary."""
    if type(value) is not int or value < _SMALLEST_SEED:
        return False
    return len(str(value).rstrip("0")) > 4 and len(f"{value:b}".rstrip("0")) > 10


def _process() -> str:
    return f"{_INTERPRETER} {os.getpid()}"


def _mark_of_script(snapshot: RunSnapshot) -> str:
    files = [packages.own_dict(module).get("__file__") for module in snapshot.reach.own_modules()]
    code = sorted(_mark_of_file(file) for file in files if type(file) is str)
    samples = [side for side in snapshot.sides if side.node.holds_samples and _is_tensor_or_array(side)]
    marks = [repr(side.sample_mark if side.full_mark is ABSENT else side.full_mark) for side in samples]
    return start_values.mark_of([sys.orig_argv[1:], code, marks])


@functools.cache  # The process goes on with the code that it has read.
def _mark_of_file(file: str) -> str:
    with suppress(OSError):  # as in a notebook
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return ""


def _drawn_among(names: list[str], saved: SavedDraws, draws: Mapping[str, _Draw]) -> list[str]:
    verdicts = {name: set(_verdicts(saved.values.get(name), draws[name].values)) for name in names}
    if any(False in own for own in verdicts.values()):
        return []
    return [name for name in names if True in verdicts[name]]


def _verdicts(saved: list[Any] | None, live: list[Any]) -> Iterable[bool | None]:
    if saved is None or len(saved) != len(live):
        return [False]
    return map(_is_another_draw, saved, live)


def _is_another_draw(old: Any, new: Any) -> bool | None:
    """Two draws have the same mean and spread, and are unrelated. An edited formula or file is not. None if unsure."""
    if type(old) is int:
        return type(new) is int
    if type(old) is list:
        old, new = (torch.as_tensor(values, dtype=torch.float64) for values in (old, new))
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    a, b = _sample_of(old), _sample_of(new)
    if len(a) < _FEWEST_ELEMENTS or torch.equal(a, b):
        return None
    middle = (a + b).mean() / 2
    correlation = torch.corrcoef(torch.stack([a, b]))[0, 1]
    are_unrelated = bool(correlation.abs() <= _MOST_ERRORS / math.sqrt(len(a)))
    return are_unrelated and _have_one_mean(a, b) and _have_one_mean((a - middle).abs(), (b - middle).abs())


def _sample_of(values: Any) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values.astype(float, order="C"))
    return spread(tensor, _MOST_ELEMENTS).cpu().double()


def _have_one_mean(a: Tensor, b: Tensor) -> bool:
    error = ((a.var() + b.var()) / len(a)).sqrt()
    return bool((a.mean() - b.mean()).abs() <= _MOST_ERRORS * error)
