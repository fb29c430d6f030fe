"""``torchsteps compare``: several runs side by side."""

import json
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..support.errors import PipeError, did_you_mean, require
from .printing import cell, table
from .runs import Run

_SEED = re.compile(r"(^|[._/ -])seed$|^commit$")  # A commit is shown, but seldom makes another experiment.


def facts(runs: Sequence[Run], wanted: Sequence[str]) -> dict[str, Any]:
    settings = [run.settings() for run in runs]
    values = [run.values() for run in runs]
    names = _value_names(values, wanted)
    differing = _differing(settings)
    rows = [
        {
            "folder": run.name,
            "state": run.status(),
            "step": run.state.step,
            "settings": {name: own.get(name) for name in differing},
            "last": {name: found[name]["last"] for name in names if name in found},
            "best": run.best(),
        }
        for run, own, found in zip(runs, settings, values, strict=True)
    ]
    return {"settings": differing, "values": names, "runs": rows, "groups": _over_seeds(runs, rows, names)}


def _value_names(values: list[dict[str, Any]], wanted: Sequence[str]) -> list[str]:
    known = list(dict.fromkeys(name for own in values for name in own))
    for name in wanted:
        if name not in known:
            raise PipeError(f"No run has a value {name!r}. {did_you_mean(name, known)}")
    return list(wanted or known)


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for own in settings for name in own)
    return [name for name in names if len({json.dumps(own.get(name)) for own in settings}) > 1]


def _over_seeds(runs: Sequence[Run], rows: list[dict[str, Any]], names: list[str]) -> list[dict[str, Any]]:
    """The groups of runs that differ only in their seed."""
    groups: dict[str, dict[Any, Any]] = {}
    for run, row in zip(runs, rows, strict=True):
        if run.saved is not None:
            others = {name: value for name, value in row["settings"].items() if not _SEED.search(name)}
            groups.setdefault(json.dumps(others), {}).setdefault(run.run_id, row)  # A copy of a folder counts once.
    found = (_group(json.loads(key), list(group.values()), names) for key, group in groups.items())
    return [group for group in found if group is not None]


def _group(settings: dict[str, Any], rows: list[dict[str, Any]], names: list[str]) -> dict[str, Any] | None:
    if len({json.dumps({**row["settings"], "commit": None}) for row in rows}) < 2:
        return None
    columns = {name: [row["last"][name] for row in rows] for name in names if all(name in x["last"] for x in rows)}
    return {
        "settings": settings,
        "folders": [row["folder"] for row in rows],
        "steps": sorted({row["step"] for row in rows}),
        "mean": {name: sum(column) / len(column) for name, column in columns.items()},
        "std": {name: _spread(column) for name, column in columns.items()},
    }


def _spread(values: list[float]) -> float:
    return statistics.stdev(map(float, values)) if all(map(math.isfinite, values)) else math.nan


def text(found: dict[str, Any]) -> str:
    runs = _table_of_runs(found["runs"], found["settings"], found["values"])
    if not found["groups"]:
        return runs
    groups = _table_of_groups(found["groups"], found["values"])
    return f"{runs}\n\nThe last values over seeds, as mean +- standard deviation:\n{groups}"


def _table_of_runs(runs: list[dict[str, Any]], settings: list[str], names: list[str]) -> str:
    watched = list(dict.fromkeys(run["best"]["name"] for run in runs if run["best"]))
    head = "run", "state", "step", *_short(settings), *names, *(f"best {name}" for name in watched)
    rows = [
        (
            run["folder"],
            run["state"].partition(" (")[0],
            run["step"],
            *map(_setting, run["settings"].values()),
            *map(run["last"].get, names),
            *(run["best"]["value"] if run["best"] and run["best"]["name"] == name else None for name in watched),
        )
        for run in runs
    ]
    return table([head, *rows])


def _table_of_groups(groups: list[dict[str, Any]], names: list[str]) -> str:
    rows = [
        (
            len(group["folders"]),
            " to ".join(map(str, dict.fromkeys((group["steps"][0], group["steps"][-1])))),
            *map(_setting, group["settings"].values()),
            *(f"{cell(group['mean'][x])} +- {cell(group['std'][x])}" if x in group["mean"] else None for x in names),
        )
        for group in groups
    ]
    return table([("runs", "step", *_short(list(groups[0]["settings"])), *names), *rows])


def _setting(value: Any) -> str | None:
    return None if value is None else str(value)


def _short(names: list[str]) -> list[str]:
    """Without the thing that a setting belongs to, where that leaves no doubt."""
    ends = [name.rpartition(": ")[2] for name in names]
    return [end if ends.count(end) == 1 else name for name, end in zip(names, ends, strict=True)]


def plot(runs: Sequence[Run], names: Sequence[str], path: str) -> None:
    """A panel for each value, and in it a curve for each run."""
    if not names:
        raise PipeError("These runs have no values to draw yet.")
    require("matplotlib", "plot")
    from matplotlib.figure import Figure

    from ..results.plot import dress, literal

    columns = min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(4.6 * columns, 3.3 * rows + 0.2 * len(runs)), layout="constrained")
    lines = {}
    histories = [(run.state.history.read("steps"), run.state.history.read("values")) for run in runs]
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number)
        for index, (run, (steps, values)) in enumerate(zip(runs, histories, strict=True)):
            if name in values:
                marker = "." if len(values[name]) <= 30 else ""
                style = {"linestyle": ("-", "--", ":")[index // 10 % 3], "marker": marker}
                [lines[literal(run.name)]] = axes.plot(steps[name], values[name], color=f"C{index}", **style)  # type: ignore[arg-type]
        dress(axes, name, "step", log=False)
    figure.legend(lines.values(), lines, loc="outside lower center", frameon=False, fontsize="small")
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=150)
