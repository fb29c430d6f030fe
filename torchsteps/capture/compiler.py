"""What ``Capture(compile=True)`` compiles, and what it leaves as it is."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..engine.context.context import running
from ..support.errors import warn
from . import programs
from .evaluation import Evaluation
from .programs import Program
from .recording import Recording, difference
from .tensor_copies import TensorCopies

MOST_COMPILED = 16


class Compiler:
    """All that it goes by is the graph, and never a clock, so that a run repeats and resumes exactly."""

    def __init__(self) -> None:
        self._programs: dict[Any, Program | None] = {}
        self._told: set[str] = set()
        self._is_missing = False

    @property
    def has_compiled(self) -> bool:
        return any(self._programs.values())

    def compile(self, recording: Recording, inputs: list[Tensor], real: Evaluation, expected: TensorCopies) -> bool:
        """Give the recording a compiled program, if it can have one."""
        graph = recording.trace.graph
        if graph.generators or any(type(assumption.value) is not bool for assumption in graph.assumptions):
            cause = "has a generator of its own" if graph.generators else "goes by a tensor's values or makes its shape"
            self._tell(f"the step of stage {running.run.loop.stage!r} {cause}, so it is replayed without compiling")
            return False
        source, values = programs.source_of(graph, lambda node: str(node.op))
        key = source, repr(values), *((x.shape, x.stride(), x.dtype, x.device) for x in inputs)
        is_new = key not in self._programs
        before = recording.copies(inputs)
        program = self.program(
            key, programs.in_python(graph, programs.for_compiler), inputs, graph.lasting, graph.draws
        )
        before.restore()
        if program is not None and is_new:
            result, state = recording.replay(program, inputs), recording.copies(inputs)
            before.restore()
            if not isinstance(result, Evaluation) or difference(result, real, (state, expected), 0.05):
                self._tell(
                    "the compiled step gives other results than the real one, so it is replayed without compiling"
                )
                program = self._programs[key] = None
        recording.compiled = program
        return program is not None

    def program(
        self, key: Any, function: Program, inputs: list[Tensor], lasting: Sequence[Tensor], draws: bool = False
    ) -> Program | None:
        """On a device this calls the function once."""
        if key in self._programs or self._is_missing:
            return self._programs.get(key)
        if len(self._programs) >= MOST_COMPILED:
            self._tell(
                f"it has compiled {MOST_COMPILED} graphs, and replays further ones without compiling. "
                "A resume is then exact only up to rounding"
            )
            return None
        try:
            self._programs[key] = programs.compiled(function, inputs, lasting, draws)
        except Exception as error:
            self._programs[key] = None
            self._is_missing = not self.has_compiled
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            self._tell(
                f"the compiler has failed ({cause}), so it does what Capture() does. "
                "On the CPU it needs a C++ compiler, such as g++"
            )
        return self._programs[key]

    def note_uncompiled_batch(self) -> None:
        if self.has_compiled and running.run.state.resumed_from:
            self._tell(
                "the step has made something in its first batch after the resume, so that batch was not "
                "compiled, and the resume is exact only up to rounding. Make it in __init__ or setup()"
            )

    def _tell(self, words: str) -> None:
        if words not in self._told:
            self._told.add(words)
            warn(f"Capture(compile=True): {words}.")
