"""Whether the ranks that should hold the same weights do."""

from collections import defaultdict

from torch import Tensor, nn

from ...drivers.iteration.iteration import Iteration, bare_tensors
from ...engine.context.active_run import ActiveRun
from ...engine.context.place import Level
from ...engine.pieces.inventory import Inventory
from ...results.values import join
from ...state.addresses import shown
from ...state.digest import digest
from ...support.modules import parameters_of
from ...support.tensors import is_sharded, local
from .comparing import first_few, ranks_in_words
from .trace import Copy, Moment, ProcessTrace

_CAUSES = [
    "Likely causes:",
    "- A step, a hook or an op changes weights by its own batch, rank or random numbers, as nn.Embedding does with "
    "max_norm. Average such a change over the ranks, or keep the tensor in a buffer.",
    "- A layer gets its weights during the run, as a lazy one does, from each rank's own random numbers.",
    "- Under tensor parallelism, a plain parameter is used on sharded activations, so each rank has only a part of its "
    "gradient. Make it a DTensor, as SequenceParallel does.",
    "- Ranks that work on one batch compute other gradients, by random numbers of their own or by kernels that are not "
    "deterministic.",
]


def read_copies(run: ActiveRun, inventory: Inventory) -> list[Copy]:
    """The weights of the stages that other ranks have too. Buffers are left out, as the run itself makes them equal."""
    if run.mesh.world.size == 1:
        return []
    copies = []
    for name, tensor in _weights_of_stages(run, inventory).items():
        holding = run.holders.of(tensor)
        is_unknown = is_sharded(tensor) and holding is run.holders.usual  # It was made during the run.
        if holding.copies.size > 1 and not is_unknown:
            copies.append(Copy(name, holding.copies.members, digest(local(tensor.detach()))))
    return copies


def _weights_of_stages(run: ActiveRun, inventory: Inventory) -> dict[str, Tensor]:
    named = {id(x): (shown(name.replace(":", ".")), x) for name, x in inventory.tensors().items()}
    weights: list[Tensor] = []
    for place in run.places:
        if isinstance(place.piece, Iteration):
            for name, tensor in bare_tensors(place.piece.module).items():
                named.setdefault(id(tensor), (join(place.piece.loop_position.loop.stage, name or "module"), tensor))
                weights.append(tensor)
        elif place.scope.level is Level.STEP:
            weights += place.piece.parameters(recurse=False)
    for stage in run.stages:
        weights += parameters_of(stage.optimizers)
        for module in stage.own_modules():
            weights += module.parameters()
    found = {}
    for number, tensor in enumerate(weights):
        if not nn.parameter.is_lazy(tensor):
            name, _ = named.setdefault(id(tensor), (f"tensor {number} of shape {tuple(tensor.shape)}", tensor))
            found[name] = tensor
    return found


def unequal_copies(trace: ProcessTrace) -> list[str]:
    """Where copies first differ and what may be the cause, if they do."""
    for moment in trace.moments:
        if unequal := _unequal_at(moment):
            name, camps = unequal[0]
            ranks = " against ".join(map(ranks_in_words, camps))
            lines = [f"They part at {moment}, in {name}: {ranks}."]
            if others := list(dict.fromkeys(other for other, _ in unequal if other != name)):
                lines.append(f"These differ there too: {first_few(others, 3)}.")
            return lines + _CAUSES
    return []


def _unequal_at(moment: Moment) -> list[tuple[str, list[list[int]]]]:
    """The name of each such weight, and its ranks, with those together that agree."""
    ranks_by_digest: dict[tuple[str, tuple[int, ...]], dict[bytes, list[int]]] = defaultdict(dict)
    for rank, copies in moment.copies.items():
        for copy in copies:
            ranks_by_digest[copy.name, copy.ranks].setdefault(copy.digest, []).append(rank)
    return [(name, list(camps.values())) for (name, _), camps in ranks_by_digest.items() if len(camps) > 1]
