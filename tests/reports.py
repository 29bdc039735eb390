"""Reads a report as a reader with a calculator would."""

import re
from dataclasses import replace

import numpy as np

from speedgap.report.passages import Passages

_UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
_TIME, _NUMBER = r"([\d.,]+ [mµn]?s)", r"([\d.,]+)"
# Each way in which a sentence gives a ratio, and where in it the ratio, the subject's time and the other are.
_SENTENCES = {
    rf"from {_TIME} to {_TIME}, (?:roughly )?{_NUMBER} times (faster|slower)": (2, 3, 1, 0),
    rf"{_NUMBER} times (faster|slower)(?: than [^()]*)? \({_TIME} against {_TIME}\)": (0, 1, 2, 3),
    rf"\({_TIME}\) is (?:roughly )?{_NUMBER} times (faster|slower) than [^()]*\({_TIME}\)": (1, 2, 0, 3),
}


def _seconds(time):
    number, unit = time.split()
    return float(number.replace(",", "")) * _UNITS[unit]


def _assert_quotient(ratio, slow, fast):
    ratio, quotient = ratio.replace(",", ""), _seconds(slow) / _seconds(fast)
    last_digit = 10.0 ** (-len(ratio.partition(".")[2]) if "." in ratio else max(0, len(ratio) - 3))
    assert abs(float(ratio) - quotient) <= 0.501 * last_digit, (ratio, slow, fast)


def assert_sentences_agree(text):
    """Every "N times faster" has two times beside it, and is their quotient. Returns how many there are."""
    found = 0
    for pattern, order in _SENTENCES.items():
        for groups in re.findall(pattern, text):
            ratio, direction, subject, other = (groups[index] for index in order)
            _assert_quotient(ratio, *((other, subject) if direction == "faster" else (subject, other)))
            found += 1
    assert found == len(re.findall(r"\d times (faster|slower)", text)), text
    return found


def assert_tables_agree(markdown):
    """Returns how many ratios there are."""
    found = 0
    for table in re.findall(r"(?m)(?:^\|.*\n?)+", markdown):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        times = {row[0]: row[1] for row in rows}
        for row in rows:
            for title, cell in zip(header, row, strict=True):
                if not (match := re.match(rf"{_NUMBER}×(?: over “(.*)”)?", cell)):
                    continue
                if title == "Speed-up (95% range)":
                    _assert_quotient(match[1], row[1], row[2])
                elif title in ("Speed-up", "This change alone"):
                    _assert_quotient(match[1], times[match[2]] if match[2] else rows[0][1], row[1])
                found += 1
    return found


def assert_timed_once(record):
    names = [t.name for each in (record.ladders | record.comparisons).values() for t in each.timings]
    assert len(names) == len(set(names))


def _with_timings(record, change):
    def changed(comparisons):
        return {key: replace(x, timings=tuple(map(change, x.timings))) for key, x in comparisons.items()}

    sweeps = {key: replace(sweep, points=changed(sweep.points)) for key, sweep in record.sweeps.items()}
    return replace(
        record, ladders=changed(record.ladders), comparisons=changed(record.comparisons), sweeps=sweeps
    )


def assert_prose_holds_however_times_fall(notebooks, record):
    passages, random = Passages(notebooks, record.name), np.random.default_rng(0)

    def told(change):
        changed = _with_timings(record, change)
        return {name: passages.render(name, changed) for name in record.passages if name in passages}

    def shuffled(timing):
        samples = random.choice([1e-3, 1.05e-3, 2e-3, 0.3]) * random.lognormal(0, 0.05, 9)
        broken = [{"status": "wrong"}, {"status": "failed", "samples": ()}, *[{}] * 10][random.integers(12)]
        return replace(timing, **{"samples": tuple(samples)} | broken)

    for _ in range(12):
        for text in told(shuffled).values():
            assert_sentences_agree(text)
            assert not re.search(r"\bNone\b|\bnan\b| [.,](\s|$)|\{[{%]", text), text
    ties = told(lambda timing: replace(timing, samples=(1e-3, 1.01e-3, 0.99e-3)))
    assert not any(map(assert_sentences_agree, ties.values()))
    assert "no gain here" in ties["answer"] and "still holds" not in ties["reproduction"]
