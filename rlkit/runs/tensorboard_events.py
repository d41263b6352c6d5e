"""TensorBoard's event files, written and read without torch."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.summary.writer.record_writer import RecordWriter

_FILE_PREFIX = "events.out.tfevents."
# A record is a length and its checksum, then the event and its checksum.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4


class EventWriter:
    """Writes in the caller's thread, so an error such as a full disk is raised where it happens.

    It continues from `step` in a new file, and removes later events from the directory's older
    files. With `step=None` it removes all of them.
    """

    def __init__(self, directory: Path, step: int | None) -> None:
        self._name = str(directory)
        _truncate_events(directory, step)
        self._file = (directory / f"{_FILE_PREFIX}{time.time_ns()}").open("xb")
        self._records = RecordWriter(self._file)
        self._write(file_version="brain.Event:2")
        # Tells a TensorBoard that is already running to purge those events too. It ignores the
        # first such event that it reads, and may have read none.
        for _ in range(2):
            start = SessionLog(status=SessionLog.START)
            self._write(step=0 if step is None else step + 1, session_log=start)

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=entries))

    def write_image(self, step: int, tag: str, png: bytes) -> None:
        entry = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))
        self._write(step=step, summary=Summary(value=[entry]))

    def write_hyperparameters(self, values: Mapping[str, object]) -> None:
        supported = {
            name: value if isinstance(value, bool | int | float) else str(value)
            for name, value in values.items()
        }
        self._write(summary=hparams.hparams_pb(supported, trial_id=self._name))

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: object) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def read_scalar_series(directory: Path) -> dict[str, dict[int, float]]:
    """Return each tag's values by step. Images have the value 0."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for path in sorted(directory.glob(f"{_FILE_PREFIX}*")):
        for event, _ in _iter_events(path):
            for value in event.summary.value:
                series[value.tag][event.step] = value.simple_value
    return dict(series)


def _iter_events(path: Path) -> Iterator[tuple[Event, int]]:
    """Yield each complete event and its end offset, which TensorBoard's reader does not expose."""
    content, end = path.read_bytes(), 0
    while True:
        start, length = end + _HEADER_BYTES, int.from_bytes(content[end : end + 8], "little")
        end = start + length + _FOOTER_BYTES
        if not length or end > len(content):
            return
        try:
            event = Event.FromString(content[start : start + length])
        except DecodeError:
            return
        yield event, end


def _truncate_events(directory: Path, step: int | None) -> None:
    for path in directory.glob(f"{_FILE_PREFIX}*"):
        valid_bytes = 0
        for event, end in _iter_events(path):
            if step is None or (event.summary.value and event.step > step):
                break
            valid_bytes = end
        # Keep empty files: a running TensorBoard stops reading at a deleted file.
        os.truncate(path, valid_bytes)
