"""Following the results of loss functions through a step, to the values that it returns.

An evaluation has no autograd graph to read. So while the step runs, a result of a loss function has the class
``_Followed``, which hands its count on to the numbers that are computed from it. When the step returns, all of them
are plain tensors again. No other tensor is touched, and no kernel changes.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import disable, is_dynamo_compiling

from . import torch_private
from .devices import widest_float
from .transfers import kept, kept_inside

Number: TypeAlias = float | Tensor  # It is a tensor if it lies on a device, as reading it would wait.


@dataclass(slots=True, eq=False)
class LossCount:
    """How a loss has reduced its batch."""

    kind: str  # Only the divisors of one kind can be compared.
    divisor: Number = 1
    source: Any = None  # the tensor whose values decide the divisor


SUMMED = LossCount("sum")
EACH = LossCount("each")  # of reduction="none", which the step may yet reduce
_SCALED = LossCount("scaled")  # Such losses times a mask or weights. Their sum may be a sum or a mean.
_MIXED = LossCount("mixed")  # terms that count differently, so that no weight is right for all

# Names of torch's operations, without underscores.
_MOVES = {"clone", "contiguous", "cpu", "detach", "double", "flatten", "float", "get", "item", "reshape", "squeeze"}
_MOVES |= {"to", "type_as", "unsqueeze", "view", "view_as"}
_ADDS = _MOVES | {"add", "neg", "stack", "sub", "sum"}
_PICKS = {"getitem", "masked_fill", "masked_select", "where"}
_DIVIDES = {"div", "divide", "true_divide"}


# By the id of each tensor that has the class _Followed. It is held weakly, so that a dropped loss frees its graph.
_followed: dict[int, tuple[weakref.ref[Tensor], LossCount, "LossCounts"]] = {}


class _Followed(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        follow = disable(_follow) if is_dynamo_compiling() else _follow
        return follow(function, args, kwargs or {})


def _follow(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the function on plain tensors, and hand their count on to its result."""
    terms = list(_followed_in([args, kwargs]))
    if not terms:
        return Tensor.__torch_function__(function, (), args, kwargs)  # type: ignore[no-untyped-call]
    _, shown, (counts, *_) = zip(*(_followed[id(term)] for term in terms), strict=True)
    for term in terms:
        term.__class__ = Tensor
    shape = terms[0].shape if len(terms) == 1 and args and args[0] is terms[0] else None
    try:
        result = function(*args, **kwargs)
    finally:
        for term in terms:
            term.__class__ = _Followed
    if any(result is term for term in terms):  # It may have been changed in place.
        result.__class__ = Tensor
    if type(result) is float or (type(result) is Tensor and result.is_floating_point()):
        count = counts.after(function.__name__.strip("_"), _joined(shown), shape, args[1:], result)
        if count is not None:
            counts.note(result, count)
    return result


def _followed_in(value: Any) -> Iterator[Tensor]:
    if type(value) is _Followed:
        yield value
    elif isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _followed_in(item)


def _joined(counts: Sequence[LossCount]) -> LossCount:
    reduced = [count for count in counts if count is not EACH and count is not _SCALED]
    if not reduced:
        return EACH if all(count is EACH for count in counts) else _SCALED
    return reduced[0] if all(_agree(reduced[0], other) for other in reduced[1:]) else _MIXED


def _agree(a: LossCount, b: LossCount) -> bool:
    """Whether they count every batch alike. No value of a tensor is read for it."""
    if a is b:
        return True
    if a.kind != b.kind:
        return False
    if a.source is None or b.source is None:
        return a.source is b.source and bool(a.divisor == b.divisor)
    return bool(a.source.shape == b.source.shape and a.source.data_ptr() == b.source.data_ptr())


def _after_sum(name: str, shape: Any, others: Any, is_reduced: bool) -> LossCount | None:
    if name == "mul" and shape is not None and others:
        # A smaller factor may be one over a count, or make the sum a penalty beside a mean.
        return SUMMED if isinstance(others[0], (int, float)) and abs(others[0]) >= 0.5 else None
    return SUMMED if name in _ADDS and is_reduced else None


def _after_unreduced(name: str, count: LossCount, shape: Any, result: Any, is_number: bool) -> LossCount | None:
    if name == "mean" and shape:
        if is_number:
            return LossCount("mean", shape.numel())
        return _SCALED if len(result) == shape[0] else None
    if name == "sum" and is_number and count is EACH:
        return SUMMED
    if name in _MOVES or name == "sum" or (name in _PICKS and not is_number):
        return count
    return _SCALED if name in ("add", "mul", *_DIVIDES) else None


