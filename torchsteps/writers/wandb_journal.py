"""Our copy of the text, images and histograms that W&B would lose in a kill."""

import base64
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .entry import Entry, Histogram, png


class _Media(NamedTuple):
    """One line of the journal."""

    index: int  # type: ignore[assignment]
    epoch: int
    step: int
    texts: dict[str, str]
    histograms: dict[str, Histogram]
    images: dict[str, str]  # PNG files in Base64


class MediaJournal:
    """The run's history holds only numbers, so all else is kept here until W&B has it."""

    def __init__(self, folder: Path, run_id: str, lacking: range) -> None:
        self._path = folder / f"torchsteps-{run_id}.jsonl"
        self._lost: dict[int, _Media] = {}
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # a torn line
                    media = _Media(**json.loads(line))
                    if media.index in lacking:
                        self._lost[media.index] = media

    def keep(self, entry: Entry) -> None:
        if entry.texts or entry.images or entry.histograms:
            images = {name: base64.b64encode(png(image)).decode() for name, image in entry.images.items()}
            media = _Media(entry.index, entry.epoch, entry.step, entry.texts, entry.histograms, images)
            with self._path.open("a", encoding="ascii") as file:
                file.write(f"\n{json.dumps(media._asdict())}")  # The break comes first, as the last line may be torn.

    def recover(self, until: int) -> Iterator[Entry]:
        """The lost records up to that number, in order, and without their numbers."""
        from PIL import Image

        for index in sorted(index for index in self._lost if index <= until):
            media = self._lost[index]
            entry = Entry(media.texts, media.epoch, media.step, index)
            entry.images = {name: Image.open(io.BytesIO(base64.b64decode(x))) for name, x in media.images.items()}
            entry.histograms = {name: Histogram(*fields) for name, fields in media.histograms.items()}
            yield entry
            del self._lost[index]

    def discard(self) -> None:
        if not self._lost:
            self._path.unlink(missing_ok=True)
