"""A graph as a function: in Python, in TorchScript's interpreter where torch still has it, or compiled."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...base import torch_private
from .graph import Graph, Name, names_in

Program: TypeAlias = Callable[..., Sequence[Tensor]]

# torch's own functions of these names take the kernel's arguments, and are quicker to call than torch.ops.
_DIRECT = {"addmm", "mm", "bmm", "t", "relu", "tanh", "sigmoid", "neg", "exp", "log", "add", "sub", "mul", "div", "pow"}


def source_of(graph: Graph) -> tuple[str, dict[str, Any]]:
    """The text of a function, and the values that it names."""
    values: dict[str, Any] = {}

    def text(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        if value is None or isinstance(value, (Name, int, str)):
            return repr(value)
        values[name := f"v{len(values)}"] = value
        return name

    lines, alive = [f"return ({''.join(f'{name}, ' for name in graph.outputs)})"], {*graph.outputs, *graph.inputs}
    for node in reversed(graph.nodes):
        used = dict.fromkeys(names_in([node.args, list(node.kwargs.values()), node.result]))
        lines += [f"del {name}" for name in used if name not in alive]
        alive.update(used)
        name = node.op.overloadpacket.__name__
        is_direct = (
            name in _DIRECT and node.op.namespace == "aten" and not node.kwargs and isinstance(node.args[0], Name)
        )
        is_direct = is_direct and len(node.args) <= 2 + (name == "addmm")
        arguments = [*map(text, node.args), *(f"{key}={text(value)}" for key, value in node.kwargs.items())]
        lines.append(
            f"{_target(node.result)} = {text(getattr(torch, name) if is_direct else node.op)}({', '.join(arguments)})"
        )
    return "\n    ".join([f"def replay({', '.join(map(repr, graph.inputs))}):", *reversed(lines)]), values


def _target(result: Any) -> str:
    if isinstance(result, (list, tuple)):
        return f"[{', '.join(map(_target, result))}]"
    return repr(result) if isinstance(result, Name) else "_"


def in_python(graph: Graph) -> Program:
    source, values = source_of(graph)
    exec(compile(source, "<a step that Capture has recorded>", "exec"), values)
    return values["replay"]  # type: ignore[no-any-return]


def in_torchscript(graph: Graph, program: Program, inputs: list[Tensor]) -> Program | None:
    """The same calls with no Python between them. This runs the program twice."""
    if any(node.result is None for node in graph.nodes) or not graph.outputs:  # The tracer would drop a check.
        return None
    try:
        with warnings.catch_warnings(), torch.no_grad(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            warnings.simplefilter("ignore")
            examples = tuple(tensor.detach() for tensor in inputs)
            traced: Program = torch.jit.trace(program, examples, check_trace=False)
            traced(*examples)  # The first call settles that it is never optimized, which would change the bits.
    except Exception:
        return None
    return traced


def compiled(program: Program, inputs: list[Tensor], lasting: Sequence[Tensor]) -> Program:
    """This runs the program on a device that is not the CPU."""
    options: dict[str, Any] = {"fallback_random": True}  # the plain loop's random numbers
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if all(tensor.is_cpu for tensor in inputs):
            return torch_private.compile_graph(program, inputs, options)
        torch_private.mark_static(lasting)
        result: Program = torch.compile(
            program, fullgraph=True, dynamic=False, options={**options, "triton.cudagraphs": True}
        )
        result(*inputs)
    # The next call uses the memory of the outputs again.
    return lambda *tensors: [tensor.clone() for tensor in result(*tensors)]
