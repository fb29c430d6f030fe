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
from ...engine.dry_runs.file_redirects import Detours
from ...state import packages
from ...support import errors, run_mode
from ...support.errors import CheckpointError, PipeError
from .probe import Probe
from .trace import Order, ProcessTrace


class Verifier:
    """Runs the script, and is the ``Supervisor`` of all its runs."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._trace = ProcessTrace()
        self._process = os.getpid()
        self._run: ActiveRun | None = None
        self._read: set[Path] = set()

    def run_script(self) -> NoReturn:
        script = self._order.script
        sys.argv = [script, *self._order.arguments]
        if not sys.flags.safe_path:
            del sys.path[0]  # the working folder, which -m has put there
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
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
            raise PipeError("torchsteps verify follows only the script's own process, and this is one that it started.")
        if run.mode.is_undone or run.is_inner or self._run is not None or not any(loop.trains for loop in run.loops):
            return []
        self._trace.line = _line_of_caller()
        if run.streaming:
            self._give_up(f"At {self._trace.line} the script trains by calling or looping over a pipe. Use run().")
        if run.mesh.world.size > 1:
            self._give_up("The script runs on several ranks. Start verify in one process, without a launcher.")
        self._run = run
        self._order.shadow.keeps_new = False
        own = next((place.piece for place in run.places if isinstance(place.piece, Checkpoint)), None)
        if own is not None:
            self._use(own)
            return [Probe(self._order, self._trace, *also_and_ignore(own))]
        self._trace.notes.append("The script has no Checkpoint, so it was given one.")
        return [Probe(self._order, self._trace, {}, ()), Checkpoint(self._order.run_folder)]

    def _use(self, checkpoint: Checkpoint) -> None:
        self._trace.folder = folder = _resolved(Path(str(checkpoint.folder)))
        self._trace.has_read_folder = any(path.is_relative_to(folder) for path in self._read)
        if checkpoint.resume is False:
            checkpoint.resume = True
            self._trace.notes.append("The script has resume=False, so by itself it starts anew each time.")

    def leave(self, run: ActiveRun, error: BaseException | None) -> None:
        if run is self._run and os.getpid() == self._process:
            if error is not None:
                self._fail(error)
            self._end()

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
        if errors.__name__ in callers:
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
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is not globals() and not packages.is_given(frame.f_globals.get("__name__")):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return "an unknown line"


def main() -> NoReturn:
    verifier = Verifier(pickle.loads(Path(os.environ[run_mode.VERIFY_VARIABLE]).read_bytes()))
    run_mode.verify_process(verifier)
    verifier.run_script()


if __name__ == "__main__":
    main()
