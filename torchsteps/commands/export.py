"""Writing a run's weights as whole safetensors files with an index."""

import json
import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoint import parts
from ..checkpoint.loading import with_weights_of
from ..checkpoint.stored_tensors import StoredTensor
from ..checkpoint.whole_model import Layout, SavedModules
from ..storage import file_names, store, weight_files
from ..support.errors import CheckpointError, did_you_mean

INDEX = "model.safetensors.index.json"
_MOST_BYTES = 2**31  # of one file, which is all that is in memory at a time


def export(run: str, folder: str, best: bool, stage: str | None, module: str | None) -> str:
    """Returns what to tell the user."""
    target = Path(folder).expanduser()
    if target.exists() and (not target.is_dir() or _has_weights(target)):
        raise CheckpointError(f"{target} already holds weights, or is a file. Delete it, or give another folder.")
    return with_weights_of(run, best, lambda saved: _export(SavedModules(saved, best), target, stage, module))


def _has_weights(folder: Path) -> bool:
    """``from_pretrained`` might take those in place of the new ones."""
    return any(re.search(r"\.(safetensors|bin)(\.index\.json)?$", path.name) for path in folder.iterdir())


def _export(modules: SavedModules, target: Path, stage: str | None, module: str | None) -> str:
    saved = modules.saved
    names = _choose(modules, next((layout for layout in modules.layouts(stage) if layout), {}), module)
    weights = _tensors(saved, names[0], modules.weights(names, is_for_later=True))
    size = sum(map(_bytes_of, weights.values()))
    holders = saved.manifest.ranks if saved.manifest.mesh or saved.manifest.has_pickled_shards else 1
    batches = list(_batches(weights, min(_MOST_BYTES, math.ceil(size / holders))))
    draft = file_names.partial(target.absolute() / "export")
    try:
        draft.mkdir(parents=True, exist_ok=True)
        files = {}
        for number, batch in enumerate(batches, 1):
            file = f"model-{number:05d}-of-{len(batches):05d}.safetensors"
            weight_files.write(draft / file, {key: _read(weights[key]) for key in batch})
            files.update(dict.fromkeys(batch, file))
        index = json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=1)
        for file, text in (_descriptions(modules, names, target) | {INDEX: f"{index}\n"}).items():
            (draft / file).write_text(text, encoding="utf-8")
        for path in sorted(draft.iterdir(), key=lambda path: path.name == INDEX):
            path.replace(target / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return f"{target} has the {len(weights)} tensors of {' and '.join(names)} from {saved.place}: {size / 1e6:,.1f} MB."


def _choose(modules: SavedModules, layout: Layout, module: str | None) -> list[str]:
    """The names of the saved module, or of its parts."""
    place, names = modules.saved.place, list(dict.fromkeys(layout.values()))
    if module is not None:
        if module not in layout:
            raise CheckpointError(f"That stage of {place} has no module {module!r}. {did_you_mean(module, layout)}")
        return [layout[module]]
    if not names:
        raise CheckpointError(f"{place} holds no module. Give Iteration the model, so that it is saved as one.")
    if len(names) > 1 and not (modules.are_parts and not parts.clashes(modules.weights(names, is_for_later=True))):
        raise CheckpointError(f"{place} holds several modules. Choose one with --module: {', '.join(layout)}.")
    return names


def _tensors(saved: store.Saved, name: str, weights: dict[str, Any]) -> dict[str, Any]:
    if saved.manifest.frozen.get(name):
        raise CheckpointError(
            f"{saved.place} was saved with frozen=False, and so lacks the weights that its run had not changed. Build "
            "the base model, fill it with ts.load, and save that."
        )
    if lines := parts.clashes(weights):
        raise CheckpointError(
            f"{saved.place} holds no whole model: {lines[0]}. Give each rank's layers the names that they have in the "
            "whole model, as an nn.ModuleDict does; and if a layer is split over ranks, make its weights DTensors."
        )
    if others := [key for key, x in weights.items() if not (isinstance(x, StoredTensor) or weight_files.can_hold(x))]:
        raise CheckpointError(f"safetensors cannot hold {others[0]} of {name}. Fill a model with ts.load, and save it.")
    return weights


def _descriptions(modules: SavedModules, names: list[str], target: Path) -> dict[str, str]:
    """A file that the user has put into the folder stays."""
    found = modules.descriptions(names)
    return {
        file: text for file, text in found.items() if re.fullmatch(r"\w+\.json", file) and not (target / file).exists()
    }


def _bytes_of(tensor: Tensor | StoredTensor) -> int:
    return tensor.shape.numel() * tensor.dtype.itemsize


def _read(tensor: Tensor | StoredTensor) -> Tensor:
    return tensor.whole() if isinstance(tensor, StoredTensor) else tensor


def _batches(weights: dict[str, Any], most: int) -> Iterator[list[str]]:
    """The keys for each file."""
    batch: list[str] = []
    size = 0
    for key, tensor in weights.items():
        if batch and size + _bytes_of(tensor) > most:
            yield batch
            batch, size = [], 0
        batch.append(key)
        size += _bytes_of(tensor)
    yield batch
