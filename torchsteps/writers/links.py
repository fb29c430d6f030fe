"""A run's folder may have come from someone else, with links under the names of its logs."""

import itertools
import os
from pathlib import Path

from ..engine.context.context import running
from ..support.errors import warn


def keep_inside(path: Path) -> None:
    """In a resumed run, set aside any link in its folder by which this log would be written outside."""
    run = running.run
    folder = getattr(run.saver, "folder", None)
    if not run.state.resumed_from or not isinstance(folder, Path):
        return
    folder, path = folder.resolve(), path.absolute()
    for link in (*reversed(path.parents), path):
        is_in_folder = link.is_symlink() and link.parent.resolve().is_relative_to(folder)
        if is_in_folder and not link.resolve().is_relative_to(folder):
            names = (link.with_name(f"{link.name}.link-{number}") for number in itertools.count(1))
            link.rename(aside := next(name for name in names if not os.path.lexists(name)))
            warn(f"{link} led out of the run's folder, and not to a log of this run. The link is now {aside.name}.")
