"""The states of random number generators: the global ones, and those that an object owns."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..integrations import numpy
from . import devices as hardware
from . import read_ahead
from .argument_checks import check_count
from .errors import PipeError

RandomState = dict[str, Any]  # by these keys, which are saved:
PYTHON = "python"
TORCH = "torch"
NUMPY = "numpy"
DEVICES = "devices"
HOME = "home"  # the index of the device that the run was on


class _Home(threading.local):
    index: int | None = None  # of the device of this thread's run


home = _Home()
_AS_THEY_ARE = nullcontext()
_last_seed: int | None = None
_first_seed = torch.initial_seed()


def seed(n: int) -> None:
    """Seed Python, NumPy and torch, on every device.

    >>> ts.seed(0)
    >>> first = torch.rand(1)
    >>> ts.seed(0)
    >>> torch.equal(torch.rand(1), first)
    True
    """
    global _last_seed
    if check_count("The seed", n, least=0) >= 2**64:
        raise PipeError(f"The seed must be below 2**64, not {n}.")
    _last_seed = int(n)
    seed_host(_last_seed)
    torch.manual_seed(_last_seed)


def last_seed() -> int | None:
    """The argument of the latest :func:`seed`, unless torch was seeded otherwise since."""
    return _last_seed if _last_seed == torch.initial_seed() else None


def seed_for_a_while(n: int) -> None:
    """Seed what :func:`preserved` can put back. An idle accelerator would keep the seed for when it starts."""
    seed_host(n)
    if hardware.started():
        torch.manual_seed(n)


def chosen_seed() -> int | None:
    """The seed that the script has given torch, in whichever way. One that torch draws itself is far above 2**32."""
    current = torch.initial_seed()
    return current if current == _last_seed or current < 2**32 else None


def is_seeded() -> bool:
    """Whether the script has given torch a seed, of any size."""
    return chosen_seed() is not None or torch.initial_seed() != _first_seed


def seed_host(n: int) -> None:
    """Seed the generators on the CPU."""
    random.seed(n)
    torch.default_generator.manual_seed(n)
    if generator := numpy.global_generator():
        generator.seed(n % 2**32)


def derive(*parts: object) -> int:
    """A seed that depends on ``parts`` alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def capture(*, devices: bool = True) -> RandomState:
    """The states of the global generators."""
    state: RandomState = {PYTHON: random.getstate(), TORCH: get_state(torch.default_generator)}
    if generator := numpy.global_generator():
        state[NUMPY] = numpy.generator_state(generator)
    if devices and (module := hardware.started()):
        state[DEVICES] = [module.get_rng_state(index) for index in range(module.device_count())]
        if home.index is not None:
            state[HOME] = home.index
    return state


def restore(state: RandomState, *, mid_training: bool = False) -> None:
    """Put back those global generators that ``state`` names.

    cuDNN keeps a state of its own for the dropout of RNNs, which cannot be read. If a device's generator has to be put
    back, that starts again from it, as after a seed. With ``mid_training`` it goes on undisturbed.
    """
    if PYTHON in state:
        random.setstate(state[PYTHON])
    if TORCH in state:
        torch.set_rng_state(state[TORCH].cpu())
    if NUMPY in state and (generator := numpy.global_generator()):
        numpy.set_generator_state(generator, state[NUMPY])
    if DEVICES in state and (module := hardware.started()):
        _restore_devices(module, state, mid_training)


def _restore_devices(module: Any, state: RandomState, mid_training: bool) -> None:
    then = state.get(HOME, home.index)
    swap: dict[int, int] = {}
    if home.index is not None and then is not None:
        swap = {then: home.index, home.index: then}  # The run may be on another device.
    for saved_index, saved in enumerate(state[DEVICES]):
        index, device_state = swap.get(saved_index, saved_index), saved.cpu()
        if index >= module.device_count() or same(module.get_rng_state(index), device_state):
            continue
        if mid_training:
            hardware.set_state_in_place(index, device_state)
        else:
            module.set_rng_state(device_state, index)


def move_on() -> None:
    """Draw once from torch's generator."""
    torch.empty((), dtype=torch.int64, device="cpu").random_()


def same(a: Any, b: Any) -> bool:
    """Whether two states of one generator are equal."""
    if isinstance(a, torch.Tensor):
        return torch.equal(a, b)
    if isinstance(a, dict):
        return all(key in b and same(item, b[key]) for key, item in a.items())
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a.tobytes() == b.tobytes() if hasattr(a, "tobytes") else a == b)


@contextmanager
def preserved(*, devices: bool = True, mid_training: bool = False) -> Iterator[None]:
    """Whatever is drawn inside is forgotten afterwards. Without ``devices`` it is for our own code and the data's.

    ``mid_training`` is for code that only looks on, as in :func:`restore`.
    """
    if devices:
        read_ahead.settle(in_haste=True)
    state = capture(devices=devices)
    try:
        yield
    finally:
        restore(state, mid_training=mid_training)
        if devices and DEVICES not in state:
            hardware.rewind_generators()


def seeded(n: int | None) -> AbstractContextManager[None]:
    """Inside, the generators on the CPU have this seed, unless it is None. Afterwards they are as they were."""
    return _AS_THEY_ARE if n is None else _seeded(n)


@contextmanager
def _seeded(n: int) -> Iterator[None]:
    with preserved(devices=False):
        seed_host(n)
        yield


def reseed(generator: Any, n: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(n)
    elif hasattr(generator, "seed"):
        generator.seed(n)
    else:
        generator.bit_generator.state = type(generator.bit_generator)(n).state


def is_own_generator(value: Any) -> bool:
    return is_generator(value) and not is_global_generator(value)


def is_generator_class(kind: type) -> bool:
    if issubclass(kind, (torch.Generator, random.Random)):
        return not issubclass(kind, random.SystemRandom)
    return numpy.is_generator_class(kind)


def is_generator(value: Any) -> bool:
    return is_generator_class(type(value))


def is_global_generator(value: Any) -> bool:
    """A function such as ``random.shuffle`` is a method of one."""
    methods = random.random, getattr(numpy.global_generator(), "rand", None)
    return value is torch.default_generator or any(value is getattr(x, "__self__", x) for x in methods)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        # get_state may collect garbage with the generator locked. Another thread that asked then would hang both.
        return (generator.clone_state() if generator.device.type == "cpu" else generator).get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return numpy.generator_state(generator)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        numpy.set_generator_state(generator, state)
