"""What a ``Trainer`` can tell from a loss function: what there is to train in it."""

from torch import nn

from ..support.errors import warn


def own_parameters(loss_fn: nn.Module, model: nn.Module) -> list[nn.Parameter]:
    """Those to train with the model's. A network in eval mode, as in a perceptual loss, is probably meant to stay."""
    known = set(map(id, model.parameters()))
    trained = []
    resting = []
    for path, part in loss_fn.named_modules():
        for name, parameter in part.named_parameters(path, recurse=False):
            if not parameter.requires_grad or id(parameter) in known:
                continue
            known.add(id(parameter))
            if part.training:
                trained.append(parameter)
            else:
                resting.append(name)
    if resting:
        warn(
            f"{type(loss_fn).__name__} has trainable parameters in eval mode, such as {resting[0]}, which are not "
            "trained. Call train() on it to train them, or requires_grad_(False) to say that they are frozen."
        )
    return trained
