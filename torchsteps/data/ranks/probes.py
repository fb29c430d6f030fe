"""What a rank would read under given random numbers, found out so that no trace is left."""

import itertools
import os
import threading
import types
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...integrations.numpy import is_array
from ...ranks.launch import launched
from ...state import kinds, packages, variables, walk
from ...state.nodes import Side
from ...state.undo import Backup, undone
from ...support import randomness, read_ahead, torch_private
from ...support.containers import going_on
from ...support.tensors import checksum, is_dense, spread
from .. import fingerprints, inspection, nearby
from ..batches import tensors_of
from ..iterator_memory import watch_feeders
from ..loaders.tap import untapped_in_new_threads
from ..open_files import OpenFiles

_KEYS, _BATCHES, _ITEMS, _ELEMENTS = 64, 4, 16, 1024
_TELL_THE_RANK = [dist.get_rank, dist.get_node_local_rank] if dist.is_available() else []
_TELL_THE_SIZE = [dist.get_world_size] if dist.is_available() else []
_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "SLURM_PROCID"}
_SIZE_VARIABLES = {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"}
_WHO = "Comparing the data of the ranks"


def _reseed(root: Any) -> None:
    randomness.seed_host(0)
    for generator in filter(randomness.is_own_generator, nearby.things_near(root).values()):
        randomness.reseed(generator, 0)


@contextmanager
def trial(root: Any) -> Iterator[None]:
    """Inside, all generators are the same on every rank. What happens to them and to ``root`` is undone."""
    with undone(root, _WHO, values=False):
        _reseed(root)
        yield


def holdings(thing: Any) -> tuple[int, bool]:
    """A fingerprint of the values that data holds, and whether its code may ask for the rank. Nothing is loaded."""
    if inspection.is_batches(thing):
        return fingerprints.digest([*map(_values_in, tensors_of(thing))]), False
    if inspection.is_sequence(thing):
        return fingerprints.digest([len(thing), *map(fingerprints.whole_prints, some_of(thing))]), False
    return holdings_of([thing.dataset, thing.collate_fn, thing.worker_init_fn])


def holdings_of(parts: list[Any], but: Sequence[Any] = ()) -> tuple[int, bool]:
    values: list[Any] = []
    functions = []
    for part in nearby.things_around(parts, but):
        if type(part) is not types.FunctionType:
            values += _own_values(part)
        elif not packages.is_library(variables.module_of(part)):
            functions.append(part)
            values += _simple(_named_by(part))
    return (0, True) if _may_split(functions, values) else (fingerprints.digest(values), False)


def _may_split(functions: list[types.FunctionType], values: list[Any]) -> bool:
    """Code that only logs may read the rank from the environment too. To split, it needs the number of ranks."""
    named = {id(value) for function in functions for value in _named_by(function)}
    if not named.isdisjoint(map(id, _TELL_THE_RANK)):
        return True
    words = {word for function in functions for word in variables.words_in(function)}
    asks_for_size = bool(words & _SIZE_VARIABLES) or not named.isdisjoint(map(id, _TELL_THE_SIZE))
    return bool(words & _RANK_VARIABLES) and (asks_for_size or str(launched()[1]) in values)


def holdings_of_wrapper(data: Any, loaders: Iterable[DataLoader[Any]]) -> tuple[int, bool]:
    """The same for what is around some loaders."""
    return holdings_of([data], but=parts_inside(loaders))


def parts_inside(loaders: Iterable[DataLoader[Any]]) -> list[Any]:
    return [part for x in loaders for part in (x.dataset, x.sampler, x.batch_sampler, x.collate_fn, x.worker_init_fn)]


def _named_by(function: types.FunctionType) -> list[Any]:
    in_closure = [kinds.CELL.value(cell) for _, cell in variables.cells_of(function)]
    return [variable.value for variable in variables.globals_of(function)] + in_closure


def _own_values(part: Any) -> list[Any]:
    if isinstance(part, Tensor) or is_array(part):
        return [_values_in(part)]
    if isinstance(part, type) or variables.is_module(part):  # The variables that code names count with that code.
        return []
    if not walk.is_container(part):
        return _simple(kinds.attributes(part).values())
    if len(part) > nearby.LONG:
        return [len(part), *map(fingerprints.fingerprint, some_of(part))]
    return [len(part), *_simple(part.values() if isinstance(part, dict) else part)]


def _simple(values: Any) -> list[str]:
    simple = (int, float, str, bytes, range, slice, os.PathLike)
    return sorted(str(value)[:200] for value in values if issubclass(type(value), simple))


def some_of(container: Any) -> list[Any]:
    if isinstance(container, (list, tuple, range)):
        return list(container[:: len(container) // _ITEMS + 1])
    return [] if isinstance(container, (set, frozenset)) else list(itertools.islice(container, _ITEMS))


def _values_in(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return fingerprints.fingerprint(values)
    return (tuple(values.shape), checksum(spread(values, _ELEMENTS))) if is_dense(values) else None


def first_keys(loader: DataLoader[Any]) -> tuple[list[Any], bool]:
    """Those that its sampler gives, and whether it draws them from the global generators."""
    with _trial_of_sampler(loader):
        before = randomness.capture(devices=False)
        keys = list(itertools.islice(inspection.index_sampler(loader), _KEYS))
        return keys, not randomness.same(before, randomness.capture(devices=False))


@contextmanager
def _trial_of_sampler(loader: DataLoader[Any]) -> Iterator[None]:
    """An iterator of Python's own cannot be put back, so its items are kept."""
    samplers = {"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}
    backup = Backup(samplers, values=False)
    streams = [x for x in backup.nodes.values() if isinstance(kinds.kind_of_class(type(x.thing)), kinds.Stream)]
    with ExitStack() as afterwards:
        afterwards.callback(vars(loader).update, samplers)
        for node in streams:
            if backup.is_replaceable(node.thing) and backup.maker_of(node) is None:
                afterwards.enter_context(_items_kept(node.thing, backup.places_of(node.thing)))
        vars(loader).update(samplers)
        with trial(inspection.index_sampler(loader)):
            yield


@contextmanager
def _items_kept(iterator: Iterator[Any], places: list[tuple[Side, Any]]) -> Iterator[None]:
    """If it is read inside, those places get one that begins with the same items."""
    taken: list[Any] = []

    def keep(item: Any) -> Any:
        taken.append(item)
        return item

    stand_in = map(keep, iterator)
    for side, key in places:
        side.put(key, stand_in)
    try:
        yield
    finally:
        later = itertools.chain(taken, iterator) if taken else iterator
        for side, key in places:
            side.put(key, later)


def all_indices(loader: DataLoader[Any], sampler: Any) -> Tensor | None:
    """Of that sampler in the loader. None if it has no end, or gives other things than integers."""
    length = inspection.length_of(sampler)
    if length is None:
        return None
    with _trial_of_sampler(loader):
        keys = list(itertools.islice(sampler, length))
    indices = [index for key in keys for index in (key if isinstance(key, (list, tuple)) else [key])]
    are_integers = all(hasattr(type(index), "__index__") and not getattr(index, "ndim", 0) for index in indices)
    return torch.tensor(list(map(int, indices)), dtype=torch.int64, device="cpu") if are_integers else None


class _Loads(Dataset[Any]):
    """Its one item is the fingerprints of a batch, for each of so many times that it is loaded."""

    def __init__(self, loader: DataLoader[Any], key: Any, times: int, own_seed: int | None) -> None:
        self._parts: list[Any] = [loader.dataset, loader.collate_fn]
        self._init, self._is_batched = loader.worker_init_fn, loader.batch_sampler is not None
        self._key, self._times, self._own_seed = key, times, own_seed

    def start_worker(self, number: int) -> None:
        torch_private.become_worker(self._parts[0], self._own_seed or 0)
        if self._init is not None:
            self._init(number)

    def __getitem__(self, _: Any) -> list[list[int]]:
        fetcher = torch_private.fetcher(self._parts[0], self._is_batched, self._parts[1], drop_last=False)
        prints = []
        for _ in range(self._times):
            _reseed(self._parts if self._own_seed is None else None)
            prints.append(fingerprints.whole_prints(fetcher.fetch(self._key)))
        return prints


def prints_of_batch(loader: DataLoader[Any], key: Any, times: int, own_seed: int | None = None) -> list[list[int]]:
    """A loader with workers loads it in a worker, as its dataset may open files that no other process should have.

    With ``own_seed``, which is that of the worker, only the global generators are the same for each load.
    """
    loads, parts = _Loads(loader, key, times, own_seed), [loader.dataset, loader.collate_fn]
    with OpenFiles(nearby.things_near(parts)).places_kept():  # A forked worker moves them too.
        if not loader.num_workers:
            with undone(parts, _WHO, values=False):
                return loads[0]
        options = {"worker_init_fn": loads.start_worker, "multiprocessing_context": loader.multiprocessing_context}
        return next(iter(DataLoader(loads, None, sampler=[0], num_workers=1, generator=torch.Generator(), **options)))  # type: ignore[no-any-return]


def changed_by_loading(loader: DataLoader[Any], parts: Mapping[str, Any]) -> list[str]:
    """The names of those attributes of its parts, each with a dot at its end. A worker changes none."""
    if loader.num_workers:
        return []
    keys = first_keys(loader)[0][:_BATCHES]
    with OpenFiles(nearby.things_near(loader.dataset)).places_kept(), undone(loader.dataset, _WHO, values=False):
        backup = Backup(loader.dataset, values=False)
        with suppress(Exception):  # Only another rank may have the sample's file.
            for key in keys:
                _Loads(loader, key, 1, own_seed=0)[0]
        changes = [(id(change.side.thing), change.key) for change in backup.changes()]
    inside = {thing for thing, _ in changes}
    attributes = [(name, part, *item) for name, part in parts.items() for item in kinds.attributes(part).items()]
    return [f"{name}.{key}." for name, part, key, x in attributes if (id(part), key) in changes or id(x) in inside]


def prints_of_first_batch(data: Any) -> list[list[int]]:
    threads_before = set(threading.enumerate())
    with trial(data), untapped_in_new_threads():
        iterable = data() if inspection.is_factory(data) else data
        batches = iter(iterable)
        prints = [fingerprints.whole_prints(batch) for batch in itertools.islice(going_on(batches), 1)]
        bring_to_rest(batches, threads_before, inspection.length_of(iterable))
        return prints


def bring_to_rest(batches: Iterator[Any], threads_before: Container[threading.Thread], length: int | None) -> None:
    """The threads that feed a trial must not draw once that is over."""
    if watch_feeders(batches, {}, threads_before):
        read_ahead.of_this_thread().release(threads_before, batches, length)
