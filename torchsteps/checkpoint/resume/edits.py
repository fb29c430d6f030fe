"""The edits of a script that leave its training as it was, and so need no ``resume="force"``."""

import math
from dataclasses import dataclass, field
from typing import Any

from ...data import inspection
from ...drivers.iteration.iteration import Iteration, position_of, restart_pass
from ...drivers.optimize.optimize import Optimize
from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...support import keys
from ...support.keys import Manifest, Setting, State

Changes = dict[tuple[str, str], str]
_OF_A_VALIDATION = {Setting.BATCH_SIZE, Setting.BATCHES, Setting.LIMIT}


def added_stages(manifest: dict[str, Any]) -> list[str]:
    """Those that the saved run lacks, and that train nothing."""
    loops = running.run.loops
    return [
        loop.prefix for loop in loops if loop.prefix and not (loop.trains or loop.stage in manifest[Manifest.STAGES])
    ]


@dataclass
class Edits:
    added: set[str] = field(default_factory=set)  # the things of new stages
    validations: set[str] = field(default_factory=set)  # iterations that cut their data otherwise
    other_samples: set[str] = field(default_factory=set)  # those of them that now see other samples
    rebatched: dict[str, tuple[int, int]] = field(default_factory=dict)  # pieces, and the old and new batch size

    @property
    def names(self) -> set[str]:
        return {*self.added, *self.validations, *self.rebatched}

    def take_from(
        self, changes: Changes, inventory: Inventory, manifest: dict[str, Any], state: dict[str, Any]
    ) -> None:
        """Move what is harmless out of ``changes``."""
        stages, began = tuple(f"{stage}/" for stage in added_stages(manifest)), manifest[Manifest.EXPERIMENT]
        things = {*inventory.pieces, *inventory.comparable, *inventory.modules, *inventory.objects}
        self.added = {name for name in things if name.startswith(stages) and name not in began}
        self.added -= state[State.PIECES].keys()
        for name in self.added:
            changes.pop((name, ""), None)
        for name, piece in inventory.pieces.items():
            if isinstance(piece, Iteration) and name in began and name in state[State.PIECES]:
                own = {key for thing, key in changes if thing == name}
                *_, cursor, _ = keys.POSITION.unpack(state[State.PIECES][name][keys.EXTRA_STATE])
                old, new = keys.CURSOR.unpack(cursor)[4], getattr(piece.data, "batch_size", None)
                if type(old) is type(new) is int and old != new and manifest[Manifest.RANKS] == running.run.ranks.size:
                    own.add(Setting.BATCH_SIZE)  # The settings lack it if the data has no length.
                    changes[name, Setting.BATCH_SIZE] = f"{name}: {Setting.BATCH_SIZE} was {old}, and is now {new}"
                    if position_of(piece).loop.trains and own <= {Setting.BATCH_SIZE, Setting.BATCHES}:
                        self._rebatch(name, piece, (old, new), changes, inventory, began, state[State.PIECES])  # type: ignore[arg-type]
                if own and own <= _OF_A_VALIDATION and piece.data is not None and not position_of(piece).loop.trains:
                    self.validations.add(name)
                    self.other_samples |= (
                        {name} if own != {Setting.BATCH_SIZE} or piece.batches or piece.limit else set()
                    )
                    for key in own:
                        del changes[name, key]

    def _rebatch(
        self,
        name: str,
        iteration: Iteration,
        sizes: tuple[int, int],
        changes: Changes,
        inventory: Inventory,
        began: dict[str, Any],
        saved: dict[str, Any],
    ) -> None:
        """If each update and each pass still has the same samples."""
        (old, new), loop = sizes, position_of(iteration).loop
        places = (place for place in running.run.places if place.scope.loop is loop)
        own = {
            str(inventory.name_of(place.piece)): place.piece for place in places if isinstance(place.piece, Optimize)
        }
        if not own or own.keys() - began.keys() or iteration.limit:
            return
        counts = [(began[key][Setting.ACCUMULATE], piece.accumulate) for key, piece in own.items()]
        counts.append((began[name][Setting.BATCHES] or 0, iteration.batches or 0))
        turns = [keys.WINDOW.unpack(saved[key][keys.EXTRA_STATE][keys.OPTIMIZE_WINDOW])[0] for key in own]
        if all(then * old == now * new for then, now in counts) and not any(count * old % new for count in turns):
            self.rebatched |= dict.fromkeys([name, *own], sizes)
            for key in [(name, Setting.BATCH_SIZE), (name, Setting.BATCHES), *((x, Setting.ACCUMULATE) for x in own)]:
                changes.pop(key, None)

    def before_loading(self, inventory: Inventory, state: dict[str, Any]) -> None:
        """Count the saved places in batches of the new size."""
        for name, (old, new) in self.rebatched.items():
            piece, saved = inventory.pieces[name], state[State.PIECES][name][keys.EXTRA_STATE]
            if isinstance(piece, Iteration):
                *flags, done, stepped, in_turn, progress, cursor, losses = keys.POSITION.unpack(saved)
                cycle, taken, before, stride, _, seed, opening, _, source = keys.CURSOR.unpack(cursor)
                place = math.ceil((before + taken * stride) * old / new)
                place = min(place, inspection.length_of(piece.data) or place)
                cursor = keys.CURSOR.pack(cycle, 0, place, stride, new, seed, opening, {}, source)
                saved |= keys.POSITION.pack(
                    *flags, math.ceil(done * old / new), stepped, in_turn, progress, cursor, losses
                )
            else:
                turns, size, unit, *rest = keys.WINDOW.unpack(saved[keys.OPTIMIZE_WINDOW])
                scaled = math.ceil(size * old / new)
                saved[keys.OPTIMIZE_WINDOW] = keys.WINDOW.pack(turns * old // new, scaled, unit * size / scaled, *rest)

    def after_loading(self, inventory: Inventory) -> None:
        for name in sorted(self.validations):
            restart_pass(inventory.pieces[name])  # type: ignore[arg-type]
