"""What the gradient-free optimizers have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...support import randomness
from ...support.argument_checks import check_count
from ...support.errors import PipeError, refusing
from ...support.modules import parameters_of
from ...support.tensors import is_sharded

Closure = Callable[[], float]


class SearcherState(NamedTuple):
    """What a searcher saves in place of a torch optimizer's state."""

    seed: int | None
    search: dict[str, Any]


class Searcher(Optimizer):
    """A torch optimizer whose closure only returns a loss. It has random numbers of its own.

    Attributes:
        seed: Where those come from. If None, the first step takes it from the state of torch's generator.
        planned_steps: How many steps the run is to make, if that is known.
    """

    uses_gradients = False

    def __init__(self, params: Any, settings: dict[str, Any], seed: int | None) -> None:
        if isinstance(params, (torch.nn.Module, str)):
            raise PipeError(f"{type(self).__name__} takes the parameters first. Write model.parameters().")
        with refusing(f"{type(self).__name__} cannot take these parameters", "Write model.parameters()"):
            super().__init__(params, settings)
        self.seed = None if seed is None else check_count("seed", seed, least=0)
        self.planned_steps: int | None = None
        if any(map(is_sharded, parameters_of([self]))):
            raise PipeError("A gradient-free optimizer cannot move a sharded model. Give every rank the whole model.")

    def step(self, closure: Callable[[], Any], loss: float | None = None) -> float:  # type: ignore[override]
        """Try candidates, and leave the best estimate in the parameters.

        Args:
            closure: Returns the loss of the parameters as they are when it is called.
            loss: What it would return now, if that is known.

        Returns:
            The loss before the step.
        """
        self.require_trainable()
        if self.seed is None:
            self.seed = randomness.derive(torch.get_rng_state().tolist())
        with torch.no_grad():
            loss = float(closure()) if loss is None else loss
            self._search(lambda: float(closure()), loss)
        return loss

    def require_trainable(self) -> None:
        if not any(parameter.requires_grad for parameter in parameters_of([self])):
            raise PipeError(
                "All parameters of the gradient-free optimizer are frozen, so no weight would change. It moves those "
                "with requires_grad=True, although it computes no gradient."
            )

    def _search(self, closure: Closure, loss: float) -> None:
        raise NotImplementedError

    def _memory(self) -> dict[str, Any]:
        """What the search must remember, as plain data."""
        raise NotImplementedError

    def _recall(self, memory: dict[str, Any]) -> None:
        raise NotImplementedError

    def rebuild(self) -> None:
        self._recall(self._memory())

    def state_dict(self) -> dict[str, Any]:
        """The settings and the state of the search, as plain data."""
        return {**super().state_dict(), "state": SearcherState(self.seed, self._memory())._asdict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what :meth:`state_dict` returned."""
        super().load_state_dict({**state_dict, "state": {}})
        self.seed, memory = SearcherState(**state_dict["state"])
        self._recall(memory)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if not name.startswith("_") and name != "step"}
        return {**own, "_copied": self._memory()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_copied" in state:
            self._recall(vars(self).pop("_copied"))


def as_real(parameter: Tensor) -> Tensor:
    """A view through which real numbers can be written to the parameter."""
    return torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
