"""Which piece may follow which."""

from collections.abc import Sequence

from ...support.errors import PipeError
from ..pieces.piece import Driver, Piece
from ..pieces.slot import PieceKind, kind_of, label_of, role_of
from ..pieces.tree import arranged


def kind_of_row(pieces: Sequence[Piece]) -> PieceKind:
    """What a row of pieces comes to. Raises if no piece on its left or right could make it work."""
    kind: PieceKind | None = None  # None while it depends on what is yet to be put on the left
    headless = kind_of(pieces[0]) in (PieceKind.OP, PieceKind.DRIVER)
    for index, piece in enumerate(pieces):
        if isinstance(piece, Driver):
            _check_driver(piece, kind, pieces[:index])
            kind = _kind_after(piece, kind)
        elif index == 0:
            kind = None if headless else kind_of(piece)
        else:
            _check_follower(piece, kind, pieces[index - 1])
    if headless:
        return PieceKind.DRIVER if any(isinstance(piece, Driver) for piece in pieces) else PieceKind.OP
    assert kind is not None
    return kind


def _kind_after(driver: Driver, before: PieceKind | None) -> PieceKind | None:
    if stated := role_of(driver).makes or role_of(driver).takes:
        return stated
    return PieceKind.STAGE if before is PieceKind.NESTED_STAGE else before


def _name(piece: Piece) -> str:
    return {"Branches": "A dict", "Pipeline": "A pipeline"}.get(label_of(piece), label_of(piece))


def _check_driver(driver: Driver, kind: PieceKind | None, left: Sequence[Piece]) -> None:
    name = label_of(driver)
    if kind is PieceKind.RUN:
        cure = "Use one Epoch" if role_of(driver).makes is PieceKind.RUN else f"Put {name} before Epoch"
        raise PipeError(f"{name} follows Epoch, and only ops can. {cure}.")
    if role_of(driver).takes is PieceKind.STEP and kind in (PieceKind.STAGE, PieceKind.NESTED_STAGE):
        if role_of(driver).makes is PieceKind.STAGE:
            raise PipeError(
                f"{name} follows another Iteration. Give each its own step, and put them in a dict: "
                '{"train": step | ts.Iteration(...), "valid": other_step | ts.Iteration(...)}.'
            )
        raise PipeError(
            f"{name} follows Iteration, but it works on one batch at a time. "
            f"Put it before: step | {name}(...) | Iteration(...)."
        )
    if role_of(driver).takes is PieceKind.STAGE and kind is PieceKind.STEP:
        raise PipeError(
            f"{name} follows a step, but it repeats passes over data. "
            f"Put an Iteration between them: step | Iteration(module, data) | {name}(...)."
        )
    type(driver).check_left(driver, [inner for piece in left for inner in arranged(piece)])


def _check_follower(piece: Piece, kind: PieceKind | None, previous: Piece) -> None:
    if kind_of(piece) is PieceKind.OP or (kind_of(piece) is PieceKind.NESTED_STAGE and kind is not PieceKind.STEP):
        return
    if kind_of(piece) is PieceKind.STEP:
        cure = "A step starts a pipe. To run several steps on each batch, put them in a dict."
    else:
        cure = 'Put stages side by side in a dict, or run one inside another with {"name": ts.Every(n, stage)} after '
        cure += "its Iteration."
    raise PipeError(f"{_name(piece)} is {kind_of(piece).value}, and cannot follow {label_of(previous)}. {cure}")


def require_runnable(kind: PieceKind, pieces: Sequence[Piece]) -> None:
    if kind is PieceKind.STEP:
        raise PipeError(
            "This pipe has no loop, so there is nothing to run, and no pass for an accumulator to take in. "
            "Pipe the step into ts.Iteration(module, data), and put metrics after that."
        )
    if kind in (PieceKind.OP, PieceKind.DRIVER):
        raise PipeError(
            f"This pipe starts with {label_of(pieces[0])}, which is no step, so it has no loop to run. Subclass "
            "ts.steps.Train or ts.steps.Eval, and start with that: step | ts.Iteration(module, data) | ..."
        )
