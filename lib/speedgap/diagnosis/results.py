"""What `diagnose` and `compare` return, as text, as a page and as JSON."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from speedgap.diagnosis.program import Place
from speedgap.display import Table, duration, significant, templates
from speedgap.timing.machine import Machine
from speedgap.timing.statistics import Ratio

FORMAT = 1
_WIDTH, _CODE_WIDTH = 100, 70
_FARTHEST_FLOOR = 1000


def _clipped(code: str) -> str:
    return code if len(code) <= _CODE_WIDTH else code[: _CODE_WIDTH - 1] + "…"


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    table: Table | None = None
    code: str = ""

    def __str__(self) -> str:
        parts = [textwrap.fill(paragraph, _WIDTH, break_long_words=False) for paragraph in self.paragraphs]
        parts += [repr(self.table)] if self.table else []
        parts += [self.code.replace("\r", "").rstrip("\n")] if self.code else []
        return f"{self.title}\n" + textwrap.indent("\n".join(parts), "  ")


class Report:
    """A dataclass that shows as its `sections()`."""

    def sections(self) -> Iterator[Section]:
        raise NotImplementedError

    def __repr__(self) -> str:
        text = "\n\n".join(str(section).rstrip() for section in self.sections())
        # A script's text must not steer the terminal.
        return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)

    def _repr_html_(self, page: bool = False) -> str:
        html = templates().get_template("diagnosis.html.j2").render(sections=list(self.sections()), page=page)
        return html.encode(errors="replace").decode()

    def _repr_markdown_(self) -> str:
        return textwrap.indent(repr(self), "    ")  # a block of code, which no text of the script's can end

    def html(self) -> str:
        return self._repr_html_(page=True)

    def fields(self) -> dict[str, Any]:
        return asdict(self)  # type: ignore[call-overload]

    def json(self) -> str:
        return json.dumps({"format": FORMAT} | self.fields(), indent=1) + "\n"


@dataclass(frozen=True)
class Finding(Place):
    cause: str = ""
    share: float = 0.0
    evidence: str = ""
    change: str = ""

    def section(self, label: str) -> Section:
        title = f"{label}: {self.cause}, {self.share:.0%} of the time, at {self}"
        return Section(title, [self.evidence, self.change], code=f"> {self.code}")


@dataclass(frozen=True)
class Fix:
    cause: str
    title: str
    speedup: float
    low: float
    high: float
    verified: bool  # the results were compared, and are the same
    changes_results: bool
    difference: float | None
    check: str
    projected: bool
    patch: str
    changed_lines: str = ""
    checked_steps: int | None = None

    def section(self) -> Section:
        gain = f"{Ratio(self.speedup, self.low, self.high)} for the whole run{', projected' * self.projected}"
        kind = "Fix that CHANGES THE RESULTS" if self.changes_results else "Fix"
        return Section(
            f"{kind} ({self.cause}): {self.title}", [f"{gain}; {self.check}."], code=self.changed_lines
        )


@dataclass(frozen=True)
class Step:
    place: Place
    seconds: float
    observed: int
    total: float | None  # None if the loop does not tell its length
    matrix_flops: float | None
    floor_seconds: float | None
    samples: tuple[float, ...]  # seconds a pass, in blocks of the steady passes


@dataclass(frozen=True, repr=False)
class Diagnosis(Report):
    script: str
    seconds: float | None  # of the whole run after imports, if its length is known
    finished: bool
    step: Step | None
    time: dict[str, float]  # shares, by part of the step
    lines: list[Finding]  # the costliest, without a cause
    unexplained: float
    findings: list[Finding]
    fixes: list[Fix]
    patch: str
    rejected: list[str]
    containment: str
    notes: list[str]
    busy: bool
    machine: Machine
    matrix_rates: dict[str, dict[str, float]]  # by which `diff` tells a slower machine from a slower program
    public_patch: str = ""  # what the JSON holds of `patch`, which may be a whole notebook

    def fields(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["patch"] = fields.pop("public_patch") or self.patch
        return fields

    def _summary(self) -> Iterator[str]:
        if self.finished and self.seconds is not None:
            yield f"The run takes {duration(self.seconds)} after imports."
        elif self.seconds:
            yield f"The run was cut short. Projected, it takes {duration(self.seconds)} after imports."
        else:
            yield "The run was cut short, and its length is unknown, so the figures are for its steady steps."
        if step := self.step:
            total = f" of {step.total:,.0f}" if step.total and not self.finished else ""
            passes = f"{step.observed:,} passes{total}, {duration(step.seconds)} each"
            # The step's time is that of the later half, and early passes may have been cheaper.
            uneven = self.seconds and (step.total or step.observed) * step.seconds > self.seconds
            yield f"The step is the loop at {step.place}: {passes}{' in their later half' if uneven else ''}."
            if step.floor_seconds and step.seconds > _FARTHEST_FLOOR * step.floor_seconds:
                yield "Its matrix work is too little to matter."
            elif step.floor_seconds:
                yield (
                    f"At this machine's best rate, its matrix work needs {duration(step.floor_seconds)}: "
                    f"it is {significant(step.seconds / step.floor_seconds, 2)}× over that floor."
                )
        else:
            yield "No repeating step was found."

    def sections(self) -> Iterator[Section]:
        yield Section(f"Diagnosis of {self.script}", list(self._summary()))
        parts = [(f"{share:.0%}", part) for part, share in self.time.items() if share >= 0.005]
        yield Section("Where the time goes", table=Table(("Share", "Part"), parts))
        rows = [(f"{line.share:.0%}", Place.__str__(line), _clipped(line.code)) for line in self.lines]
        yield Section("The costliest lines", table=Table(("Share", "Line", "Code"), rows))
        for number, found in enumerate(self.findings, 1):
            yield found.section(f"Finding {number}")
        if not self.findings:
            yield Section("No finding", ["No known cause takes a tenth of the time."])
        for fix in sorted(self.fixes, key=lambda fix: fix.changes_results):
            yield fix.section()
        if self.rejected:
            yield Section("Tried, and not offered", self.rejected)
        unexplained = [
            f"{self.unexplained:.0%} of the time is unexplained: no array work, and no known cause."
        ]
        if notes := unexplained * (self.unexplained >= 0.1) + self.notes:
            yield Section("Notes", notes)
