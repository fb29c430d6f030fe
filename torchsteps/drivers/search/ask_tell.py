"""Optimizers that are asked for candidates and told their losses, Nevergrad's among them."""

import math
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...integrations.nevergrad import end_threads_at_exit
from ...support import randomness
from ...support.argument_checks import check_count, check_positive, check_takes
from ...support.errors import PipeError, refusing, require, warn
from ...support.modules import parameters_of
from .searcher import Closure, Searcher, as_real

WORST = 1e20  # Nevergrad warns of NaN and of losses much above this.
_COMMON = ("CMA", "DiagonalCMA", "OnePlusOne", "DE", "TwoPointsDE", "PSO", "TBPSA")


class AskTellState(NamedTuple):
    """What :class:`AskTell` remembers."""

    start: Tensor
    told: Tensor
    task: list[Any]
    level: float | None
    mark: int
    budget: int | None


class AskTell(Searcher):
    """Runs any optimizer with ``ask()`` and ``tell(candidate, loss)`` on the weights, taken as one real vector.

    The weights become a candidate's only if it beats them on the same batch. Batches differ in how hard they are,
    so the optimizer is told each loss relative to that of the current weights. A resume builds the optimizer again
    and tells it the same losses, so nothing is pickled, and it must be the same for the same seed.

    Args:
        params: The parameters. Those with ``requires_grad`` move; if that set changes, the search starts again.
        make: A function ``(start, seed)`` that builds the optimizer, where ``start`` is the weights as a float64
            NumPy array. Its ``ask`` returns such an array, or something that has one as its ``value``.
        candidates: How many to try on each batch. The default, 4 + 3 ln(weights), is one generation of CMA-ES.
        seed: The default follows from torch's generator.

    >>> import numpy
    >>> class Guess:
    ...     def __init__(self, start, seed):
    ...         self.start, self.random = start, numpy.random.default_rng(seed)
    ...     def ask(self):
    ...         return self.random.normal(self.start, 0.1)
    ...     def tell(self, candidate, loss):
    ...         pass
    >>> stage = Check(criterion) | ts.Search(ts.AskTell(model.parameters(), Guess)) | ts.Iteration(model, loader)
    >>> len(stage.run(verbose=False).state_loss_map)
    4
    """

    def __init__(
        self, params: Any, make: Callable[[Any, int], Any], candidates: int | None = None, seed: int | None = None
    ) -> None:
        if not callable(make):
            raise PipeError(
                f"AskTell takes a function (start, seed) that builds the optimizer, not a {type(make).__name__}: "
                "a resume has to build it again."
            )
        check_takes("make", make, "start", "seed")
        self.make = make
        self._begin(params, {}, candidates, seed)

    def _begin(self, params: Any, settings: dict[str, Any], candidates: int | None, seed: int | None) -> None:
        settings["candidates"] = None if candidates is None else check_count("candidates", candidates)
        Searcher.__init__(self, params, settings, seed)
        self._forget([], torch.empty(0, dtype=torch.float64, device="cpu"))

    def _build(self, start: Any, seed: int, budget: int | None) -> Any:
        return self.make(start, seed)

    def _forget(self, task: list[Any], start: Tensor) -> None:
        self._task, self._start = task, start  # the weights that move and the settings, for which the history holds
        self._told = array("d")
        self._level: float | None = None  # what the optimizer was told of the current weights
        self._mark = 0  # a checksum of the latest candidate
        self._budget = self.planned_steps and self.planned_steps * self._candidates()
        self._live: Any = None

    def _candidates(self) -> int:
        return self.param_groups[0]["candidates"] or 4 + int(3 * math.log(max(len(self._start), 1)))

    def _take_up_task(self) -> tuple[list[Tensor], Tensor]:
        """The weights that move, and all of them as one vector. With another task, the search starts again."""
        parameters = parameters_of([self])
        moved = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
        weights = [as_real(parameters[index]) for index in moved]
        vector = torch.cat([tensor.reshape(-1).cpu().double() for tensor in weights])
        task = [moved, len(vector), *(self.param_groups[0].get(name) for name in ("algorithm", "sigma", "budget"))]
        if task != self._task:
            self._forget(task, vector)
        return weights, vector

    def _search(self, closure: Closure, loss: float) -> None:
        weights, best = self._take_up_task()
        # Only a whole step counts: after an error the optimizer is built again from what it was told before.
        live, self._live = self._live or self._replay(), None
        lowest = loss if math.isfinite(loss) else math.inf
        shift = self._level - loss if self._level is not None and math.isfinite(loss) else 0.0
        told: list[float] = []
        try:
            for number in range(len(self._told), len(self._told) + self._candidates()):
                candidate, vector = self._ask(live, number)
                _write(vector, weights)
                value = closure()
                lost = WORST * (1 + number / 2**40)  # Each is worse than the last, so that none wins a tie.
                told.append(max(-WORST, min(value + shift, WORST)) if math.isfinite(value) else lost)
                with self._apart("tell", number):
                    live.tell(candidate, told[-1])
                if math.isfinite(value) and value < lowest:
                    best, lowest = vector, value
        finally:
            _write(best, weights)
        self._told.extend(told)
        self._live, self._mark = live, _checksum(vector)
        self._level = lowest + shift if math.isfinite(lowest) else self._level

    def _ask(self, live: Any, number: int) -> tuple[Any, Tensor]:
        with self._apart("ask", number):
            candidate = live.ask()
        vector = torch.as_tensor(getattr(candidate, "value", candidate), dtype=torch.float64, device="cpu").clone()
        if vector.shape != self._start.shape:
            raise PipeError(
                f"ask() must return one candidate of {len(self._start)} numbers, as start has, but it gave the "
                f"shape {tuple(vector.shape)}."
            )
        return candidate, vector

    def _replay(self) -> Any:
        with self._apart("build", 0):
            live = self._build(self._start.numpy().copy(), randomness.derive(self.seed) % 2**32, self._budget)
        mark = self._mark
        for number, loss in enumerate(self._told):
            candidate, vector = self._ask(live, number)
            with self._apart("tell", number):
                live.tell(candidate, loss)
            mark = _checksum(vector)
        if mark != self._mark:
            warn(
                "The search does not go on exactly: built again, its optimizer asks for other candidates than before. "
                "It may be another version, or use random numbers that do not come from its seed."
            )
        return live

    @contextmanager
    def _apart(self, *occasion: object) -> Iterator[None]:
        """Some algorithms use the global generators. They get numbers that repeat, and the run's stay as they are."""
        with randomness.preserved(devices=False):
            randomness.seed_host(randomness.derive(self.seed, occasion))
            yield

    def _memory(self) -> dict[str, Any]:
        told = torch.frombuffer(self._told, dtype=torch.float64).clone() if self._told else self._start[:0].clone()
        return AskTellState(self._start, told, list(self._task), self._level, self._mark, self._budget)._asdict()

    def _recall(self, memory: dict[str, Any]) -> None:
        saved = AskTellState(**memory)
        self._forget(list(saved.task), saved.start.cpu().clone())
        self._told.extend(saved.told.tolist())
        self._level, self._mark, self._budget = saved.level, saved.mark, saved.budget


