"""The one home of torch's private names. If a release of torch lacks one, a public call takes its place."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import hooks
from torch.utils.data import DataLoader

from .tensors import checksum, hooks_on


def _either(private: Callable[[], Any], public: Any) -> Any:
    try:
        return private()
    except AttributeError:
        return public


set_grad_enabled = _either(lambda: torch._C._set_grad_enabled, torch.set_grad_enabled)
# Without it, pieces are named in torch's profiler only under run(profile=True).
profiler_enabled = _either(lambda: torch._C._autograd._profiler_enabled, None)
BATCH_NORMS = _either(
    lambda: nn.modules.batchnorm._BatchNorm, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
)
DROPOUTS = _either(
    lambda: nn.modules.dropout._DropoutNd,
    (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout),
)
# Its next_id grows whenever any hook is registered.
hook_counter: Any = hooks.RemovableHandle if hasattr(hooks.RemovableHandle, "next_id") else SimpleNamespace(next_id=0)


def may_have_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than calling its ``forward``."""
    try:
        own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
        shared = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
        hooked = any(own) or any(shared) or module._compiled_call_impl is not None
        return hooked or hook_counter is not hooks.RemovableHandle
    except AttributeError:
        return True


def children(module: nn.Module) -> dict[str, Any]:
    """Like ``named_children``, but a child that is held twice comes twice."""
    try:
        return module._modules
    except AttributeError:
        return {name: part for name, part in module.named_modules(remove_duplicate=False) if name and "." not in name}


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module that ``torch.compile`` has wrapped in this one."""
    inner = children(module).get("_orig_mod")
    return next(module.children()) if inner is None and type(module).__name__ == "OptimizedModule" else inner


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers, also those that are None."""
    try:
        return module._buffers
    except AttributeError:
        # dir() lists every registered name, and of those only a buffer takes a plain tensor.
        empty = [name for name in set(dir(module)) - {*dir(type(module)), *vars(module)} if _is_empty(module, name)]
        return {**dict(module.named_buffers(recurse=False, remove_duplicate=False)), **dict.fromkeys(empty)}


def _is_empty(module: nn.Module, name: str) -> bool:
    if getattr(module, name) is not None:
        return False
    try:
        setattr(module, name, torch.empty(0))
    except TypeError:
        return False
    setattr(module, name, None)
    return True


def unsaved_buffers(module: nn.Module) -> Collection[str]:
    """The names of the module's buffers that are not persistent."""
    try:
        return module._non_persistent_buffers_set
    except AttributeError:
        filled = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        return filled.keys() - nn.Module.state_dict(module).keys() if filled else ()


