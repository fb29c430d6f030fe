"""The kernels that a step has called, in their order."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..support import torch_private
from ..support.tensors import is_dense
from .watching import TO_AN_OP, Refusal, users_line

aten = torch.ops.aten
_SAME = {aten.detach.default, aten.alias.default, aten.detach_.default}
_WITH_NUMBER = {op: op for op in (aten.mul.Tensor, aten.add.Tensor, aten.sub.Tensor)} | {
    aten.mul.Scalar: aten.mul.Tensor
}
_EXACT = (torch.float32, torch.float64)  # Kernels for 16 bits keep a number in more.
_BRANCH = "Use torch.where in place of a branch, and keep numbers as tensors, also for context.log"


@dataclass(frozen=True)
class TensorName:
    """Stands for a tensor."""

    number: int

    def __repr__(self) -> str:
        return f"t{self.number}"


@dataclass
class KernelCall:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # a name or None, or a list of those
    has_effect: bool = False  # it writes, draws random numbers or may raise


@dataclass
class Assumption:
    """Something about a tensor that the step's Python has gone by, and that each replay has to check."""

    name: TensorName
    read: Callable[[Tensor], Any]
    value: Any
    refusal: Refusal


@dataclass
class Graph:
    inputs: list[TensorName] = field(default_factory=list)  # what each batch gives, and then the tensors that last
    lasting: list[Tensor] = field(default_factory=list)
    found: list[Tensor] = field(default_factory=list)  # those of them that are not its own constants
    nodes: list[KernelCall] = field(default_factory=list)
    outputs: list[TensorName] = field(default_factory=list)  # with those of the assumptions at the end
    assumptions: list[Assumption] = field(default_factory=list)
    written: list[int] = field(default_factory=list)  # the inputs that it changes in place
    generators: list[torch.Generator] = field(default_factory=list)
    draws: bool = False
    writes: bool = False  # into any tensor
    reshapes_in_place: bool = False

    def simplify(self) -> None:
        """Leave out calls whose results nothing needs. The others give the same bits."""
        if not self.reshapes_in_place:
            self._skip_repeats()
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.has_effect or not needed.isdisjoint(names_in(node.result)):
                nodes.append(node)
                needed.update(names_in([node.args, list(node.kwargs.values())]))
        self.nodes = nodes[::-1]

    def _skip_repeats(self) -> None:
        same: dict[TensorName, TensorName] = {}  # a tensor, and the earlier one that takes its place
        turned: dict[TensorName, TensorName] = {}  # a transposed matrix, and the original
        done: dict[str, TensorName] = {}  # a call, and its result
        own = self._behind_outputs()  # No two of those may come to share their memory.
        for node in self.nodes:
            node.args, node.kwargs = _map((node.args, node.kwargs), TensorName, lambda name: same.get(name, name))
            if node.op in _SAME:
                same[node.result] = node.args[0]
                node.has_effect = False
            elif node.op is aten.t.default and node.args[0] in turned:
                same[node.result] = turned[node.args[0]]
            elif isinstance(node.result, TensorName) and node.result not in own and not node.has_effect:
                if node.op is aten.t.default:
                    turned[node.result] = node.args[0]
                if node.op.is_view or not self.writes:
                    same[node.result] = done.setdefault(repr((str(node.op), node.args, node.kwargs)), node.result)
        inputs = set(self.inputs)  # An output must not be the parameter itself, but may be its detached twin.
        self.outputs = [name if same.get(name, name) in inputs else same.get(name, name) for name in self.outputs]

    def _behind_outputs(self) -> set[TensorName]:
        """The outputs, and the tensors that they are views of."""
        names = set(self.outputs)
        for node in reversed(self.nodes):
            if node.op.is_view and not names.isdisjoint(names_in(node.result)):
                names.add(node.args[0])
        return names


def names_in(value: Any) -> Iterator[TensorName]:
    if isinstance(value, TensorName):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from names_in(item)


