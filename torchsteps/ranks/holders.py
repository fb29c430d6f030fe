"""Which ranks hold each tensor of a stage."""

import collections
import enum
import math
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..support import torch_private_ranks
from ..support.errors import PipeError
from ..support.modules import is_flat_sharded, is_fully_sharded, own_tensors
from ..support.tensors import is_sharded, local
from .group import Members, Ranks
from .mesh import Mesh
from .parallelism import fsdp_parameters


class Engine(enum.Enum):
    """What of the script's sees to a parameter's gradient."""

    FSDP = enum.auto()
    DDP = enum.auto()
    IGNORED = enum.auto()  # The script has told its DDP to leave that as it is.


class _Route(NamedTuple):
    """The engine of a parameter."""

    engine: Engine | None = None
    seat: tuple[int, ...] = ()  # this rank's places in the process groups over which that averages
    averages_over: int | None = None  # so many ranks, if that is all that the script has said of its divisor


_IGNORED = _Route(Engine.IGNORED)


class Holding(NamedTuple):
    """How the ranks hold one tensor. For a DTensor, that is this rank's shard."""

    copies: Ranks  # They have the same values.
    peers: Ranks  # Their gradients are to be added up, as the script's engine does not do that.
    divisor: int  # for that sum
    engine: Engine | None = None


class _Entry(NamedTuple):
    """What a rank tells the others of a tensor."""

    name: str
    is_parameter: bool
    form: str
    piece: Hashable  # It is equal on the ranks that have the same values.
    seat: tuple[int, ...]  # its places in the process groups over which the script's engine averages


class Holders:
    """A tensor that was not there to be looked at, such as a new layer's, is on all ranks of the part.

    Attributes:
        wrappers: The script's DDP wrappers.
        beside_wrappers: The ids of the parameters that the script has kept out of those, as each rank's own.
        sparse: The ids of the parameters whose layers give sparse gradients.
        has_shards: Whether any tensor is a DTensor.
        has_flat_shards: Whether any is a shard of ``FullyShardedDataParallel``.
        has_divide_factor: Whether the script has told FSDP by what to divide the ranks' gradients.
        has_own: Whether some parameter is not on all ranks of the part, other than as a DTensor in a model group.
        talks_in_backward: Whether the ranks of a data group may wait for each other in every backward pass.
    """

    def __init__(self, mesh: Mesh, beside_wrappers: Set[int] = frozenset()) -> None:
        self._mesh = mesh
        self.beside_wrappers = beside_wrappers
        self.usual = Holding(mesh.alike, mesh.data, mesh.data.size)
        self._others: dict[int, tuple[Tensor, Holding]] = {}
        self.wrappers: list[DistributedDataParallel] = []
        self.sparse: set[int] = set()
        self.has_shards = self.has_flat_shards = self.has_own = self.talks_in_backward = False
        self.has_divide_factor = False

    @property
    def has_others_elsewhere(self) -> bool:
        """Whether other ranks hold parameters that no DTensor of this rank tells of."""
        return self.has_own or self.has_flat_shards or (self._mesh.has_parts and self._mesh.model.size > 1)

    def of(self, tensor: Tensor) -> Holding:
        return self._others[id(tensor)][1] if id(tensor) in self._others else self.usual

    def is_mixed(self, tensor: Tensor) -> bool:
        """Whether a backward pass may leave a gradient on it that holds those of other ranks' batches."""
        holding = self.of(tensor)
        return holding.engine is Engine.FSDP or (holding.engine is None and holding.peers.size < self._mesh.data.size)

    def look_at(self, parts: list[nn.Module], tensors: Mapping[str, Tensor], stage: str) -> None:
        """All ranks call this, with the layers of a stage and all its tensors by name."""
        wrappers = [part for part in parts if isinstance(part, DistributedDataParallel)]
        self.wrappers += [wrapper for wrapper in wrappers if wrapper not in self.wrappers]
        self.sparse.update(_sparse_weights(parts))
        self.has_shards |= any(map(is_sharded, tensors.values()))
        self.has_divide_factor |= any(map(torch_private_ranks.has_divide_factor, filter(is_fully_sharded, parts)))
        own = own_tensors(parts) | self.beside_wrappers
        engines = dict.fromkeys(self.beside_wrappers, _IGNORED) | _engines(parts, wrappers, own)
        flat = _flat_shards(parts)
        self.has_flat_shards |= bool(flat)
        pieces: dict[int, Hashable] = dict.fromkeys(own, ("rank", self._mesh.world.rank))
        pieces |= flat
        entries = [_entry(name, x, pieces.get(id(x)), engines.get(id(x), _Route()).seat) for name, x in tensors.items()]
        of_all = self._mesh.world.gather(entries)
        copies, peers = self._group_ranks(of_all, stage)
        groups = self._mesh.world.subgroups({*copies.values(), *peers.values()})
        rank = self._mesh.world.rank
        for entry, tensor in zip(entries, tensors.values(), strict=True):
            route = engines.get(id(tensor), _Route())
            self._note(tensor, route, groups[copies[entry.name, rank]], groups[peers[entry.name, rank]])
        self.has_own |= self._finds_own(of_all, copies, stage)
        self.talks_in_backward |= self.has_own or any(route.engine is Engine.FSDP for route in engines.values())

    def _note(self, tensor: Tensor, route: _Route, copies: Ranks, peers: Ranks) -> None:
        """An expert gets gradients from the batches of the whole data group, even if FSDP averages over fewer ranks."""
        divisor = self._mesh.data.size
        if route.engine is not None:
            divisor = divisor // route.averages_over if route.averages_over else peers.size
        holding = Holding(copies, peers, divisor, route.engine)
        is_news = route.engine is not None or self.of(tensor).engine is None  # Another stage may have the wrapper.
        if is_news and (holding != self.usual or is_sharded(tensor)):
            self._others[id(tensor)] = tensor, holding

    def _group_ranks(
        self, of_all: list[list[_Entry]], stage: str
    ) -> tuple[dict[tuple[str, int], Members], dict[tuple[str, int], Members]]:
        """For each name on each rank, the ranks with its copies, and its peers."""
        mesh = self._mesh
        forms: dict[Any, tuple[int, str]] = {}
        copies, peers = collections.defaultdict(list), collections.defaultdict(list)
        for rank, entries in enumerate(of_all):
            for name, _, form, piece, seat in entries:
                first, known = forms.setdefault((name, mesh.parts[rank]), (rank, form))
                if form != known:
                    raise _other_forms(name, stage, {first: known, rank: form})
                copies[name, piece, mesh.parts[rank]].append(rank)
                peers[name, piece, mesh.columns[rank], seat].append(rank)
        return _by_rank(copies), _by_rank(peers)

    def _finds_own(self, of_all: list[list[_Entry]], copies: dict[tuple[str, int], Members], stage: str) -> bool:
        """The answer is the same on all ranks."""
        mesh = self._mesh
        sizes = collections.Counter(mesh.parts)
        named = collections.Counter((x.name, mesh.parts[rank]) for rank, entries in enumerate(of_all) for x in entries)
        found = False
        for rank, entries in enumerate(of_all):
            parameters = [entry for entry in entries if entry.is_parameter]
            part, size = mesh.parts[rank], sizes[mesh.parts[rank]]
            own = [x for x in parameters if named[x.name, part] < size or _differs(x, copies[x.name, rank], mesh)]
            if own and own == parameters and all(entry.piece is None for entry in own):
                raise _nothing_in_common(rank, stage)
            found |= bool(own)
        return found

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give each the values that the first rank with a copy has."""
        by_group: dict[Ranks, list[Tensor]] = collections.defaultdict(list)
        for tensor in tensors:
            if not nn.parameter.is_lazy(tensor):
                by_group[self.of(tensor).copies].append(local(tensor.data))
        for ranks in sorted(by_group, key=lambda ranks: ranks.members):
            ranks.broadcast(by_group[ranks])


def _entry(name: str, tensor: Any, piece: Hashable, seat: tuple[int, ...]) -> _Entry:
    """``piece`` is given for a plain tensor that is known to differ between ranks."""
    entry = _Entry(name, isinstance(tensor, nn.Parameter) or tensor.requires_grad, "", piece, seat)
    if piece is not None:
        return entry
    if nn.parameter.is_lazy(tensor):
        return entry._replace(form="that is lazy")
    entry = entry._replace(form=f"{tuple(tensor.shape)} {tensor.dtype}")
    if not is_sharded(tensor):
        return entry
    places = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    return entry._replace(piece=("shard", *(None if how.is_replicate() else at for at, how in places)))


def _sparse_weights(parts: list[nn.Module]) -> list[int]:
    return [id(part.weight) for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse]


def _flat_shards(parts: list[Any]) -> dict[int, Hashable]:
    found: dict[int, Hashable] = {}
    for wrapper in filter(is_flat_sharded, parts):
        parameters, (group, *_) = torch_private_ranks.flat_parameters(wrapper)
        is_whole = wrapper.sharding_strategy.name == "NO_SHARD"
        found |= dict.fromkeys(map(id, parameters), ("shard", None if is_whole else group.rank()))
    return found


def _differs(entry: _Entry, copies: Members, mesh: Mesh) -> bool:
    """Whether the ranks of a data group have different values under its name, other than as FSDP's shards."""
    if isinstance(entry.piece, tuple) and entry.piece[0] == "shard":
        return not entry.seat and len({mesh.shares[rank] for rank in copies}) < mesh.data.size
    return entry.piece is not None and mesh.alike.size > 1


