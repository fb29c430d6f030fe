"""What a ``Trainer`` can tell from a loss function: how much its batches count, and what there is to train in it."""

from typing import Any

from torch import Tensor, nn

from ..base.errors import warn
from ..drivers.iteration.weighing import LossShare

_USUAL_IGNORED = -100


class TargetShare(LossShare):
    """torch's losses over classes divide by the weights of the targets that they do not ignore."""

    def __init__(self, loss: nn.CrossEntropyLoss | nn.NLLLoss) -> None:
        self._loss = loss

    def __call__(self, batch: Any, samples: int) -> float:
        targets = batch[1] if isinstance(batch, (tuple, list)) and len(batch) == 2 else None
        if not isinstance(targets, Tensor) or not samples:
            return 1
        weights, ignored = self._loss.weight, self._loss.ignore_index
        if targets.is_floating_point() or targets.is_nested:
            return 1 if targets.ndim < 3 else targets[0, 0].numel()
        if weights is None and ignored == _USUAL_IGNORED and targets.ndim == 1 and not targets.is_cpu:
            return 1  # Looking would make each batch of a plain classifier wait for the device.
        if weights is None and targets.ndim == 1 and samples <= 512:  # much quicker than any kernel
            total: float = targets.shape[0] - targets.tolist().count(ignored)
        elif weights is None:
            total = int((targets != ignored).sum())
        else:
            counted = targets != ignored
            # A target that is out of range is for the loss to complain of.
            total = float(weights.to(targets.device)[targets[counted].long().clamp(0, len(weights) - 1)].sum())
        return total // samples if not total % samples else total / samples


def share_of(loss_fn: Any) -> LossShare | None:
    is_known = getattr(type(loss_fn), "forward", None) in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
    return TargetShare(loss_fn) if is_known and loss_fn.reduction == "mean" else None


def warn_of_own_step(loss_fn: Any) -> None:
    """For a trainer that joins batches into one update, and cannot see which targets its loss gets."""
    if share_of(loss_fn) and (loss_fn.weight is not None or loss_fn.ignore_index != _USUAL_IGNORED):
        warn(
            f"This {type(loss_fn).__name__} has class weights or an ignore_index, and with a step of its own the "
            "Trainer cannot tell how much a batch counts for it. It goes by samples, so an update is not that of one "
            "large batch. Give fit a weight=, such as the sum of the weights of the batch's targets."
        )


def own_parameters(loss_fn: Any, model: nn.Module) -> list[nn.Parameter]:
    """Those to train with the model's. A network in eval mode, as in a perceptual loss, is probably meant to stay."""
    known, trained, resting = set(map(id, model.parameters())), [], []
    for path, part in loss_fn.named_modules() if isinstance(loss_fn, nn.Module) else ():
        for name, parameter in part.named_parameters(path, recurse=False):
            if parameter.requires_grad and id(parameter) not in known:
                known.add(id(parameter))
                trained.append(parameter) if part.training else resting.append(name)
    if resting:
        warn(
            f"{type(loss_fn).__name__} has trainable parameters in eval mode, such as {resting[0]}, which are not "
            "trained. Call train() on it to train them, or requires_grad_(False) to say that they are frozen."
        )
    return trained
