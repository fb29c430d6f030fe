"""Writing files so that they outlast a power cut."""

import errno
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import file_names


def sync(path: Path) -> None:
    """Bring a file, or the names in a folder, to the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # Some cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
    """The file has its old content or the new one, whenever the process ends."""
    draft = file_names.partial(path)
    draft.unlink(missing_ok=True)  # It may be a link that someone else has left.
    try:
        draft.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)
