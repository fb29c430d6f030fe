"""What came of one start of the script: the traces of its ranks as one, and the rank that has failed."""

import dataclasses
import pickle
import signal
from typing import NamedTuple

from .processes import Ending
from .trace import Moment, Order, ProcessTrace, Values

_OUTPUT_LINES = 25
_ENDED = (-signal.SIGTERM, -9)  # the statuses of a rank that torchrun has ended; Windows has no name for SIGKILL


class StartOutcome(NamedTuple):
    trace: ProcessTrace
    where: str = ""  # the words for the rank that has failed, if there are several
    output: str = ""  # the end of what it has printed
    status: int | None = None  # its exit status, if it has left no trace


def read_outcome(order: Order, ending: Ending) -> StartOutcome:
    size = order.ranks or 1
    files = [order.files_of(rank) for rank in range(size)]
    traces = {rank: pickle.loads(own.trace.read_bytes()) for rank, own in enumerate(files) if own.trace.exists()}
    merged = _merged(traces, names_ranks=size > 1)
    rank = _first_to_fail(size, traces, ending.statuses)
    if rank is None:
        if len({tuple(moment.key for moment in trace.moments) for trace in traces.values()}) > 1:
            merged.obstacle = "The ranks do not come to the same batch boundaries."
        return StartOutcome(merged)
    has_begun = files[rank].output.exists()
    output = files[rank].output.read_text(errors="replace") if has_begun else ending.output
    where = f" on rank {rank}" if size > 1 and has_begun else ""
    outcome = StartOutcome(merged, where, "\n".join(output.splitlines()[-_OUTPUT_LINES:]))
    if rank not in traces:
        return outcome._replace(status=ending.statuses.get(rank, 0) if ending.statuses else ending.status)
    merged.failed = traces[rank].failed
    merged.obstacle = traces[rank].obstacle
    merged.lacks_launcher = traces[rank].lacks_launcher
    return outcome


def _first_to_fail(size: int, traces: dict[int, ProcessTrace], statuses: dict[int, int]) -> int | None:
    """When one rank fails, the others fail too, or torchrun ends them."""
    for place, (rank, status) in enumerate(statuses.items()):
        was_ended = place > 0 and status in _ENDED
        if rank not in traces and not was_ended:
            return rank
    failed = [rank for rank, trace in traces.items() if trace.failed or trace.obstacle]
    failed.sort(key=lambda rank: traces[rank].ended_at)
    by_themselves = [rank for rank in failed if not traces[rank].follows_another]
    without_trace = [rank for rank in range(size) if rank not in traces]
    return next(iter(by_themselves + without_trace + failed), None)


def _merged(traces: dict[int, ProcessTrace], names_ranks: bool) -> ProcessTrace:
    """A rank's values have its number in their names, so a comparison holds each rank against the same one."""
    merged = ProcessTrace()
    moments: dict[tuple[int, ...], Moment] = {}
    for rank, trace in traces.items():
        label = rank if names_ranks else None
        merged.first |= _labelled(trace.first, label)
        for moment in trace.moments:
            shared = moments.setdefault(moment.key, dataclasses.replace(moment, values={}, copies={}))
            shared.values |= _labelled(moment.values, label)
            shared.copies |= moment.copies
        merged.line = merged.line or trace.line
        merged.folder = merged.folder or trace.folder
        merged.stages = merged.stages or trace.stages
        merged.steps_in_pass |= trace.steps_in_pass
        merged.has_read_folder |= trace.has_read_folder
        merged.cut |= trace.cut
        merged.notes += trace.notes
        for warning in trace.warnings:
            is_on_all = all(warning in other.warnings for other in traces.values())
            merged.warnings.append(warning if rank == 0 or is_on_all else f"On rank {rank}: {warning}")
    merged.moments = list(moments.values())
    return merged


def _labelled(values: Values, rank: int | None) -> Values:
    return {name._replace(rank=rank): value for name, value in values.items()}
