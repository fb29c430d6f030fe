"""``torchsteps show``: one run."""

import json
import shlex
from typing import Any

from .printing import cell, size, table
from .runs import Run

_MOST_SHOWN = 10


def facts(run: Run) -> dict[str, Any]:
    return {
        "folder": run.name,
        "run_id": run.run_id,
        "state": run.status(),
        "epoch": run.state.epoch,
        "step": run.state.step,
        "seed": run.seed(),
        "best": run.best(),
        "values": run.values(),
        "checkpoints": list(run.checkpoints()),
        "parent": None if run.manifest.parent is None else run.manifest.parent._asdict(),
        "starts": [start._asdict() for start in run.starts],
        "recoveries": run.state.recovery.actions,
    }


def text(found: dict[str, Any]) -> str:
    parts = [_head(found)]
    if found["values"]:
        rows = [(name, *value.values()) for name, value in found["values"].items()]
        parts.append(table([("value", "last", "at step", "min", "at step", "max", "at step"), *rows]))
    parts.append(_checkpoints(found["checkpoints"]))
    if found["recoveries"]:
        parts.append(_recoveries(found["recoveries"]))
    if found["starts"]:
        parts += [_starts(found["starts"]), _setup(found["starts"][-1])]
    return "\n\n".join(parts)


def _head(found: dict[str, Any]) -> str:
    rows = [(name, found[name]) for name in ("folder", "state", "step", "epoch", "seed", "run_id")]
    if best := found["best"]:
        rows.append(("best", f"{best['name']} {cell(best['value'])} ({best['mode']})"))
    if parent := found["parent"]:
        rows.append(("branched from", f"{parent['folder']}/{parent['checkpoint']}"))
        rows += [("  with", change) for change in parent["changes"]]
    return table(rows)


def _checkpoints(entries: list[dict[str, Any]]) -> str:
    if not entries:
        return "no checkpoint yet"
    rows = [(x["name"], size(x["bytes"]), x["format"], x["health"], ", ".join(x["tags"])) for x in entries]
    return table([("checkpoint", "size", "format", "health", ""), *rows])


def _recoveries(actions: list[dict[str, Any]]) -> str:
    rows = [(x["step"], "-".join(map(str, dict.fromkeys(x["batches"]))), x["action"], x["cause"]) for x in actions]
    return _latest(rows, ("after step", "batches", "Recover", "as"))


def _starts(starts: list[dict[str, Any]]) -> str:
    rows = [
        (x["time"], x["step"], _commit(x["git"]), x["device"], x["ranks"], shlex.join(x["command"])) for x in starts
    ]
    return _latest(rows, ("started", "at step", "commit", "device", "ranks", "command"))


def _setup(start: dict[str, Any]) -> str:
    rows = [("versions", ", ".join(f"{name} {version}" for name, version in start["versions"].items()))]
    if start["config"]:
        rows.append(("config", json.dumps(start["config"])))
    return table(rows)


def _latest(rows: list[Any], head: tuple[str, ...]) -> str:
    shown = table([head, *rows[-_MOST_SHOWN:]])
    if len(rows) > _MOST_SHOWN:
        shown += f"\nand {len(rows) - _MOST_SHOWN} before these; --json has all"
    return shown


def _commit(git: dict[str, Any] | None) -> str | None:
    if git is None:
        return None
    commit: str = git["commit"][:10]
    return f"{commit} (dirty)" if git["dirty"] else commit
