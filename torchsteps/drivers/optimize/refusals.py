"""The mistakes that ``Optimize`` refuses, and the words for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...engine.context.context import running
from ...engine.pieces.attached_state import stateful_attributes
from ...engine.pieces.piece import Piece
from ...engine.pieces.slot import label_of
from ...engine.pieces.updater import Updater, scope_of
from ...results.values import loss_of
from ...steps import Step
from ...support.argument_checks import as_builtin, signature_of
from ...support.errors import PipeError, warn
from ...support.modules import load_state, parameters_of, refuse_flat_shards, state_of
from ...support.tensors import describe
from ..iteration.iteration import Iteration, bare_tensors


def as_optimizers(given: Any) -> list[Optimizer]:
    given = as_builtin(given)
    optimizers = list(given) if isinstance(given, (list, tuple)) else [given]
    for optimizer in optimizers or [given]:
        if isinstance(optimizer, type):
            name = optimizer.__name__
            raise PipeError(f"{name} is a class, and Optimize needs an instance. Write {name}(model.parameters()).")
        if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
            raise PipeError(
                f"Optimize takes a torch optimizer or a list of them, not {describe(optimizer)}. "
                "Write ts.Optimize(torch.optim.Adam(model.parameters()))."
            )
    held = [set(map(id, parameters_of([optimizer]))) for optimizer in optimizers]
    if sum(map(len, held)) > len(set().union(*held)):
        raise PipeError(
            "Two optimizers in the list share a parameter, which would be updated twice. Give each parameter to one."
        )
    return optimizers


def needs_closure(optimizer: Optimizer) -> bool:
    parameter = signature_of(getattr(type(optimizer), "step", optimizer.step)).parameters.get("closure")
    return parameter is not None and parameter.default is parameter.empty


def allow_closure(optimizers: list[Optimizer], accumulate: int) -> None:
    name = type(next(filter(needs_closure, optimizers), optimizers[0])).__name__
    if accumulate > 1:
        raise PipeError(
            f"{name} evaluates each batch several times through a closure, so it cannot accumulate. "
            "Drop accumulate, and use larger batches."
        )
    if len(optimizers) > 1:
        raise PipeError(f"{name} needs a closure, so it cannot share a backward pass. Give it an Optimize of its own.")


def no_closure_in_update(optimizer: Optimizer) -> str:
    return (
        f"{type(optimizer).__name__} must evaluate the step again through a closure, which update(loss) "
        "cannot give it. Pipe a step into this Optimize."
    )


def no_closure_with_scaler(optimizer: Optimizer) -> str:
    return (
        f"{type(optimizer).__name__} needs a closure, which a gradient scaler cannot serve. "
        "Use Autocast(torch.bfloat16), which needs no scaler."
    )


def require_training_step(left: Sequence[Piece], optimize: Piece) -> None:
    steps = [piece for piece in left if isinstance(piece, Step)]
    if steps and not any(step.gradient for step in steps):
        raise PipeError(
            f"{label_of(optimize)} follows {label_of(steps[0])}, an Eval step, which computes no gradients.\n"
            "Subclass steps.Train for this stage, or use Search for gradient-free training."
        )


def loss_in(output: Any) -> Tensor:
    """The loss in a step's output, if it is one that can be learned from."""
    loss = output if type(output) is Tensor else loss_of(output)
    if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
        return loss.reshape(()) if loss.ndim else loss
    if output is None:
        raise PipeError(
            "The step returned nothing, so Optimize has no loss. End its forward with `return loss`, "
            "or return ts.NOTHING to skip a batch."
        )
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise PipeError(
            f"The loss must be a scalar, but it has the shape {tuple(loss.shape)}. Reduce it with .mean(), and if "
            "the step returns several things, put the loss first."
        )
    if isinstance(loss, (Tensor, float)):
        raise PipeError(
            "The loss has no gradient, so nothing can be learned from it. Look for .item(), .detach(), argmax, "
            "torch.no_grad() or frozen parameters on the way to it; for a loss without gradients, use Search."
        )
    raise PipeError(
        f"Optimize finds no loss in the step's output, {describe(output)}. Return the loss itself, a tuple that "
        'starts with it, or something with a "loss" key or attribute.'
    )


_WRONG_PARAMETERS = (
    "Build the optimizer from the module that is trained, after that module is complete. A tensor outside any "
    "module must be handed to Iteration, or kept on the step."
)


