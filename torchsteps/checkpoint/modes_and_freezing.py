"""What a run can switch that no ``state_dict`` holds: the modes of layers between passes, and ``requires_grad``."""

from ..engine.context.context import running
from ..engine.pieces.inventory import Inventory
from ..support.modules import plain_namer

Switches = dict[str, bool]


def describe(inventory: Inventory) -> Switches:
    resting = running.run.modes_at_rest
    found = {}
    for name, module in inventory.modules.items():
        rename = plain_namer(module)
        for key, part in module.named_modules():
            found[f"{name}:{rename(f'{key}.')}"] = resting.get(part, part.training)
        for key, parameter in module.named_parameters():
            found[f"{name}:{rename(key)}"] = parameter.requires_grad
    return found


def changed(first: Switches, now: Switches) -> Switches:
    return {name: value for name, value in now.items() if first.get(name, value) != value}


def put(inventory: Inventory, switches: Switches) -> None:
    for name, module in inventory.modules.items():
        rename = plain_namer(module)
        for key, part in module.named_modules():
            part.training = switches.get(f"{name}:{rename(f'{key}.')}", part.training)
        for key, parameter in module.named_parameters():
            wanted = switches.get(f"{name}:{rename(key)}", parameter.requires_grad)
            if wanted != parameter.requires_grad:
                parameter.requires_grad = wanted
