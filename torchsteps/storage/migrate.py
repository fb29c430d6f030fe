"""Upgrades a checkpoint of an earlier format as it is opened. No other file knows that there were any.

The files stay as they are. A field that was added later needs nothing here if its default is right for a checkpoint
without it. ``tests/checkpoint/test_released.py`` resumes stored runs of each format.
"""

import re
from pathlib import Path
from typing import Any

from ..support import secrets
from .manifest import Manifest
from .own_files import saved_config

_LOSS_OF_A_TRAINER = re.compile(r"(^|/)(TrainStep|SearchStep)/criterion$")


def upgrade_manifest(content: dict[str, Any]) -> Manifest:
    """The present form of a sound manifest."""
    manifest = Manifest.from_json(content)
    if manifest.format < 3:
        _mask_secrets(manifest)
        if "seed" not in content:  # Format 1 gained that key after release 0.1.0.
            _note_what_the_first_release_lacks(manifest)
    return manifest


def upgrade_state(content: dict[str, Any], manifest: Manifest, checkpoint: Path) -> dict[str, Any]:
    """The present form of a state file or a rank's file, before its tagged values are decoded."""
    if not manifest.has_strides and not _is_of_a_trainer(manifest, checkpoint):
        # Release 0.1.0 has the script's seed only here. A Trainer may have drawn its own, which is not the script's.
        manifest.seed = content["run"].get("seed", manifest.seed)
    return content


def _mask_secrets(manifest: Manifest) -> None:
    """The settings of pieces, and the reason for a stop, were not always masked."""
    for name in manifest.experiment.keys() - manifest.modules.keys() - manifest.settings.keys():
        manifest.experiment[name] = secrets.masked_values(manifest.experiment[name])
    if manifest.stop_reason is not None:
        manifest.stop_reason = secrets.masked(manifest.stop_reason)


def _note_what_the_first_release_lacks(manifest: Manifest) -> None:
    manifest.has_strides = False  # It stored all tensors as contiguous.
    manifest.has_all_modules = False

    # Its Trainer did not train the parameters of the loss function, so the optimizers may hold more tensors now.
    for name in filter(_LOSS_OF_A_TRAINER.search, manifest.experiment):
        manifest.optional_parameters += [f"{name}:{key}" for key in manifest.experiment[name]]
    if manifest.optional_parameters:
        for name, settings in manifest.settings.items():
            settings.pop("tensors", None)
            manifest.experiment.get(name, {}).pop("tensors", None)


def _is_of_a_trainer(manifest: Manifest, checkpoint: Path) -> bool:
    return any(map(_LOSS_OF_A_TRAINER.search, manifest.modules)) or bool(saved_config(checkpoint.parent)[1])
