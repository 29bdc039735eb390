"""The TensorFlow profiler, read without TensorBoard."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from speedgap.interrupts import entered_whole
from speedgap.profilers.results import Recording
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


def record(call: Callable[[], object], calls: int, path: Path) -> Recording:
    with tempfile.TemporaryDirectory() as folder:
        with entered_whole(tf.profiler.experimental.Profile(folder)):
            elapsed = time_in_span(tf.profiler.experimental.Trace, call, calls)
        space = XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    spans = list(_spans(space))
    events = [
        {"ph": "X", "name": name, "pid": 0, "tid": thread, "ts": start / 1000, "dur": (end - start) / 1000}
        for name, thread, start, end in spans
    ]
    path.write_text(json.dumps({"traceEvents": events}))
    has_executor = any(span.name in _EXECUTOR.values() for span in spans)
    return Recording(elapsed, *summarise(spans, calls, waiter=_GRAPH_CALL if has_executor else ""))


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
