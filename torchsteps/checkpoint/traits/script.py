"""All the traits of a script, as the run began with them."""

from collections.abc import Collection
from typing import Any

from ...engine.context.context import running
from ...engine.pieces.inventory import Inventory
from ...engine.protocols import KeepsBest
from ...storage.manifest import Manifest
from . import experiment, layers, schedules, twins
from .data_contents import DataContents


def best_keepers(inventory: Inventory) -> dict[str, Any]:
    """The pieces that are a ``KeepsBest``, by name."""
    found = {inventory.name_of(x.piece): x.piece for x in running.run.places if isinstance(x.piece, KeepsBest)}
    return {name: piece for name, piece in found.items() if name is not None}


class ScriptTraits:
    def __init__(self, inventory: Inventory) -> None:
        self.experiment = experiment.describe(inventory)
        self.layers = layers.describe(inventory)
        self.twins = twins.describe(inventory)
        self.schedules = {name: schedules.describe(x.scheduler) for name, x in schedules.find(inventory).items()}
        self.monitors = {name: piece.monitor for name, piece in best_keepers(inventory).items()}
        self.data = DataContents(inventory)
        self.seed = running.run.state.chosen_seed

    def take_over(self, manifest: Manifest, optional: Collection[str], edited: Collection[str]) -> None:
        """The script may have brought things as the saved run left them, and not as that began with them."""
        own = self.experiment
        self.experiment = {name: own[name] for name in optional if name in own} | manifest.experiment
        self.experiment |= {name: own[name] for name in edited if name in own}
        for name, saved in manifest.layers.items():
            if name in self.layers and not layers.differences({name: saved}, self.layers):
                self.layers[name] = saved
        self.schedules |= manifest.schedules

    def write_into(self, manifest: Manifest, inventory: Inventory, left_out: Collection[str]) -> None:
        self.layers = layers.left_alone(self.layers, layers.describe(inventory))
        manifest.experiment = {name: traits for name, traits in self.experiment.items() if name not in left_out}
        manifest.settings = experiment.settings(inventory)
        manifest.layers = self.layers
        manifest.twins = self.twins
        manifest.schedules = self.schedules
        manifest.monitors = self.monitors
        manifest.data_contents = self.data.left_alone(inventory)
        manifest.seed = self.seed
