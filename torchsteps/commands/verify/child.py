"""One process of the script, or one of its ranks. It ends with the first run that trains."""

import hashlib
import multiprocessing.util
import os
import pickle
import runpy
import sys
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ...checkpoint.checkpoint import Checkpoint, also_and_ignore
from ...engine.context.active_run import ActiveRun
from ...engine.context.context import running
from ...engine.dry_runs.file_redirects import Detours
from ...engine.dry_runs.shadow import Shadow
from ...state import packages
from ...support import errors, run_mode
from ...support.errors import CheckpointError, PipeError
from .error_signs import follows_another_rank, lacks_launcher
from .probe import Probe
from .trace import Order, ProcessTrace, RankFiles


class Verifier:
    """Runs the script, and is the ``Supervisor`` of all its runs."""

    def __init__(self, order: Order, files: RankFiles) -> None:
        self._order = order
        self._files = files
        self._shadow = Shadow(str(order.scratch), is_shared=True, keeps_new=True)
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
        Detours(self._shadow).install()
        self._files.temporary.write_bytes(os.fsencode(multiprocessing.util.get_temp_dir()))  # Workers inherit it.
        try:
            runpy.run_path(script, run_name="__main__")
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (0, None)):
                self._fail(error)
        where = " on all ranks" if (self._order.ranks or 1) > 1 else ""
        self._give_up(f"The script has ended without a run() that trains{where}.")

    def join(self, run: ActiveRun) -> list[Any]:
        if os.getpid() != self._process:
            raise PipeError("torchsteps verify follows only the script's own process, and this is one that it started.")
        if run.mode.is_undone or run.is_inner or self._run is not None or not any(loop.trains for loop in run.loops):
            return []
        size, wanted = run.mesh.world.size, self._order.ranks or 1
        if size < wanted:  # as with alone=True
            return []
        self._trace.line = _line_of_caller()
        if run.streaming:
            self._give_up(f"At {self._trace.line} the script trains by calling or looping over a pipe. Use run().")
        if size > wanted:
            self._give_up(f"The script runs on {size} ranks. Let verify start them: verify --ranks {size}.")
        self._run = run
        self._shadow.keeps_new = False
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
        if running.run is self._run:
            return self._order.run_folder
        return self._order.start_folder / hashlib.sha256(os.fsencode(folder)).hexdigest()  # the same on all ranks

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
        self._trace.follows_another = follows_another_rank(error)
        self._trace.lacks_launcher = self._order.ranks is None and lacks_launcher(error)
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
        self._trace.ended_at = time.time()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):  # The script may have closed it.
                stream.flush()
        if os.getpid() == self._process or self._trace.obstacle:
            unfinished = self._files.trace.with_suffix(".part")  # The launcher may end this rank at any time.
            unfinished.write_bytes(pickle.dumps(self._trace))
            unfinished.replace(self._files.trace)
        has_failed = self._trace.failed or self._trace.obstacle
        os._exit(1 if has_failed and os.getpid() == self._process else 0)  # The launcher then ends the other ranks.


def _resolved(folder: Path) -> Path:
    return Path(os.path.realpath(folder))


def _line_of_caller() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is not globals() and not packages.is_given(frame.f_globals.get("__name__")):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return "an unknown line"


def main(rank: int) -> NoReturn:
    order_file = Path(os.environ[run_mode.VERIFY_VARIABLE])
    files = RankFiles.beside(order_file, rank)
    # The command removes the order before it ends the processes that it knows of, so none is missed.
    files.pid.write_text(str(os.getpid()))
    verifier = Verifier(pickle.loads(order_file.read_bytes()), files)
    with files.output.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    run_mode.verify_process(verifier)
    verifier.run_script()


if __name__ == "__main__":
    main(int(os.environ["RANK"]) if "--launched" in sys.argv else 0)
