"""torchdata's ``StatefulDataLoader``, and the ``Loader`` of its nodes."""

import sys
from collections.abc import Iterator
from typing import Any


def stateful_class() -> Any:
    """It reads as torch's loader does, with iterators of its own. None if nobody has imported it."""
    return getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)


def has_loaded_a_place(loader: Any) -> bool:
    """Whether its next pass begins at a place that the script has given it, or has asked it for."""
    return vars(loader).get("next_iter_state") is not None or bool(vars(loader).get("_initial_iter_for_state_dict"))


def is_of_nodes(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("torchdata.nodes"), "Loader", ()))


def open_nodes_at(loader: Any, place: Any) -> Iterator[Any]:
    """Left alone, it would read a batch ahead, and at the end of its data begin the next pass."""
    loader.load_state_dict(place)
    restarts, loader.restart_on_stop_iteration = loader.restart_on_stop_iteration, False
    try:
        return iter(loader)  # type: ignore[no-any-return]
    finally:
        loader.restart_on_stop_iteration = restarts
