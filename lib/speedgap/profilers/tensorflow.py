"""The TensorFlow profiler, read without TensorBoard."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from speedgap.profilers.results import Box, Row
from speedgap.profilers.spans import Span, summarise, time_in_span

_EAGER = "EagerLocalExecute: "
_GRAPH_CALL = "graph call"
# TensorFlow does not trace graph operations that it has found to be cheap: their time is the executor's.
_EXECUTOR = {"ExecutorState::Process": "executor and cheap operations"}
# These wrap every eager operation; leaving them out gives their time to the operation's own name.
_WRAPPERS = (
    *("EagerExecute", "EagerKernelExecute", "EagerCopyToDevice", "KernelAndDevice"),
    *("TFE_", "ValidateInputTypeAndPlacement"),
)


def record(call: Callable[[], object], calls: int, path: Path) -> tuple[float, list[Row], list[Box]]:
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            elapsed = time_in_span(tf.profiler.experimental.Trace, call, calls)
        space = XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    spans = list(_spans(space))
    events = [
        {"ph": "X", "name": name, "pid": 0, "tid": thread, "ts": start / 1000, "dur": (end - start) / 1000}
        for name, thread, start, end in spans
    ]
    path.write_text(json.dumps({"traceEvents": events}))
    rows, boxes = summarise(spans, calls)
    if any(row.name in _EXECUTOR.values() for row in rows):
        # The caller only waits while the executor's threads work, and that time is already in their rows.
        rows = [replace(row, self_seconds=0.0) if row.name == _GRAPH_CALL else row for row in rows]
    return elapsed, rows, boxes


def _spans(space: Any) -> Iterator[Span]:
    lines = [(plane, line) for plane in space.planes for line in plane.lines]
    for thread, (plane, line) in enumerate(lines):
        for event in line.events:
            described = plane.event_metadata[event.metadata_id]
            name = (described.display_name or described.name).removeprefix(_EAGER)
            if name.startswith("__inference_"):
                name = _GRAPH_CALL
            if event.duration_ps and not name.startswith(_WRAPPERS):
                start = line.timestamp_ns + event.offset_ps // 1000
                yield Span(_EXECUTOR.get(name, name), thread, start, start + event.duration_ps // 1000)
