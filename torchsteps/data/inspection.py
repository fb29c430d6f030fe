"""What can be told about a user's data by looking at it."""

import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, IterDataPipe, MapDataPipe

from ..integrations import hf_datasets, torchdata_loaders
from ..support import iterators, torch_private
from ..support.containers import map_leaves
from ..support.errors import PipeError
from ..support.tensors import is_dense, spread
from .batches import Batches, is_plain_tensor_dataset, sample_count, tensors_of
from .stream_places import has_state, is_lossy

_SHUFFLING = torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler
# These draw from the global generator at most once, before the first batch.
_STEADY_SAMPLERS = (
    torch_data.SequentialSampler,
    *_SHUFFLING,
    DistributedSampler,
    list,
    tuple,
    range,
)


def check_data(data: Any) -> None:
    """Refuse what would iterate over samples, or keys, in place of batches."""
    name = type(data).__name__
    if isinstance(data, Tensor) or name == "ndarray":
        cure = "ts.Batches(inputs, targets, batch_size=64), or a DataLoader. For one full batch, write [tensor]"
    elif isinstance(data, Mapping):
        cure = "ts.Batches(tensors, batch_size=64), or a DataLoader. For one full batch, write [batch]"
    elif is_map_style(data):
        cure = "DataLoader(dataset, batch_size=64), or ts.Batches for tensors in memory"
    elif data is None or callable(data) or (isinstance(data, Iterable) and not isinstance(data, (str, bytes))):
        return
    elif hasattr(type(data), "__next__"):
        raise PipeError(f"A {name} has a __next__ but no __iter__. Give it one: `def __iter__(self): return self`.")
    else:
        cure = "a DataLoader, ts.Batches, a list of batches, or a function that returns one of those"
    raise PipeError(f"Iteration needs data that yields batches, and a bare {name} does not. Use {cure}.")


def is_map_style(data: Any) -> bool:
    if isinstance(data, torch_data.Dataset):
        return not isinstance(data, IterableDataset)
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return is_indexed and (not isinstance(data, Iterable) or hf_datasets.is_table(data))


def is_factory(data: Any) -> bool:
    return callable(data) and not isinstance(data, Iterable)


def reads_once(data: Any) -> bool:
    """Whether it is an iterator that ``iter`` cannot start anew, as the code for that gets at nothing."""
    if not issubclass(type(data), Iterator):
        return False
    code = getattr(type(data).__iter__, "__code__", None)
    return code is None or not (code.co_names or code.co_freevars)


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except Exception:  # A for loop never asks, so any error may stand for "not known".
        return None


def samples_of(source: Any) -> int | None:
    if isinstance(source, Batches):
        return sample_count(source)
    return length_of(source.dataset) if isinstance(source, DataLoader) else None


def some_indices(dataset: Any, count: int, number: int = 0) -> list[int]:
    """Others for each number. They do not begin with 0, at which a dataset may start again."""
    return [(1 + number * count + step) % (length_of(dataset) or count) for step in range(count)]


def batch_size_of(source: Any) -> Any:
    return getattr(source, "batch_size", None)


def drops_last(source: Any) -> bool:
    """Whether a short last batch is left out. Then so is a last round that has no batch for each rank."""
    batch_sampler = getattr(source, "batch_sampler", None)
    return bool(getattr(source if batch_sampler is None else batch_sampler, "drop_last", False))


def is_sequence(source: Any) -> bool:
    return type(source) in (list, tuple, range)


def is_batches(source: Any) -> bool:
    return type(source) is Batches


def loaders_among(things: Iterable[Any]) -> list[DataLoader[Any]]:
    return list(dict.fromkeys(thing for thing in things if issubclass(type(thing), DataLoader)))


def _reads_like(loader: Any, cls: Any) -> bool:
    methods = "__iter__", torch_private.MAKES_ITERATOR
    kind = type(loader)
    return cls is not None and issubclass(kind, cls) and all(getattr(kind, x) is getattr(cls, x) for x in methods)


