"""Making a DDP exchange the gradients of its parameters, by whichever way a step has reached them."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...engine.context.context import running
from ...ranks.group import Ranks
from ...ranks.holders import Holders
from ...state.undo import Backup
from ...support import torch_private_ranks
from ...support.errors import PipeError


class _Shell(nn.Module):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.tensors = parameters  # Bare tensors cannot be registered.

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return ((str(index), tensor) for index, tensor in enumerate(self.tensors))


class Buckets:
    """One DDP: the script's, or one of ours that is around bare parameters.

    DDP hooks the parameters, so it sees their gradients without a call of its ``forward``. If it is armed before a
    backward pass, the exchange overlaps with that. A trivial backward pass afterwards hands it whatever it still lacks.
    """

    def __init__(self, wrapper: Any, parameters: list[Tensor], sparse: Container[int] = ()) -> None:
        self.parameters = parameters
        self._wrapper = wrapper
        self._sparse = sparse
        self._has_sparse = any(id(parameter) in sparse for parameter in parameters)
        self._reached: dict[int, Tensor] = {}  # since the last exchange, in the order of their latest gradients
        self._is_armed = False
        self._hooks = ExitStack()
        with _trainable(parameters):
            for parameter in parameters:
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._reach))  # type: ignore[no-untyped-call]

    @classmethod
    def around(cls, parameters: list[Tensor], ranks: Ranks) -> "Buckets":
        """A DDP of ours. All ranks call this."""
        buckets = cls(
            DistributedDataParallel(_Shell(parameters), process_group=ranks.group, init_sync=False), parameters
        )
        buckets.rehearse()
        return buckets

    def close(self) -> None:
        self._hooks.close()

    def _reach(self, parameter: Tensor) -> None:
        if self._reached.pop(id(parameter), None) is not None and self._is_armed:
            raise PipeError(
                "A parameter has got its gradient twice in one backward pass, after it was sent to the other ranks, "
                "although no earlier backward pass had called backward() again. Do that in every batch or in none. "
                "Under activation checkpointing, pass use_reentrant=False."
            )
        self._reached[id(parameter)] = parameter

    def rehearse(self, order: Iterable[Tensor] = ()) -> None:
        """Exchange zeros, so that the buckets get their final layout.

        That follows the order of the first backward pass, and decides the order of the additions.
        """
        if torch_private_ranks.has_final_buckets(self._wrapper):
            return
        kept = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        self._reached = {id(parameter): parameter for parameter in order}
        self.finish()
        for parameter, gradient in zip(self.parameters, kept, strict=True):
            parameter.grad = gradient

    def arm(self, loss: Tensor) -> None:
        """Before the backward pass of this loss."""
        if self._has_sparse:  # DDP divides such a gradient in place, while other layers may still need its memory.
            return
        self._reached = {}
        self._is_armed = True
        outputs = [loss] if torch_private_ranks.looks_for_unused(self._wrapper) else []
        torch_private_ranks.expect_gradients(self._wrapper, outputs)

    def finish(self, more: Mapping[int, Tensor] | None = None) -> None:
        """Leave the mean gradient on each parameter. ``more`` has gradients to add first, by the id of theirs."""
        was_armed, self._is_armed = self._is_armed, False
        reached, self._reached = list(self._reached.values()), {}
        known = set(map(id, reached))
        rest = [parameter for parameter in reversed(self.parameters) if id(parameter) not in known]
        with _trainable(self.parameters):
            if torch_private_ranks.looks_for_unused(self._wrapper):
                if not (was_armed and reached):  # Otherwise it has found the rest by itself.
                    self._hand_over_used(more or {})
            elif was_armed:
                self._hand_over(rest, more or {})
            else:
                torch_private_ranks.expect_gradients(self._wrapper, [])
                self._hand_over([*reached, *rest], more or {})
        self._reached = {}
        torch_private_ranks.lay_out_buckets(self._wrapper)

    def _to_hand_over(self, parameter: Tensor) -> Tensor:
        gradient = parameter.grad
        if gradient is None or not gradient.is_sparse:
            return _nothing_for(parameter, id(parameter) in self._sparse)
        parameter.grad = None  # Adding zeros would sum its repeated rows in another order.
        return gradient

    def _hand_over_used(self, more: Mapping[int, Tensor]) -> None:
        used = [parameter for parameter in self.parameters if parameter.grad is not None] or self.parameters[:1]
        with torch.enable_grad():
            torch_private_ranks.expect_gradients(self._wrapper, [parameter.view_as(parameter) for parameter in used])
        self._hand_over(used, more)

    def _hand_over(self, parameters: list[Tensor], more: Mapping[int, Tensor]) -> None:
        gradients = [more[id(x)] if id(x) in more else self._to_hand_over(x) for x in parameters]
        if not torch_private_ranks.has_final_buckets(self._wrapper):  # It takes note of their order.
            for parameter, gradient in zip(parameters, gradients, strict=True):
                torch.autograd.backward(parameter, gradient)
        elif parameters:
            torch.autograd.backward(parameters, gradients)


class ScriptsBuckets(Buckets):
    """Those of the script's DDP, with its process group and its communication hook."""

    def __init__(self, wrapper: Any, holders: Holders) -> None:
        super().__init__(wrapper, torch_private_ranks.exchanged_by(wrapper), holders.sparse)
        self._number = holders.wrappers.index(wrapper)
        self._hook_states = torch_private_ranks.hook_states(wrapper)
        self._as_made = Backup(self._hook_states, values=True)
        self._has_caught_up = False

    @property
    def has_been_reached(self) -> bool:
        return bool(self._reached)

    def note_order(self) -> None:
        """Call this after a backward pass. The first has decided the layout."""
        orders = running.run.loop.bucket_orders
        if self._number not in orders:
            numbers = {id(parameter): number for number, parameter in enumerate(self.parameters)}
            orders[self._number] = [numbers[key] for key in self._reached]
        self._has_caught_up = True

    def catch_up(self) -> None:
        """A resumed run needs the layout that the unbroken one has by now. The hook must not learn from that."""
        order = running.run.loop.bucket_orders.get(self._number)
        if self._has_caught_up or order is None or max(order, default=0) >= len(self.parameters):
            return
        self._has_caught_up = True
        present = Backup(self._hook_states, values=True)
        self._as_made.put_back()
        self.rehearse([self.parameters[number] for number in order])
        present.put_back()


def settle_static_graph(wrapper: Any, holders: Holders) -> None:
    """With ``static_graph``, DDP expects each backward pass to be like its first, which is then one of ours."""

    def backward() -> None:
        for parameter in parameters:
            torch.autograd.backward(parameter, _nothing_for(parameter, id(parameter) in holders.sparse))

    if wrapper.static_graph:
        parameters = torch_private_ranks.exchanged_by(wrapper)
        with _trainable(parameters):
            torch_private_ranks.learn_static_graph(wrapper, backward)
        for parameter in parameters:
            parameter.grad = None


def _nothing_for(parameter: Tensor, is_sparse: bool) -> Tensor:
    """A gradient of zeros that takes no memory."""
    if not is_sparse:
        return parameter.new_zeros(()).expand_as(parameter)
    rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
    return torch.sparse_coo_tensor(rows, parameter.detach()[:0], parameter.shape, check_invariants=False)


@contextmanager
def _trainable(parameters: Iterable[Tensor]) -> Iterator[None]:
    """DDP waits also for those that were frozen after it was made."""
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
