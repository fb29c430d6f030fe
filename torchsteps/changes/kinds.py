"""What kind of thing a value is, as far as saving it goes, and which of its attributes are looked at."""

import collections
import enum
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ..data.batches import Batches
from ..engine.pieces.slot import SLOT, is_piece, slot_of
from ..integrations import pandas_tables
from ..state import walk
from ..support import randomness, torch_private
from ..support.modules import is_metric, is_optimizer
from ..support.tensors import is_array

MUTABLE = (dict, list, set, collections.deque)
CODE = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial, type)

# What these packages make shows, logs or runs things, or never changes. It is no state of the training.
_MACHINERY = tuple(
    f"{name}."
    for name in (
        *("torch", "torchdata", "numpy", "pandas", "pyarrow", "PIL", "tokenizers", "tiktoken", "sentencepiece"),
        *("matplotlib", "plotly", "tqdm", "rich", "loguru", "IPython", "ipywidgets", "_pytest"),
        *("wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "neptune", "clearml", "aim", "optuna", "ray"),
        *("accelerate", "deepspeed", "h5py", "fsspec", "omegaconf"),
        *("requests", "urllib3", "httpx", "httpcore", "aiohttp", "botocore", "redis", "sqlalchemy", "psutil"),
    )
)
_NOT_MACHINERY = ("torch.utils.data.", "torch.distributions.", "torch.quasirandom.", "torchdata.stateful_dataloader.")
# The private attributes of these packages' classes are saved in another way, or not at all on purpose.
_MANAGED = ("torchsteps.", "torch.", "torchdata.", "torchmetrics.metric.", "torchmetrics.collections.")
_STEERING = {"stop", "param_groups", "requires_grad_", "load_state_dict"}
_GROWERS = {"append", "appendleft", "extend", "add", "update", "setdefault"}


def has_state_dict(thing: Any) -> bool:
    kind = type(thing)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def is_owner(thing: Any) -> bool:
    """Whether the thing has a name of its own in a checkpoint."""
    return has_state_dict(thing) and not isinstance(thing, (*walk.DATA, *walk.CONTAINERS))


def has_plain_attributes(owner: Any) -> bool:
    """Whether an owner's ``state_dict`` is known to leave some out. Any other object's is taken at its word."""
    if is_piece(owner):
        return not slot_of(owner).arranges and (not slot_of(owner).only_observes or _steers(type(owner)))
    is_scheduler = hasattr(owner, "optimizer") and hasattr(owner, "step") and not walk.is_ours(owner)
    return isinstance(owner, nn.Module) or is_optimizer(owner) or is_scheduler


def _steers(kind: type) -> bool:
    """Whether the user has taught a writer or a monitor to do more than watch."""
    methods = (method for base in kind.__mro__ if walk.is_users(base.__module__) for _, method in functions_of(base))
    return any(not _STEERING.isdisjoint(method.__code__.co_names) for method in methods)


def is_dataset(thing: Any) -> bool:
    return isinstance(thing, (Dataset, DataLoader, Batches))


def has_contents(thing: Any) -> bool:
    """Whether it can change in place, in no attribute and no item that we look at."""
    is_values = isinstance(thing, (Tensor, bytearray)) or is_array(thing) or pandas_tables.is_table(thing)
    return is_values or randomness.is_generator(thing)


def is_environment(thing: Any) -> bool:
    return all(callable(getattr(type(thing), name, None)) for name in ("step", "reset"))


def is_remote(thing: Any) -> bool:
    """Whether it holds a process or a connection, behind which its state may be."""
    held = (
        x for value in walk.attributes(thing).values() for x in (value[:1] if type(value) in (list, tuple) else [value])
    )
    names = ("multiprocessing.connection", "multiprocessing.context", "subprocess", "socket")
    return any(type(value).__module__ in names for value in held)


def is_machinery(thing: Any) -> bool:
    """Whether it is tied to the world outside, as a file is, or is a part of some tool."""
    module = f"{type(thing).__module__}."
    is_tool = module.startswith(_MACHINERY) and not module.startswith(_NOT_MACHINERY)
    is_tokenizer = any(base.__name__ == "PreTrainedTokenizerBase" for base in type(thing).__mro__)
    return is_tool or is_tokenizer or walk.is_live(thing) or module.startswith(("logging.", "concurrent.", "asyncio."))


def is_opaque(thing: Any) -> bool:
    """Whether it may hold state where Python cannot see it, as an object of an extension in C does."""
    kind = type(thing)
    if isinstance(thing, (*CODE, enum.Enum, types.ModuleType)) or is_machinery(thing):
        return False
    is_extension = not kind.__dictoffset__ and not hasattr(kind, "__slots__")
    return is_extension and (kind.__name__ == "SwigPyObject" or not walk.is_given(kind.__module__))


def entries_of(thing: Any, left_out: frozenset[str]) -> dict[str, Any]:
    """The plain attributes of an object."""
    if not isinstance(thing, nn.Module):
        return {name: value for name, value in walk.attributes(thing).items() if name not in left_out}
    entries = {name: value for name, value in vars(thing).items() if name not in left_out}
    if passing := torch_private.unsaved_buffers(thing):
        entries.update({name: item for name, item in torch_private.buffers(thing).items() if name in passing})
    if is_piece(thing):
        entries.update(torch_private.children(thing))
        return {name: value for name, value in entries.items() if name not in left_out}
    return entries


def public_entries(thing: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(thing).items() if not name.startswith("_")}


def is_lookup(found: walk.Found) -> bool:
    """Whether this is a dict or a set of a user's dataset, and no cache that loading a sample fills."""
    kind: Any = type(found.holder.thing if found.holder else None)
    is_own = isinstance(found.thing, (dict, set)) and issubclass(kind, Dataset) and walk.is_users(kind.__module__)
    return is_own and not _fills_containers(kind)


@functools.lru_cache(maxsize=1024)
def _fills_containers(dataset: type) -> bool:
    methods = {name: function for base in reversed(dataset.__mro__) for name, function in functions_of(base)}
    for name in (names := ["__getitem__", "__getitems__", "__iter__"]):
        for item in walk.instructions(methods[name].__code__) if name in methods else ():
            if item.opname == "STORE_SUBSCR" or (isinstance(item.argval, str) and item.argval in _GROWERS):
                return True
            if isinstance(item.argval, str) and item.argval in methods and item.argval not in names:
                names.append(item.argval)
    return False


def left_out_of(thing: Any) -> frozenset[str]:
    """The names of the attributes that something else looks after."""
    kind: Any = type(thing)
    names = _left_out_of_class(kind)
    if is_piece(thing):
        return names | slot_of(thing).run_only
    if is_metric(thing, ("Metric",)):
        return names | {*thing.metric_state}
    if is_dataset(thing) and not walk.is_users(type(thing).__module__):
        return names | {name for name in walk.attributes(thing) if name.startswith("_")}
    if has_state_dict(thing) and not (isinstance(thing, (nn.Module, *walk.DATA)) or is_optimizer(thing)):
        return (
            names | {*state, *(f"_{key}" for key in state)} if isinstance(state := thing.state_dict(), dict) else names
        )
    return names


@functools.lru_cache(maxsize=1024)
def _left_out_of_class(kind: type) -> frozenset[str]:
    names = {*vars(nn.Module()), SLOT} if issubclass(kind, nn.Module) else set()
    if issubclass(kind, Optimizer):
        names |= {"state", "param_groups", "defaults", "step", "zero_grad", torch_private.STEPPED}
    for base in kind.__mro__:
        module, methods = f"{base.__module__}.", dict(functions_of(base))
        extra = [methods[name] for name in ("get_extra_state", "set_extra_state") if name in methods]
        if module.startswith(_MANAGED):
            is_inner = module.startswith("torchsteps.") and not (issubclass(base, nn.Module) or base is Batches)
            names |= {name for name in _written_by(methods.values()) if is_inner or name.startswith("_")}
            names |= _written_by(extra)
        else:
            names |= {name for method in extra for name in method.__code__.co_names}
            if issubclass(base, Dataset):  # Its caches, and its counts of what it has loaded.
                loading = [methods[name] for name in ("__getitem__", "__getitems__") if name in methods]
                names |= set() if _goes_by_counters(loading) else _written_by(loading)
    return frozenset(names)


def _written_by(functions: Iterable[types.FunctionType]) -> set[str]:
    """The attributes that these functions set or add to."""
    return {name for function in functions for name in _written_in(function.__code__)}


@functools.lru_cache(maxsize=4096)  # Each kind of layer leads to all of nn.Module's methods.
def _written_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(
        first.argval
        for first, second in itertools.pairwise(walk.instructions(code))
        if first.opname == "STORE_ATTR" or (first.opname == "LOAD_ATTR" and str(second.argval) in _GROWERS)
    )


def _goes_by_counters(functions: list[types.FunctionType]) -> bool:
    """Whether all that they write is like ``self.calls += 1``, and they read that elsewhere too."""
    code = [item for function in functions for item in walk.instructions(function.__code__)]
    triples = zip(code, code[1:], code[2:], strict=False)
    counted = [c.argval for a, _, c in triples if c.opname == "STORE_ATTR" and a.argrepr in ("+=", "-=")]
    reads = sum(item.opname == "LOAD_ATTR" and item.argval in counted for item in code)
    return _written_by(functions) == set(counted) and reads > len(counted)


def functions_of(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    """The methods that a class defines itself."""
    for name, member in vars(kind).items():
        inner = (member.fget, member.fset) if isinstance(member, property) else [member]
        for function in inner:
            function = function.__func__ if isinstance(function, (staticmethod, classmethod)) else function
            if isinstance(function, types.FunctionType):
                yield name, function


def is_users_function(function: Any) -> bool:
    """A decorator copies ``__module__`` onto its own function."""
    return isinstance(function, types.FunctionType) and walk.is_users(function.__globals__.get("__name__"))
