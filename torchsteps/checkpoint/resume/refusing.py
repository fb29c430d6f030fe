"""Deciding whether a script may resume from a checkpoint, and saying why not."""

from ...engine.context.context import running
from ...storage import store
from ...support.errors import CheckpointError, warn
from ..traits.experiment import in_words


def require_same_run(saved: store.Saved, folder: str, is_branch: bool) -> None:
    state = running.run.state
    if state.has_begun and (is_branch or state.run_id != saved.manifest.run_id):
        raise CheckpointError(
            f"This pipeline has already trained, and {saved.place if is_branch else folder} holds another run. Give "
            "it another folder, or build the pipe anew to go on from that run."
        )


def require_same_data(folder: str, lines: list[str]) -> None:
    if lines:
        raise CheckpointError(
            f"{folder} holds a run on other data, so nothing was loaded:{in_words(lines)}\nGoing on could validate "
            "on samples that were trained on. If the data is split or made at random, seed that, and start anew: call "
            "ts.seed(0) first, or pass generator=torch.Generator().manual_seed(0) to random_split. If this is another "
            'fold, give it a folder of its own. To go on with the new data, pass Checkpoint(..., resume="force").'
        )


def require_no_differences(
    saved: store.Saved, folder: str, changes: list[str], misfits: list[str], is_branch: bool
) -> None:
    differences = in_words([*changes, *misfits])
    if differences and is_branch:
        raise CheckpointError(
            f"{saved.place} does not fit this script, so nothing was loaded:{differences}\nA branch needs the same "
            'modules and stages. To go on with whatever fits, pass resume="force".'
        )
    if changes:
        raise CheckpointError(
            f"{folder} holds another experiment:{differences}\nUse another folder. Or go on "
            'from it with the new settings, with Checkpoint(..., resume="force"); or start anew, with resume=False.'
        )
    if misfits:
        raise CheckpointError(
            f"The saved state in {saved.place} does not fit the live objects, so nothing was loaded:{differences}\n"
            "If the run has pruned, parametrized, grown or made these, have the script build the same structure "
            "before run(); ts.Report.load(folder) tells how far the run has come. Or go on with whatever fits, "
            'with Checkpoint(..., resume="force"); or start anew, with resume=False.'
        )


def warn_of_differences(saved: store.Saved, lines: list[str], drops_window: bool) -> None:
    mesh, then = running.run.mesh, saved.manifest.mesh_or_copies()
    before, now = then.data_ranks, mesh.data.size
    if differences := in_words(lines):
        warn(f"Going on from {saved.place} with whatever fits, although:{differences}")
    if before != now:
        writers = "1 rank" if before == 1 else f"{before} ranks"
        are_all = before == saved.manifest.ranks and now == mesh.world.size
        cause = f"was written by {writers}" if are_all else f"had its batches shared out among {writers}"
        warn(
            f"{saved.place} {cause}, and there are now {now}. Weights, optimizers and the place in "
            "the data are kept, but the run is no longer exact: an unfinished accumulation window is dropped, and "
            "accumulators of your own cover only the rest of this pass."
        )
    elif drops_window:
        warn(f"{saved.place} was written on another mesh, so its unfinished accumulation window is dropped.")
