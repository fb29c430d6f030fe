"""A stand-in accelerator, on torch's PrivateUse1 backend. Call ``install`` once, in a process of its own.

Its tensors lie in host memory and every op runs the CPU's kernel, so results compare bit for bit. Like a GPU it refuses
mixed devices and ``.numpy()``, starts lazily, and has its own generators and autograd thread. A download that does not
block arrives late. Of its two devices only the first can run a backward pass.
"""

import ctypes
import functools
import sys
import threading
import types
import warnings

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import backend_registration

NAME = "standin"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
WHY_NOT = "the stand-in is a backend written in Python, which needs torch 2.10"
LATENCY = 150  # ops, after which a download has arrived
waits = []  # the thread, and the innermost line outside torch, of each wait for the device
freed_early = []  # lines whose upload lost its source before the next wait, where MPS would read garbage

_CPU, aten = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), torch.ops.aten
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount", "equal"}
_DLPACK_EXTENSION = 12
_TAKES_CPU = {"index", "index_put_", "_index_put_impl_"}
_state = types.SimpleNamespace(like_mps=False, started=False, current=0, ops=0, uploads=[], downloads=[], libraries=[])
_generators = [torch.Generator(), torch.Generator()]


def _line():
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _arrive(until):
    while _state.downloads and _state.downloads[0][0] <= until:
        _, target, values = _state.downloads.pop(0)
        with torch.inference_mode():
            target.copy_(values)


def _wait(device=None):
    waits.append((threading.current_thread().name, _line()))
    uploads, _state.uploads = _state.uploads, []
    freed_early.extend(line for source, line in uploads if source.expired())
    _state.ops += LATENCY
    _arrive(_state.ops)


class Event:
    def __init__(self, device):
        self._due = 0

    def record(self, stream=None):
        self._due = _state.ops + LATENCY

    def query(self):
        _arrive(_state.ops)
        return _state.ops >= self._due

    def synchronize(self):
        _wait()


def overwrite(tensor):
    """What the next call of a CUDA graph does to the outputs of the last."""
    tensor.untyped_storage().is_overwritten = True


def tree_map(function, value):
    """torch's own would take most of a test's time."""
    if isinstance(value, (list, tuple)):
        items = [tree_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return {key: tree_map(function, item) for key, item in value.items()} if type(value) is dict else function(value)


def tree_leaves(value):
    tree_map((leaves := []).append, value)
    return leaves


@functools.cache
def _about(op):
    """Its name, the names of its arguments and of those that it writes to, and whether it draws."""
    arguments = op._schema.arguments
    written = [x.name for x in arguments if x.alias_info is not None and x.alias_info.is_write]
    draws = torch.Tag.nondeterministic_seeded in op.tags
    return op._schema.name.partition("::")[2], [x.name for x in arguments], written, draws


def _is_ours(value):
    return isinstance(value, Tensor) and not value.is_cpu and value.device.type == NAME


def _host(tensor):
    """A CPU tensor over the same bytes."""
    storage = tensor.untyped_storage()
    if getattr(storage, "is_overwritten", False):
        raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run")
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point(tensor, host, device, storage=None):
    """Make ``tensor``, or a new one, show the bytes of ``host``."""
    if _state.like_mps and host.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"Cannot convert a {NAME} Tensor to float64 dtype, which this device does not support")
    data = host.untyped_storage()
    if storage is None or storage.data_ptr() != data.data_ptr():
        storage = torch._C._construct_storage_from_data_pointer(data.data_ptr(), device, data.nbytes())
        storage.host = data
    if tensor is None:
        _state.started, tensor = True, _empty(device.index, host.dtype)
    set_ = aten.set_.source_Storage_storage_offset
    set_.redispatch(_CPU, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _empty(index, dtype):
    if not index:
        return torch._C._acc.create_empty_tensor((0,), dtype)
    # torch has no call for that on another device, but takes a DLPack capsule's word for where it is.
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=dtype, device="cpu"))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    (ctypes.c_int * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = _DLPACK_EXTENSION, index
    return torch._C._from_dlpack(capsule)


def _device_of(name, tensors, written, asked):
    ours = {tensor.device for tensor in tensors if _is_ours(tensor)}
    strangers = [
        t for t in tensors if t.is_cpu and (any(t is x for x in written) or (t.ndim and name not in _TAKES_CPU))
    ]
    if strangers or len(ours) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {ours} and cpu!")
    index = None if asked is None else asked.index
    return ours.pop() if ours else torch.device(NAME, _state.current if index is None else index)


def _call_with_generator(generator, op, args, kwargs):
    kept = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(kept)


def _run(op, *args, **kwargs):
    name, names, writes, draws = _about(op)
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
    given = {**dict(zip(names, args, strict=False)), **kwargs} if writes else {}
    written = [item for item in tree_leaves([given.get(key) for key in writes]) if isinstance(item, Tensor)]
    device, ours = _device_of(name, tensors, written, kwargs.get("device")), list(filter(_is_ours, tensors))
    _state.ops += 1
    if name in _WAITING:
        _wait()
    hosts = {id(tensor): _host(tensor) for tensor in ours}

    def down(value):
        return torch.device("cpu") if isinstance(value, torch.device) else hosts.get(id(value), value)

    args, kwargs = tree_map(down, (args, kwargs))
    if draws and kwargs.get("generator") is None:
        result = _call_with_generator(_generators[device.index], op, args, kwargs)
    else:
        result = op(*args, **kwargs)
    for out in written:  # It may have been resized.
        host = hosts[id(out)]
        if (host.shape, host.stride(), host.data_ptr()) != (out.shape, out.stride(), out.data_ptr()):
            _point(out, host, device, out.untyped_storage())
    same = {id(hosts[id(tensor)]): tensor for tensor in ours}
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in ours}

    def up(value):
        if not isinstance(value, Tensor) or id(value) in same:
            return same.get(id(value), value)
        return _point(None, value, device, storages.get(value.untyped_storage().data_ptr() or None))

    return tree_map(up, result)