def _map(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [_map(item, kind, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return {key: _map(item, kind, function) for key, item in value.items()} if isinstance(value, dict) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map(value, Tensor, found.append)
    return found


def memory_of(tensor: Tensor) -> Any:
    try:
        return tensor.device, tensor.untyped_storage().data_ptr() or -id(tensor)
    except RuntimeError:  # Forward-mode derivatives have zeros that take no memory.
        return tensor.device, -id(tensor)


def _place(tensor: Tensor) -> Any:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor)


class Tracer:
    """Builds a graph from the kernels that pass through :meth:`call`. It never raises into the step.

    Attributes:
        originals: Copies of the inputs that were changed in place, from before that.
        is_in_schedule: Set while a function of ``context.by_step`` runs.
    """

    def __init__(self) -> None:
        self.graph = Graph()
        self.refusal: Refusal | None = None
        self.originals: list[tuple[Tensor, Tensor]] = []
        self.is_in_schedule = self._is_paused = False
        self._names: dict[int, tuple[TensorName, Any, Tensor]] = {}  # It keeps each tensor, so that no id comes twice.
        self._by_place: dict[Any, TensorName] = {}
        self._made: set[Any] = set()  # the memory of what the graph makes or is given anew in each batch
        self._given: list[tuple[TensorName, Tensor]] = []
        self._lasting: list[tuple[TensorName, Tensor]] = []
        self._written: set[Any] = set()
        self._constants: dict[Any, Tensor] = {}
        self._count = 0

    def give(self, tensor: Tensor) -> Tensor:
        """Make this the next of the inputs that each batch gives."""
        self._given.append((self._name(tensor), tensor))
        return tensor

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def is_input(self, tensor: Tensor) -> bool:
        return any(tensor is other for _, other in self._given + self._lasting)

    def is_in_input(self, tensor: Tensor) -> bool:
        return any(is_plain(x) and memory_of(x) == memory_of(tensor) for _, x in self._given + self._lasting)

    def finish(self, outputs: list[Tensor]) -> Graph:
        graph = self.graph
        graph.outputs = [*map(self._look_up, outputs), *(assumption.name for assumption in graph.assumptions)]
        inputs = self._given + self._lasting
        graph.inputs = [name for name, _ in inputs]
        graph.lasting = [tensor for _, tensor in self._lasting]
        own = set(map(id, self._constants.values()))
        graph.found = [tensor for tensor in graph.lasting if id(tensor) not in own]
        if self.refusal is not None:
            raise self.refusal
        graph.written = [number for number, (_, tensor) in enumerate(inputs) if memory_of(tensor) in self._written]
        graph.simplify()
        return graph

    def call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_paused or op.namespace in ("profiler", "prim"):
            return op(*args, **kwargs)
        written = tensors_in(torch_private.written_by(op, args, kwargs))
        if op is aten.lift_fresh.default:  # a constant, such as torch.tensor(0.5)
            self._node(aten.clone.default, (self._look_up(args[0].clone()),), {}, result := op(*args))
            return result
        if op in _WITH_NUMBER:
            op, args = self._number_as_tensor(op, args)
        self.graph.writes |= bool(written)
        named = _map(args, Tensor, self._look_up), _map(kwargs, Tensor, self._look_up)
        for tensor in filter(is_plain, written):
            self._before_writing(op, tensor)
        result = op(*args, **kwargs)
        if self.is_in_schedule:
            self.refuse("works with tensors in the function of by_step", "Compute it from Python's numbers alone")
        elif op is aten.item.default or op is torch_private.READ_SCALAR:
            self._assume(named[0][0], Tensor.item, result, "goes by the value of a tensor, which keeps changing")
        elif tensors_in(result) or result is None:
            self._record(op, args, kwargs, named, result, writes=bool(written))
        elif torch.Tag.data_dependent_output in op.tags:
            self.refuse(f"goes by the result of {op}", _BRANCH)
        return result

    def _number_as_tensor(self, op: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """Each call would make such a tensor. And the compiler then needs no new kernel for another number."""
        tensor, number, *rest = args
        is_exact = isinstance(tensor, Tensor) and tensor.is_cpu and tensor.dtype in _EXACT
        if not is_exact or type(number) not in (int, float):
            return op, args
        constant = torch.tensor(number, dtype=tensor.dtype, device="cpu")
        constant = self._constants.setdefault((repr(number), constant.dtype), constant)
        return _WITH_NUMBER[op], (tensor, constant, *rest)

    def _record(self, op: Any, args: Any, kwargs: Any, named: tuple[Any, Any], result: Any, writes: bool) -> None:
        """``named`` are the arguments with names in place of tensors."""
        draws = torch.Tag.nondeterministic_seeded in op.tags
        self.graph.draws |= draws
        _map([args, kwargs], torch.Generator, self.graph.generators.append)
        node = self._node(op, *named, result, has_effect=writes or draws or result is None)
        if _has_shape_from_values(op, args):
            for name, tensor in zip(names_in(node.result), tensors_in(result), strict=True):
                self._assume(name, Tensor.size, tensor.shape, "makes a tensor whose shape keeps changing")

    def _node(self, op: Any, args: Any, kwargs: Any, result: Any, has_effect: bool = False) -> KernelCall:
        self.graph.nodes.append(node := KernelCall(op, args, kwargs, _map(result, Tensor, self._name), has_effect))
        return node

    def _assume(self, name: TensorName, read: Callable[[Tensor], Any], value: Any, cause: str) -> None:
        self._count += 1
        self.graph.nodes.append(KernelCall(aten.clone.default, (name,), {}, copy := TensorName(self._count)))
        self.graph.assumptions.append(
            Assumption(copy, read, value, Refusal(cause, _BRANCH, users_line(sys._getframe())))
        )

    def _before_writing(self, op: Any, tensor: Tensor) -> None:
        inputs = [
            other
            for _, other in self._given + self._lasting
            if is_plain(other) and memory_of(other) == memory_of(tensor)
        ]
        if torch.Tag.inplace_view in op.tags and op not in _SAME:
            self.graph.reshapes_in_place = True
            if any(other is tensor for other in inputs):
                self.refuse(f"changes the shape of a tensor in place, with {op}", "Use the form without an underscore")
        if inputs:
            self._written.add(memory_of(tensor))
            self.originals += [(x, x.clone()) for x in inputs if not any(x is known for known, _ in self.originals)]

    def _name(self, tensor: Tensor, lasts: bool = False) -> TensorName:
        self._count += 1
        name = TensorName(self._count)
        if not (is_plain(tensor) or tensor.is_meta):  # torch works out the shapes of those zeros on the meta device.
            self.refuse("uses a sparse tensor, or one of a special class", "Use dense tensors")
            return name
        self._names[id(tensor)] = name, _place(tensor), tensor
        if not lasts:
            self._by_place[_place(tensor)] = name
            self._made.add(memory_of(tensor))
        return name

    def _look_up(self, tensor: Tensor) -> TensorName:
        if (known := self._names.get(id(tensor))) is not None:
            if known[1] != _place(tensor):
                self.refuse("assigns to the .data of a tensor", "Use copy_, or make a new tensor")
            return known[0]
        if is_plain(tensor) and tensor.numel() and not isinstance(tensor, nn.Parameter):
            if _place(tensor) in self._by_place:  # Such as x.data, which calls no kernel.
                return self._by_place[_place(tensor)]
            is_lasting = any(is_plain(x) and memory_of(x) == memory_of(tensor) for _, x in self._lasting)
            # Both may be cut from one tensor.
            is_given = any(memory_of(x) == memory_of(tensor) for _, x in self._given)
            if memory_of(tensor) in self._made and not (is_lasting or is_given):
                self.refuse("makes a tensor in a way that calls no kernel", TO_AN_OP)
        self._lasting.append((name := self._name(tensor, lasts=True), tensor))
        return name

    def refuse(self, cause: str, cure: str) -> None:
        self.refusal = self.refusal or Refusal(cause, cure, users_line(sys._getframe()))


def _has_shape_from_values(op: Any, args: tuple[Any, ...]) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags
