"""The parts of ``state.pt``. ``docs/format.md`` describes them."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from torch import Tensor

_ALWAYS = frozenset({"run", "pieces", "objects", "parameters", "metrics", "modules", "switches", "progress"})


@dataclass
class SavedState:
    """Most parts go by the names of the ``Inventory``. The file of another rank holds what differs from rank 0."""

    run: dict[str, Any] = field(default_factory=dict)
    pieces: dict[str, dict[str, Any]] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, list[list[str]]] = field(default_factory=dict)  # of each optimizer, by group
    metrics: dict[str, Any] = field(default_factory=dict)
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)  # what the weight files cannot hold
    switches: dict[str, bool] = field(default_factory=dict)
    progress: dict[str, Any] = field(default_factory=dict)

    # These are stored only if they hold something.
    attributes: Any = None
    imports: dict[str, Any] = field(default_factory=dict)
    draws: dict[str, Any] = field(default_factory=dict)
    forms: dict[str, dict[str, Any]] = field(default_factory=dict)
    gradients: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    devices: dict[str, Any] = field(default_factory=dict)
    best_weights: dict[str, Any] = field(default_factory=dict)
    witness: dict[str, Any] = field(default_factory=dict)
    kept_weights: dict[str, dict[str, Any]] = field(default_factory=dict)  # those of pieces, if the model is spread
    own_buffers: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # in the file of another rank
    derived_buffers: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    descriptions: dict[str, dict[str, str]] = field(default_factory=dict)
    manifest: dict[str, Any] = field(default_factory=dict)  # in the file of a part

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{part.name: stored[part.name] for part in fields(cls) if part.name in stored})

    def stored(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if part or name in _ALWAYS}

    def take_part(self, part: Self, with_modules: bool, known: Container[str]) -> None:
        """Put in another part's optimizers and modules. Of the other objects, the ``known`` ones stay."""
        if part is self:
            return
        self.objects = {name: item for name, item in self.objects.items() if name in known} | part.objects
        self.parameters = part.parameters
        if with_modules:
            self.modules, self.forms, self.switches = part.modules, part.forms, part.switches
            self.best_weights, self.witness, self.kept_weights = part.best_weights, part.witness, part.kept_weights

    def take_own_parts(self, own: Self) -> None:
        """Make the state of rank 0 into that of the rank whose file is ``own``."""
        self.attributes = own.attributes
        self.imports = own.imports
        self.draws = own.draws
        self.gradients = own.gradients
        self.own_buffers = own.own_buffers
        self.run |= own.run
        self.pieces |= own.pieces
        self.objects |= own.objects
        self.metrics |= own.metrics
