"""Samples the main thread from another, which sees the very instruction that waits for a kernel.

A signal would be handled only once the kernel had returned.
"""

import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from time import sleep
from types import FrameType
from typing import Any

from speedgap.diagnosis.child import frames
from speedgap.diagnosis.child.clock import clock
from speedgap.diagnosis.containment import kernel
from speedgap.diagnosis.records import Sample, Site

_SAMPLE_SECONDS, _SWITCH_SECONDS = 0.003, 1e-6
_SET_TIMER_SLACK = 29


class Sampler(threading.Thread):
    def __init__(self, samples: list[Sample], measured: Collection[str]) -> None:
        """`measured` names the callees whose arguments a cause asks about."""
        super().__init__(daemon=True)
        self.samples, self.measured = samples, measured
        self.callees: dict[Site, str] = {}

    def run(self) -> None:
        # The interpreter must be taken at once, or samples would gather where PyTorch next lets go of it.
        sys.setswitchinterval(_SWITCH_SECONDS)
        with suppress(AttributeError, OSError):
            kernel.call("prctl", _SET_TIMER_SLACK, 1, 0, 0, 0)
        latest = 0.0
        shared: dict[Any, Any] = {}
        while True:
            sleep(_SAMPLE_SECONDS)
            if clock.holds:
                continue
            now = clock.now()
            stack, inside, frame = frames.walk_main_thread()
            if frame:
                stack, inside = shared.setdefault(stack, stack), shared.setdefault(inside, inside)
                self.samples.append(Sample(now, now - latest, stack, inside, *self.call_at(stack[-1], frame)))
            latest, frame = now, None

    def call_at(self, site: Site, frame: FrameType) -> tuple[str, str, int]:
        with suppress(Exception):  # the script's own objects may refuse a look
            node: Any = frames.node_at(site)
            if site not in self.callees:
                self.callees[site] = frames.callee_of(node, frame)
            if self.callees[site] in self.measured:
                return self.callees[site], *frames.arguments_of(node, frame)
        return self.callees.get(site, ""), "", 0
