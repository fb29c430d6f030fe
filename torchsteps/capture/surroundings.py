"""The Python objects that a step can reach, and whether it has changed any."""

import contextvars
import gc
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..state import marks, walk
from ..support import randomness
from ..support.tensors import is_array
from ..support.torch_private import gradient_hooks
from .graph import is_plain
from .guards import AS_TENSOR, MOST_ARRAY_BYTES, Guards, equal, form
from .reads import MOST_ITEMS, Variable, global_variables, is_engine, name_of, shown
from .watching import TO_AN_OP, CodeWatch, Refusal

_WITH_TORCH = "Draw with torch, as in torch.rand(()) or torch.distributions"
_NOT_THERE, _FORM, _DATA = object(), ("form",), ("data",)


def _contents(thing: Any) -> dict[Any, Any]:
    """All that a thing holds directly."""
    if isinstance(thing, types.CellType):
        return dict(enumerate(gc.get_referents(thing)))
    found: dict[Any, Any] = dict(walk.attributes(thing)) if type(thing) not in walk.CONTAINERS else {}
    if isinstance(thing, walk.CONTAINERS):
        items = thing.items() if isinstance(thing, dict) else enumerate(thing)
        found |= {("length",): len(thing)} if len(thing) > MOST_ITEMS else {(key,): item for key, item in items}
    return found


class Surroundings:
    """All that the roots lead to, as it is before the step runs.

    Attributes:
        tensors: The tensors among it.
        generators: And torch's generators.
    """

    def __init__(self, roots: list[Any], variables: Iterable[Variable]) -> None:
        self._roots = roots
        self._context = contextvars.copy_context()
        self._random = randomness.capture(devices=False).get(randomness.NUMPY)
        self._before: dict[Any, Any] = {(id(names), name): names.get(name) for names, name in variables}
        self._found = list(walk.reachable([roots, *self._before.values()], is_engine))
        if hooks := [
            hook for found in self._found if isinstance(found.thing, Tensor) for hook in gradient_hooks(found.thing)
        ]:
            self._roots = [*roots, hooks]
            self._found = list(walk.reachable([self._roots, *self._before.values()], is_engine))
        self.tensors = [found.thing for found in self._found if isinstance(found.thing, Tensor)]
        self.generators = [found.thing for found in self._found if isinstance(found.thing, torch.Generator)]
        for found in self._found:
            self._before[id(found.thing)] = self._state(found)
            if isinstance(function := found.thing, types.FunctionType):
                for names, name in global_variables(function.__code__, function.__globals__):
                    self._before[id(names), name] = names[name]

    @staticmethod
    def _state(found: walk.Found) -> Any:
        thing = found.thing
        if isinstance(thing, Tensor):
            return {**vars(thing), _FORM: form(thing), _DATA: is_plain(thing) and thing.data_ptr()}
        if is_array(thing):
            return thing.nbytes <= MOST_ARRAY_BYTES and marks.mark(thing)
        if randomness.is_generator(thing):
            return isinstance(thing, torch.Generator) or marks.mark(thing)
        return _contents(thing) if found.entered else None

    def require_unchanged(self, guards: Guards, watch: CodeWatch) -> None:
        """Have the guards find what the code that has run may have read. Raises if it has changed any of that."""
        if not randomness.same(self._random, randomness.capture(devices=False).get(randomness.NUMPY)):
            raise Refusal("draws from NumPy's generator", _WITH_TORCH, watch.line_with("random"))
        for variable, value in contextvars.copy_context().items():
            if not equal(self._context.get(variable), value):
                raise Refusal(f"changes the variable {variable.name}", TO_AN_OP, watch.line_with("set"))
        for names, name in guards.variables:
            if not equal(self._before.get((id(names), name), _NOT_THERE), names[name]):
                if not isinstance(names[name], (types.ModuleType, type, types.FunctionType)):
                    raise Refusal(f"changes the variable {name}", TO_AN_OP, watch.line_with(name, writes=True))
        for found in guards.find(self._roots):
            self._compare(found, watch)

    def _compare(self, found: walk.Found, watch: CodeWatch) -> None:
        thing, before, now = found.thing, self._before.get(id(found.thing), _NOT_THERE), self._state(found)
        if before is _NOT_THERE or before is None or now is None:  # What holds it is new too, and has been looked at.
            return
        if isinstance(now, dict):
            for key in before | now:
                if not equal(old := before.get(key, _NOT_THERE), new := now.get(key, _NOT_THERE)):
                    raise _refusal_for(found, key, old, new, watch)
        elif now != before:
            line = watch.line_with(name_of(found))
            if randomness.is_generator(thing):
                raise Refusal(f"draws from {shown(found)}", _WITH_TORCH, line)
            raise Refusal(f"changes {shown(found)}", AS_TENSOR, line)


def _refusal_for(found: walk.Found, key: Any, old: Any, new: Any, watch: CodeWatch) -> Refusal:
    """For a step that has changed this entry of :func:`_contents`."""
    if key == _FORM and old and new and old[0] != new[0]:
        cure = "Do that in an op. In a GAN it is not needed: each Optimize learns from its own loss alone"
        return Refusal("freezes or unfreezes parameters", cure, watch.line_with("requires_grad_"))
    if key in (_FORM, _DATA):
        cure = "Change it in place, as with copy_"
        return Refusal("gives a tensor other data", cure, watch.line_with("data", writes=True))
    if key == "training":
        line = watch.line_with("eval", "train")
        return Refusal("changes the mode of a module", "Put the mode back before the step returns", line)
    if type(key) is str:
        name, text = key, f"{getattr(found.thing, '__name__', type(found.thing).__name__)}.{key}"
    else:
        name, text = name_of(found), shown(found)
    if name in vars(nn.Module()):  # its buffers, parameters or children
        name, text = key[0], text.replace(name, key[0])
    cure = f"{TO_AN_OP}. Or keep a tensor, compute with its clone(), and update it with copy_"
    above = (step.key for step in reversed(found.path()) if type(step.key) is str)
    return Refusal(f"changes {text}", cure, watch.line_with(name, name_of(found), *above, writes=True))
