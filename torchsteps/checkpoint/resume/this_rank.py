"""What a checkpoint holds for this rank, on the mesh that has written it or on another."""

import dataclasses
from typing import NamedTuple

from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...storage import file_names, store
from ...storage.manifest import Manifest
from ...support.modules import is_redundancy_free, parameters_of, plain_namer
from .. import parts
from ..parameter_names import ParameterNames
from ..parts import SavedPart
from ..saved_state import SavedState
from ..spread import Spread
from ..stored_tensors import ShardReader
from .regrouping import Regrouping, join_optimizers, joined_state


class RankView(NamedTuple):
    """A checkpoint, as if this rank had written it alone. Weights among the shards are yet to be read."""

    saved: store.Saved
    state: SavedState
    same_shares: bool  # The batches are shared out among as many ranks.
    same_mesh: bool  # Each rank also holds what it held.
    is_regrouped: bool  # This rank's modules come from several parts, or are a part of the saved ones.
    misfits: list[str]


def view_of(saved: store.Saved, inventory: Inventory) -> RankView:
    """All ranks call this."""
    return _Viewer(saved, inventory).view()


class _Viewer:
    def __init__(self, saved: store.Saved, inventory: Inventory) -> None:
        run = running.run
        self._saved, self._inventory, self._mesh = saved, inventory, run.mesh
        self._home = run.between_stages.device
        tensors = inventory.tensors()
        self._names = ParameterNames(inventory, tensors)
        self._reader = ShardReader(saved, tensors.values(), self._home)
        self._spread = Spread(inventory, tensors)
        self._then = saved.manifest.mesh_or_copies()
        self._first = parts.read_part(saved, 0, self._reader, self._home)

    def view(self) -> RankView:
        mesh, then, state = self._mesh, self._then, self._first.state
        same_shares = then.data_ranks == mesh.data.size
        source, own, same_mesh = self._find_source()
        is_regrouped = not same_mesh and (then.modules_differ or self._spread.modules_differ)
        to_join = [] if same_mesh else self._saved.manifest.own_optimizers
        misfits = self._join_own_optimizers(to_join)
        if is_regrouped:
            regrouping = Regrouping(self._saved, self._all_parts(own), self._inventory, self._names)
            own = regrouping.own_part()
            misfits += regrouping.misfits
        elif not same_mesh and then.describers:
            join_optimizers(own, self._all_parts(own))
        has_own_modules = then.modules_differ or is_regrouped
        state.take_part(own.state, with_modules=has_own_modules, known=self._inventory.objects)
        if same_shares and source:
            state.take_own_parts(self._file_of(source, without=to_join))
        if is_regrouped:
            state.own_buffers = {}
        self._read_optimizers(state)
        manifest = own.manifest if has_own_modules else self._saved.manifest
        saved = dataclasses.replace(self._saved, manifest=manifest)
        return RankView(saved, state, same_shares, same_mesh, is_regrouped, misfits)

    def _find_source(self) -> tuple[int, SavedPart, bool]:
        """The saved rank from which this one goes on, its part, and whether each rank holds what it held."""
        world, then = self._mesh.world, self._then
        same_mesh = world.first(self._is_same_mesh())
        source = world.rank if same_mesh else self._most_alike_rank()
        own = self._part_of(then.describers[source] if then.describers else 0)
        if same_mesh and then.modules_differ:
            same_mesh = all(world.gather(self._has_the_modules_of(own.manifest)))
        return source, own, same_mesh

    def _file_of(self, rank: int, without: list[str]) -> SavedState:
        state = parts.read_file(self._saved, file_names.RANK.format(rank), self._reader, self._home)
        state.objects = {name: item for name, item in state.objects.items() if name not in without}
        return state

    def _join_own_optimizers(self, names: list[str]) -> list[str]:
        """Give the first rank's state all that the ranks have kept of them. Returns a line for each that cannot be."""
        ranks, objects, misfits = self._saved.manifest.ranks, self._first.state.objects, []
        files = [file_names.STATE, *map(file_names.RANK.format, range(1, ranks))]
        have_same_parameters = not self._then.modules_differ
        for name in names:
            of_all = (self._saved.read_encoded(file, self._home)["objects"].get(name) for file in files)
            if have_same_parameters and (joined := joined_state(of_all)):
                objects[name] = parts.decode_object(joined, self._reader)
                continue
            first = objects.pop(name, None)
            if have_same_parameters and parts.has_state_by_parameter(first):
                objects[name] = first | {"state": {}}  # Its rates go on.
            misfits.append(
                f"{name}: {ranks} ranks have each kept their own state of it. On another mesh it can only start anew"
            )
        return misfits

    def _is_same_mesh(self) -> bool:
        manifest = self._saved.manifest
        if manifest.ranks != self._mesh.world.size:
            return False
        if manifest.has_pickled_shards:  # Such a checkpoint does not tell, and only FSDP could write one.
            return self._spread.is_model_spread and self._mesh.data is self._mesh.world
        return manifest.mesh == self._spread.saved_mesh()

    def _most_alike_rank(self) -> int:
        """Of the saved run: one of the same part, and with the same share of the data, as far as there are those."""
        mesh, then = self._mesh, self._then
        part = mesh.part if max(then.parts) == max(mesh.parts) else 0
        share = mesh.data.rank if then.data_ranks == mesh.data.size else 0
        return list(zip(then.parts, then.shares, strict=True)).index((part, share))

    def _part_of(self, rank: int) -> SavedPart:
        return parts.read_part(self._saved, rank, self._reader, self._home) if rank else self._first

    def _all_parts(self, own: SavedPart) -> list[SavedPart]:
        return [own, *(self._part_of(rank) for rank in parts.describers(self._saved) if rank != own.rank)]

    def _has_the_modules_of(self, manifest: Manifest) -> bool:
        """A pipeline may have been cut in other places."""
        for name, module in self._inventory.modules.items():
            keys = set(map(plain_namer(module), dict(module.named_parameters(remove_duplicate=False))))
            if keys != set(manifest.experiment.get(name, keys)):
                return False
        return True

    def _read_optimizers(self, state: SavedState) -> None:
        """Each entry is laid out as its parameter is. Those that another rank keeps are left out."""
        for name, saved in state.objects.items():
            if not parts.has_state_by_parameter(saved):
                continue
            optimizer = self._inventory.optimizers.get(name)
            is_split = optimizer is not None and is_redundancy_free(optimizer)
            kept = set(map(id, parameters_of([optimizer.optim]))) if is_split else None  # type: ignore[union-attr]
            names = parts.names_by_number(saved, state.parameters.get(name, []))
            entries = {}
            for number, entry in saved["state"].items():
                parameter = self._names.tensors.get(names.get(number, ""))
                if kept is None or parameter is None or id(parameter) in kept:
                    entries[number] = self._reader.state_for(entry, parameter)
            saved["state"] = entries
            saved["param_groups"] = self._reader.state_for(saved["param_groups"], None)