def _by_rank(groups: Mapping[Any, list[int]]) -> dict[tuple[str, int], Members]:
    found = {}
    for (name, *_), ranks in groups.items():
        members = tuple(ranks)
        found.update({(name, rank): members for rank in members})
    return found


def _engines(parts: list[nn.Module], wrappers: list[DistributedDataParallel], own: set[int]) -> dict[int, _Route]:
    """By the id of a parameter."""
    found: dict[int, _Route] = {}
    for wrapper in wrappers:
        found |= {id(x): _IGNORED for x in wrapper.parameters() if id(x) in own}
        route = _Route(Engine.DDP, (wrapper.process_group.rank(),))
        found |= dict.fromkeys(map(id, torch_private_ranks.exchanged_by(wrapper)), route)
    for part in parts:
        has_factor = is_fully_sharded(part) and torch_private_ranks.has_divide_factor(part)
        for parameters, groups in fsdp_parameters(part):
            size = None if has_factor else math.prod(group.size() for group in groups)
            route = _Route(Engine.FSDP, tuple(group.rank() for group in groups), size)
            found |= dict.fromkeys(map(id, parameters), route)
    return found


def _other_forms(name: str, stage: str, forms: dict[int, str]) -> PipeError:
    lines = "".join(
        f"\n  rank {rank} has a tensor {form or 'of its own'} in stage {stage!r}" for rank, form in forms.items()
    )
    return PipeError(
        f"The ranks have different modules. For {name},{lines}\nBuild the same ones on every rank. "
        "If each is to have its own, give it another name on each, or say with run(mesh=...) which ranks split the "
        "model."
    )


def _nothing_in_common(rank: int, stage: str) -> PipeError:
    return PipeError(
        f"The ranks have different modules in stage {stage!r}: rank {rank} has no parameter that all others have. "
        'Build the same ones on every rank. If they are parts of one model, pass run(mesh=...) with a dimension "pp".'
    )
