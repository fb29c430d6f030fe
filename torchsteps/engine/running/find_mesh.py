"""Finding out, before anything is set up, how the ranks of a run work together."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...ranks import parallelism
from ...ranks.group import Ranks
from ...ranks.mesh import Mesh, arrange
from ...ranks.parallelism import Parallelism
from ...state import walk
from ...state.find_modules import members
from ...support.errors import PipeError
from ...support.modules import is_flat_sharded, layers_of, reshard
from ...support.tensors import checksum, is_sharded
from ..context.active_run import ActiveRun
from ..pieces.inventory import Inventory
from ..pieces.slot import Slot, is_piece, label_of, role_of


def find_mesh(run: ActiveRun, world: Ranks, given: Any) -> tuple[Mesh, list[Any]]:
    """The mesh, and the script's process groups that the run uses."""
    parts = layers_of(module for stage in run.stages for module in stage.own_modules())
    optimizers = [optimizer for stage in run.stages for optimizer in stage.optimizers]
    reshard(parts)
    parallelism.refuse_steps_in_backward(optimizers)
    stages = [stage for participants in run.stages for own in participants.pipeline_stages().values() for stage in own]
    for participants in run.stages:
        _refuse_a_copy_that_no_stage_runs(participants)
    found = Parallelism(parts, optimizers, stages, given)
    return arrange(world, found.ties), found.groups


def _refuse_a_copy_that_no_stage_runs(participants: Any) -> None:
    """A schedule runs the module that its stage was built with, and not an average of that."""
    for step, stages in participants.pipeline_stages().items():
        used = dict(pair for stage in stages for pair in stage.submod.named_parameters())
        in_stages = {id(parameter) for stage in stages for parameter in stage.submod.parameters()}
        for _, module in members(participants.module):
            given = dict(module.named_parameters()) if isinstance(module, nn.Module) else {}
            if given and given.keys() == used.keys() and in_stages.isdisjoint(map(id, given.values())):
                raise PipeError(
                    f"The schedule of {label_of(step)} runs another copy of the module than Iteration was given. For "
                    "this one, build a PipelineStage and a schedule of its own, as in PipelineStage(ema.module, ...)."
                )


def own_beside_wrappers(run: ActiveRun) -> set[int]:
    """Where the script has put only some layers of a model in DDP, the other parameters that differ between the ranks.

    DLRM's tables are such. Returns their ids.
    """
    parameters: dict[tuple[str, str], Tensor] = {}
    if any(_beside_wrappers(module) for stage in run.stages for module in stage.own_modules()):
        for name, module in Inventory(run.root).modules.items():  # An average of the model is among these.
            parameters |= {(name, key): parameter for key, parameter in _beside_wrappers(module).items()}
    marks = {key: checksum(parameter) for key, parameter in parameters.items()}
    of_all = run.mesh.data.gather(marks)
    return {id(parameters[key]) for key, mark in marks.items() if any(own.get(key) != mark for own in of_all)}


def _beside_wrappers(module: nn.Module) -> dict[str, Tensor]:
    wrappers = [part for part in module.modules() if isinstance(part, DistributedDataParallel)]
    wrapped = {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
    named = module.named_parameters() if wrappers else ()
    return {key: x for key, x in named if not (id(x) in wrapped or is_sharded(x) or nn.parameter.is_lazy(x))}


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
