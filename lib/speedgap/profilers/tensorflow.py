"""The TensorFlow profiler, read without TensorBoard."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from speedgap.profilers.results import Box, Row
from speedgap.profilers.spans import OUTSIDE, Span, summarise
from speedgap.timing.sampling import time_calls

_EAGER = "EagerLocalExecute: "
# These wrap every eager operation; leaving them out gives their time to the operation's own name.
_WRAPPERS = (
    *("EagerExecute", "EagerKernelExecute", "EagerCopyToDevice", "KernelAndDevice"),
    *("TFE_", "ValidateInputTypeAndPlacement"),
)


def record(call: Callable[[], object], calls: int, path: Path) -> tuple[float, list[Row], list[Box]]:
    # Level 3 includes the operations that TensorFlow thinks too cheap to trace.
    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder, options), tf.profiler.experimental.Trace(OUTSIDE):
            elapsed = time_calls(call, calls)
        space = XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    spans = list(_spans(space))
    events = [
        {"ph": "X", "name": name, "pid": 0, "tid": thread, "ts": start / 1000, "dur": (end - start) / 1000}
        for name, thread, start, end in spans
    ]
    path.write_text(json.dumps({"traceEvents": events}))
    return elapsed, *summarise(spans, calls)


def _spans(space: Any) -> Iterator[Span]:
    lines = [(plane, line) for plane in space.planes for line in plane.lines]
    for thread, (plane, line) in enumerate(lines):
        for event in line.events:
            described = plane.event_metadata[event.metadata_id]
            name = (described.display_name or described.name).removeprefix(_EAGER)
            if name.startswith("__inference_"):
                name = "graph call, waiting included"
            if event.duration_ps and not name.startswith(_WRAPPERS):
                start = line.timestamp_ns + event.offset_ps // 1000
                yield Span(name, thread, start, start + event.duration_ps // 1000)