class Nevergrad(AskTell):
    """One of Nevergrad's algorithms, run as :class:`AskTell` describes. It needs the extra ``search``.

    Args:
        params: The parameters. Those with ``requires_grad`` move.
        algorithm: A name in ``nevergrad.optimizers.registry``, or a configured optimizer such as
            ``nevergrad.families.DifferentialEvolution(popsize=20)``.
        sigma: How far from the initial weights the first candidates lie.
        candidates: How many to try on each batch. The default is one generation of ``"CMA"``.
        budget: The number of candidates that the algorithm plans for. The default is all of the run's, or
            10,000 if its length is unknown.
        seed: The default follows from torch's generator.

    >>> ts.Search(ts.Nevergrad(model.parameters(), "OnePlusOne", sigma=0.1))
    Search(OnePlusOne)
    """

    def __init__(
        self,
        params: Any,
        algorithm: Any = "CMA",
        sigma: float = 0.3,
        candidates: int | None = None,
        budget: int | None = None,
        seed: int | None = None,
    ) -> None:
        with randomness.preserved(devices=False):  # Importing it draws random numbers.
            registry = require("nevergrad", "search").optimizers.registry
        if not callable(algorithm) and not (isinstance(algorithm, str) and algorithm in registry):
            raise PipeError(_unknown(algorithm, list(registry)))
        self.algorithm = algorithm
        settings = {
            "algorithm": algorithm if isinstance(algorithm, str) else getattr(algorithm, "__name__", str(algorithm)),
            "sigma": check_positive("sigma", sigma),
            "budget": None if budget is None else check_count("budget", budget),
        }
        self._begin(params, settings, candidates, seed)
        # Some algorithms need a further package, and say so only when they are asked.
        cure = 'Give a name such as "CMA", or a configured optimizer of nevergrad.families'
        with self._apart("trial"), refusing(f"The algorithm {algorithm!r} cannot work", cure):
            trial = self._build(torch.zeros(4, dtype=torch.float64, device="cpu").numpy(), 0, None)
            trial.tell(trial.ask(), 0.0)

    def _build(self, start: Any, seed: int, budget: int | None) -> Any:
        nevergrad, settings = require("nevergrad", "search"), self.param_groups[0]
        end_threads_at_exit()
        space = nevergrad.p.Array(init=start).set_mutation(sigma=settings["sigma"])
        space.random_state.seed(seed)
        kind = nevergrad.optimizers.registry[self.algorithm] if isinstance(self.algorithm, str) else self.algorithm
        # For a very short run "CMA" would choose a population that does not fill a batch.
        return kind(parametrization=space, budget=settings["budget"] or max(budget or 10_000, 100))


def _write(vector: Tensor, weights: list[Tensor]) -> None:
    for tensor, part in zip(weights, vector.split([tensor.numel() for tensor in weights]), strict=True):  # type: ignore[no-untyped-call]
        tensor.copy_(part.view(tensor.shape).to(tensor.dtype))


def _checksum(vector: Tensor) -> int:
    return zlib.crc32(vector.numpy().tobytes())


def _unknown(name: Any, known: list[str]) -> str:
    by_case = {item.lower(): item for item in known}
    close = get_close_matches(str(name).lower(), by_case, n=1)
    guess = f"Did you mean {by_case[close[0]]!r}? " if close else ""
    return (
        f"There is no gradient-free algorithm {name!r}. {guess}The usual choices are "
        f"{', '.join(map(repr, ('SPSA', *_COMMON)))}; sorted(nevergrad.optimizers.registry) lists all {len(known)}."
    )
