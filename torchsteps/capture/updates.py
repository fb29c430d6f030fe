"""Clipping and the step of Adam, AdamW or SGD, as one compiled function."""

import gc
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adam, AdamW, Optimizer

from ..drivers.optimize import stepping
from ..support import torch_private
from ..support.devices import widest_float
from ..support.modules import parameters_of
from ..support.transfers import upload
from .compiler import Compiler
from .graph import is_plain
from .programs import Program

# Above so many weights on the CPU, torch's fused kernel is quicker than the compiler's.
_MOST_COMPILED_WEIGHTS = 2**15
_GRADIENT = operator.attrgetter("grad")


class _Rule(NamedTuple):
    """All of a group's options that decide which kernels it needs."""

    state: tuple[str, ...]
    decays: bool
    decoupled: bool
    nesterov: bool
    maximize: bool


def _rule(optimizer: Optimizer, group: dict[str, Any]) -> _Rule:
    if type(optimizer) is SGD:
        state: tuple[str, ...] = ("momentum_buffer",) if group["momentum"] else ()
        return _Rule(state, group["weight_decay"] != 0, False, group["nesterov"], group["maximize"])
    state = "step", "exp_avg", "exp_avg_sq"
    if group["amsgrad"]:
        state += ("max_exp_avg_sq",)
    return _Rule(state, group["weight_decay"] != 0, group["decoupled_weight_decay"], False, group["maximize"])


def _numbers(optimizer: Optimizer, group: dict[str, Any]) -> tuple[Any, ...]:
    if type(optimizer) is SGD:
        return group["lr"], group["weight_decay"], group["momentum"], group["dampening"], 0.0
    return group["lr"], group["weight_decay"], *group["betas"], group["eps"]


