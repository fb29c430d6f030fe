"""Which ranks share out the batches, and which work on one batch together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..support.errors import PipeError
from .group import Members, Ranks

Partition = list[Members]  # Each rank is in one group, and the groups are in the order of their first ranks.


@dataclass(eq=False)
class Mesh:
    """The groups that this rank is in. With plain data parallelism, ``data`` and ``alike`` are the ``world``.

    Attributes:
        world: All processes. They stop, save and fail together.
        data: They share out the batches, and average gradients and metrics.
        model: They see the same batch.
        alike: They hold the same part of the model, whole or as DTensors. Each stage of a pipeline is another part.
        parts: For each rank of the world, the number of its part.
        shares: For each, its place in its data group.
        columns: For each, the number of its data group.
    """

    world: Ranks
    data: Ranks
    model: Ranks
    alike: Ranks
    parts: list[int]
    shares: list[int]
    columns: list[int]

    @classmethod
    def of_copies(cls, world: Ranks) -> "Mesh":
        """Each rank has the whole model."""
        zeros = [0] * world.size
        return cls(world, world, Ranks(members=(world.rank,)), world, zeros, list(range(world.size)), zeros)

    @property
    def is_leader(self) -> bool:
        """Whether this is the rank that writes and warns."""
        return self.world.rank == 0

    @property
    def part(self) -> int:
        return self.parts[self.world.rank]

    @property
    def has_parts(self) -> bool:
        return self.alike.size < self.world.size


@dataclass
class Ties:
    """What the script has set up between one rank and the others. Each item is a group of ranks."""

    tensors: set[Members] = field(default_factory=set)  # along a dimension of a DTensor
    together: set[Members] = field(default_factory=set)  # see one batch, and may hold different modules
    sharded: set[Members] = field(default_factory=set)  # see different batches, as under FSDP
    apart: set[Members] = field(default_factory=set)  # see different batches, and no other rank is averaged with them
    completes: bool = False  # Ranks that ``apart`` does not connect see the same batches.


def arrange(world: Ranks, own: Ties) -> Mesh:
    """All ranks call this. Ranks that nothing ties share out the batches."""
    of_all = world.gather(own)
    apart = [group for ties in of_all for group in ties.apart]
    different = _connected(world.size, [*apart, *(group for ties in of_all for group in ties.sharded)])
    # Experts may be DTensors over ranks that have different batches.
    tensors = [group for ties in of_all for group in ties.tensors if not _is_inside(group, different)]
    model = _connected(world.size, [*tensors, *(group for ties in of_all for group in ties.together)])
    data = different if apart else _across(model)
    if any(ties.completes for ties in of_all):
        model = _across(data)
    _require_a_grid(data, model, different)
    alike = _connected(world.size, [*data, *tensors])
    shares = _places(data)
    return Mesh(
        world,
        data=world.split(data),
        model=world.split(model),
        alike=world.split(alike),
        parts=_numbers(alike),
        shares=[shares[rank] for rank in range(world.size)],
        columns=_numbers(data),
    )


def _places(partition: Partition) -> dict[int, int]:
    """For each rank, its place in its group."""
    return {rank: place for group in partition for place, rank in enumerate(group)}


def _numbers(partition: Partition) -> list[int]:
    """For each rank, the number of its group."""
    numbers = {rank: number for number, group in enumerate(partition) for rank in group}
    return [numbers[rank] for rank in range(len(numbers))]


def _connected(size: int, groups: Iterable[Members]) -> Partition:
    """The ranks that these groups connect, directly or through others."""
    group_of = {rank: frozenset({rank}) for rank in range(size)}
    for group in set(groups):
        joined = frozenset[int]().union(*{group_of[rank] for rank in group})
        group_of.update(dict.fromkeys(joined, joined))
    return sorted(tuple(sorted(group)) for group in set(group_of.values()))


def _is_inside(group: Members, partition: Partition) -> bool:
    return any(set(group) <= set(other) for other in partition if group[0] in other)


def _across(partition: Partition) -> Partition:
    """The first ranks of all groups, the second ones, and so on."""
    if len(set(map(len, partition))) > 1:
        raise _no_grid(f"they form groups of different sizes, {_listed(partition)}")
    return sorted(tuple(sorted(group)) for group in zip(*partition, strict=True))


def _require_a_grid(data: Partition, model: Partition, different: Partition) -> None:
    _across(data)
    place = _places(data)
    for group in model:
        if len({place[rank] for rank in group}) > 1:
            raise _no_grid(f"the ranks {list(group)} must see one batch, but the data groups are {_listed(data)}")
    for group in different:
        if not _is_inside(group, data):
            raise _no_grid(f"the ranks {list(group)} average their gradients, but the data groups are {_listed(data)}")


def _listed(partition: Sequence[Members]) -> str:
    return ", ".join(str(list(group)) for group in partition[:4]) + (" and more" if len(partition) > 4 else "")


def _no_grid(cause: str) -> PipeError:
    return PipeError(
        f"The ranks do not form a mesh: {cause}. Make one with init_device_mesh, and give each kind of parallelism a "
        'dimension of its own, such as mesh["dp"] and mesh["tp"].'
    )