class LossCounts:
    """The counts of the losses that one loop has computed for its current batch.

    Attributes:
        is_on: False if the user gives the weights.
        follows: Set while the step runs.
        is_traced: Set while ``Capture`` records kernels, when no value may be read.
        is_used: Whether there is anything to :meth:`settle` or to :meth:`clear`.
        compiled: What compiled code has left: its one loss and the count, or False if it has computed several.
        freed: The autograd nodes at which the step has begun a backward pass that has freed its graph.
    """

    def __init__(self) -> None:
        self.is_on = self.follows = self.is_traced = self.is_used = False
        self.compiled: Any = None
        self.freed: list[Any] = []
        self._unsettled: list[int] = []
        self._tensors: dict[int, tuple[Tensor, LossCount]] = {}  # by address, which a detached tensor keeps
        self._floats: dict[float, LossCount] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LossCounts, ()

    def note(self, value: Any, count: LossCount) -> None:
        self.is_used = True
        if type(value) is float:
            self._floats[value] = count
        elif self.follows:
            _followed[key := id(value)] = weakref.ref(value), count, self
            self._unsettled.append(key)
            value.__class__ = _Followed
        elif count is not EACH:
            self.note_settled(value, count)

    def note_settled(self, tensor: Tensor, count: LossCount) -> None:
        self._tensors[tensor.data_ptr()], self.is_used = (tensor, count), True

    def note_copies(self, copies: list[tuple[int, Tensor]]) -> None:
        """Each takes the place of the tensor at that address, whose memory may be used again."""
        counted = [(copy, self._tensors[address][1]) for address, copy in copies if address in self._tensors]
        for address, _ in copies:
            self._tensors.pop(address, None)
        for copy, count in counted:
            self.note_settled(copy, count)
        if self.compiled:
            result, kind, divisor = self.compiled
            self.compiled = dict(copies).get(result.data_ptr(), kept(result)), kind, kept_inside(divisor)

    def number(self, divisor: Number) -> Number:
        """A divisor in the form that weights have."""
        if not isinstance(divisor, Tensor) or self.is_traced:
            return divisor
        if divisor.is_cpu:
            return divisor.item()
        return divisor.to(widest_float(divisor.device), copy=True)

    def after(self, name: str, count: LossCount, shape: Any, others: Any, result: Any) -> LossCount | None:
        """The count of an operation's result. ``shape`` is that of its first argument, if that alone was followed."""
        is_number = type(result) is float or not result.ndim
        is_reduced = is_number or result.numel() == 1 or name == "stack"
        if count is not SUMMED and count is not EACH and count is not _SCALED:
            return count if is_reduced else None
        if name in _DIVIDES and shape is not None and others and (count is SUMMED or not shape):
            return self._divided_by(others[0])
        if count is SUMMED:
            return _after_sum(name, shape, others, is_reduced)
        return _after_unreduced(name, count, shape, result, is_number)

    def _divided_by(self, divisor: Any) -> LossCount | None:
        if type(divisor) is Tensor and divisor.numel() == 1:
            if divisor.requires_grad:
                return None
            return LossCount("divided", self.number(divisor.abs().reshape(())), divisor)
        if isinstance(divisor, (int, float)) and divisor > 0:
            return LossCount("divided", divisor)
        return None

    def settle(self, find_loss: Callable[[Any], Any], output: Any) -> None:
        """Make the followed tensors plain again. ``find_loss`` gives the loss in the step's output."""
        while self._unsettled:
            note: Any = _followed.pop(self._unsettled.pop(), None)  # An id may have come twice.
            tensor, count = (note[0](), note[1]) if note else (None, EACH)
            if tensor is not None and type(tensor) is not Tensor:
                tensor.__class__ = Tensor
                torch_private.own_again(tensor)
                if count is not EACH and count is not _SCALED:
                    self._tensors[tensor.data_ptr()] = tensor, count
        if self.compiled is not None:
            self._settle_compiled(find_loss(output))

    def _settle_compiled(self, loss: Any) -> None:
        """Compiled code cannot be followed. If it has computed just one mean, the step's loss comes from that."""
        compiled, self.compiled = self.compiled, None
        if not compiled:
            return
        result, kind, divisor = compiled
        count = SUMMED if kind == SUMMED.kind else LossCount(kind, self.number(divisor))
        if count is not SUMMED and type(loss) is Tensor and not self._tensors:
            self._tensors[loss.data_ptr()] = loss, count
        self._tensors[result.data_ptr()] = result, count

    def of(self, value: Any) -> LossCount | None:
        """The count of a settled value, or None if that shows none."""
        count = None
        if type(value) is Tensor:
            if not value.ndim or value.numel() == 1:
                _, count = self._tensors.get(value.data_ptr(), (None, None))
        elif type(value) is float:
            count = self._floats.get(value) or self._of_number(value)
        return None if count is _MIXED or count is _SCALED or count is EACH else count

    def _of_number(self, value: float) -> LossCount | None:
        """An op may have read the loss with ``item()``."""
        for tensor, count in self._tensors.values():
            if tensor.is_cpu and tensor.numel() == 1 and tensor.item() == value:
                return count
        return None

    def clear(self) -> None:
        self.is_used = False
        self._tensors.clear()
        self._floats.clear()
        self.freed.clear()
