"""A notebook's record or a script's diagnosis, reduced to what `diff` compares."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speedgap.diagnosis.results import Diagnosis
from speedgap.report.records import Record, read_versioned, validated
from speedgap.timing.machine import Machine
from speedgap.timing.results import Comparison, Timing

_LARGEST_BYTES = 2**27
# These say how or where a notebook ran. Any other parameter changes the work.
_SAME_WORK = re.compile("device|threads|seconds|seed|tf32|sweep_.*")


@dataclass(frozen=True)
class Run:
    subject: str
    machine: Machine
    sizes: dict[str, Any]  # which two runs must share to be compared
    settings: dict[str, Any]
    matrix_rates: dict[str, dict[str, float]]
    comparisons: dict[str, Comparison]

    @property
    def facts(self) -> dict[str, object]:
        machine = self.machine
        hardware = {"hardware": machine.label, "memory in GB": machine.memory_gb, "system": machine.system}
        libraries = {f"matrix library of {name}": library for name, library in machine.blas.items()}
        return {**hardware, **machine.versions, **libraries, **self.settings}


def load_run(path: Path) -> Run:
    if path.stat().st_size > _LARGEST_BYTES:
        raise ValueError(f"{path} is over {_LARGEST_BYTES >> 20} MiB, which no speedgap record is")
    content = read_versioned(path.read_bytes(), str(path))
    if "equal_work" in content:
        raise ValueError(f"{path} is from `speedgap compare`; give a results.json or `diagnose --json` file")
    if "script" in content:
        return _of_diagnosis(validated(Diagnosis, content, str(path)), path)
    return _of_record(validated(Record, content, str(path)))


def _of_record(record: Record) -> Run:
    sizes = {name: x for name, x in record.parameters.items() if not _SAME_WORK.fullmatch(name)}
    settings = {f"parameter {name}": x for name, x in record.parameters.items()}
    rates = record.ceilings.matrix_rates
    return Run(f"notebook {record.name}", record.machine, sizes, settings, rates, record.all_comparisons())


def _of_diagnosis(diagnosis: Diagnosis, path: Path) -> Run:
    if not diagnosis.step or len(diagnosis.step.samples) < 3:
        raise ValueError(f"{path} has no repeating step with enough passes to compare")
    timing = Timing("its step", "unchecked", samples=diagnosis.step.samples)
    comparison = Comparison((timing,), diagnosis.machine.threads, busy=diagnosis.busy)
    settings = {"script": diagnosis.script, "matrix FLOPs a step": diagnosis.step.matrix_flops}
    return Run("a script", diagnosis.machine, {}, settings, diagnosis.matrix_rates, {"script": comparison})
