"""The random generators that some objects, or their code, lead to."""

from collections.abc import Callable, Mapping
from typing import Any

from ..support import randomness
from . import walk


class Generators:
    """Each goes by the way that leads to it, which is the same in the next process."""

    def __init__(self, root: Any, but: Callable[[Any], bool] = lambda thing: False) -> None:
        self.found: dict[str, Any] = {}
        for found in walk.reachable(root, but):
            if randomness.is_generator(found.thing):
                way = "/" + "/".join(str(step.key) for step in found.path() if isinstance(step.key, (str, int)))
                self.found[way + "#" * sum(name.rstrip("#") == way for name in self.found)] = found.thing

    def capture(self) -> dict[str, Any]:
        return {name: randomness.get_state(generator) for name, generator in self.found.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name in self.found.keys() & states.keys():
            randomness.set_state(self.found[name], states[name])
