# TRANSITION
from pathlib import Path
from typing import Any

from ...storage import store
from ...storage.file_names import partial
from ...storage.syncing import write_json

__all__ = ["partial", "write_json"]


def name_run(path: Path, run_id: str, is_saved: bool) -> None:
    store._of(path).name_run(run_id, is_saved)


def unsaved_run(path: Path) -> Any:
    return store._of(path).unsaved_run()
