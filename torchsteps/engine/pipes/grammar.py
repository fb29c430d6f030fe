"""Which piece may follow which."""

from collections.abc import Sequence

from ...support.errors import PipeError
from ..pieces.piece import Driver, Piece
from ..pieces.slot import Kind, declared, kind_of, label_of, slot_of
from ..pieces.tree import arranged


def kind_of_row(pieces: Sequence[Piece]) -> Kind:
    """What a row of pieces comes to. Raises if no piece on its left or right could make it work."""
    kind: Kind | None = None  # None while it depends on what is yet to be put on the left
    headless = kind_of(pieces[0]) in (Kind.OP, Kind.DRIVER)
    for index, piece in enumerate(pieces):
        if isinstance(piece, Driver):
            _check_driver(piece, kind, pieces[:index])
            kind = slot_of(piece).makes or slot_of(piece).takes or (Kind.STAGE if kind is Kind.NESTED_STAGE else kind)
        elif index == 0:
            kind = None if headless else kind_of(piece)
        else:
            _check_follower(piece, kind, pieces[index - 1])
    if headless:
        return Kind.DRIVER if any(isinstance(piece, Driver) for piece in pieces) else Kind.OP
    assert kind is not None
    return kind


def _name(piece: Piece) -> str:
    return {"Branches": "A dict", "Pipeline": "A pipeline"}.get(label_of(piece), label_of(piece))


def _check_driver(driver: Driver, kind: Kind | None, left: Sequence[Piece]) -> None:
    name = label_of(driver)
    if kind is Kind.RUN:
        cure = "Use one Epoch" if slot_of(driver).makes is Kind.RUN else f"Put {name} before Epoch"
        raise PipeError(f"{name} follows Epoch, and only ops can. {cure}.")
    if slot_of(driver).takes is Kind.STEP and kind in (Kind.STAGE, Kind.NESTED_STAGE):
        if slot_of(driver).makes is Kind.STAGE:
            raise PipeError(
                f"{name} follows another Iteration. Give each its own step, and put them in a dict: "
                '{"train": step | ts.Iteration(...), "valid": other_step | ts.Iteration(...)}.'
            )
        raise PipeError(
            f"{name} follows Iteration, but it works on one batch at a time. "
            f"Put it before: step | {name}(...) | Iteration(...)."
        )
    if slot_of(driver).takes is Kind.STAGE and kind is Kind.STEP:
        raise PipeError(
            f"{name} follows a step, but it repeats passes over data. "
            f"Put an Iteration between them: step | Iteration(module, data) | {name}(...)."
        )
    declared(driver, "check_left")([inner for piece in left for inner in arranged(piece)])


def _check_follower(piece: Piece, kind: Kind | None, previous: Piece) -> None:
    if kind_of(piece) is Kind.OP or (kind_of(piece) is Kind.NESTED_STAGE and kind is not Kind.STEP):
        return
    if kind_of(piece) is Kind.STEP:
        cure = "A step starts a pipe. To run several steps on each batch, put them in a dict."
    else:
        cure = 'Put stages side by side in a dict, or run one inside another with {"name": ts.Every(n, stage)} after '
        cure += "its Iteration."
    raise PipeError(f"{_name(piece)} is {kind_of(piece).value}, and cannot follow {label_of(previous)}. {cure}")


def require_runnable(kind: Kind, pieces: Sequence[Piece]) -> None:
    if kind is Kind.STEP:
        raise PipeError(
            "This pipe has no loop, so there is nothing to run, and no pass for an accumulator to take in. "
            "Pipe the step into ts.Iteration(module, data), and put metrics after that."
        )
    if kind in (Kind.OP, Kind.DRIVER):
        raise PipeError(
            f"This pipe starts with {label_of(pieces[0])}, which is no step, so it has no loop to run. Subclass "
            "ts.steps.Train or ts.steps.Eval, and start with that: step | ts.Iteration(module, data) | ..."
        )
