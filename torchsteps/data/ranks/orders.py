"""Giving all ranks the shuffle of rank 0, whatever seed each has given its sampler."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from ...support import randomness
from .. import components, inspection, nearby


def generators_of(thing: Any) -> dict[str, Any]:
    """Those that order the samples of a loader or of ``Batches``, and not those that augment them."""
    found = {"generator": getattr(thing, "generator", None)}
    if isinstance(thing, DataLoader):
        found |= nearby.things_near(inspection.index_sampler(thing), but=[thing.dataset])
    return {name: value for name, value in found.items() if randomness.is_own_generator(value)}


def _places_of_integers(thing: Any) -> dict[str, tuple[Any, str]]:
    samplers = components.samplers_of(thing) if isinstance(thing, DataLoader) else []
    places = ((name, part, key) for name, part in samplers for key in vars(part))
    return {f"{name}.{key}": (part, key) for name, part, key in places if type(vars(part)[key]) is int}


def integers_of(thing: Any) -> dict[str, int]:
    """Those that its samplers hold."""
    return {name: vars(part)[key] for name, (part, key) in _places_of_integers(thing).items()}


def state_of(thing: Any, with_integers: bool) -> dict[str, Any]:
    state = {name: randomness.get_state(generator) for name, generator in generators_of(thing).items()}
    return state | integers_of(thing) if with_integers else state


def put(states: Mapping[str, Mapping[str, Any]], things: Mapping[str, Any]) -> None:
    """Both by the name of a loader."""
    for name in states.keys() & things.keys():
        put_into(things[name], states[name])


def put_into(thing: Any, state: Mapping[str, Any]) -> None:
    for name, generator in generators_of(thing).items():
        if name in state:
            randomness.set_state(generator, state[name])
    for name, (part, key) in _places_of_integers(thing).items():
        vars(part)[key] = state.get(name, vars(part)[key])
