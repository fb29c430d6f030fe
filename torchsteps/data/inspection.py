"""What can be told about a user's data by looking at it."""

import gc
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..integrations import hf_datasets
from ..support import torch_private
from ..support.containers import map_leaves
from ..support.errors import PipeError
from ..support.tensors import is_dense, spread
from .batches import Batches, is_plain_tensor_dataset, sample_count, tensors_of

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
    return isinstance(data, Iterator)


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except Exception:  # A for loop never asks, so any error may stand for "not known".
        return None


def samples_of(source: Any) -> int | None:
    if isinstance(source, Batches):
        return sample_count(source)
    return length_of(source.dataset) if isinstance(source, DataLoader) else None


def is_sequence(source: Any) -> bool:
    return type(source) in (list, tuple, range)


def is_indexed_loader(source: Any) -> bool:
    """Whether this is a DataLoader whose batches follow from the indices of its sampler."""
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    return torch_private.has_plain_iterator(source)


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _sample_order(loader: DataLoader[Any]) -> type:
    """The class of the sampler inside torch's batch samplers."""
    sampler = index_sampler(loader)
    while type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    return type(sampler)


def has_steady_sampler(source: Any) -> bool:
    return is_indexed_loader(source) and _sample_order(source) in _STEADY_SAMPLERS


def shuffles(source: Any) -> bool:
    """Whether each pass is known to have another order."""
    if isinstance(source, Batches):
        return source.shuffle
    return is_indexed_loader(source) and _sample_order(source) in _SHUFFLING


def is_reading_a_loader(stream: Any) -> bool:
    """Whether it is a loader, or is part of the way through one. Iterators show that only to the garbage collector."""
    things, seen = [stream], {id(stream)}
    for thing in things:
        if issubclass(type(thing), (DataLoader, Batches)) and length_of(thing):
            return True
        if issubclass(type(thing), Iterator) and type(thing).__module__ == DataLoader.__module__:
            return not any(isinstance(part, IterableDataset) for part in vars(thing).values())
        if issubclass(type(thing), (Iterator, types.FrameType, types.CellType)):
            inner = [part for part in gc.get_referents(thing) if id(part) not in seen]
            seen.update(map(id, inner))
            things += inner
    return False


def loads_without_chance(loader: DataLoader[Any]) -> bool:
    """Whether loading a batch is known to draw no random number."""
    dataset = loader.dataset
    while type(dataset) is torch_data.Subset:
        dataset = dataset.dataset
    plain = is_plain_tensor_dataset(dataset) or is_sequence(dataset) or isinstance(dataset, Tensor)
    return plain and loader.collate_fn in (torch_data.default_collate, torch_data.default_convert)


def workers_of(source: Any) -> int:
    return source.num_workers if isinstance(source, DataLoader) else 0


def may_have_workers(source: Any) -> bool:
    """Data that we know nothing of may wrap a loader."""
    is_known = source is None or is_sequence(source) or isinstance(source, (Batches, DataLoader))
    return bool(workers_of(source)) or not is_known


def has_persistent_workers(source: Any) -> bool:
    return bool(workers_of(source) and source.persistent_workers)


def position_keeper(source: Any, reread: Any = False) -> Any:
    """The loader, or its iterable dataset, if it saves its own position and we are to use that."""
    if reread or (reread is None and hf_datasets.stream_in(source) is not None):
        return None
    inner = source.dataset if isinstance(source, DataLoader) and not source.num_workers else None
    for candidate in (source, inner if isinstance(inner, IterableDataset) else None):
        if hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict"):
            return candidate
    return None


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


def why_inexact(source: Any, seeded: bool, reread: Any) -> str | None:
    """Why a resume in this data may not give the unbroken run's batches, and the cure."""
    stream = hf_datasets.stream_in(source)
    loads_state = position_keeper(source, reread) is not None
    if stream is not None and loads_state and hf_datasets.has_shuffle_buffer(stream):
        return (
            "the state_dict of a Hugging Face stream loses the samples in its shuffle buffer. Leave out reread=False."
        )
    if not workers_of(source):
        return None
    if reread == "never":
        return 'with reread="never" its workers start with new random numbers. Use num_workers=0.'
    if not getattr(source, "in_order", True):
        return "its DataLoader has in_order=False, so the order of batches is down to chance. Use in_order=True."
    if (seeded and is_indexed_loader(source)) or loads_without_chance(source):
        return None
    if loads_state:
        return (
            "its loader restores its position but not the random state of its workers. If the dataset draws random "
            "numbers, use a plain DataLoader, or num_workers=0."
        )
    if source.persistent_workers:
        cure = "pass seed_batches=True to Iteration, or use" if is_indexed_loader(source) else "use"
        return (
            "persistent workers are seeded only once, and their random state cannot be saved. If the dataset draws "
            f"random numbers, {cure} persistent_workers=False."
        )
    return None
