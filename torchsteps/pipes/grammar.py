"""Which piece may follow which."""

from collections.abc import Sequence

from ..base.errors import PipeError
from ..core.piece.copying import arranged
from ..core.piece.piece import Driver, Kind, Piece


def kind_of(pieces: Sequence[Piece]) -> Kind:
    """What a row of pieces comes to. Raises if no piece on its left or right could make it work."""
    kind: Kind | None = None  # None while it depends on what is yet to be put on the left
    headless = pieces[0]._kind in (Kind.OP, Kind.DRIVER)
    for index, piece in enumerate(pieces):
        if isinstance(piece, Driver):
            _check_driver(piece, kind, pieces[:index])
            kind = piece._makes or piece._takes or (Kind.STAGE if kind is Kind.ASIDE else kind)
        elif index == 0:
            kind = None if headless else piece._kind
        else:
            _check_follower(piece, kind, pieces[index - 1])
    if headless:
        return Kind.DRIVER if any(isinstance(piece, Driver) for piece in pieces) else Kind.OP
    assert kind is not None
    return kind


def _name(piece: Piece) -> str:
    return {"Branches": "A dict", "Pipeline": "A pipeline"}.get(piece._label(), piece._label())


def _check_driver(driver: Driver, kind: Kind | None, left: Sequence[Piece]) -> None:
    name = driver._label()
    if kind is Kind.RUN:
        cure = "Use one Epoch" if driver._makes is Kind.RUN else f"Put {name} before Epoch"
        raise PipeError(f"{name} follows Epoch, and only ops can. {cure}.")
    if driver._takes is Kind.STEP and kind in (Kind.STAGE, Kind.ASIDE):
        if driver._makes is Kind.STAGE:
            raise PipeError(
                f"{name} follows another Iteration. Give each its own step, and put them in a dict: "
                '{"train": step | ts.Iteration(...), "valid": other_step | ts.Iteration(...)}.'
            )
        raise PipeError(
            f"{name} follows Iteration, but it works on one batch at a time. "
            f"Put it before: step | {name}(...) | Iteration(...)."
        )
    if driver._takes is Kind.STAGE and kind is Kind.STEP:
        raise PipeError(
            f"{name} follows a step, but it repeats passes over data. "
            f"Put an Iteration between them: step | Iteration(module, data) | {name}(...)."
        )
    driver._accept([inner for piece in left for inner in arranged(piece)])


def _check_follower(piece: Piece, kind: Kind | None, previous: Piece) -> None:
    if piece._kind is Kind.OP or (piece._kind is Kind.ASIDE and kind is not Kind.STEP):
        return
    if piece._kind is Kind.STEP:
        cure = "A step starts a pipe. To run several steps on each batch, put them in a dict."
    else:
        cure = 'Put stages side by side in a dict, or run one inside another with {"name": ts.Every(n, stage)} after '
        cure += "its Iteration."
    raise PipeError(f"{_name(piece)} is {piece._kind.value}, and cannot follow {previous._label()}. {cure}")


def require_runnable(kind: Kind, pieces: Sequence[Piece]) -> None:
    if kind is Kind.STEP:
        raise PipeError(
            "This pipe has no loop, so there is nothing to run, and no pass for an accumulator to take in. "
            "Pipe the step into ts.Iteration(module, data), and put metrics after that."
        )
    if kind in (Kind.OP, Kind.DRIVER):
        raise PipeError(
            f"This pipe starts with {pieces[0]._label()}, which is no step, so it has no loop to run. Subclass "
            "ts.steps.Train or ts.steps.Eval, and start with that: step | ts.Iteration(module, data) | ..."
        )