def before_loading(cls: type[nn.Module], prepare: Callable[[Any, dict[str, Any], str], list[str]]) -> None:
    """Have ``load_state_dict`` first call ``prepare(module, state, prefix)``, which returns the keys that it misses."""
    parent: Any = nn.Module

    def load_own(self: Any, state: dict[str, Any], prefix: str, *args: Any) -> None:
        args[2].extend(prepare(self, state, prefix))
        super(cls, self)._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]

    def load_all(self: Any, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        state, missing = dict(state_dict), []
        for path, part in self.named_modules(remove_duplicate=False):
            missing += prepare(part, state, f"{path}.".lstrip(".")) if isinstance(part, cls) else []
        if strict and missing:
            raise RuntimeError(f"Missing key(s) in state_dict: {', '.join(missing)}.")
        return parent.load_state_dict(self, state, strict, assign)

    private = hasattr(parent, "_load_from_state_dict")
    setattr(cls, *(("_load_from_state_dict", load_own) if private else ("load_state_dict", load_all)))


def before_moving(cls: type[nn.Module], prepare: Callable[[Any, Callable[[Tensor], Tensor]], None]) -> None:
    """Have ``to`` and its kin first call ``prepare(module, convert)``."""

    def move_own(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        prepare(self, fn)
        return super(cls, self)._apply(fn, recurse)  # type: ignore[misc]

    def move_all(self: Any, *args: Any, **kwargs: Any) -> Any:
        for part in self.modules():
            if isinstance(part, cls):
                prepare(part, lambda tensor: tensor.to(*args, **kwargs))
        return nn.Module.to(self, *args, **kwargs)

    setattr(cls, *(("_apply", move_own) if hasattr(nn.Module, "_apply") else ("to", move_all)))


def version(tensor: Tensor) -> int:
    """A number that changes when the tensor is changed in place."""
    try:
        return 0 if tensor.is_inference() else tensor._version
    except AttributeError:
        return checksum(tensor)


def hooks_of(module: nn.Module) -> list[Any]:
    """The functions that run around the module's forward and backward."""
    tables = (table for name, table in vars(module).items() if name.endswith("ward_hooks") or "ward_pre_h" in name)
    return [hook for table in tables if isinstance(table, dict) for hook in table.values()]


STEPPED = "_opt_called"  # A scheduler warns if it does not find this attribute on its optimizer.


def has_plain_iterator(loader: DataLoader[Any]) -> bool:
    """Whether the loader reads its data as torch's own class does."""
    kind = type(loader)
    plain = _either(lambda: kind._get_iterator is DataLoader._get_iterator, kind is DataLoader)
    return bool(plain) and kind.__iter__ is DataLoader.__iter__


def report_dead_workers() -> None:
    """Set the handler of SIGCHLD that a loader sets once it has started its workers."""
    _either(lambda: torch.utils.data._utils.signal_handling._set_SIGCHLD_handler(), None)


def shared_store(group: Any) -> Any:
    """A key-value store that all ranks of the process group reach."""
    return _either(lambda: torch.distributed.distributed_c10d._get_default_store(), None) or group.get_group_store()


def group_timeout(group: Any, device: torch.device | None) -> Any:
    """The one that it was made with, or None for torch's default."""
    for place in (torch.device("cpu"), device):
        with suppress(RuntimeError, AttributeError, TypeError):
            return group._get_backend(place).options._timeout
    return None


_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "irecv", "isend", "recv", "reduce", "scatter", "send")


@contextmanager
def before_collectives(watch: Callable[[str, Mapping[str, Any]], None]) -> Iterator[None]:
    """Inside, ``watch`` gets the name and the arguments of each collective call of ``torch.distributed``."""
    functions, check = torch.distributed.distributed_c10d, "_rank_not_in_group"  # They all begin with that check.

    def replacing(name: str, original: Any) -> Any:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            caller: Any = sys._getframe(1)
            while caller.f_code is call.__code__:  # type: ignore[attr-defined]  # Each stage has a watch of its own.
                caller = caller.f_back
            if name != check:
                watch(name, inspect.signature(original).bind(*args, **kwargs).arguments)
            elif caller.f_code.co_name.startswith(_COLLECTIVES):
                watch(caller.f_code.co_name, caller.f_locals)
            return original(*args, **kwargs)

        return call

    # The public names serve too, but not for code that has imported the functions from there before.
    public = [name for name, item in vars(torch.distributed).items() if type(item) is type(replacing)]
    private = hasattr(functions, check)
    with ExitStack() as stack:
        for name in [check] if private else [name for name in public if name.startswith(_COLLECTIVES)]:
            owner = functions if private else torch.distributed
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacing(name, getattr(owner, name)))
        yield


def gradient_hooks(tensor: Tensor) -> list[Any]:
    """torch 2.9 hides them from :func:`hooks_on` while a graph holds the tensor."""
    try:
        tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    except AttributeError:
        return hooks_on(tensor)
    return [hook for table in tables if table for hook in table.values()]


def acts_on_gradient(tensor: Tensor) -> bool:
    """Whether a hook may run once the tensor has its gradient."""
    return bool(_either(lambda: tensor._post_accumulate_grad_hooks, hooks_on(tensor)))


def global_hooks() -> list[Any]:
    """The dicts of the hooks that run around every module."""
    return [table for name, table in vars(nn.modules.module).items() if name.endswith("hooks") and "global" in name]


# Seeing how a loss counts its batch needs these. Without the kernels, the functions themselves are wrapped.

is_transformed = _either(lambda: torch._C._are_functorch_transforms_active, bool)


def home_of_kernel(name: str) -> Any:
    """The module in which ``torch.nn.functional`` looks a kernel up, or None."""
    return _either(lambda: torch._C._nn if hasattr(torch._C._nn, name) else torch, None)


def arguments_of(kernel: str) -> tuple[str, ...]:
    overloads = getattr(torch.ops.aten, kernel)
    return tuple(argument.name for argument in getattr(overloads, overloads.overloads()[0])._schema.arguments)


