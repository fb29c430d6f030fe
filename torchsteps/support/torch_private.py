"""The one home of torch's private names. The tests check that each is there, in the oldest and the newest torch."""

import gc
import importlib
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, IterableDataset, dataloader
from torch.utils.data._utils import fetch, worker

# Modules and tensors

BATCH_NORMS = nn.modules.batchnorm._BatchNorm
DROPOUTS = nn.modules.dropout._DropoutNd
set_grad_enabled = torch._C._set_grad_enabled
profiler_enabled = torch._C._autograd._profiler_enabled
hook_counter = hooks.RemovableHandle  # Its next_id grows whenever any hook is registered.


def may_have_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than calling its ``forward``."""
    own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    shared = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    return any(own) or any(shared) or module._compiled_call_impl is not None


def children(module: nn.Module) -> dict[str, Any]:
    """Like ``named_children``, but a child that is held twice comes twice."""
    return module._modules


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module that ``torch.compile`` has wrapped in this one."""
    return module.get_submodule("_orig_mod") if "_orig_mod" in module._modules else None


_IN_ACTIVATION_WRAPPER = "_checkpoint_wrapped_module"


def is_activation_wrapper(module: nn.Module) -> bool:
    """Whether ``checkpoint_wrapper`` or ``offload_wrapper`` has made it."""
    return _IN_ACTIVATION_WRAPPER in module._modules


def without_activation_wrappers(name: str) -> str:
    """The name of a layer or a tensor, as a ``state_dict`` has it."""
    return name.replace(f"{_IN_ACTIVATION_WRAPPER}.", "")


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers, also those that are None."""
    return module._buffers


def unsaved_buffers(module: nn.Module) -> Collection[str]:
    """The names of the module's buffers that are not persistent."""
    return module._non_persistent_buffers_set


def before_loading(cls: type[nn.Module], prepare: Callable[[Any, dict[str, Any], str], list[str]]) -> None:
    """Have ``load_state_dict`` first call ``prepare(module, state, prefix)``, which returns the keys that it misses."""

    def load(
        self: Any, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        missing.extend(prepare(self, state, prefix))
        super(cls, self)._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)  # type: ignore[misc]

    cls._load_from_state_dict = load  # type: ignore[assignment,method-assign]


