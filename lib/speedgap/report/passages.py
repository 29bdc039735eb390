"""A notebook's prose that depends on the run: Jinja blocks, filled in from the record alone.

They are kept in `notebooks/prose/NAME.md.j2`, so that wording can be mended without measuring again.
"""

import re
from dataclasses import replace
from pathlib import Path

import jinja2

from speedgap.display import duration, factor, listed, quantity
from speedgap.report import prose
from speedgap.report.records import Record
from speedgap.timing.results import Comparison, Timing
from speedgap.timing.statistics import Ratio, unpaired_ratio

_BREAK = "¶"


class Vocabulary:
    """What a passage can ask about a run. Variants go by name, so a notebook times each name once.

    A variant that is absent, wrong or failed gives words that say so, and never an error.
    """

    def __init__(self, record: Record) -> None:
        self._record = record
        self._found: dict[str, tuple[Comparison, Timing]] = {
            timing.name: (comparison, timing)
            for comparison in (record.comparisons | record.ladders).values()
            for timing in comparison.timings
            if timing.samples and timing.status not in ("wrong", "failed")
        }

    def _seconds(self, name: str) -> float:
        return self._found[name][1].median

    def _ratio(self, name: str, other: str) -> Ratio | None:
        if not self.has(name, other):
            return None
        (comparison, timing), (elsewhere, other_timing) = self._found[name], self._found[other]
        if comparison is elsewhere:
            return comparison.speedup(name, other)
        return unpaired_ratio(timing.samples, other_timing.samples)

    def has(self, *names: str) -> bool:
        return all(name in self._found for name in names)

    def time(self, name: str, calls: int = 1) -> str:
        return duration(calls * self._seconds(name)) if self.has(name) else "an unknown time"

    def faster(self, name: str, other: str) -> bool:
        ratio = self._ratio(name, other)
        return bool(ratio and ratio.faster)

    def fastest(self, *names: str) -> str:
        return min(filter(self.has, names), key=self._seconds, default="")

    def framework(self, name: str) -> str:
        return self._found[name][1].framework if self.has(name) else name

    def against(self, name: str, other: str, other_in_words: str = "") -> str:
        """Follows "is": 2.6 times faster than PyTorch (230 ms against 606 ms)."""
        if not (ratio := self._ratio(name, other)):
            return f"not comparable{other_in_words and f' with {other_in_words}'} in this run"
        words, joint = prose.relation(ratio, self._seconds(name), self._seconds(other))
        than = other_in_words and f" {joint} {other_in_words}"
        return f"{words}{than} ({self.time(name)} against {self.time(other)})"

    def change(self, before: str, after: str) -> str:
        """Follows "a step": falls from 13.2 s to 606 ms, 22 times faster."""
        if not (ratio := self._ratio(after, before)):
            return "could not be timed, or gave other results, in this run"
        words, _ = prose.relation(ratio, self._seconds(after), self._seconds(before))
        if ratio.tie:
            return f"does not clearly change ({self.time(before)} before, {self.time(after)} after)"
        verb = "falls" if ratio.faster else "rises"
        return f"{verb} from {self.time(before)} to {self.time(after)}, {words}"

    def part(self, name: str, *whole: str) -> float:
        """A variant's time as a share of the sum of the times of `whole`."""
        return self._seconds(name) / sum(map(self._seconds, whole)) if self.has(name, *whole) else 0.0

    def trend(self, sweep: str, subject: str, rival: str) -> str:
        return self._record.sweeps[sweep].verdict(subject, rival)


def _percent(share: float) -> str:
    return "less than 1%" if share < 0.01 else f"{share:.0%}"


def _tidied(text: str) -> str:
    """Each paragraph or list item on one line, whatever the template's line breaks and conditions left."""
    paragraphs = (re.split(r"\n\s*(?=- )", paragraph) for paragraph in text.split(_BREAK))
    joined = ("\n".join(" ".join(item.split()) for item in items if item.strip()) for items in paragraphs)
    return "\n\n".join(filter(None, joined))


class Passages:
    """A notebook need not have any."""

    def __init__(self, notebooks: Path, name: str) -> None:
        self.path = notebooks / "prose" / f"{name}.md.j2"
        environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
        environment.filters |= {x.__name__: x for x in (duration, factor, listed, quantity)}
        environment.filters["percent"] = _percent
        source = self.path.read_text(encoding="utf-8-sig") if self.path.exists() else ""
        # Only the author's blank lines end a paragraph, and not those that a tag leaves behind.
        self._template = environment.from_string(re.sub(r"\n[ \t]*\n", f"\n{_BREAK}", source))

    def __contains__(self, name: str) -> bool:
        return name in self._template.blocks

    def render(self, name: str, record: Record) -> str:
        if name not in self:
            raise ValueError(f"{self.path} has no block named {name!r}")
        vocabulary = Vocabulary(record)
        words = {word: getattr(vocabulary, word) for word in dir(vocabulary) if not word.startswith("_")}
        context = self._template.new_context(vars(record) | words | {"on_gpu": bool(record.machine.gpu)})
        return _tidied("".join(self._template.blocks[name](context)))

    def reworded(self, record: Record) -> Record:
        """The record in today's words. It keeps its own if it lacks a measurement that they need."""
        try:
            fresh = {name: self.render(name, record) for name in record.passages if name in self}
        except (jinja2.UndefinedError, KeyError):
            return record
        return replace(record, passages=record.passages | fresh)