def can_be_carried(loader: DataLoader[Any]) -> bool:
    """Whether a loader of ours can read its dataset, and give the same batches."""
    if isinstance(loader.dataset, (IterDataPipe, MapDataPipe)) or torchdata_loaders.has_loaded_a_place(loader):
        return False
    return not isinstance(loader.dataset, IterableDataset) or (loader.num_workers > 0 and is_in_order(loader))


def is_in_order(loader: Any) -> bool:
    return getattr(loader, "in_order", True)


def reads_as_torch_does(source: Any) -> bool:
    """Whether it is a loader that does nothing to its batches, and can be carried."""
    is_plain = _reads_like(source, DataLoader) or _reads_like(source, torchdata_loaders.stateful_class())
    return is_plain and can_be_carried(source)


def is_indexed_loader(source: Any) -> bool:
    """Whether this is a DataLoader whose batches follow from the indices of its sampler."""
    return reads_as_torch_does(source) and not isinstance(source.dataset, IterableDataset)


def has_numbered_batches(source: Any) -> bool:
    return is_sequence(source) or is_batches(source) or is_indexed_loader(source)


def has_sampler(source: Any) -> bool:
    return issubclass(type(source), DataLoader) and not isinstance(source.dataset, IterableDataset)


def all_have_samplers(loaders: list[DataLoader[Any]]) -> bool:
    """False if there are none."""
    return bool(loaders) and all(map(has_sampler, loaders))


def can_skip_blindly(loader: DataLoader[Any], is_seeded: bool) -> bool:
    """Whether leaving batches out changes nothing for those that follow, though nothing was noted of them."""
    return has_steady_sampler(loader) and (is_seeded or not loader.num_workers or loads_without_chance(loader))


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def length_of_lap(loader: DataLoader[Any]) -> int | None:
    """For a loader that has a length though its sampler has none, as it keeps one pass for all cycles."""
    return length_of(loader) if length_of(index_sampler(loader)) is None else None


def _sample_order(loader: DataLoader[Any]) -> type:
    """The class of the sampler inside torch's batch samplers."""
    sampler = index_sampler(loader)
    while type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    return type(sampler)


def has_steady_sampler(source: Any) -> bool:
    return has_sampler(source) and _sample_order(source) in _STEADY_SAMPLERS


def seeks_without_users_code(data: Any) -> bool:
    """Whether getting back to a place in it loads nothing in this process, and asks no sampler of the user's."""
    if not reads_as_torch_does(data):
        return is_sequence(data) or is_batches(data)
    return has_steady_sampler(data) or not has_sampler(data)


def shuffles(source: Any) -> bool:
    """Whether each pass is known to have another order."""
    if isinstance(source, Batches):
        return source.shuffle
    return is_indexed_loader(source) and _sample_order(source) in _SHUFFLING


def is_reading_a_loader(stream: Any) -> bool:
    """Whether it is a loader, or is part of the way through one."""
    for thing in iterators.things_inside([stream]):
        if issubclass(type(thing), (DataLoader, Batches)) and length_of(thing):
            return True
        if torch_private.is_of_a_loader(thing):
            return not any(isinstance(part, IterableDataset) for part in vars(thing).values())
    return False


def loads_without_chance(loader: DataLoader[Any]) -> bool:
    """Whether loading a batch is known to draw no random number."""
    dataset = loader.dataset
    while type(dataset) is torch_data.Subset:
        dataset = dataset.dataset
    plain = is_plain_tensor_dataset(dataset) or is_sequence(dataset) or isinstance(dataset, Tensor)
    return plain and loader.collate_fn in (torch_data.default_collate, torch_data.default_convert)


def loads_with_own_code(loader: DataLoader[Any]) -> bool:
    """Whether it is map-style, and loading may do anything."""
    return has_sampler(loader) and not loads_without_chance(loader)


