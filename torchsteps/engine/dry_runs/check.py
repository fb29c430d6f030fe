"""A dry run: ``run.check()``."""

import contextvars
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...results.report import Report
from ...results.values import Record
from ...state import codec
from ...state.undo import undone
from ...support import run_mode
from ...support.errors import CheckpointError, warn
from ...support.modules import parameters_of, takes_hooks
from ...support.terminal import say
from ..context.context import running
from ..pieces.copying import copy_for_pipe
from ..pieces.inventory import Inventory
from ..pieces.piece import Op, Piece
from ..pieces.updater import Updater, trained_by
from ..running.runner import Runner
from .file_redirects import files_shadowed

_MOST_NAMES = 5


def dry_run(pipeline: Piece, verbose: bool, alone: bool, mesh: Any) -> Report:
    """Run a fresh copy of the pipeline for one short epoch, and undo what that did to all that the two share."""
    trial = copy_for_pipe(pipeline)
    inspector = Inspector()
    with undone(trial, "check()"), files_shadowed():
        runner = Runner(trial, observer=inspector, alone=alone, mesh=mesh, mode=run_mode.CHECK)
        contextvars.copy_context().run(runner.execute)
        report = runner.context.report()
    if inspector.through:
        report.stop_reason = None
    else:
        inspector.findings.append(f"The check did not get to the end of the epoch: {report.stop_reason}.")
    if runner.context.rank == 0:
        for finding in inspector.findings:
            warn(finding)
        if verbose:
            say(_summary(report, inspector))
    return report


def _summary(report: Report, inspector: "Inspector") -> str:
    counts = {stage: progress.total_batches_processed for stage, progress in report.progress.items()}
    stages = ", ".join(f"{stage} {count}" for stage, count in counts.items())
    clean = inspector.through and not inspector.findings and all(counts.values())
    return f"check {'passed' if clean else 'ended with warnings'} (batches: {stages}); nothing was trained or written"


class Inspector(Op):
    """Watches a dry run from the end of the pipe, and ends it after one epoch."""

    goes_last = True

    def __init__(self) -> None:
        super().__init__()
        self.findings: list[str] = []
        self.through = False
        self._can_be_saved = True
        self._stepped: set[int] = set()  # parameters whose optimizer has stepped
        self._reached: set[int] = set()  # those that had a gradient then

    def setup(self) -> None:
        # The hooks go when the optimizers are put back. With a closure, gradients come only during the step.
        for optimizer in Inventory(running.run.root).optimizers.values():
            if takes_hooks(optimizer) and getattr(optimizer, "uses_gradients", True):
                optimizer.register_step_pre_hook(self._note_gradients)
                optimizer.register_step_post_hook(self._note_gradients)

    def _note_gradients(self, optimizer: Optimizer, *_: Any) -> None:
        parameters = parameters_of([optimizer])
        self._stepped.update(id(parameter) for parameter in parameters if parameter.requires_grad)
        self._reached.update(id(parameter) for parameter in parameters if parameter.grad is not None)

    def between_batches(self) -> None:
        if self._can_be_saved:
            try:
                codec.encode(running.run.root.state_dict(), "run.state_dict()", tensor=lambda tensor: tensor)
            except CheckpointError as error:
                self._can_be_saved = False
                self.findings.append(f"A Checkpoint could not save this run. {error}")

    def forward(self, record: Record) -> None:
        if record.ends_epoch:
            self.through = True
            self._look_at_parameters()
            self.context.stop("checked")

    def _look_at_parameters(self) -> None:
        inventory = Inventory(running.run.root)
        trainable = {name: tensor for name, tensor in inventory.tensors().items() if tensor.requires_grad}
        self._find_untrained(inventory, trainable)
        self._find_unreached(trainable)

    def _find_untrained(self, inventory: Inventory, trainable: dict[str, Tensor]) -> None:
        updated = parameters_of(inventory.optimizers.values())
        for place in running.run.places:
            if isinstance(place.piece, Updater):
                updated += trained_by(place.piece)
        held = set(map(id, updated))
        if held and (self._stepped or inventory.optimizers.keys() - inventory.in_helpers or not inventory.optimizers):
            own = [name for name in trainable if name.partition(":")[0] not in inventory.in_helpers]
            self._note(
                [name for name in own if id(trainable[name]) not in held],
                "are trainable but in no optimizer, so they will never change",
                "Hand them to an optimizer, or freeze them with requires_grad_(False), which also saves time.",
            )

    def _find_unreached(self, trainable: dict[str, Tensor]) -> None:
        reached_here = {name for name, tensor in trainable.items() if id(tensor) in self._reached}
        reached = set().union(*self.context.gather(reached_here))
        self._note(
            [name for name, tensor in trainable.items() if id(tensor) in self._stepped and name not in reached],
            "are in an optimizer but got no gradient",
            "Look for a layer that forward does not use, or a .detach() or torch.no_grad() on the way to the loss.",
        )

    def _note(self, names: list[str], fault: str, cure: str) -> None:
        if names:
            shown = ", ".join(name.replace(":", ".") for name in names[:_MOST_NAMES])
            if len(names) > _MOST_NAMES:
                shown += f" and {len(names) - _MOST_NAMES} more"
            self.findings.append(f"These parameters {fault}: {shown}. {cure}")
