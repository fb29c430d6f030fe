"""Picking parts of an output."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..engine.context.context import running
from ..engine.pieces.piece import Op
from ..engine.pieces.slot import role
from ..integrations import hf_outputs
from ..results.values import NOTHING, Args, Named, Record, by_key, loss_of
from ..support.argument_checks import as_builtin
from ..support.containers import named_items
from ..support.errors import PipeError, did_you_mean
from ..support.scalars import is_scalar
from ..support.tensors import describe


@role(takes_16_bits=True)
class Select(Op):
    """Picks items of its input by position, key or attribute.

    Several keys hand several arguments on, and keywords hand them on by keyword. ``Select(0)`` and
    ``Select("loss")`` both take a bare loss. A branch that was declared but silent emits nothing.

    >>> ts.Select(1)(("loss", "logits", "labels"))
    'logits'
    >>> ts.Select(preds="logits", target="labels")({"logits": 1, "labels": 2})
    Args(preds=1, target=2)
    """

    def __init__(self, /, *keys: int | str, **named: int | str) -> None:
        super().__init__()
        if not keys and not named:
            raise PipeError('Select needs at least one position or name, as in Select(0) or Select("loss").')
        keys, named = as_builtin(keys), as_builtin(named)
        for key in (*keys, *named.values()):
            if not isinstance(key, (int, str)):
                raise PipeError(f"Select takes positions and names, one in each argument, not {key!r}.")
        self.keys = keys
        self.named = named

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Pick from the input, or from the arguments if there are several."""
        value = args[0] if len(args) == 1 and not kwargs else by_key(args, kwargs)
        if type(value) is tuple and len(self.keys) < 3 and not self.named:  # The usual cases, in few calls.
            try:
                first, last = value[self.keys[0]], value[self.keys[-1]]  # type: ignore[call-overload]
            except (IndexError, TypeError):
                first = last = None
            if type(first) is Tensor and type(last) is Tensor:
                return first if len(self.keys) == 1 else Args(first, last)
        if len(self.keys) == 1 and not self.named:
            picked = self._pick(value, self.keys[0])
            return NOTHING if picked is None else picked
        return self._pick_several(value)

    def _pick_several(self, value: Any) -> Any:
        picked_args = [self._pick(value, key) for key in self.keys]
        picked_kwargs = {name: self._pick(value, key) for name, key in self.named.items()}
        for item in (*picked_args, *picked_kwargs.values()):
            if item is NOTHING:
                return NOTHING
        return Args(*picked_args, **picked_kwargs)

    def _pick(self, value: Any, key: Any) -> Any:
        if isinstance(value, (tuple, list)) and type(key) is int:
            if -len(value) <= key < len(value):
                return value[key]
            raise PipeError(f"{self!r} got {describe(value)}, which has no position {key}. Positions count from 0.")
        if isinstance(value, Mapping):
            return value[key] if key in value else self._absent(value, key)
        if isinstance(value, Tensor) or is_scalar(value):
            if key in (0, "loss"):
                return value
        elif isinstance(key, str) and hasattr(value, key):
            return getattr(value, key)
        elif key == "loss" and isinstance(value, (tuple, list)) and value:
            return loss_of(value)
        raise self._has_no(value, key)

    def _has_no(self, value: Any, key: Any) -> PipeError:
        if value is None:
            return PipeError(f"{self!r} got None: the step returned nothing. End its forward with a return.")
        names = named_items(value) or getattr(value, "_fields", None) or getattr(value, "__dict__", None)
        cure = (
            did_you_mean(key, names) if names else "Return a tuple or a dict from the step, and select what it holds."
        )
        return PipeError(f"{self!r} got {describe(value)}, which has no {key!r}. {cure}")

    def _absent(self, value: Mapping[Any, Any], key: Any) -> Any:
        if isinstance(value, (Named, Record)) and isinstance(key, str):
            return self._below(value, key)
        if type(key) is int and (by_position := hf_outputs.as_tuple(value)) is not None:
            return self._pick(by_position, key)
        raise PipeError(f"{self!r} finds no {key!r} in its input. {did_you_mean(key, list(value.keys()))}")

    def _below(self, value: Named | Record, key: str) -> Any:
        """The values whose names begin with ``key/``, or nothing if that branch is silent for now."""
        prefix = f"{key}/"
        nested = Named({name[len(prefix) :]: value[name] for name in value if name.startswith(prefix)})
        declared = value.declared if isinstance(value, Named) else ()
        if nested:
            nested.declared = tuple(name[len(prefix) :] for name in declared if name.startswith(prefix))
            return nested
        if isinstance(value, Record):
            if not value.ends_epoch or running.run.records.expects(key, value):
                return NOTHING
        elif any(prefix.startswith(f"{name}/") and not _spoke(value, name) for name in declared):
            return NOTHING
        raise PipeError(f"{self!r} finds no {key!r}. {did_you_mean(key, dict.fromkeys([*value, *declared]))}")

    def extra_repr(self) -> str:
        return ", ".join([*map(repr, self.keys), *(f"{name}={key!r}" for name, key in self.named.items())])


def _spoke(value: Named, branch: str) -> bool:
    return any(f"{name}/".startswith(f"{branch}/") for name in value)
