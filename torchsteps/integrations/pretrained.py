"""Models that ``from_pretrained`` has loaded, as in transformers, diffusers and peft."""

import json
import sys
from contextlib import suppress
from typing import Any

from torch import nn


def is_pretrained(module: nn.Module) -> bool:
    """``from_pretrained`` leaves such a model in eval mode, so its mode tells nothing of what the user wants."""
    maker = next((base for base in type(module).__mro__ if "from_pretrained" in vars(base)), None)
    return maker is not None and not maker.__module__.startswith("torch.")


def descriptions_of(module: nn.Module) -> dict[str, str]:
    """The files that transformers' ``from_pretrained`` needs beside the weights, by their names."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(module, library.PreTrainedModel):
        return {}
    model: Any = module
    found = {}
    with suppress(TypeError, ValueError):  # The script may have put something into a config that JSON cannot hold.
        own_class = next(base for base in type(module).__mro__ if not base.__module__.startswith("torch."))
        config = json.loads(model.config.to_json_string()) | {"architectures": [own_class.__name__]}
        found["config.json"] = json.dumps(config, indent=2) + "\n"
        if getattr(model, "generation_config", None) is not None:
            found["generation_config.json"] = model.generation_config.to_json_string()
    return found


def is_adapter(module: nn.Module) -> bool:
    """Whether this is one of peft's wrappers, which holds a loaded model and trains weights beside it."""
    return type(module).__module__.startswith("peft.")
