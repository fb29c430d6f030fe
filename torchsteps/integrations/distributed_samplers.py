"""The distributed samplers of timm, Accelerate and others, which do not derive from torch's."""

from typing import Any

from torch.utils.data import Sampler

# The attributes with the number of ranks, and with this rank.
_SHARES = (("num_replicas", "rank"), ("num_processes", "process_index"))


def takes_a_share(sampler: Any, ranks: int) -> bool:
    """Whether this is a sampler that gives each of so many ranks its own part."""
    if not isinstance(sampler, Sampler):
        return False
    own = vars(sampler)
    counts = (own.get(count) for count, number in _SHARES if number in own)
    return any(type(count) is int and count == ranks for count in counts)
