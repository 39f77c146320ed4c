"""The subscriber that writes TensorBoard's event file, if TensorBoard is installed."""

import io
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dnnlib.files import append
from training.events import Event, HealthChecked, MetricComputed, ProgressUpdate, Tick
from training.rundir.folder import writing
from training.rundir.health import scalars_of


class TensorBoard:
    """Appends whole records to the file itself, since a full disk would kill the thread of TensorBoard's writer."""

    def __init__(self, folder: Path, purge_step: int) -> None:
        """Prepares a new event file. TensorBoard drops what earlier files have from `purge_step` on."""
        self._path = folder / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        self._unwritten: list[Any] = [
            {"file_version": "brain.Event:2"},
            {"step": purge_step, "session_log": {"status": "START"}},
        ]
        self._library: Any = None
        try:
            from tensorboard.compat.proto.event_pb2 import Event as Record
            from tensorboard.summary.writer.record_writer import RecordWriter
        except Exception:
            # TensorBoard is not installed, or its protobuf clashes with another package's. Neither should end a run.
            return
        self._library = Record, RecordWriter

    def __call__(self, event: Event | ProgressUpdate) -> None:
        if isinstance(event, Tick):
            means = {name: figure["mean"] for name, figure in event.stats.items() if isinstance(figure, dict)}
            self.add(int(event.kimg), {name: math.nan if mean is None else mean for name, mean in means.items()})
        elif isinstance(event, HealthChecked):
            self.add(int(event.kimg), scalars_of(event.health))
        elif isinstance(event, MetricComputed):
            self.add(int(event.kimg or 0), {f"Metrics/{name}": value for name, value in event.results.items()})

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        if not self._library:
            return
        (record, writer) = self._library
        data = io.BytesIO()
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        for fields in (*self._unwritten, {"step": step, "summary": {"value": values}}):
            writer(data).write(record(wall_time=time.time(), **fields).SerializeToString())
        with writing("TensorBoard's events"):
            append(self._path, data.getvalue())
            self._unwritten = []
