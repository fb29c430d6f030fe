"""Models that ``from_pretrained`` has loaded, as in transformers, diffusers and peft."""

from torch import nn


def is_pretrained(module: nn.Module) -> bool:
    """``from_pretrained`` leaves such a model in eval mode, so its mode tells nothing of what the user wants."""
    maker = next((base for base in type(module).__mro__ if "from_pretrained" in vars(base)), None)
    return maker is not None and not maker.__module__.startswith("torch.")


def is_adapter(module: nn.Module) -> bool:
    """Whether this is one of peft's wrappers, which holds a loaded model and trains weights beside it."""
    return type(module).__module__.startswith("peft.")
