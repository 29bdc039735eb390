"""A run's conclusion in a few sentences, for the top of its report, the index and the README."""

import re

from speedgap.display import as_markdown, duration, listed, quotient
from speedgap.report import prose
from speedgap.report.records import Answer, Fix, Record
from speedgap.timing.results import Comparison, Timing

SHORT_ANSWER = "answer"
# The passages of these names fill a row of the index and of the README's table.
COLUMNS = {"cause": "Why", "fix": "What to change", "further": "With speedgap"}
WHAT_ACCELERATE_IS = (
    "`speedgap.accelerate` is this project's compiler. It takes a PyTorch function as it stands, turns its "
    "many operations into a few native ones, and checks that the results are the same. "
    "To get it, run `pip install .` in a clone of this repository."
)


def answer_from(ladder: Comparison, cause: str) -> Answer:
    def fix(top: Timing) -> Fix:
        return Fix(", ".join(prose.helpful_changes(ladder, top)), ladder.speedup(top.name), top.median)

    stock, best = (prose.best_fix(ladder, stock=stock) for stock in (True, False))
    rival = prose.standing(ladder, best.name)
    return Answer(cause, ladder.timings[0].median, fix(stock), fix(best), rival, ladder.busy)


def _gain(answer: Answer, fix: Fix) -> str:
    changes = listed(f"“{as_markdown(change)}”" for change in fix.changes.split(", "))
    times = f"from {duration(answer.before)} to {duration(fix.seconds)}"
    return f"With {changes}, the time falls {times}, {quotient(answer.before, fix.seconds)} times faster."


def plain_summary(answer: Answer) -> dict[str, str]:
    """`COLUMNS`, for a notebook that has no words of its own for them."""
    stock, best = answer.stock, answer.best
    return {
        "cause": answer.cause and f"{as_markdown(answer.cause.rstrip('.'))}.",
        "fix": _gain(answer, stock)
        if stock.gain.faster
        else "No change to the code itself was clearly faster.",
        "further": _gain(answer, best) if best.gain.faster and best != stock else "",
    }


def summary(record: Record) -> list[str]:
    """The Markdown of each of `COLUMNS`. Records come from anyone, so it can hold no tag and no link."""
    assert record.answer
    own = {
        name: re.sub(r"([|<>\[\]\\])", r"\\\1", " ".join(text.split()))
        for name, text in record.passages.items()
    }
    cells = [own.get(name, plain) for name, plain in plain_summary(record.answer).items()]
    cells[1] += " (The machine was busy.)" * record.answer.busy
    return cells


def without_markup(markdown: str) -> str:
    return re.sub(r"\\(.)|[*`]", r"\1", markdown)


def passage(record: Record, name: str) -> str:
    """As the report shows it: the short answer ends with what a newcomer needs to know to read on."""
    if name != SHORT_ANSWER:
        return record.passages[name]
    comparisons = record.all_comparisons().values()
    uses_engine = any(timing.framework == prose.OURS for each in comparisons for timing in each.timings)
    machine = (
        f"Measured on {as_markdown(record.machine.label)}, with PyTorch {record.machine.versions['torch']}."
    )
    if any(each.busy for each in comparisons):
        machine += " Other programs were running during part of it, so some times may be too long."
    return "\n\n".join([record.passages[name], *[WHAT_ACCELERATE_IS] * uses_engine, f"*{machine}*"])
