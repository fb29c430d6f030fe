"""The workers of a loader, and what is needed to start them again where they were."""

import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...support import torch_private
from . import worker_state
from .carrier import Carrier
from .worker_state import WorkerState


class _Orders:
    """A sampler that yields what its workers have been told. It keeps nothing of ours alive."""

    def __init__(self, workers: "Workers") -> None:
        self._workers = weakref.ref(workers)

    def __iter__(self) -> "_Orders":
        return self

    def __next__(self) -> Any:
        workers = self._workers()
        if workers is None:
            raise StopIteration
        return next(workers.orders)


_of_the_parent: list[Any] = []


def _let_go(held: list[Any], process: int) -> None:
    """A forked process must not end the workers of its parent."""
    if process != os.getpid():
        _of_the_parent.extend(held)
    held.clear()


def _as_is(answer: Any) -> Any:
    return answer


class Workers:
    """A loader of ours with the settings of the user's, which is left as it is. It may have no processes."""

    def __init__(self, loader: DataLoader[Any], dataset: Carrier, lasts: bool) -> None:
        self.orders: Iterator[Any] = iter(())
        chance = {} if getattr(loader, "in_order", True) else {"in_order": False}
        own = DataLoader(
            dataset,
            batch_size=None,
            sampler=_Orders(self),
            collate_fn=_as_is,
            worker_init_fn=dataset.start_worker,
            generator=torch.Generator(),
            persistent_workers=lasts and loader.num_workers > 0,
            num_workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor if loader.num_workers else None,
            multiprocessing_context=loader.multiprocessing_context,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            **chance,  # type: ignore[arg-type]
        )
        # Held from outside, or the cycle collector would close the pipes before the iterator that must shut them down.
        self._held: list[Any] = [own]
        self.dismiss = weakref.finalize(self, _let_go, self._held, os.getpid())

    def answers(self, orders: Iterable[Any]) -> Iterator[Any]:
        """The first order goes to the first worker, and so on in turn."""
        self.orders = iter(orders)
        self._held[1:] = [iter(self._held[0])]
        return self._held[1]  # type: ignore[no-any-return]


class Crew:
    """The processes may go at any time: all that they remember is here.

    Attributes:
        base_seed: What the loader has drawn as it started them. None before that.
        birth: The data as it was then, if they are persistent. They do not see what has changed since.
        states: That of each after the latest of its batches that was handed out. Empty if they are not carried.
        tap: A weak reference to the iterator that a wrapper has got from the loader.
    """

    def __init__(self) -> None:
        self.base_seed: int | None = None
        self.birth: Any = None
        self.states: list[WorkerState] = []
        self.tap: Callable[[], Any] = lambda: None
        self._reader: weakref.ref[Any] | None = None
        self._workers: weakref.ref[Workers] | None = None

    @property
    def workers(self) -> Workers | None:
        return None if self._workers is None else self._workers()

    @workers.setter
    def workers(self, workers: Workers | None) -> None:
        if (earlier := self.workers) is not None:
            earlier.dismiss()
        self._workers = None if workers is None else weakref.ref(workers)

    @property
    def reader(self) -> Any:
        """The pass that is under way."""
        return None if self._reader is None else self._reader()

    @reader.setter
    def reader(self, reader: Any) -> None:
        self._reader = None if reader is None else weakref.ref(reader)

    def take_over_from(self, loader: DataLoader[Any]) -> None:
        """Go on from where the loader's own workers are, if the script has started them."""
        if self.base_seed is None and torch_private.is_pass(vars(loader).get(torch_private.RUNNING_WORKERS)):
            self.base_seed, states = torch_private.ask_workers(loader, worker_state.whole_state)
            self.states = worker_state.beyond([loader.dataset, loader.collate_fn], states)

    def record(self) -> dict[str, Any]:
        return {"base_seed": self.base_seed, "birth": self.birth, "states": list(self.states)}

    def put(self, record: Mapping[str, Any]) -> None:
        states = list(map(WorkerState.of, record["states"]))
        if record["base_seed"] != self.base_seed or list(map(id, states)) != list(map(id, self.states)):
            self.workers = None
        self.base_seed, self.birth, self.states = record["base_seed"], record["birth"], states


_of_all_runs: "weakref.WeakKeyDictionary[DataLoader[Any], Crew]" = weakref.WeakKeyDictionary()


class Crews:
    """Those of one stage. A loader has the same persistent workers in every stage and run that reads it.

    Attributes:
        are_apart: Whether they are new ones, for a run that leaves no trace.
    """

    def __init__(self, are_apart: bool = False) -> None:
        self.are_apart = are_apart
        self._crews = weakref.WeakKeyDictionary[DataLoader[Any], Crew]() if are_apart else _of_all_runs
        self._kept_alive = weakref.WeakKeyDictionary[Crew, Workers]()

    def of(self, loader: DataLoader[Any]) -> Crew:
        if not (loader.num_workers and loader.persistent_workers):
            return Crew()
        return self._crews.setdefault(loader, Crew())

    def keep_alive(self, crew: Crew, workers: Workers) -> None:
        self._kept_alive[crew] = workers

    def dismiss(self) -> None:
        for crew in self._kept_alive:
            crew.workers = None
        self._kept_alive.clear()

    def forget(self, loaders: list[DataLoader[Any]]) -> None:
        for loader in loaders:
            self._crews.pop(loader, None)

    def records(self, loaders: list[DataLoader[Any]]) -> dict[int, Any]:
        """By the place of the loader in that list."""
        return {
            number: self.of(x).record() for number, x in enumerate(loaders) if x.num_workers and x.persistent_workers
        }

    def put(
        self, loaders: list[DataLoader[Any]], records: Mapping[int, Any], but: Collection[DataLoader[Any]] = ()
    ) -> None:
        """A crew in the middle of a pass has its place from that."""
        for number, loader in enumerate(loaders):
            crew = self.of(loader)
            if number in records and crew.reader is None and loader not in but:
                crew.put(records[number])
