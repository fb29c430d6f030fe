"""TensorBoard's event files."""

import os
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .entry import Entry, png
from .log_paths import keep_inside
from .writer import Writer, check_path, draws_nothing, need, reads_only_its_entry

_HEAD, _TAIL = 12, 4  # bytes around an event: its length and a checksum, and another checksum


@draws_nothing
class TensorBoard(Writer):
    """Writes numbers, text, images, histograms and hyperparameters for ``tensorboard --logdir``.

    Needs the ``tensorboard`` extra.

    Args:
        folder: Where the event files go. If it holds another run's, this run gets a folder of its own inside it.
        hyperparameters: Shown under HParams.

    >>> writer = ts.writers.TensorBoard("runs/board", hyperparameters={"lr": 0.1})
    >>> report = ({"train": train, "valid": valid} | ts.Epoch(2) | writer).run(verbose=False)
    """

    # torch's SummaryWriter is not used: it writes from a thread, so a kill loses events that a checkpoint has passed.
    run_only = ("_file",)
    _file: Any

    def __init__(self, folder: str | os.PathLike[str], *, hyperparameters: Mapping[str, Any] | None = None) -> None:
        super().__init__(hyperparameters=hyperparameters)
        self.folder = check_path("folder", folder)
        need("tensorboard", "tensorboard", "PIL")

    def extra_repr(self) -> str:
        return repr(str(self.folder))

    def open(self) -> int:
        """Cut off what was written after the checkpoint, and begin a new file."""
        from tensorboard.summary.writer.record_writer import RecordWriter

        run_id = self.context.run_id
        earlier = _files_of(run_id, self.folder)
        if not earlier:
            keep_inside(self.folder)
        held = 0
        stored = None  # the hyperparameters
        for path in earlier:
            for value in _cut(path, self.context.records):
                if value.node_name:
                    held = int(value.node_name) + 1
                else:
                    stored = value.metadata.plugin_data.content
        self._file = RecordWriter(_new_file(self.folder, run_id, earlier).open("xb"))
        self._emit(file_version="brain.Event:2")
        # A TensorBoard that is running has read what was cut off. This tells it to forget that.
        self._emit(step=self.context.step + 1, session_log={"status": "START"})
        if self.hyperparameters:
            value = _hyperparameters(self.hyperparameters)
            if stored != value["metadata"]["plugin_data"]["content"]:
                self._emit(summary={"value": [value]})
        return held

    @reads_only_its_entry
    def write(self, entry: Entry) -> None:
        """Add one event with all the record's values."""
        if values := list(_values(entry)):
            # TensorBoard ignores node_name where there is a tag, so it can carry the record's number.
            values[0]["node_name"] = str(entry.index)
            self._emit(step=entry.step, summary={"value": values})

    def close(self) -> None:
        """Close the file."""
        if file := vars(self).pop("_file", None):
            file.close()

    def _emit(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()


def _files_of(run_id: str, folder: Path) -> list[Path]:
    """Without links, which could lead to any file."""
    pattern = f"events.out.tfevents.*.{run_id}"
    found = sorted(folder.glob(pattern)) or sorted(folder.glob(f"*/{pattern}"))
    return [path for path in found if not path.is_symlink()]


def _new_file(folder: Path, run_id: str, earlier: list[Path]) -> Path:
    now = int(time.time())
    if earlier:
        folder = earlier[-1].parent
        # TensorBoard reads the files in the order of their names, whatever the clock has done.
        now = max(now, int(earlier[-1].name.split(".")[3]) + 1)
    elif any(folder.glob("*tfevents*")):
        folder /= f"{time.strftime('%Y%m%d-%H%M%S')}-{run_id[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"events.out.tfevents.{now}.{run_id}"


def _cut(path: Path, records: int) -> Iterator[Any]:
    """End the file before the record of that number, or a torn event. Yields the first value of each event kept."""
    with path.open("r+b") as file:
        size = 0
        for event, end in _events(file):
            first = event.summary.value[:1]
            if first and first[0].node_name and int(first[0].node_name) >= records:
                break
            yield from first
            size = end
        file.truncate(size)


def _events(file: BinaryIO) -> Iterator[tuple[Any, int]]:
    """Each event that is whole, and where it ends."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size = os.fstat(file.fileno()).st_size
    while len(head := file.read(_HEAD)) == _HEAD:
        (length,) = struct.unpack_from("<Q", head)
        if not length or file.tell() + length + _TAIL > size:
            return
        try:
            event = Event.FromString(file.read(length + _TAIL)[:length])
        except DecodeError:
            return
        yield event, file.tell()


def _values(entry: Entry) -> Iterator[dict[str, Any]]:
    for name, number in entry.scalars.items():
        yield {"tag": name, "simple_value": float(number)}
    for name, text in entry.texts.items():
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode()], "tensor_shape": {"dim": [{"size": 1}]}}
        yield {"tag": name, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    for name, image in entry.images.items():
        shape = {"height": image.height, "width": image.width, "colorspace": len(image.getbands())}
        yield {"tag": name, "image": {**shape, "encoded_image_string": png(image)}}
    for name, (counts, edges, total, squares) in entry.histograms.items():
        sums = {"min": edges[0], "max": edges[-1], "num": sum(counts), "sum": total, "sum_squares": squares}
        yield {"tag": name, "histo": {**sums, "bucket_limit": edges[1:], "bucket": counts}}


def _hyperparameters(values: Mapping[str, Any]) -> dict[str, Any]:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    data = HParamsPluginData()
    for name, value in values.items():
        cell = data.session_start_info.hparams[name]
        if isinstance(value, bool):
            cell.bool_value = value
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
            cell.number_value = value
        else:  # also a seed that a double would round
            cell.string_value = str(value)
    plugin = {"plugin_name": "hparams", "content": data.SerializeToString(deterministic=True)}
    return {"tag": "_hparams_/session_start_info", "tensor": {"dtype": "DT_FLOAT"}, "metadata": {"plugin_data": plugin}}
