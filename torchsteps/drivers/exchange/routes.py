"""Which way the gradient of each parameter takes to the other ranks."""

import operator

from torch import Tensor

from ...ranks.holders import Engine, Holders
from ...support.tensors import is_sharded
from .adding_up import add_up
from .buckets import ScriptsBuckets


class Routes:
    """Sorts the parameters of one updater, and exchanges all gradients but the ``plain`` ones.

    Attributes:
        plain: Those that are whole and dense on all ranks, and that nothing of the script's sees to.
        wrapped: Those in the script's DDP.
        others: Those that are to be added up afterwards, also if the script's engine averages only over some ranks.
        buckets: Those of the script's DDP wrappers that hold any.
    """

    def __init__(self, holders: Holders) -> None:
        self._holders = holders
        self._parameters: list[Tensor] = []
        self._of_wrappers = [ScriptsBuckets(wrapper, holders) for wrapper in holders.wrappers]
        self.plain: list[Tensor] = []
        self.wrapped: list[Tensor] = []
        self.others: list[Tensor] = []
        self.buckets: list[ScriptsBuckets] = []

    def close(self) -> None:
        for buckets in self._of_wrappers:
            buckets.close()

    def fits(self, parameters: list[Tensor]) -> bool:
        """Whether these are the trainable ones that were sorted."""
        return len(parameters) == len(self._parameters) and all(map(operator.is_, parameters, self._parameters))

    def sort(self, parameters: list[Tensor]) -> None:
        holders = self._holders
        self._parameters = parameters
        self.plain, self.wrapped, self.others = [], [], []
        for parameter in parameters:
            holding = holders.of(parameter)
            if holding.engine is Engine.DDP:
                self.wrapped.append(parameter)
            is_usual = holding.engine is None and holding.peers is holders.usual.peers
            if is_usual and not is_sharded(parameter) and id(parameter) not in holders.sparse:
                self.plain.append(parameter)
            elif holding.divisor > 1:
                self.others.append(parameter)
        ids = set(map(id, self.wrapped))
        self.buckets = [own for own in self._of_wrappers if not ids.isdisjoint(map(id, own.parameters))]

    def finish_wrapped(self) -> None:
        """A wrapper may also hold parameters that are not this updater's. Those get no gradient by that."""
        ours = set(map(id, self.wrapped))
        for buckets in self.buckets:
            buckets.catch_up()
            buckets.note_order()
            bare = [x for x in buckets.parameters if id(x) not in ours and x.grad is None]
            buckets.finish()
            for parameter in bare:
                parameter.grad = None

    def finish_others(self) -> None:
        if self.others:
            add_up(self.others, self._holders)
