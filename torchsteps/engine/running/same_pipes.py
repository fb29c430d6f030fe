"""Making sure that all ranks run the same pipe, from the same place."""

import difflib
from collections.abc import Sequence

from ...results.values import join
from ...support.errors import PipeError
from ..context.active_run import ActiveRun
from ..context.place import Place
from ..pieces.slot import Kind, declared, kind_of, label_of, slot_of


def compare_pipes(run: ActiveRun) -> None:
    """Raise if the pipes differ in what makes ranks talk to each other. Ops that only watch or write may differ."""
    state = run.state
    own = [line for place in run.places if (line := _describe(place))], state.run_id, state.seed, state.failed_mid_batch
    pipes, run_ids, seeds, failures = zip(*run.ranks.gather(own), strict=True)
    cure = "Build the same pipe on every rank. To run one on a single rank, pass alone=True."
    require_same("run different pipes", pipes, cure)
    state.run_id, state.seed, state.failed_mid_batch = run_ids[0], seeds[0], any(failures)


def compare_places(run: ActiveRun) -> None:
    """An error may have left some ranks a batch ahead."""
    own = [f"epoch {run.state.epoch}", *(f"stage {loop.stage!r}: {loop.batches_begun} batches" for loop in run.loops)]
    cure = "Add a Checkpoint to go back to after an error, or build the pipe again."
    require_same("were at different places when the run failed", run.ranks.gather(own), cure)


def require_same(fault: str, descriptions: Sequence[list[str]], cure: str) -> None:
    for rank, lines in enumerate(descriptions):
        if lines != descriptions[0]:
            changed = [line for line in difflib.ndiff(descriptions[0], lines) if line[0] in "+-"]
            shown = "".join(f"\n  rank {0 if line[0] == '-' else rank} has {line[2:]}" for line in changed[:12])
            raise PipeError(f"The ranks {fault}:{shown}{' and more' * (len(changed) > 12)}\n{cure}")


def _describe(place: Place) -> str | None:
    piece, scope = place.piece, place.scope
    names = slot_of(piece).same_on_ranks
    if kind_of(piece) is Kind.STEP and not slot_of(piece).arranges:
        text = f"a step {'with' if piece.gradient else 'without'} gradients"
    elif names is None:
        return None
    else:
        given = [f"{name}={value}" for name in names if (value := getattr(piece, name)) is not None]
        text = f"{label_of(piece)}({', '.join(given)})"
    for outer in scope.around:
        if arguments := declared(outer, "printed_arguments"):
            text += f" under {label_of(outer)}({', '.join(item for item in arguments() if isinstance(item, str))})"
    return f"{join(*scope.path)}: {text}" if scope.path else text
