"""``torchsteps show``: one run."""

import json
import shlex
from typing import Any

from ..support import keys
from ..support.keys import Manifest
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
        "parent": run.manifest.get(Manifest.PARENT),
        "starts": run.starts,
        "recoveries": run.state.recovery.actions,
    }


def text(found: dict[str, Any]) -> str:
    head = [(name, found[name]) for name in ("folder", "state", "step", "epoch", "seed", "run_id")]
    if best := found["best"]:
        head.append(("best", f"{best['name']} {cell(best['value'])} ({best['mode']})"))
    if found["parent"]:
        folder, name, _, _, changes = keys.PARENT.unpack(found["parent"])
        head += [("branched from", f"{folder}/{name}"), *(("  with", change) for change in changes)]
    parts = [table(head)]
    if found["values"]:
        rows = [(name, *value.values()) for name, value in found["values"].items()]
        parts.append(table([("value", "last", "at step", "min", "at step", "max", "at step"), *rows]))
    rows = [(x["name"], size(x["bytes"]), x["format"], x["health"], ", ".join(x["tags"])) for x in found["checkpoints"]]
    parts.append(table([("checkpoint", "size", "format", "health", ""), *rows]) if rows else "no checkpoint yet")
    if actions := found["recoveries"]:
        rows = [(x["step"], "-".join(map(str, dict.fromkeys(x["batches"]))), x["action"], x["cause"]) for x in actions]
        parts.append(_latest(rows, ("after step", "batches", "Recover", "as")))
    if starts := found["starts"]:
        rows = [
            (x["time"], x["step"], _code(x["git"]), x["device"], x["ranks"], shlex.join(x["command"])) for x in starts
        ]
        parts.append(_latest(rows, ("started", "at step", "commit", "device", "ranks", "command")))
        versions = ", ".join(f"{name} {version}" for name, version in starts[-1]["versions"].items())
        config = [("config", json.dumps(starts[-1]["config"]))] if starts[-1]["config"] else []
        parts.append(table([("versions", versions), *config]))
    return "\n\n".join(parts)


def _latest(rows: list[Any], head: tuple[str, ...]) -> str:
    earlier = f"\nand {len(rows) - _MOST_SHOWN} before these; --json has all" * (len(rows) > _MOST_SHOWN)
    return table([head, *rows[-_MOST_SHOWN:]]) + earlier


def _code(git: dict[str, Any] | None) -> str | None:
    commit, is_dirty = keys.GIT.unpack(git) if git else (None, False)
    return commit and commit[:10] + " (dirty)" * bool(is_dirty)
