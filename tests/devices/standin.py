"""A stand-in accelerator, on torch's PrivateUse1 backend. Call ``install`` once, in a process of its own.

Its tensors lie in host memory and every op runs the CPU's kernel, so results compare bit for bit. Like a GPU it refuses
mixed devices and ``.numpy()``, starts lazily, and has its own generators and autograd thread. Of its two devices only
the first has that thread: a backward pass on the second needs ``torch.autograd.set_multithreading_enabled(False)``.

The files beside this one give it streams, pinned memory, cuDNN's dropout and CUDA graphs.
"""

import ctypes
import functools
import sys
import types
import warnings

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import backend_registration

from tests.devices import standin_pinning as pinning
from tests.devices import standin_random, standin_streams
from tests.devices.standin_random import generators
from tests.devices.standin_streams import NAME, current, stream_of
from tests.devices.standin_streams import touches as touches
from tests.devices.standin_streams import waits as waits

IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
WHY_NOT = "the stand-in is a backend written in Python, which needs torch 2.10"
freed_early = []  # lines whose upload lost its source before it was read, where MPS would read garbage

_CPU, aten = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), torch.ops.aten
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount", "equal"}
_DLPACK_EXTENSION = 12
_TAKES_CPU = {"index", "index_put_", "_index_put_impl_"}
_state = types.SimpleNamespace(like_mps=False, started=False, libraries=[])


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
    view.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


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
    return ours.pop() if ours else torch.device(NAME, current.index if index is None else index)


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
    stream_of(device).count_op()
    if name in _WAITING:
        stream_of(device).synchronize()
    hosts = {id(tensor): _host(tensor) for tensor in ours}

    def down(value):
        return torch.device("cpu") if isinstance(value, torch.device) else hosts.get(id(value), value)

    args, kwargs = tree_map(down, (args, kwargs))
    if draws and kwargs.get("generator") is None:
        result = _call_with_generator(generators[device.index].numbers, op, args, kwargs)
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
        if _is_ours(source) and _is_ours(target):
            _host(target).copy_(_host(source))
        elif _is_ours(target):
            _upload(source, target, non_blocking)
        else:
            _download(source, target, non_blocking)
    return target


def _blocks(host_tensor, non_blocking):
    """CUDA may wait for the stream unless the host's memory is pinned."""
    return not (non_blocking and (_state.like_mps or pinning.is_pinned(host_tensor)))


def _upload(source, target, non_blocking):
    stream, destination = stream_of(target.device), _host(target)
    if not source.numel():
        return
    if _blocks(source, non_blocking):
        stream.synchronize()
    elif _state.like_mps:
        stream.later(
            functools.partial(_note_if_freed, StorageWeakRef(source.untyped_storage()), standin_streams.line())
        )
    else:
        stream.later(functools.partial(_read_again, source.detach(), _bytes_of(source), destination))
    destination.copy_(source)


def _note_if_freed(source, line):
    if source.expired():
        freed_early.append(line)


def _read_again(source, bytes_then, destination):
    """Pinned memory is read only when the stream gets to the copy."""
    if _bytes_of(source) != bytes_then:
        destination.copy_(source)


def _bytes_of(tensor):
    storage = tensor.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def _download(source, target, non_blocking):
    stream, values = stream_of(source.device), _host(source)
    if not source.numel():
        return
    if _blocks(target, non_blocking):
        stream.synchronize()
        target.copy_(values)
    else:
        # CUDA sends the bytes, and conjugates them on the host before they have arrived.
        stream.later(functools.partial(target.copy_, (values.conj() if values.is_conj() else values).clone()))
        target.fill_(77)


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
        device_count=lambda: len(generators),
        current_device=lambda: current.index,
        set_device=standin_streams.set_device,
        synchronize=lambda device=None: stream_of(device).synchronize(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=lambda seed: generators[current.index].manual_seed(seed),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        initial_seed=lambda: generators[current.index].numbers.initial_seed(),
        get_rng_state=lambda device=None: generators[stream_of(device).device_index].get_state(),
        set_rng_state=lambda state, device=None: generators[stream_of(device).device_index].set_state(state),
    )
    if not _state.like_mps:
        module.Stream = standin_streams.Stream
        module.current_stream = stream_of
        module.default_generators = generators
    return module


def install(like_mps=False):
    """Like MPS, it has no float64, no streams and no collectives, and does not hold the source of an upload."""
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
        if not like_mps:
            some.impl("rnn_tanh.input", standin_random.rnn_like_cudnn, key)
    some.impl("_copy_from", torch.library.fallthrough_kernel, "Conjugate")  # That would copy it first, for ever.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It overrides a kernel.
        for name in ("allreduce_", "broadcast_"):
            c10d.impl(name, _collective(getattr(torch.ops.c10d, name).default), "PrivateUse1", allow_override=True)
    torch.UntypedStorage.clone = _clone
    standin_streams.install()
    pinning.install()