def _unseen(function):
    """A real kernel is no Python, which Capture would watch."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        before = sys.getprofile()
        sys.setprofile(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(before)

    return call


@_unseen
def _fallback(op, *args, **kwargs):
    # The CPU's kernels must not see the caller's modes, such as a default device or autocast.
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        return _run(op, *args, **kwargs)


@_unseen
def _copy_from(source, target, non_blocking=False):
    source = source if isinstance(source, Tensor) else torch.tensor(source, device="cpu")
    with torch._C.DisableTorchFunction():
        values = _host(source) if _is_ours(source) else source
        if _is_ours(source) != _is_ours(target) and not non_blocking and source.numel():
            _wait()
        elif non_blocking and source.is_cpu and _state.like_mps:
            _state.uploads.append((StorageWeakRef(source.untyped_storage()), _line()))
        elif non_blocking and target.is_cpu:
            _state.downloads.append((_state.ops + LATENCY, target, values.clone()))
            return target.fill_(77)
        (_host(target) if _is_ours(target) else target).copy_(values)
    return target


def _set(tensor, storage, offset=0, size=None, stride=None):
    if size is None:
        size, stride = [storage.nbytes() // tensor.element_size()], [1]
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, offset, size, stride or [])


def _convolution_backward(grad, inputs, weight, stride, padding, dilation, transposed, extra, groups, mask):
    rest = [weight.shape[0]], stride, padding, dilation, transposed, extra, groups, mask
    return _fallback(aten.convolution_backward.default, grad, inputs, weight, *rest)


def _clone(storage, clone=torch.UntypedStorage.clone):
    """deepcopy would ask for an allocator, which a Python backend cannot have, and crash."""
    if storage.device.type != NAME:
        return clone(storage)
    host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.host.clone())
    return _point(None, host, storage.device).untyped_storage()


def _collective(op):
    """gloo does the work on the host's view, and has finished when this returns."""

    def run(*args, **kwargs):
        if _state.like_mps:
            raise RuntimeError(f"No backend type associated with device type {NAME}")
        _, work = op(*tree_map(lambda value: _host(value) if _is_ours(value) else value, args), **kwargs)
        torch.distributed.Work.unbox(work).wait()
        return args[0], work

    return run


def _module():
    """What ``torch.standin`` is."""
    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: _state.started,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: len(_generators),
        current_device=lambda: _state.current,
        set_device=lambda index: setattr(_state, "current", index),
        synchronize=_wait,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=lambda seed: _generators[_state.current].manual_seed(seed),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in _generators],
        initial_seed=lambda: _generators[_state.current].initial_seed(),
        get_rng_state=lambda device=0: _generators[getattr(device, "index", device) or 0].get_state(),
        set_rng_state=lambda state, device=0: _generators[getattr(device, "index", device) or 0].set_state(state),
        **({} if _state.like_mps else {"Stream": object}),
    )
    return module


def install(like_mps=False):
    """Like MPS, it has no float64, no streams and no collectives, and reads the source of an upload late."""
    _state.like_mps = like_mps
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend_module=_module())
    everything, some, c10d = _state.libraries = [torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d")]
    everything.fallback(_fallback, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name, kernel in {
        "_copy_from": _copy_from,
        "set_.source_Storage": _set,
        "set_.source_Storage_storage_offset": _set,
        "convolution_overrideable": lambda *args: _fallback(aten.convolution.default, *args),
        "convolution_backward_overrideable": _convolution_backward,
    }.items():
        some.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # As with CUDA, module.to() keeps the Parameter objects.
        some.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout is b.layout, key)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It overrides a kernel.
        for name in ("allreduce_", "broadcast_"):
            c10d.impl(name, _collective(getattr(torch.ops.c10d, name).default), "PrivateUse1", allow_override=True)
    torch.UntypedStorage.clone, torch.Event = _clone, Event
