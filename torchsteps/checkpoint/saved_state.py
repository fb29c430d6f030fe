"""The parts of ``state.pt``. ``docs/format.md`` describes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from torch import Tensor

_OPTIONAL = frozenset({"attributes", "imports", "draws", "forms", "gradients", "devices", "best_weights", "witness"})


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

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{part.name: stored[part.name] for part in fields(cls) if part.name in stored})

    def stored(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if part or name not in _OPTIONAL}

    def take_own_parts(self, own: Self) -> None:
        """Make the state of rank 0 into that of the rank whose file is ``own``."""
        self.attributes = own.attributes
        self.imports = own.imports
        self.draws = own.draws
        self.gradients = own.gradients
        self.run |= own.run
        self.pieces |= own.pieces
        self.objects |= own.objects
        self.metrics |= own.metrics