def unreached(optimizer: Optimizer) -> str:
    return (
        f"The optimizer ({type(optimizer).__name__}) holds none of the parameters that the loss depends on, or they "
        f"are all frozen, so no weight would change. {_WRONG_PARAMETERS}"
    )


def check_in_pipe(optimizers: list[Optimizer]) -> list[int]:
    """Check what can be seen before the first batch. Returns which parameters no piece of the pipe holds."""
    pieces = [place.piece for place in running.run.places]
    stages = [piece for piece in pieces if isinstance(piece, Iteration)]
    registered = {id(parameter) for stage in stages for parameter in stage.parameters()}
    if registered.issuperset(map(id, parameters_of(optimizers))):  # That avoids a search through the user's objects.
        return []
    tensors, far_inside = _parameters_in(pieces)
    known = set(map(id, [*tensors, *far_inside]))
    for optimizer in optimizers:
        strange = not any(id(parameter) in known for parameter in parameters_of([optimizer]))
        if strange and any(parameter.requires_grad for parameter in tensors):
            raise PipeError(
                f"The optimizer ({type(optimizer).__name__}) holds none of the parameters of the modules in this pipe, "
                f"so they would not be trained. {_WRONG_PARAMETERS}"
            )
    return [index for index, parameter in enumerate(parameters_of(optimizers)) if id(parameter) not in known]


def _parameters_in(pieces: list[Piece]) -> tuple[list[Tensor], list[Tensor]]:
    """Those that the pieces hold, and those that are in their helper objects."""
    near: list[Tensor] = []
    far: list[Tensor] = []
    for piece in pieces:
        near += piece.parameters(recurse=False)
        if isinstance(piece, Iteration):
            near += bare_tensors(piece.module).values()
        for held in stateful_attributes(piece):
            if _is_plain_module(held.item):
                (far if held.is_in_helper else near).extend(held.item.parameters())
    return near, far


def is_small(optimizers: list[Optimizer]) -> bool:
    """Whether a step is likely to spend more time in Python than in kernels."""
    weights = [parameter for parameter in parameters_of(optimizers) if not nn.parameter.is_lazy(parameter)]
    return sum(map(Tensor.numel, weights)) < 30_000 * len(weights) and all(x.ndim < 4 for x in weights)


def modules_of_stage(optimize: Updater) -> list[nn.Module]:
    loop = scope_of(optimize).loop
    pieces = [place.piece for place in running.run.places if place.scope.loop is loop]
    return [held.item for piece in pieces for held in stateful_attributes(piece) if _is_plain_module(held.item)]


def allow_second_order(optimizer: Optimizer, accumulate: int, is_scaled: bool) -> None:
    """It differentiates the gradients again, so they must be what their graph says."""
    begins = f"{type(optimizer).__name__} needs the graph of its gradients"
    if is_scaled:
        raise PipeError(f"{begins}, which the loss scaling of float16 would falsify. Use Autocast(torch.bfloat16).")
    if running.run.mesh.world.size > 1:
        raise PipeError(f"{begins}, which ranks cannot exchange, so their weights would drift apart. Use one process.")
    if accumulate > 1 and running.run.saver is not None:
        raise PipeError(
            f"{begins}, which a checkpoint cannot hold in the middle of a window. Drop accumulate, and use larger "
            "batches: they take no more memory, as a window has to keep all its graphs."
        )


def explain_missing_rates(optimizers: list[Optimizer]) -> None:
    if not running.run.mesh.is_leader:
        return
    for optimizer in optimizers:
        if any(group.get("lr") is None for group in optimizer.param_groups):
            warn(f'{type(optimizer).__name__} sets its own rate, so there is no "lr" to log. Take "lr" out of log=.')


def _is_plain_module(item: Any) -> bool:
    return isinstance(item, nn.Module) and not isinstance(item, Piece)


def follow_parameters(optimizer: Optimizer) -> None:
    """Move an optimizer's state to where its parameters have gone."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        if isinstance(parameter, Tensor) and isinstance(state, dict):
            moments = [value for name, value in state.items() if torch.is_tensor(value) and name != "step"]
            if any(moment.ndim and moment.device != parameter.device for moment in moments):
                load_state(optimizer, state_of(optimizer))
                return


def refuse_to_accumulate_flat_shards(optimize: Any) -> None:
    if running.run.holders.has_flat_shards:
        for module in modules_of_stage(optimize):
            refuse_flat_shards(module, "accumulate the gradients of")