def script_as_kernel(wrapper: Any, kernel: str) -> None:
    """TorchScript cannot compile a wrapper, and is to call the kernel in its place."""
    torch.jit._builtins._register_builtin(wrapper, f"aten::{kernel}")


def has_compiled() -> bool:
    """Whether the script has called ``torch.compile``."""
    return bool(getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", None))


@contextmanager
def compiler_looking_into(functions: list[Any]) -> Iterator[None]:
    """Inside, the compiler traces the Python of these functions of torch, which it would take as they are."""
    try:
        rules: Any = importlib.import_module("torch._dynamo.trace_rules")
        table, traced = rules.get_torch_obj_rule_map(), rules.UserFunctionVariable
    except (ImportError, AttributeError):
        table, traced = {}, None
    before = {function: table.pop(function) for function in functions if function in table}
    table.update(dict.fromkeys(functions, traced))
    try:
        yield
    finally:
        for function in functions:
            table.pop(function, None)
        table.update(before)


def is_compiling_a_region() -> bool:
    """Whether the compiler is inside a part that it traces apart, such as one under activation checkpointing."""
    try:
        translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        return translator.output.current_tracer.parent is not None
    except (KeyError, AttributeError):
        return False


is_compiling_a_region._dynamo_marked_constant = True  # type: ignore[attr-defined]  # The compiler calls it as it traces.


# Call this for a tensor that a weak reference has led to.
own_again: Any = _either(lambda: Tensor._fix_weakref, id)  # type: ignore[attr-defined]


def gives_scalar(node: Any) -> bool:
    """Whether an autograd node is that of a single number."""
    return bool(_either(lambda: not node._input_metadata[0].shape, False))


# Capture needs these. Without the first it replays nothing, and says so.

_MODE: Any = _either(lambda: torch.utils._python_dispatch.TorchDispatchMode, None)
CAN_SEE_KERNELS = _MODE is not None
READ_SCALAR = _either(lambda: torch.ops.aten._local_scalar_dense.default, None)
# Unlike no_grad, this lets a kernel see that gradients are on, which an LSTM's goes by.
without_autograd: Any = _either(lambda: torch._C._AutoDispatchBelowADInplaceOrView, torch.no_grad)


_ENUMS = {torch.strided: 0, torch.contiguous_format: 0, torch.preserve_format: 1, torch.channels_last: 2}


def kernels_through(call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which ``call(op, args, kwargs)`` takes the place of each kernel."""

    class Mode(_MODE):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # That would import the compiler.
            return False

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(op, args, kwargs or {})

    return Mode()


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


def interpreted(inputs: list[Any], calls: list[Any], outputs: list[Any]) -> Any:
    """A function that makes the calls in TorchScript's interpreter, or None.

    Each call is an op, its arguments, its keywords and its results. Tensors go by names like those in ``inputs``.
    """

    def add(kind: str, given: list[Any], types: list[Any]) -> list[Any]:
        node = graph.insertNode(graph.create(kind, given, len(types)))
        return [value.setType(own) for value, own in zip(node.outputs(), types, strict=True)]

    def value_of(item: Any, kind: Any) -> Any:
        kind = kind.getElementType() if kind.kind() == "OptionalType" else kind
        if isinstance(item, (list, tuple)):
            return add("prim::ListConstruct", [value_of(x, kind.getElementType()) for x in item], [kind])[0]
        if type(item) is type(inputs[0]):
            return values[item]
        item = _ENUMS.get(item, item) if isinstance(item, (torch.memory_format, torch.layout)) else item
        return graph.insertConstant(float(item) if type(item) is int and kind.kind() == "FloatType" else item)

    try:
        graph: Any = torch._C.Graph()
        values = {name: graph.addInput() for name in inputs}
        for op, args, kwargs, result in calls:
            schema = op._schema
            given = {**dict(zip((x.name for x in schema.arguments), args, strict=False)), **kwargs}
            given = [value_of(given.get(x.name, x.default_value), x.type) for x in schema.arguments]  # type: ignore[assignment]
            made = add(schema.name, list(given), [x.type for x in schema.returns])
            for names, value in zip(result if len(made) > 1 else [result], made, strict=True):
                if isinstance(names, (list, tuple)):
                    values.update(
                        zip(
                            names,
                            add("prim::ListUnpack", [value], [value.type().getElementType()] * len(names)),
                            strict=True,
                        )
                    )
                else:
                    values[names] = value
        results = [values[name] for name in outputs]
        graph.registerOutput(add("prim::TupleConstruct", results, [torch._C.TupleType([x.type() for x in results])])[0])
        function, optimize = (
            torch._C._create_function_from_graph("replay", graph),
            torch._C._get_graph_executor_optimize,
        )
    except Exception:
        return None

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

    try:
        inductor: Any = importlib.import_module("torch._inductor.compile_fx")
        compile_whole, compile_inner = inductor.compile_fx, inductor.compile_fx_inner
    except (ImportError, AttributeError):
        compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        compiled(*(tensor.detach().clone() for tensor in inputs))
        return torch.no_grad()(compiled)
    examples, made = [tensor.detach() for tensor in inputs], []
    module: Any = make_fx(function, tracing_mode="fake")(*examples)

    def noting(inner: Any, own_inputs: Any, **more: Any) -> Any:
        made.append(
            (len(own_inputs), len(inner.graph.output_node().args[0]), code := compile_inner(inner, own_inputs, **more))
        )
        return code

    counts = len(inputs), len(module.graph.output_node().args[0])
    with importlib.import_module("torch._functorch.config").patch(enable_autograd_cache=False):  # It hides the inner.
        whole = compile_whole(module, examples, inner_compile=noting, config_patches=options)
    bare = getattr(made[0][2], "current_callable", None) if len(made) == 1 and made[0][:2] == counts else None
    return torch.no_grad()(whole) if bare is None else lambda *tensors: bare([*tensors])


def mark_static(tensors: Collection[Tensor]) -> None:
    """Tell the compiler that these stay where they are, so that a CUDA graph need not copy them."""
    with suppress(ImportError, AttributeError):
        for tensor in tensors:
            importlib.import_module("torch._dynamo").mark_static_address(tensor, guard=False)


# On a small model, the Python around backward, step and zero_grad costs more than all of this library. The functions
# below leave it out where it would do nothing.

_optimizers = sys.modules[Optimizer.__module__]
_STEP_WRAPPER = _either(lambda: Optimizer.profile_hook_step(lambda: None).__code__, object())
_SCHEDULERS_WRAPPER = "LRScheduler.__init__.<locals>.patch_track_step_called.<locals>.wrap_step.<locals>.wrapper"
_BACKWARD = Tensor.backward
# torch's wrapper around it hands a context to the threads of devices, which the CPU has no use for.
_run_engine = _either(lambda: torch.autograd.Variable._execution_engine.run_backward, None)
_ones: dict[torch.dtype, Tensor] = {}


def backward(loss: Tensor) -> None:
    """``loss.backward()``."""
    plain = type(loss) is Tensor and Tensor.backward is _BACKWARD and not torch.overrides.has_torch_function_unary(loss)
    one = _ones.get(loss.dtype) if plain and loss.is_cpu and not loss.ndim else None
    if one is not None and not one._version:  # A hook may have changed it in place.
        _run_engine((loss,), (one,), False, False, (), allow_unreachable=True, accumulate_grad=True)
        return
    loss.backward()
    if plain and _run_engine and loss.is_cpu and hasattr(loss, "_version"):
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
    except (AttributeError, KeyError):
        return False
    if "step" in own and not is_needed:
        if own["step"].__wrapped__ is not type(optimizer).step:
            return False
        own[STEPPED] = True
    return not is_needed


def step(optimizer: Optimizer) -> None:
    """``optimizer.step()``, if :func:`skips_step_wrapper`."""
    type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]


# Kernels for lists of tensors, or None.
lists: Any = _either(
    lambda: SimpleNamespace(
        **{
            name: getattr(torch, "_foreach_" + name)
            for name in ["add", "add_", "mul_", "div_", "lerp_", "sqrt", "addcmul_", "addcdiv_", "copy_"]
        },
        adam=(torch._fused_adam_, torch._fused_adamw_),
    ),
    None,
)


# It sets its second argument to 1 if a tensor of the list is not finite. Given 1 as its third, it changes none.
find_non_finite: Any = _either(lambda: torch._amp_foreach_non_finite_check_and_unscale_, None)


def clears_gradients(optimizer: Optimizer) -> bool:
    """Whether its ``zero_grad`` is torch's own."""
    return type(optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(optimizer)


def zero_grad(optimizer: Optimizer) -> None:
    """``optimizer.zero_grad()``."""
    if clears_gradients(optimizer):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
    else:
        optimizer.zero_grad()
