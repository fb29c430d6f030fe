"""A graph as a function: in Python, in TorchScript's interpreter where torch still has it, or compiled."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..support import torch_private
from .graph import Graph, KernelCall, TensorName, names_in

Program: TypeAlias = Callable[..., Sequence[Tensor]]

# torch's own functions of these names take so many of the kernel's arguments, and are quicker to call than torch.ops.
_FUNCTIONS = {
    **dict.fromkeys(("t", "relu", "tanh", "sigmoid", "neg", "exp", "log", "sin", "cos", "sqrt", "sum", "mean"), 1),
    **dict.fromkeys(("mm", "bmm", "add", "sub", "mul", "div", "pow"), 2),
    "addmm": 3,
}
_METHODS = {"view": 2, "expand": 2, "sum": 3, "transpose": 3, "unsqueeze": 2}


def source_of(graph: Graph, choose: Callable[[KernelCall], Any]) -> tuple[str, dict[str, Any]]:
    """The text of a function, and the values that it names."""
    values: dict[str, Any] = {}

    def text(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        if value is None or isinstance(value, (TensorName, int, str)):
            return repr(value)
        values[name := f"v{len(values)}"] = value
        return name

    lines, alive = [f"return ({''.join(f'{name}, ' for name in graph.outputs)})"], {*graph.outputs, *graph.inputs}
    for node in reversed(graph.nodes):
        used = dict.fromkeys(names_in([node.args, list(node.kwargs.values()), node.result]))
        lines += [f"del {name}" for name in used if name not in alive]
        alive.update(used)
        arguments = [*map(text, node.args), *(f"{key}={text(value)}" for key, value in node.kwargs.items())]
        lines.append(f"{_target(node.result)} = {text(choose(node))}({', '.join(arguments)})")
    return "\n    ".join([f"def replay({', '.join(map(repr, graph.inputs))}):", *reversed(lines)]), values


def _quickest(node: KernelCall) -> Any:
    name = node.op.overloadpacket.__name__
    is_plain = node.op.namespace == "aten" and not node.kwargs and node.args and isinstance(node.args[0], TensorName)
    if is_plain and len(node.args) == _FUNCTIONS.get(name):
        return getattr(torch, name)
    if is_plain and len(node.args) == _METHODS.get(name) and node.op is not torch.ops.aten.view.dtype:
        return getattr(Tensor, name)
    return torch_private.kernel_of(node.op)


def _target(result: Any) -> str:
    if isinstance(result, (list, tuple)):
        return f"[{', '.join(map(_target, result))}]"
    return repr(result) if isinstance(result, TensorName) else "_"


def for_compiler(node: KernelCall) -> Any:
    if node.op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not node.kwargs:
        return _product
    return node.op


def _product(*tensors: Tensor) -> Tensor:
    """Written out, a product with a vector is fused with its neighbours, and needs no call of a library."""
    *bias, left, right = tensors
    if not left.is_cpu or left.dtype is not torch.float32 or 1 not in (*left.shape, right.shape[1]):
        return torch.addmm(*tensors) if bias else left @ right
    product = (left[:, :, None] * right).sum(1)
    return product + bias[0] if bias else product


def in_python(graph: Graph, choose: Callable[[KernelCall], Any] = _quickest) -> Program:
    source, values = source_of(graph, choose)
    exec(compile(source, "<a step that Capture has recorded>", "exec"), values)
    return values["replay"]  # type: ignore[no-any-return]


def in_interpreter(graph: Graph) -> Program | None:
    """The same calls with no Python between them, if torch still has TorchScript's interpreter."""
    if any(node.result is None for node in graph.nodes) or not graph.outputs:  # It would drop a mere check.
        return None
    calls = [(node.op, node.args, node.kwargs, node.result) for node in graph.nodes]
    return torch_private.interpreted(graph.inputs, calls, graph.outputs)  # type: ignore[no-any-return]


def compiled(program: Program, inputs: list[Tensor], lasting: Sequence[Tensor], draws: bool) -> Program:
    """This runs the program on a device that is not the CPU."""
    options: dict[str, Any] = {"fallback_random": True}  # the plain loop's random numbers
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if all(tensor.is_cpu for tensor in inputs):
            options["size_asserts"] = False  # The guards have checked.
            with suppress(Exception):  # C++ between the kernels is quicker, but lacks some, such as those that draw.
                return torch_private.compile_graph(program, inputs, {**options, "cpp_wrapper": not draws})
            return torch_private.compile_graph(program, inputs, options)
        torch_private.mark_static(lasting)
        result: Program = torch.compile(
            program, fullgraph=True, dynamic=False, options={**options, "triton.cudagraphs": True}
        )
        result(*inputs)
    # The next call uses the memory of the outputs again.
    return torch.no_grad()(lambda *tensors: [tensor.clone() for tensor in result(*tensors)])
