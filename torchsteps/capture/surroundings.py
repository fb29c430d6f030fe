"""The Python objects that a step can reach, and whether it has changed any."""

import contextvars
import gc
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..state import kinds, packages, variables
from ..state.kind_bases import ABSENT, Holder, Kind, Leaf, Parts, Sealed
from ..state.nodes import Change, Node, Side
from ..state.snapshot import Snapshot
from ..state.walk import Found
from ..support import randomness
from ..support.torch_private import gradient_hooks
from .graph import is_plain
from .guards import AS_TENSOR, MOST_ARRAY_BYTES, Guards, equal, form
from .reads import MOST_ITEMS, Variable, is_engine, name_of, shown
from .watching import TO_AN_OP, CodeWatch, Refusal

_WITH_TORCH = "Draw with torch, as in torch.rand(()) or torch.distributions"


class TensorLayout(Holder):
    """All of a tensor but its values, which a replay changes just as the step does."""

    def parts(self, thing: Any) -> Parts:
        address = thing.data_ptr() if is_plain(thing) else None
        return {"requires_grad": thing.requires_grad, "data": f"{form(thing)} at {address}"}


class Wrapped(Holder):
    """What a step can reach through a method such as ``notes.append``, a cache, or a closure that torch has made."""

    is_fixed = True

    def matches(self, cls: type) -> bool:
        return cls in (types.BuiltinMethodType, kinds.CACHED, types.FunctionType)

    def parts(self, thing: Any) -> Parts:
        if type(thing) is types.FunctionType:
            is_given = packages.is_given(variables.module_of(thing))
            return {name: kinds.CELL.value(cell) for name, cell in variables.cells_of(thing)} if is_given else {}
        return [part for part in gc.get_referents(thing) if not variables.is_module(part)]


_TENSOR_LAYOUT, _WRAPPED = TensorLayout(), Wrapped()


class Surroundings(Snapshot):
    """All that the roots lead to, as it is before the step runs.

    Args:
        roots: The module and the pieces.
        known: The variables that an earlier call of the step has read. The roots may not lead to all of them.

    Attributes:
        tensors: The tensors among it.
        generators: And torch's generators.
    """

    long = MOST_ITEMS

    def __init__(self, roots: list[Any], known: Iterable[Variable]) -> None:
        super().__init__(roots)
        self._context = contextvars.copy_context()
        self._numpy = randomness.capture(devices=False).get(randomness.NUMPY)
        self._variables = {(id(names), name): names.get(name) for names, name in known}
        self.add("step", [*roots, *self._variables.values()])
        self.follow_code()
        hooks = [hook for tensor in self._all_of(Tensor) for hook in gradient_hooks(tensor)]
        self.add("hooks", hooks)
        self.finish(room=0)
        self._roots = [*roots, hooks]
        self.tensors: list[Tensor] = self._all_of(Tensor)
        self.generators: list[torch.Generator] = self._all_of(torch.Generator)
        for side in self.sides:
            if side.kind is variables.GLOBALS:
                self._variables |= {(id(side.thing.variables), name): side.first(name) for name in side.before}

    def _all_of(self, cls: type) -> list[Any]:
        return [node.thing for node in self.nodes.values() if issubclass(type(node.thing), cls)]

    def admit(self, node: Node) -> bool:
        return not is_engine(node.thing)

    def sides_of(self, node: Node, own_kinds: tuple[Kind, ...]) -> list[Side]:
        thing = node.thing
        watched = [kind for kind in own_kinds if _is_watched(kind, thing)]
        if issubclass(type(thing), Tensor):
            watched.append(_TENSOR_LAYOUT)
        elif _WRAPPED.matches(type(thing)):
            watched.append(_WRAPPED)
        return super().sides_of(node, tuple(watched))

    def require_unchanged(self, guards: Guards, watch: CodeWatch) -> None:
        """Have the guards find what the code that has run may have read. Raises if it has changed any of that."""
        if not randomness.same(self._numpy, randomness.capture(devices=False).get(randomness.NUMPY)):
            raise Refusal("draws from NumPy's generator", _WITH_TORCH, watch.line_with("random"))
        for variable, value in contextvars.copy_context().items():
            if not equal(self._context.get(variable), value):
                raise Refusal(f"changes the variable {variable.name}", TO_AN_OP, watch.line_with("set"))
        for names, name in guards.variables:
            if self._may_have_changed(names, name):
                raise Refusal(f"changes the variable {name}", TO_AN_OP, watch.line_with(name, writes=True))
        for found in guards.find(self._roots):
            if (node := self.nodes.get(id(found.thing))) is None:  # It is new, so what holds it has changed.
                continue
            for change in self.changes([side for side in node.sides if side.kind is not _WRAPPED], thoroughly=True):
                if isinstance(change.side.kind, Leaf) or not equal(change.first, change.value):
                    raise _refusal_for(change, found, watch)

    def _may_have_changed(self, names: dict[str, Any], name: str) -> bool:
        """One that we have not seen before the step counts as changed. The next recording knows it."""
        value, before = names[name], self._variables.get((id(names), name), ABSENT)
        is_label = name.startswith("__") and name.endswith("__")  # such as __version__
        if is_label or isinstance(value, (types.ModuleType, *variables.CODE)):
            return False
        return self.reach.is_followed(names.get("__name__")) if before is ABSENT else not equal(before, value)


def _is_watched(kind: Kind, thing: Any) -> bool:
    """Tensors and torch's generators are copied and compared. The guards refuse what is sealed or large."""
    if kind is kinds.TRAINING or isinstance(kind, (kinds.Dense, Sealed)) or type(thing) is torch.Generator:
        return False
    return not isinstance(kind, Leaf) or kind.size(thing) <= MOST_ARRAY_BYTES


def _refusal_for(change: Change, found: Found, watch: CodeWatch) -> Refusal:
    """``found`` is the way by which the step's code knows the thing."""
    kind, key = change.side.kind, change.key
    if isinstance(kind, kinds.Generator):
        return Refusal(f"draws from {shown(found)}", _WITH_TORCH, watch.line_with(name_of(found)))
    if isinstance(kind, Leaf):
        return Refusal(f"changes {shown(found)}", AS_TENSOR, watch.line_with(name_of(found)))
    if kind is _TENSOR_LAYOUT and key == "requires_grad":
        cure = "Do that in an op. In a GAN it is not needed: each Optimize learns from its own loss alone"
        return Refusal("freezes or unfreezes parameters", cure, watch.line_with("requires_grad_"))
    if kind is _TENSOR_LAYOUT:
        cure = "Change it in place, as with copy_"
        return Refusal("gives a tensor other data", cure, watch.line_with("data", writes=True))
    name, text = _names_of(change, found)
    if name == "training":
        line = watch.line_with("eval", "train")
        return Refusal("changes the mode of a module", "Put the mode back before the step returns", line)
    cure = f"{TO_AN_OP}. Or keep a tensor, compute with its clone(), and update it with copy_"
    above = (step.key for step in reversed(found.path()) if type(step.key) is str)
    return Refusal(f"changes {text}", cure, watch.line_with(name, name_of(found), *above, writes=True))


def _names_of(change: Change, found: Found) -> tuple[str, str]:
    """What the code calls the changed part, and what a message does."""
    key, thing = change.key, found.thing
    if change.side.keys_are_names and change.side.kind is not kinds.CELL:
        return key, f"{getattr(thing, '__name__', type(thing).__name__)}.{key}"
    name, text = name_of(found), shown(found)
    if name in vars(nn.Module()) and type(key) is str:  # a buffer, a parameter or a child
        return key, text.replace(name, key)
    return name, text
