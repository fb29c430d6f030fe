"""Where ``verify`` stops a run."""

from .trace import Moment

_LEAST_STOPS = 4


def choose_stops(moments: list[Moment]) -> list[Moment]:
    """Early in the first pass, in a pass that does not train, around the first epoch's end, and in a later epoch."""
    # Nothing has been done at the first boundary, and nothing is left to do at the last.
    inner = [moment for moment in moments if not moment.is_end][1:-1]
    if not inner:
        return []
    chosen = {candidates[0].key for candidates in _candidates(inner) if candidates}
    for fifth in (2, 3, 1, 4, 0):
        if len(chosen) < _LEAST_STOPS:
            chosen.add(inner[len(inner) * fifth // 5].key)
    return [moment for moment in inner if moment.key in chosen]


def _candidates(moments: list[Moment]) -> list[list[Moment]]:
    """For each kind of stop, the moments that would do."""
    first_epoch = []
    later_epochs = []
    validation = []
    between_stages = []
    for moment in moments:
        if not moment.stage:
            if moment.epoch:
                between_stages.append(moment)
        elif not moment.trains:
            if moment.step:
                validation.append(moment)
        elif moment.epoch:
            later_epochs.append(moment)
        else:
            first_epoch.append(moment)
    in_window = [moment for moment in first_epoch if moment.step and not moment.stepped]
    return [
        in_window or first_epoch[2:],
        validation or first_epoch[-1:],
        between_stages,
        later_epochs[len(later_epochs) // 3 :],
    ]
