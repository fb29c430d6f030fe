"""One process of the script. It ends with the first run that trains."""

import os
import pickle
import runpy
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any, NoReturn

from ...checkpoint.checkpoint import Checkpoint, also_and_ignore
from ...engine.context.active_run import ActiveRun
from ...engine.context.context import running
from ...engine.trials.detours import Detours
from ...state import walk
from ...support import rehearsal
from ...support.errors import CheckpointError
from .probe import Probe
from .trace import Order, Trace


class Verifier(rehearsal.Director):
    is_rehearsal = True

    def __init__(self, order: Order) -> None:
        self._order, self._trace, self._process = order, Trace(), os.getpid()
        self._run: ActiveRun | None = None
        self._read: set[Path] = set()

    def run_script(self) -> NoReturn:
        script = self._order.script
        sys.argv = [script, *self._order.arguments]
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(script))]
        warnings.showwarning = self._note_warning  # type: ignore[assignment]
        self._order.shadow.keeps_new = True
        Detours(self._order.shadow).install()
        try:
            runpy.run_path(script, run_name="__main__")
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (0, None)):
                self._fail(error)
        self._give_up("The script has ended without a run() that trains.")

    def join(self, run: ActiveRun) -> list[Any]:
        if os.getpid() != self._process:
            return super().join(run)
        if run.is_trial or run.is_inner or self._run is not None or not any(loop.trains for loop in run.loops):
            return []
        self._trace.line = _line_of_caller()
        if run.streaming:
            self._give_up(f"At {self._trace.line} the script trains by calling or looping over a pipe. Use run().")
        if run.ranks.size > 1:
            self._give_up("The script runs on several ranks. Start verify in one process, without a launcher.")
        self._run, self._order.shadow.keeps_new = run, False
        own = next((place.piece for place in run.places if isinstance(place.piece, Checkpoint)), None)
        checkpoint = Checkpoint(self._order.run_folder) if own is None else own
        if own is None:
            self._trace.notes.append("The script has no Checkpoint, so it was given one.")
        else:
            self._trace.folder = _resolved(Path(str(own.folder)))
            self._trace.has_read_folder = any(path.is_relative_to(self._trace.folder) for path in self._read)
        if checkpoint.resume is False:
            checkpoint.resume = True
            self._trace.notes.append("The script has resume=False, so by itself it starts anew each time.")
        return [Probe(self._order, self._trace, *also_and_ignore(checkpoint)), *([checkpoint] if own is None else [])]

    def leave(self, run: ActiveRun, error: BaseException | None) -> None:
        if run is self._run and os.getpid() == self._process:
            self._end() if error is None else self._fail(error)

    def to_write(self, folder: Path) -> Path:
        is_verified = running.run is self._run
        return self._order.run_folder if is_verified else self._order.scratch / f"other-{os.getpid()}-{hash(folder)}"

    def to_read(self, folder: Path) -> Path:
        path, own = _resolved(folder), self._trace.folder or self._order.folder
        if own is not None and path.is_relative_to(own):
            return self._order.run_folder / path.relative_to(own)
        self._read.add(path)
        return folder

    def _note_warning(self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        if "torchsteps.support.errors" in callers:
            self._trace.warnings.append(str(message).replace(str(self._order.run_folder), "the scratch folder"))
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))

    def _fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, SystemExit):
            print(error.code if isinstance(error.code, str) else f"It exited with {error.code}.", file=sys.stderr)
        else:
            frames = None if isinstance(error, CheckpointError) else error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
                frames = frames.tb_next
            traceback.print_exception(error.with_traceback(frames))
        self._trace.failed = True
        self._end()

    def _give_up(self, obstacle: str) -> NoReturn:
        self._trace.obstacle = obstacle
        self._end()

    def _end(self) -> NoReturn:
        """No exception, which the script could catch, and no exit handlers."""
        self._trace.shadow = self._order.shadow
        if os.getpid() == self._process or self._trace.obstacle:
            self._order.trace_file.write_bytes(pickle.dumps(self._trace))
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(0)


def _resolved(folder: Path) -> Path:
    return Path(os.path.realpath(folder))


def _line_of_caller() -> str:
    frames = traceback.walk_stack(sys._getframe())
    frame, line = next(((f, n) for f, n in frames if _is_script(f.f_globals)), (None, 0))
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}" if frame else "an unknown line"


def _is_script(variables: dict[str, Any]) -> bool:
    return variables is not globals() and walk.is_users(variables.get("__name__"))


def main() -> NoReturn:
    rehearsal.director = verifier = Verifier(pickle.loads(Path(os.environ[rehearsal.VARIABLE]).read_bytes()))
    verifier.run_script()


if __name__ == "__main__":
    main()
