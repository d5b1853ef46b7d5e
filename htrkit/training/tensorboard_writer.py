"""Write metrics as TensorBoard events. TensorBoard's `SummaryWriter` would import TensorFlow and start a thread."""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class TensorBoardWriter:
    def __init__(self, log_directory: Path, resumed_step: int) -> None:
        log_directory.mkdir(parents=True, exist_ok=True)
        self._path = log_directory / f"events.out.tfevents.{time.time_ns()}"
        self._append_event(Event(file_version="brain.Event:2"))
        # A START event makes TensorBoard discard earlier files' events from this step on.
        self._append_event(Event(step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START)))

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._append_event(Event(step=step, summary=Summary(value=values)))

    def _append_event(self, event: Event) -> None:
        event.wall_time = time.time()
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
