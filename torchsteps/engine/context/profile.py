"""Where the time of a run goes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...results.values import join
from ...support import devices, randomness
from ...support.terminal import printable
from ...support.torch_private import profiler_enabled

_DATA = "data"


class Profile(Mapping[str, float]):
    """The seconds that each part of a run took by itself, longest first. Printing it gives a table."""

    def __init__(self, seconds: dict[str, float], calls: dict[str, int], small: Sequence[str] = ()) -> None:
        self._seconds = dict(sorted(seconds.items(), key=lambda item: -item[1]))
        self._calls, self._small = calls, small

    def __getitem__(self, name: str) -> float:
        return self._seconds[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._seconds)

    def __len__(self) -> int:
        return len(self._seconds)

    def __repr__(self) -> str:
        total, width = sum(self.values()) or 1.0, max((len(printable(name)) for name in self), default=0)
        lines = [f"{'':{width}}  {'seconds':>9}  {'share':>6}  {'calls':>8}"]
        for name, seconds in self.items():
            lines.append(f"{printable(name):{width}}  {seconds:9.3f}  {seconds / total:6.1%}  {self._calls[name]:8d}")
        loading = sum(seconds for name, seconds in self.items() if name.rpartition("/")[2] == _DATA)
        if loading > 0.3 * total and loading >= max(self.values()):
            lines.append(
                f"The loader is the bottleneck: {loading / total:.0%} of the time goes to waiting for data. "
                "Give the DataLoader num_workers, or use ts.Batches for tensors that fit in memory."
            )
        if self._small:
            lines.append(
                f"The model of stage {self._small[0]!r} is small, so most of a batch's time goes to Python. Try "
                "step | ts.Optimize(...) | ts.Capture(), or TrainConfig(capture=True)."
            )
        return "\n".join(lines)


class Profiler:
    """Wraps calls so that they show by name in ``torch.profiler`` and, if ``timing``, are timed."""

    def __init__(self, timing: bool) -> None:
        self._timing = timing
        self._seconds: dict[str, float] = {}
        self._calls: dict[str, int] = {}
        self._inner = 0.0
        self.small_stages: list[str] = []  # where Capture would pay

    def wrap(self, call: Callable[..., Any], path: str, label: str) -> Callable[..., Any]:
        name = join(path, label)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(*args, **kwargs)
            outer, self._inner, start = self._inner, 0.0, self._now()
            try:
                if not profiler_enabled():
                    return call(*args, **kwargs)
                with torch.profiler.record_function(name):
                    return call(*args, **kwargs)
            finally:
                spent = self._now() - start
                self._seconds[name] = self._seconds.get(name, 0.0) + spent - self._inner
                self._calls[name] = self._calls.get(name, 0) + 1
                self._inner = outer + spent

        return timed

    def _now(self) -> float:
        if self._timing:
            devices.synchronize(randomness.home.index)  # Or the time would go to whoever waits next.
        return time.perf_counter()

    def result(self) -> Profile | None:
        return Profile(self._seconds, dict(self._calls), self.small_stages) if self._timing else None
