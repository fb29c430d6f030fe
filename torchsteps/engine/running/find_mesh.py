"""Finding out, before anything is set up, how the ranks of a run work together."""

from typing import Any

from torch import nn

from ...ranks import parallelism
from ...ranks.group import Ranks
from ...ranks.mesh import Mesh, arrange
from ...ranks.parallelism import Parallelism
from ...state import walk
from ...support.errors import PipeError
from ...support.modules import is_flat_sharded, layers_of, reshard
from ...support.tensors import is_sharded
from ..context.active_run import ActiveRun
from ..pieces.slot import Slot, is_piece, role_of


def find_mesh(run: ActiveRun, world: Ranks, given: Any) -> tuple[Mesh, list[Any]]:
    """The mesh, and the script's process groups that the run uses."""
    parts = layers_of(module for stage in run.stages for module in stage.own_modules())
    optimizers = [optimizer for stage in run.stages for optimizer in stage.optimizers]
    reshard(parts)
    parallelism.refuse_steps_in_backward(optimizers)
    stages = [stage for participants in run.stages for own in participants.pipeline_stages().values() for stage in own]
    found = Parallelism(parts, optimizers, stages, given)
    return arrange(world, found.ties), found.groups


def refuse_a_part_alone(run: ActiveRun) -> None:
    """Its forward pass would wait for ranks that never come."""
    for stage in run.stages:
        tensors = (tensor for module in stage.own_modules() for tensor in module.parameters())
        is_spread = any(is_sharded(x) and x.device_mesh.size() > 1 for x in tensors)  # type: ignore[attr-defined]
        is_spread |= any(map(is_flat_sharded, layers_of(stage.own_modules())))
        if is_spread or any(x.group_size > 1 for own in stage.pipeline_stages().values() for x in own):
            raise PipeError(
                "One rank cannot run this model alone, as it has only a part of it. Leave out alone=True and call this "
                "on every rank; or build a whole model, and fill it with ts.load."
            )


def pipeline_stages_of(holders: list[Any]) -> list[Any]:
    """The ``PipelineStage`` objects that these things, or their code, can get at."""
    kind = parallelism.stage_class()
    if kind is None:
        return []
    found = walk.reachable(holders, but=_holds_no_schedule)
    return [one.thing for one in found if issubclass(type(one.thing), kind)]


def is_no_part_of_a_stage(thing: Any) -> bool:
    """Threads work on some of that, as a checkpoint is written."""
    return isinstance(thing, (Slot, ActiveRun)) or (is_piece(thing) and role_of(thing).only_observes)


def _holds_no_schedule(thing: Any) -> bool:
    return is_no_part_of_a_stage(thing) or issubclass(type(thing), (*walk.DATA, nn.Parameter))