class CompiledUpdate:
    """Calling it makes the update and returns True, or leaves it to the optimizers and returns False."""

    def __init__(self, compiler: Compiler, optimize: Any) -> None:
        self._compiler, self._optimize, self._optimizers = compiler, optimize, optimize.optimizers
        self._is_known = all(type(optimizer) in (SGD, Adam, AdamW) for optimizer in self._optimizers)
        self._parameters: list[Tensor] = []
        self._holders: list[Any] = []  # the dicts and lists of the optimizers
        self._things: list[Any] = []  # what those hold
        self._facts: Any = None
        self._key: Any = None
        self._program: Program | None = None

    def __call__(self) -> bool:
        if not self._is_known or not all(map(torch_private.skips_step_wrapper, self._optimizers)):
            return False
        things, gradients = gc.get_referents(*self._holders), list(map(_GRADIENT, self._parameters))
        facts = [len(things), self._optimize.clip_norm, self._optimize.clip_value]
        facts += (
            *map(Tensor.data_ptr, self._parameters),
            *map(Tensor.numel, self._parameters),
            *[x is None or x.is_sparse for x in gradients],
        )
        if facts != self._facts or not all(map(operator.is_, things, self._things)):
            self._facts = None
            if not self._prepare():
                return False
            self._things = gc.get_referents(*self._holders)
            gradients = list(map(_GRADIENT, self._parameters))
            self._facts = [len(self._things), *facts[1:]] if self._is_steady else None
        if self._program is None:
            return False
        self._program(self._table, *[gradient for gradient in gradients if gradient is not None], *self._lasting)
        increment_version(self._parameters)
        return True

    def _prepare(self) -> bool:
        """Look at all that the program depends on. That is needed only once something of it has changed."""
        plan: list[tuple[_Rule, int]] = []  # for each group, with the number of its gradients
        numbers: list[tuple[Any, ...]] = []
        lasting: list[Any] = []  # each parameter that has a gradient, and its state
        gradients: list[Tensor] = []
        self._parameters = parameters_of(self._optimizers)
        self._holders = []
        for optimizer in self._optimizers:
            self._holders += [vars(optimizer), optimizer.param_groups, optimizer.state, *optimizer.state.values()]
            for group in optimizer.param_groups:
                rule, before = _rule(optimizer, group), len(gradients)
                self._holders += [group, group["params"], group.get("betas")]
                for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                    lasting += [parameter, *map(optimizer.state.get(parameter, {}).get, rule.state)]
                    gradients.append(parameter.grad)
                plan.append((rule, len(gradients) - before))
                numbers.append(_numbers(optimizer, group))
        if any(tensor is None for tensor in lasting) or not gradients:  # The optimizer's first step makes its state.
            return False
        if not all(is_plain(tensor) for tensor in (*gradients, *lasting)):
            return False
        self._is_steady = not any(isinstance(number, Tensor) for row in numbers for number in row)
        self._table = upload(
            torch.tensor(numbers, dtype=widest_float(gradients[0].device), device="cpu"), gradients[0].device
        )
        self._clips = self._optimize.clip_norm, self._optimize.clip_value
        self._lasting = lasting
        key = tuple(plan), self._clips, *((x.shape, x.stride(), x.dtype, x.device) for x in (*gradients, *lasting))
        if key != self._key:
            self._program = self._choose(plan, gradients, lasting)
            self._key = key
        return True

    def _choose(self, groups: list[Any], gradients: list[Tensor], lasting: list[Tensor]) -> Program | None:
        if not all(x.is_floating_point() for x in (*gradients, *lasting)):
            return None
        if len({x.device for x in (*gradients, *lasting)}) > 1:  # An Adam that is not fused counts on the host.
            return None
        if gradients[0].is_cpu and sum(map(Tensor.numel, gradients)) > _MOST_COMPILED_WEIGHTS:
            return self._fused
        inputs = [self._table, *gradients, *lasting]

        def update(table: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
            return _update(groups, self._clips, table, list(tensors[: len(gradients)]), list(tensors[len(gradients) :]))

        before = [] if gradients[0].is_cpu else [(tensor, tensor.detach().clone()) for tensor in lasting]
        program = self._compiler.program(self._key, update, inputs, lasting)
        for tensor, values in before:
            tensor.data.copy_(values)
        return program

    def _fused(self, *_: Tensor) -> Sequence[Tensor]:
        self._optimize.clip()
        for optimizer in self._optimizers:
            if not stepping.adam(optimizer, fuses=True):
                optimizer.step()
        return ()


def _update(
    groups: list[Any], clips: Any, table: Tensor, gradients: list[Tensor], lasting: list[Tensor]
) -> Sequence[Tensor]:
    norm, value = clips
    if norm is not None:
        total = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients]).norm()
        gradients = [gradient * (norm / (total + 1e-6)).clamp(max=1.0) for gradient in gradients]
    if value is not None:
        gradients = [gradient.clamp(-value, value) for gradient in gradients]
    for number, (rule, count) in enumerate(groups):
        for _ in range(count):
            parameter, *state = [lasting.pop(0) for _ in range(1 + len(rule.state))]
            _move(rule, table[number].unbind(), parameter, gradients.pop(0), state)
    return ()


def _move(rule: _Rule, numbers: Sequence[Tensor], parameter: Tensor, gradient: Tensor, state: list[Tensor]) -> None:
    rate, decay, first, second, epsilon = numbers
    own = torch.promote_types(parameter.dtype, torch.float32)
    gradient, weights = -gradient if rule.maximize else gradient, parameter
    if rule.decays and rule.decoupled:
        weights = parameter * (1 - rate * decay).to(own)
    elif rule.decays:
        gradient = gradient + decay.to(own) * parameter
    if len(state) > 1:
        step, mean, square, *largest = state
        count = step.add_(1).to(rate.dtype)
        mean.add_((gradient - mean) * (1 - first).to(own))
        square.copy_(square * second.to(own) + gradient * gradient * (1 - second).to(own))
        square = largest[0].copy_(torch.maximum(largest[0], square)) if largest else square
        gradient = mean / (square.sqrt() * (1 - second**count).rsqrt().to(own) + epsilon.to(own))
        rate = rate / (1 - first**count)
    elif state:
        velocity = state[0].copy_(state[0] * first.to(own) + gradient * (1 - second).to(own))
        gradient = gradient + first.to(own) * velocity if rule.nesterov else velocity
    parameter.copy_(weights - rate.to(own) * gradient)
