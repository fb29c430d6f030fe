"""Refusing a step that would cut the sequences of different batches as if they were one."""

import functools
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...data import fingerprints
from ...engine.context.context import running
from ...ranks.parallelism import members_of
from ...support import torch_private_ranks
from ...support.errors import PipeError
from ...support.patching import StandIn, standing_in

_CURE = (
    "Let FSDP or DDP span those ranks too. Split the data yourself, so that they get the same part, as in "
    'DistributedSampler(data, mesh["dp"].size(), mesh["dp"].get_local_rank()), and pass Iteration(..., sharded=True).'
)


def checking_context_parallelism() -> AbstractContextManager[None]:
    """No module shows it, so it is seen only when a step turns it on. That is looked at as each pass begins."""
    return standing_in([_stand_in()] if "torch.distributed.tensor" in sys.modules else [])


@functools.cache
def _stand_in() -> StandIn:
    owner, name = torch_private_ranks.sequence_cutter()
    original = getattr(owner, name)

    def cut(mesh: Any, buffers: list[Any], *args: Any, **kwargs: Any) -> Any:
        if running.run.mesh.world.size > 1 and running.run.loop.batches_done == 0:
            _check(mesh.get_group(), [buffer for buffer in buffers if isinstance(buffer, Tensor)])
        return original(mesh, buffers, *args, **kwargs)

    return StandIn(owner, name, original, cut)


def _check(group: Any, tensors: list[Tensor]) -> None:
    members = members_of(group)
    begins = f"The step uses context parallelism over the ranks {list(members)}"
    if not set(members) <= set(running.run.mesh.data.members):
        raise PipeError(f'{begins}, but nothing averages their gradients. In mesh=, they count as "dp". {_CURE}')
    prints: list[Any] = [None] * len(members)
    dist.all_gather_object(prints, fingerprints.whole_prints(tensors), group)
    if any(own != prints[0] for own in prints):
        raise PipeError(f"{begins}, but they have different batches. {_CURE}")