def before_moving(cls: type[nn.Module], prepare: Callable[[Any, Callable[[Tensor], Tensor]], None]) -> None:
    """Have ``to`` and its kin first call ``prepare(module, convert)``."""

    def move(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        prepare(self, fn)
        return super(cls, self)._apply(fn, recurse)  # type: ignore[misc]

    cls._apply = move  # type: ignore[method-assign]


def version(tensor: Tensor) -> int:
    """A number that changes when the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def without_subclass_code() -> AbstractContextManager[Any]:
    """Inside, no ``__torch_function__`` of a tensor subclass runs, and results are plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()  # type: ignore[no-any-return]


def global_hooks() -> list[Any]:
    """The dicts of the hooks that run around every module."""
    return [table for name, table in vars(nn.modules.module).items() if name.endswith("hooks") and "global" in name]


def gradient_hook_tables(tensor: Tensor) -> dict[str, Any]:
    """The dicts of the functions that run when the tensor gets its gradient, as far as it has them."""
    tables = {"gradient": tensor._backward_hooks, "accumulated": tensor._post_accumulate_grad_hooks}
    return {name: table for name, table in tables.items() if table is not None}


def make_gradient_hook_tables(tensor: Tensor) -> None:
    tensor.register_hook(print).remove()
    tensor.register_post_accumulate_grad_hook(print).remove()


def gradient_hooks(tensor: Tensor) -> list[Any]:
    """The functions in those dicts."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for table in tables if table for hook in table.values()]


def acts_on_gradient(tensor: Tensor) -> bool:
    """Whether a hook may run once the tensor has its gradient."""
    return bool(tensor._post_accumulate_grad_hooks)


# Loaders


RUNNING_WORKERS = "_iterator"
MAKES_ITERATOR = "_get_iterator"  # the method that __iter__ calls, unless persistent workers are running


def is_of_a_loader(iterator: Any) -> bool:
    return issubclass(type(iterator), dataloader._BaseDataLoaderIter)


def fetcher(dataset: Any, is_batched: bool, collate: Any, drop_last: bool) -> Any:
    """What makes a batch in a loader: ``fetch(key)``. That of a stream begins a pass over it."""
    kinds = dataloader._DatasetKind
    kind = kinds.Iterable if isinstance(dataset, IterableDataset) else kinds.Map
    return kinds.create_fetcher(kind, dataset, is_batched, collate, drop_last)  # type: ignore[no-untyped-call]


def fetcher_in_process(iterator: Any) -> Any:
    """That of a loader with no workers, if it reads a stream: it has ``dataset_iter`` and ``ended``. Else None."""
    found = vars(iterator).get("_dataset_fetcher") if is_of_a_loader(iterator) else None
    return found if hasattr(found, "dataset_iter") else None


def stream_in_process(iterator: Any) -> Any:
    return getattr(fetcher_in_process(iterator), "dataset_iter", None)


def become_worker(dataset: Any, base_seed: int) -> None:
    """Make this worker what it would be as it starts in a loader of that dataset, which has drawn that seed."""
    info: Any = torch.utils.data.get_worker_info()
    object.__setattr__(info, "dataset", dataset)
    object.__setattr__(info, "seed", base_seed + info.id)
    random.seed(info.seed)
    torch.manual_seed(info.seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(worker._generate_state(base_seed, info.id))  # type: ignore[no-untyped-call]


@contextmanager
def as_worker_info(info: Any) -> Iterator[None]:
    """Inside, ``get_worker_info()`` gives this."""
    real, worker._worker_info = worker._worker_info, info
    try:
        yield
    finally:
        worker._worker_info = real


class Handover(NamedTuple):
    """What is left of a pass that a loader has begun."""

    base_seed: int
    answers: list[Any]  # of each worker
    batches: list[Any]  # those that were being prefetched
    turn: int  # the worker that would get the next key
    keys: Iterator[Any]  # the sampler's iterator


def is_pass(iterator: Any) -> bool:
    """Whether it is torch's own iterator of a loader with workers."""
    return type(iterator) is dataloader._MultiProcessingDataLoaderIter


def _is_going(iterator: Any) -> bool:
    if is_pass(iterator):
        return bool(iterator._send_idx - iterator._rcvd_idx == iterator._num_workers * iterator._prefetch_factor)
    return type(iterator) is dataloader._SingleProcessDataLoaderIter


def is_pass_of(iterator: Any, loader: DataLoader[Any]) -> bool:
    """Whether it is one of torch's own iterators, which that loader has made and which has more keys to draw."""
    return _is_going(iterator) and iterator._index_sampler is loader._index_sampler


def loader_of(iterator: Any) -> DataLoader[Any] | None:
    """One like that which has made such an iterator, if its dataset is map-style. One that keeps it is found itself."""
    if not _is_going(iterator) or iterator._dataset_kind != dataloader._DatasetKind.Map:
        return None
    for thing in gc.get_objects() if iterator._persistent_workers else ():
        if issubclass(type(thing), DataLoader) and vars(thing).get(RUNNING_WORKERS) is iterator:
            return thing  # type: ignore[no-any-return]
    options = {"collate_fn": iterator._collate_fn, "pin_memory": iterator._pin_memory, "timeout": iterator._timeout}
    if iterator._auto_collation:
        options["batch_sampler"] = iterator._index_sampler
    else:
        options |= {"sampler": iterator._index_sampler, "batch_size": None}
    if is_pass(iterator):
        options |= {"num_workers": iterator._num_workers, "prefetch_factor": iterator._prefetch_factor}
        options |= {"worker_init_fn": iterator._worker_init_fn, "in_order": iterator._in_order}
        options["multiprocessing_context"] = iterator._workers[0]._start_method
    return DataLoader(iterator._dataset, **options)


def batches_given(iterator: Any) -> int:
    return iterator._num_yielded  # type: ignore[no-any-return]


def move_pass(iterator: Any, loader: DataLoader[Any]) -> Any:
    """Returns a new object that goes on with it. The old one is left with no attributes, and must get another class."""
    moved = object.__new__(type(iterator))
    vars(moved).update(vars(iterator))
    vars(iterator).clear()
    if vars(loader).get(RUNNING_WORKERS) is iterator:
        vars(loader)[RUNNING_WORKERS] = moved
    if vars(moved).get("_worker_pids_set"):
        torch._C._remove_worker_pids(id(iterator))
        torch._C._set_worker_pids(id(moved), tuple(process.pid for process in moved._workers))
    return moved


def end_pass(iterator: Any, question: Callable[[list[Any]], Any]) -> Handover:
    """Have it draw no more keys, and ask each of its workers about its dataset and its collate_fn."""
    workers = iterator._num_workers
    turn = iterator._send_idx % workers if workers else 0
    keys, iterator._sampler_iter = iterator._sampler_iter, iter([_Question(question)] * workers)
    batches = list(iterator)
    answers = [batches.pop() for _ in range(workers)][::-1]
    return Handover(iterator._base_seed, answers[workers - turn :] + answers[: workers - turn], batches, turn, keys)


def ask_workers(loader: DataLoader[Any], question: Callable[[list[Any]], Any]) -> tuple[int, list[Any]]:
    """The seed of a loader's running persistent workers, and what each answers about its dataset and its collate_fn."""
    iterator: Any = loader._iterator
    real, iterator._index_sampler = iterator._index_sampler, [_Question(question)] * loader.num_workers
    try:
        iterator._reset(loader)
        return iterator._base_seed, list(iterator)
    finally:
        iterator._index_sampler = real


class _Question:
    """A key that the worker answers in place of loading it. Nothing but a key gets to a running worker."""

    def __init__(self, question: Callable[[list[Any]], Any]) -> None:
        self.question = question

    def __reduce__(self) -> Any:
        return _answer_next_fetch, (self.question,)


def _answer_next_fetch(question: Callable[[list[Any]], Any]) -> None:
    is_stream = isinstance(getattr(torch.utils.data.get_worker_info(), "dataset", None), IterableDataset)
    kind: Any = fetch._IterableDatasetFetcher if is_stream else fetch._MapDatasetFetcher
    real = kind.fetch

    def answer(fetcher: Any, key: Any) -> Any:
        kind.fetch = real
        return question([fetcher.dataset, fetcher.collate_fn])

    kind.fetch = answer


def report_dead_workers() -> None:
    """Set the handler of SIGCHLD that a loader sets once it has started its workers."""
    torch.utils.data._utils.signal_handling._set_SIGCHLD_handler()


# Seeing how a loss counts its batch

is_transformed = torch._C._are_functorch_transforms_active
own_again: Any = Tensor._fix_weakref  # type: ignore[attr-defined]  # for a tensor that a weak reference has led to


def home_of_kernel(name: str) -> Any:
    """The module in which ``torch.nn.functional`` looks a kernel up."""
    return torch._C._nn if hasattr(torch._C._nn, name) else torch


def arguments_of(kernel: str) -> tuple[str, ...]:
    overloads = getattr(torch.ops.aten, kernel)
    return tuple(argument.name for argument in getattr(overloads, overloads.overloads()[0])._schema.arguments)


def script_as_kernel(wrapper: Any, kernel: str) -> None:
    """TorchScript cannot compile a wrapper, and is to call the kernel in its place."""
    torch.jit._builtins._register_builtin(wrapper, f"aten::{kernel}")


def gives_scalar(node: Any) -> bool:
    """Whether an autograd node is that of a single number."""
    return not node._input_metadata[0].shape


def has_compiled() -> bool:
    """Whether the script has called ``torch.compile``."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return bool(getattr(frames, "cached_backends", None))  # Another thread may be importing it.


_rules_lock = threading.Lock()
_rule_users: Counter[Any] = Counter()  # Stages, runs inside runs and threads share a rule, and leave in any order.
_original_rules: dict[Any, Any] = {}


@contextmanager
def compiler_looking_into(functions: list[Any]) -> Iterator[None]:
    """Inside, the compiler traces the Python of these functions of torch, which it would take as they are."""
    rules: Any = importlib.import_module("torch._dynamo.trace_rules")
    with _rules_lock:
        table = rules.get_torch_obj_rule_map()
        for function in functions:
            if not _rule_users[function] and function in table:
                _original_rules[function] = table[function]
            _rule_users[function] += 1
            table[function] = rules.UserFunctionVariable
    try:
        yield
    finally:
        with _rules_lock:
            table = rules.get_torch_obj_rule_map()  # torch may have built it again.
            for function in functions:
                _rule_users[function] -= 1
                if _rule_users[function]:
                    continue
                if function in _original_rules:
                    table[function] = _original_rules.pop(function)
                else:
                    table.pop(function, None)


def is_compiling_a_region() -> bool:
    """Whether the compiler is inside a part that it traces apart, such as one under activation checkpointing."""
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return translator.output.current_tracer.parent is not None


is_compiling_a_region._dynamo_marked_constant = True  # type: ignore[attr-defined]  # The compiler calls it as it traces.


# Capture

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
# Unlike no_grad, this lets a kernel see that gradients are on, which an LSTM's goes by.
without_autograd: Any = torch._C._AutoDispatchBelowADInplaceOrView
_ENUMS = {torch.strided: 0, torch.contiguous_format: 0, torch.preserve_format: 1, torch.channels_last: 2}


def kernels_through(call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which ``call(op, args, kwargs)`` takes the place of each kernel."""

    class ThroughCall(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # That would import the compiler.
            return False

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(op, args, kwargs or {})

    return ThroughCall()  # type: ignore[no-untyped-call]


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a kernel changes in place."""
    arguments = op._schema.arguments
    given = {**dict(zip((argument.name for argument in arguments), args, strict=False)), **kwargs}
    names = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    if "batch_norm" in op.name() and "backward" not in op.name() and given.get("training"):  # Its schema omits them.
        names += ["running_mean", "running_var"]
    return [given.get(name) for name in names]


def kernel_of(op: Any) -> Any:
    return getattr(op, "_op", op)


class _ScriptGraph:
    """Builds a function for TorchScript's interpreter. Tensors go by names of the type that the inputs have."""

    def __init__(self, inputs: list[Any]) -> None:
        self._graph: Any = torch._C.Graph()
        self._values = {name: self._graph.addInput() for name in inputs}
        self._type_of_names = type(inputs[0])

    def add_call(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        schema = op._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        inputs = [self._value_of(given.get(item.name, item.default_value), item.type) for item in schema.arguments]
        outputs = self._add_node(schema.name, inputs, [item.type for item in schema.returns])
        results = result if len(outputs) > 1 else [result]
        for names, value in zip(results, outputs, strict=True):
            if isinstance(names, (list, tuple)):
                items = self._add_node("prim::ListUnpack", [value], [value.type().getElementType()] * len(names))
                self._values.update(zip(names, items, strict=True))
            else:
                self._values[names] = value

    def to_function(self, outputs: list[Any]) -> Any:
        results = [self._values[name] for name in outputs]
        kind = torch._C.TupleType([result.type() for result in results])
        self._graph.registerOutput(self._add_node("prim::TupleConstruct", results, [kind])[0])
        return torch._C._create_function_from_graph("replay", self._graph)

    def _add_node(self, kind: str, inputs: list[Any], types: list[Any]) -> list[Any]:
        node = self._graph.insertNode(self._graph.create(kind, inputs, len(types)))
        return [value.setType(own) for value, own in zip(node.outputs(), types, strict=True)]

    def _value_of(self, item: Any, kind: Any) -> Any:
        if kind.kind() == "OptionalType":
            kind = kind.getElementType()
        if isinstance(item, (list, tuple)):
            parts = [self._value_of(part, kind.getElementType()) for part in item]
            return self._add_node("prim::ListConstruct", parts, [kind])[0]
        if type(item) is self._type_of_names:
            return self._values[item]
        if isinstance(item, (torch.memory_format, torch.layout)):
            item = _ENUMS.get(item, item)
        elif type(item) is int and kind.kind() == "FloatType":
            item = float(item)
        return self._graph.insertConstant(item)


def interpreted(inputs: list[Any], calls: list[Any], outputs: list[Any]) -> Any:
    """A function that makes the calls in TorchScript's interpreter, or None if that cannot express one of them.

    Each call is an op, its arguments, its keywords and its results. Tensors go by names like those in ``inputs``.
    """
    try:
        graph = _ScriptGraph(inputs)
        for op, args, kwargs, result in calls:
            graph.add_call(op, args, kwargs, result)
        function = graph.to_function(outputs)
    except Exception:
        return None
    optimize = torch._C._get_graph_executor_optimize

    def call(*tensors: Tensor) -> Any:
        before = optimize(False)  # Optimizing would change the bits.
        try:
            return function(*tensors)
        finally:
            optimize(before)

    return call


def compile_graph(function: Callable[..., Any], inputs: list[Tensor], options: dict[str, Any]) -> Callable[..., Any]:
    """``torch.compile`` for a function of kernels alone, without its guards and wrappers where that is safe."""
    from torch.fx.experimental.proxy_tensor import make_fx

    inductor: Any = importlib.import_module("torch._inductor.compile_fx")
    examples = [tensor.detach() for tensor in inputs]
    module: Any = make_fx(function, tracing_mode="fake")(*examples)
    inner_graphs = []  # the numbers of each one's inputs and outputs, and its code

    def compile_inner(inner: Any, inner_inputs: Any, **more: Any) -> Any:
        sizes = len(inner_inputs), _count_outputs(inner)
        code = inductor.compile_fx_inner(inner, inner_inputs, **more)
        inner_graphs.append((sizes, code))
        return code

    sizes = len(inputs), _count_outputs(module)
    with importlib.import_module("torch._functorch.config").patch(enable_autograd_cache=False):  # It hides the inner.
        whole = inductor.compile_fx(module, examples, inner_compile=compile_inner, config_patches=options)
    if len(inner_graphs) == 1 and inner_graphs[0][0] == sizes:
        if bare := getattr(inner_graphs[0][1], "current_callable", None):  # A graph that does nothing has none.
            return lambda *tensors: bare([*tensors])
    return torch.no_grad()(whole)  # type: ignore[no-any-return]


def _count_outputs(module: Any) -> int:
    return len(module.graph.output_node().args[0])


def mark_static(tensors: Collection[Tensor]) -> None:
    """Tell the compiler that these stay where they are, so that a CUDA graph need not copy them."""
    for tensor in tensors:
        importlib.import_module("torch._dynamo").mark_static_address(tensor, guard=False)


# Updates. On a small model, the Python around backward, step and zero_grad costs more than all of this library. The
# functions below leave it out where it would do nothing.

COMPILED_CALL = "_compiled_call_impl"  # the attribute that ``module.compile()`` sets
STEPPED = "_opt_called"  # A scheduler warns if it does not find this attribute on its optimizer.
_optimizers = sys.modules[Optimizer.__module__]
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__
_SCHEDULERS_WRAPPER = "LRScheduler.__init__.<locals>.patch_track_step_called.<locals>.wrap_step.<locals>.wrapper"
_BACKWARD = Tensor.backward
# torch's wrapper around it hands a context to the threads of devices, which the CPU has no use for.
_run_engine = torch.autograd.Variable._execution_engine.run_backward
_ones: dict[torch.dtype, Tensor] = {}


def backward(loss: Tensor) -> None:
    """``loss.backward()``."""
    plain = type(loss) is Tensor and Tensor.backward is _BACKWARD and not torch.overrides.has_torch_function_unary(loss)
    one = _ones.get(loss.dtype) if plain and loss.is_cpu and not loss.ndim else None
    if one is not None and not one._version:  # A hook may have changed it in place.
        _run_engine((loss,), (one,), False, False, (), allow_unreachable=True, accumulate_grad=True)
        return
    loss.backward()
    if plain and loss.is_cpu:
        _ones[loss.dtype] = torch.ones((), dtype=loss.dtype, device="cpu")


def skips_step_wrapper(optimizer: Optimizer) -> bool:
    """Whether the wrappers of ``step`` have nothing to do: no hook, and no profiler. If so, a step is noted."""
    own = vars(optimizer)
    try:
        is_needed = (
            getattr(type(optimizer).step, "__code__", None) is not _STEP_WRAPPER
            or ("step" in own and own["step"].__code__.co_qualname != _SCHEDULERS_WRAPPER)
            or own["_optimizer_step_pre_hooks"]
            or own["_optimizer_step_post_hooks"]
            or _optimizers._global_optimizer_pre_hooks
            or _optimizers._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
    except (AttributeError, KeyError):  # A wrapper around an optimizer has none of that.
        return False
    if "step" in own and not is_needed:
        if own["step"].__wrapped__ is not type(optimizer).step:
            return False
        own[STEPPED] = True
    return not is_needed


def step(optimizer: Optimizer) -> None:
    """``optimizer.step()``, if :func:`skips_step_wrapper`."""
    type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]


# Kernels for lists of tensors.
lists = SimpleNamespace(
    add=torch._foreach_add,
    add_=torch._foreach_add_,
    addcdiv_=torch._foreach_addcdiv_,
    addcmul_=torch._foreach_addcmul_,
    copy_=torch._foreach_copy_,
    div_=torch._foreach_div_,
    lerp_=torch._foreach_lerp_,
    mul_=torch._foreach_mul_,
    norm=torch._foreach_norm,
    sqrt=torch._foreach_sqrt,
    adam=(torch._fused_adam_, torch._fused_adamw_),
)


def zero_grad(optimizer: Optimizer) -> None:
    """``optimizer.zero_grad()``."""
    if "zero_grad" not in vars(optimizer) and getattr(type(optimizer), "zero_grad", None) is Optimizer.zero_grad:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
    else:
        optimizer.zero_grad()
