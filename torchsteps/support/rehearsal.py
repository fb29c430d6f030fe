"""The old spellings of run_mode.py, until all callers have switched."""

import sys
import types
from pathlib import Path
from typing import Any

from . import run_mode
from .errors import PipeError

VARIABLE = run_mode.VERIFY_VARIABLE


class Director:
    is_rehearsal = False

    def join(self, run: Any) -> list[Any]:
        raise PipeError("torchsteps verify follows only the script's own process, and this is one that it started.")

    def leave(self, run: Any, error: BaseException | None) -> None:
        pass

    def to_write(self, folder: Path) -> Path:
        return folder

    def to_read(self, folder: Path) -> Path:
        return folder


class _Forwarding(types.ModuleType):
    @property
    def director(self) -> Any:
        supervisor: Any = run_mode.of_process().supervisor
        if supervisor is None:
            return Director()
        return types.SimpleNamespace(is_rehearsal=True, to_write=supervisor.to_write, to_read=supervisor.to_read)

    @director.setter
    def director(self, supervisor: Any) -> None:
        run_mode.verify_process(supervisor)


director: Any
sys.modules[__name__].__class__ = _Forwarding
