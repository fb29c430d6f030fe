"""The devices of saved tensors. The files hold all of them on the CPU."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..support import devices


class Devices:
    """Gives the device for a tensor that was on the named one.

    Args:
        then: The device that the saved run trained on, if the checkpoint tells.
        now: The one that this rank trains on.
    """

    def __init__(self, then: str | None, now: torch.device) -> None:
        self._then = then or "cpu"
        self._now = now
        self.are_alike = torch.device(self._then).type == now.type

    def __call__(self, name: str) -> torch.device:
        device = torch.device(name)
        if device.type == "cpu":
            return device
        is_there = device.type == self._now.type and (device.index or 0) < devices.count()
        return device if is_there and name != self._then else self._now


class SavedDevices(NamedTuple):
    """The part ``devices`` of a state file."""

    home: str  # the device that the run trained on
    places: dict[str, dict[int, str]]  # for other parts of the file, what `places` has returned

    def move_back(self, content: dict[str, Any], now: torch.device) -> dict[str, Any]:
        """Those parts, with their tensors on the devices that stand for the saved ones."""
        device = Devices(self.home, now)
        return {part: _moved(content[part], where, device) for part, where in self.places.items()}


def places(encoded: Any, origins: dict[int, str]) -> dict[int, str]:
    """For the tensors that have an origin, by their id, that origin by their position."""
    return {number: origins[id(tensor)] for number, tensor in enumerate(_tensors(encoded)) if id(tensor) in origins}


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) is dict:
        yield from _tensors(list(value.values()))
    elif type(value) in (list, tuple):
        for item in value:
            yield from _tensors(item)


def _moved(encoded: Any, where: dict[int, str], device: Callable[[str], torch.device]) -> Any:
    copies = {id(x): x.to(device(where[number])) for number, x in enumerate(_tensors(encoded)) if number in where}

    def move(value: Any) -> Any:
        if type(value) is dict:
            return {key: move(item) for key, item in value.items()}
        return type(value)(map(move, value)) if type(value) in (list, tuple) else copies.get(id(value), value)

    return move(encoded)
