"""Which samples each stage has, so that a resume on another split can be refused."""

from typing import Any

from ...data import contents
from ...engine.pieces.inventory import Inventory
from ..stage_names import stages_in


class DataContents:
    """As the script has made them."""

    def __init__(self, inventory: Inventory) -> None:
        self._began = _describe(inventory)

    def left_alone(self, inventory: Inventory) -> dict[str, Any]:
        """What the run changes, such as a buffer of rollouts, is its state. The next script may make anything there."""
        now = _describe(inventory)
        for stage, began in self._began.items():
            self._began[stage] = {name: mark for name, mark in began.items() if now.get(stage, {}).get(name) == mark}
        return {stage: began for stage, began in self._began.items() if began}

    def differences(self, saved: dict[str, Any], inventory: Inventory) -> list[str]:
        """A stage that does not train may get other values: the best value then starts again."""
        lines = []
        for stage in stages_in(inventory):
            then, now = saved.get(stage.name, {}), self._began.get(stage.name, {})
            found = contents.differences(then, now, only_indices=not stage.loop.trains)
            lines += [f"stage {stage.loop.stage!r}: {line}" for line in found]
        return lines


def _describe(inventory: Inventory) -> dict[str, contents.Contents]:
    return {stage.name: type(stage.piece).data_contents(stage.piece) for stage in stages_in(inventory)}
