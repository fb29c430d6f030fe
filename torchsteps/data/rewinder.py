"""Taking the random generators and the data's attributes back to an earlier moment."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, Protocol

from torch.utils.data import DataLoader

from ..integrations import hf_collators
from ..ranks.group import Ranks
from ..state import packages
from ..state.random_generators import Generators
from ..support import iterators, randomness, torch_private
from . import components, contents, inspection, nearby
from .components import Components
from .cursor_state import CycleStart
from .leftovers import Leftovers
from .loaders.crews import Crews
from .open_files import OpenFiles, is_being_read
from .own_datasets import KnownChanges, OwnDatasets

_OF_DEVICES = (randomness.DEVICES, randomness.HOME)


class Attributes(KnownChanges, Protocol):
    """What a saved run has changed in the plain attributes of the data."""

    def capture(self) -> Any: ...

    def restore(self, pack: Any) -> None: ...

    def others_kept(self) -> AbstractContextManager[None]: ...


class Iterators(Protocol):
    """The iterators and queues in the data that are no longer as the script has made them."""

    def things(self) -> dict[str, Any]: ...

    def places(self) -> list[Any] | None: ...

    def replaced(self, places: list[Any], make: Callable[[], Any]) -> AbstractContextManager[None]: ...

    def can_begin_anew(self) -> bool: ...

    def begin_anew(self) -> None: ...


class Rewinder:
    """Serves one stage.

    Attributes:
        iterable: The data, or what its function has returned.
        template: The data; for a generator that has not begun, the call that makes another.
        attributes: Only while a saved run lasts.
        under_way: The same.
        of_the_function: The same. Another stage may draw from these too.
        named_here_only: The loaders that the data's function leads to, and the data of no other stage does.
        reads_on: See ``reading_on``. None until ranks have found out.
        is_changed_by_loading: Whether the first load of a dataset has changed that, while they did not know.
        begun_taps: See ``tap_begun_passes``.
    """

    def __init__(self, data: Any, components: Components | None = None) -> None:
        self.data = data
        self.iterable: Any = None if inspection.is_factory(data) else data
        self.template: Any = iterators.call_that_made(data) or data
        self.components = components or Components()
        self.crews = Crews()
        self.named_here_only: list[DataLoader[Any]] = []
        self.reads_on: bool | None = None
        self.is_changed_by_loading = False
        self.begun_taps: list[Any] = []
        self._loaders_inside: list[DataLoader[Any]] = []
        self.attributes: Attributes | None = None
        self.under_way: Iterators | None = None
        self.of_the_function: Generators | None = None

    def __reduce__(self) -> Any:
        return Rewinder, (self.data, self.components.for_a_copy())

    @cached_property
    def known(self) -> Mapping[int, Any]:
        """What the data leads to, by id. The batches of a list are none of that."""
        if self.data is None or inspection.is_sequence(self.data) or inspection.is_batches(self.data):
            return {}
        return {id(thing): thing for thing in self._near.values()}

    @cached_property
    def loaders(self) -> list[DataLoader[Any]]:
        """Those that the data is, holds or names, and that are the same in every cycle."""
        if inspection.reads_as_torch_does(self.data):
            return [self.data]
        return inspection.loaders_among(self.known.values())

    @cached_property
    def leftovers(self) -> Leftovers:
        """There are none in workers' streams. What loading leaves in a map-style dataset, no resume makes again."""
        is_in_workers = inspection.reads_as_torch_does(self.data) and inspection.workers_of(self.data) > 0
        return Leftovers({} if is_in_workers or inspection.has_numbered_batches(self.data) else self.known)

    @cached_property
    def files(self) -> OpenFiles:
        """Not those of a map-style dataset, of workers, or of something that tells its own state."""
        if not any(map(is_being_read, self.known.values())):
            return OpenFiles({})
        datasets = [x.dataset for x in self.loaders if x.num_workers or inspection.has_sampler(x)]
        with_state = [x for x in self.known.values() if packages.keeps_its_own_state(type(x))]
        return OpenFiles(nearby.things_near(self.template, but=[*datasets, *with_state]))

    @cached_property
    def own_datasets(self) -> OwnDatasets:
        """The data's function may make loaders of those that it names."""
        datasets = [x.dataset for x in self.loaders if inspection.loads_with_own_code(x) and not x.num_workers]
        if inspection.is_factory(self.data):
            datasets += nearby.map_style_near(self.template, but=self.loaders)
        return OwnDatasets(datasets)

    def watch_loads(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A saved run tells a cache from state by what its first loads do, be they those of a resume."""
        if self.attributes is None or inspection.workers_of(self.iterable):
            return batches
        return self.attributes.watch_loads(batches)

    def saves_streams_in_part(self) -> bool:
        """Whether loading has changed both what can be saved and what cannot. Map-style datasets see to that."""
        if self.attributes is None or inspection.has_numbered_batches(self.iterable) or self.own_datasets.datasets:
            return False
        return self.attributes.saves_datasets_in_part()

    def things_under_way(self) -> dict[str, Any]:
        return {} if self.under_way is None else self.under_way.things()

    def can_begin_anew(self) -> bool:
        """Whether the iterators that the data holds can be made again, as the script had them."""
        return self.under_way is not None and self.under_way.can_begin_anew()

    def begin_anew(self) -> None:
        if self.under_way is not None and self.under_way.can_begin_anew():
            self.under_way.begin_anew()

    def loaders_in_use(self) -> list[DataLoader[Any]]:
        """Those, and the ones that the data's function has made for this cycle."""
        made = components.parts_of(self.iterable) if self.iterable is not self.data else []
        return inspection.loaders_among([*(part for _, part in made), *self.loaders])

    def begun_passes(self) -> list[tuple[Any, DataLoader[Any], bool]]:
        """Each of torch's own over a map-style dataset, with its loader, and whether an attribute holds it."""
        loaders = [x for x in self.loaders if inspection.has_sampler(x) and inspection.can_be_carried(x)]
        found: dict[int, tuple[Any, DataLoader[Any], bool]] = {}
        for holder, _, value in self._passes():
            if makers := [loader for loader in loaders if torch_private.is_pass_of(value, loader)]:
                # One around it may hand out its sampler as its own.
                found.setdefault(id(value), (value, makers[-1], holder is not None))
        return list(found.values())

    def _passes(self) -> list[tuple[Any, str, Any]]:
        """With the holder and the name of each that is in an attribute."""
        found = [*self.leftovers.attributes(), *((None, "", thing) for thing in self._inside())]
        return [each for each in found if torch_private.is_of_a_loader(each[2])]

    def _inside(self) -> list[Any]:
        """Of data such as ``zip(a, b)``, which has begun its loaders and may not have kept them."""
        return iterators.things_inside([self.data]) if inspection.reads_once(self.data) else []

    def give_back_loaders(self) -> None:
        """A wrapper may have kept only the pass. It gets its loader, so that the dataset is found like any other."""
        for holder, name, value in self._passes():
            if any(torch_private.is_pass_of(value, loader) for loader in self.loaders):
                continue
            own = (x for x in inspection.loaders_among(self._inside()) if torch_private.is_pass_of(value, x))
            loader = next(own, None)
            if loader is None and (loader := torch_private.loader_of(value)) is None:
                continue
            if holder is None:
                self._loaders_inside.append(loader)
            else:
                vars(holder)[f"loader of {name}"] = loader
            for found in ("known", "loaders", "leftovers", "files", "own_datasets", "_near", "_generators_near"):
                vars(self).pop(found, None)

    def parts_with_samples(self) -> dict[str, Any]:
        return contents.parts_with_samples(self.data, self.loaders)

    def generators(self) -> dict[str, Any]:
        """The data's own, by name."""
        of_the_function = {} if self.of_the_function is None else self.of_the_function.found
        found = self.components.generators(self.iterable) | of_the_function
        ids = set(map(id, found.values()))
        return found | {
            name: generator for name, generator in self._generators_near.items() if id(generator) not in ids
        }

    def generators_for(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """Without those that only the other loaders lead to. A thread may be reading one of these."""
        others = [other for other in self.loaders_in_use() if other is not loader]
        if not others:
            return self.generators()
        theirs, own = (set(map(id, nearby.things_near(root).values())) for root in (others, loader))
        return {name: x for name, x in self.generators().items() if id(x) in own or id(x) not in theirs}

    @cached_property
    def _generators_near(self) -> dict[str, Any]:
        return {f"near {name}": thing for name, thing in self._near.items() if randomness.is_own_generator(thing)}

    @cached_property
    def _near(self) -> dict[str, Any]:
        return nearby.things_near([self.template, *self._loaders_inside] if self._loaders_inside else self.template)

    def data_state(self, looks_again: bool = True) -> dict[str, Any]:
        """In a saved run, the counters are among the attributes."""
        state = self.components.state(self.iterable, with_counters=self.attributes is None)
        if self.attributes is None:
            return state
        if looks_again:
            self.own_datasets.look(self.attributes)
        return state | self.own_datasets.state()

    def load_data_state(self, state: Mapping[str, Any]) -> None:
        """Of a checkpoint. :meth:`resume_datasets` must follow."""
        self.components.load_state(self.iterable, state, with_counters=self.attributes is None)
        if self.attributes is not None:
            self.own_datasets.owe(state)

    def data_now(self, with_attributes: bool = True) -> CycleStart:
        state = CycleStart(data=self.data_state(looks_again=with_attributes))
        if with_attributes and self.attributes is not None:
            state["attributes"] = self.attributes.capture()
        if self.of_the_function is not None and (states := self.of_the_function.capture()):
            state["generators"] = states
        return state

    def put_data(self, state: CycleStart) -> None:
        if "attributes" in state and self.attributes is not None:
            self.own_datasets.prepare_for(state["data"], self.attributes, put=lambda: self._put_values(state))
        self._put_values(state)

    def resume_datasets(self) -> bool:
        """Once a checkpoint's attributes have come back. Returns whether the datasets have found their places."""
        datasets = self.own_datasets
        if self.attributes is None or not datasets.state():
            return True
        now, datasets.owed = self.data_now(), {}
        datasets.undo_loading(self.attributes)
        self.put_data(now)
        return not datasets.have_lost_a_place(now["data"], put_back=lambda: self._put_values(now))

    def _put_values(self, state: CycleStart) -> None:
        if "attributes" in state and self.attributes is not None:
            with self.own_datasets.shards_kept():
                self.attributes.restore(state["attributes"])
        self.components.load_state(self.iterable, state["data"], with_counters=self.attributes is None)
        if self.attributes is not None:
            self.own_datasets.put(state["data"])
        if self.of_the_function is not None:
            self.of_the_function.restore(state.get("generators", {}))
        self.claim_generators()

    def claim_generators(self) -> None:
        """After attributes have come back that another process has set."""
        for _, part in components.parts_of(self.iterable):
            hf_collators.claim_generator(part)

    @contextmanager
    def data_as(self, state: CycleStart | None) -> Iterator[None]:
        if state is None:
            yield
            return
        now = self.data_now()
        self.put_data(state)
        try:
            yield
        finally:
            self.put_data(now)

    def capture(self, ranks: Ranks, with_attributes: bool = True) -> CycleStart:
        """All that decides the batches from here on. A list needs nothing."""
        if self.data is None or inspection.is_sequence(self.data):
            return {}
        state = self.data_now(with_attributes)
        state["own"] = randomness.capture()
        state["shared"] = ranks.shared_random if ranks.size > 1 else None
        if ranks.size > 1 and self.attributes is None:  # Ranks may begin a cycle twice.
            state["near"] = {name: randomness.get_state(x) for name, x in self._generators_near.items()}
        if workers := self.crews.records(self.loaders):
            state["workers"] = workers
        return state

    def put_back(self, state: CycleStart, ranks: Ranks, but_workers_of: Collection[DataLoader[Any]] = ()) -> None:
        if not state or self.data is None or inspection.is_sequence(self.data):
            return
        # Whichever generator gave the shuffle must give it again, on any number of ranks.
        shuffle = state["shared"] or state["own"]
        randomness.restore(state["own"] if ranks.size > 1 else shuffle)
        ranks.shared_random = {name: item for name, item in shuffle.items() if name not in _OF_DEVICES}
        self.put_data(state)
        for name, generator_state in state.get("near", {}).items():
            if name in self._generators_near:
                randomness.set_state(self._generators_near[name], generator_state)
        self.crews.put(self.loaders, state.get("workers", {}), but_workers_of)

    def others_kept(self) -> AbstractContextManager[None]:
        """What reading again does to the rest of the pipe, the run has already had done."""
        if self.attributes is None or inspection.seeks_without_users_code(self.data):
            return nullcontext()
        return self.attributes.others_kept()
