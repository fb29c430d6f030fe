"""Making sure that all ranks run the same pipe, from the same place."""

import difflib
from collections.abc import Sequence

from ...results.values import join
from ...support.errors import PipeError
from ..context.active_run import ActiveRun
from ..context.place import Place
from ..pieces.slot import PieceKind, kind_of, label_of, role_of
from ..protocols import PrintsAsCall


def compare_pipes(run: ActiveRun) -> None:
    """Raise if the pipes differ in what makes ranks talk to each other. Ops that only watch or write may differ."""
    state = run.state
    lines = [line for place in run.places if (line := _describe(place))]
    own = lines, state.run_id, state.seed, state.failed_mid_batch
    pipes, run_ids, seeds, failures = zip(*run.mesh.world.gather(own), strict=True)
    cure = "Build the same pipe on every rank. To run one on a single rank, pass alone=True."
    require_same("run different pipes", pipes, cure)
    state.run_id = run_ids[0]
    state.seed = seeds[0]
    state.failed_mid_batch = any(failures)


def compare_places(run: ActiveRun) -> None:
    """An error may have left some ranks a batch ahead."""
    own = [f"epoch {run.state.epoch}", *(f"stage {loop.stage!r}: {loop.batches_begun} batches" for loop in run.loops)]
    cure = "Add a Checkpoint to go back to after an error, or build the pipe again."
    require_same("were at different places when the run failed", run.mesh.world.gather(own), cure)


def require_same(fault: str, descriptions: Sequence[list[str]], cure: str, ranks: Sequence[int] = ()) -> None:
    ranks = ranks or range(len(descriptions))
    for rank, lines in zip(ranks, descriptions, strict=True):
        if lines != descriptions[0]:
            changed = [line for line in difflib.ndiff(descriptions[0], lines) if line[0] in "+-"]
            shown = "".join(f"\n  rank {ranks[0] if line[0] == '-' else rank} has {line[2:]}" for line in changed[:12])
            more = " and more" if len(changed) > 12 else ""
            raise PipeError(f"The ranks {fault}:{shown}{more}\n{cure}")


def _describe(place: Place) -> str | None:
    piece, scope = place.piece, place.scope
    names = role_of(piece).same_on_ranks
    if kind_of(piece) is PieceKind.STEP and not role_of(piece).arranges:
        text = f"a step {'with' if piece.gradient else 'without'} gradients"
    elif names is None:
        return None
    else:
        given = [f"{name}={value}" for name in names if (value := getattr(piece, name)) is not None]
        text = f"{label_of(piece)}({', '.join(given)})"
    for outer in scope.around:
        if isinstance(outer, PrintsAsCall):
            options = [item for item in outer.printed_arguments() if isinstance(item, str)]
            text += f" under {label_of(outer)}({', '.join(options)})"
    return f"{join(*scope.path)}: {text}" if scope.path else text