def workers_of(source: Any) -> int:
    return source.num_workers if isinstance(source, DataLoader) else 0


def may_have_workers(source: Any) -> bool:
    """Data that we know nothing of may wrap a loader."""
    is_known = source is None or is_sequence(source) or isinstance(source, (Batches, DataLoader))
    return bool(workers_of(source)) or not is_known


def is_death_of_workers(error: Exception) -> bool:
    """torch has no class for that. One that dies as it hands over a batch shows only as a broken connection."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_between_processes = any(str(x.f_globals.get("__name__")).startswith("multiprocessing.") for x in frames[-1:])
    return "DataLoader worker (pid" in str(error) or is_between_processes


def has_persistent_workers(source: Any) -> bool:
    return bool(workers_of(source) and source.persistent_workers)


def stream_in(source: Any) -> Any:
    """The iterable dataset of a loader that reads it in this process, or else the source itself."""
    is_loader = isinstance(source, DataLoader) and not source.num_workers
    return source.dataset if is_loader and isinstance(source.dataset, IterableDataset) else source


def position_keeper(source: Any, reread: Any = False) -> Any:
    """The data, or its iterable dataset, if it saves its own position and we are to take that at its word."""
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if reread:
        return None
    if reread is None and isinstance(dataset, IterableDataset):
        if hf_datasets.is_stream(dataset) or not has_state(dataset):  # A loader would only count the batches.
            return None
    return next(filter(has_state, (source, stream_in(source))), None)


def sample_of(source: Any) -> list[float] | None:
    """A few of the numbers in data that is held as tensors, to tell it from other data of the same length."""
    found: list[Any] = []
    map_leaves(found.append, _held_values(source))
    tensors = [item for item in found if isinstance(item, Tensor) and is_dense(item) and not item.is_complex()]
    return [float(spread(tensor, 4096).cpu().double().nan_to_num(0, 0, 0).sum()) for tensor in tensors[:8]] or None


def _held_values(source: Any) -> list[Any]:
    """The data's tensors, or its first and last item, if it gives them without running the user's code."""
    is_subset = type(source) is torch_data.Subset
    if is_subset and is_plain_tensor_dataset(source.dataset) and len(source):
        return [source[0], source[len(source) - 1]]
    if is_subset or isinstance(source, DataLoader):
        return _held_values(source.dataset)
    if isinstance(source, Batches):
        return tensors_of(source)
    if is_plain_tensor_dataset(source):
        return list(source.tensors)
    return [*source[:1], *source[-1:]] if is_sequence(source) else []


def why_empty(data: Any, source: Any, cycle: int) -> str:
    if reads_once(data) and cycle:
        return (
            f"it is a {type(data).__name__}, which can be read only once, and is used up. Hand Iteration the "
            "function that makes it (`make_batches`, not `make_batches()`), a list, or a DataLoader."
        )
    if getattr(source, "drop_last", False) and samples_of(source):
        return (
            f"its {samples_of(source)} samples do not fill one batch (on every rank, if there are several), and "
            "drop_last=True leaves them out. Use a smaller batch_size, or drop_last=False."
        )
    if cycle:
        return "it had batches before and is now empty, so it can be read only once. Make its __iter__ start anew."
    return f"the {type(source).__name__} is empty or already used up. Check its length, and how it was made."


def why_inexact(source: Any, reread: Any) -> str | None:
    """Why a resume in this data will not give the unbroken run's batches, and the cure."""
    if reread is False and is_lossy(source.dataset if isinstance(source, DataLoader) else source):
        return (
            "the state_dict of a Hugging Face stream loses the samples in its shuffle buffer. Leave out reread=False."
        )
    if workers_of(source) and not is_in_order(source):
        return "its DataLoader has in_order=False, so the order of batches is down to chance. Use in_order=True."
    return None
