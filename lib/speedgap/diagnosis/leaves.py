"""How far a patched run's value lies from the original's, leaving out what varies between two originals."""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from speedgap.checks.equality import TOLERANCES
from speedgap.diagnosis.records import Form, Leaf, Numbers

LIMIT = 10 * TOLERANCES["float32"]
# Two runs of the original may differ by this much, through the order in which threads add.
_STEADY, _NEGLIGIBLE = LIMIT / 10, 1e-9
# What a whole number's error counts as at least: over the limit, though rounding may lead to it in the end.
_WHOLE_ERROR = 2 * LIMIT
_LONGEST_RECORD = 8
_TOKEN = re.compile(
    r"(?P<number>-?\d+(?P<point>\.(?P<digits>\d*))?(?:e(?P<power>[-+]?\d{1,3}))?(?![\w.]))|\w+|\S"
)
_TIMES = re.compile(
    r"(?<![\d.])20\d\d[-/]?[01]\d[-/]?[0-3]\d(?![\d.])(?:[T_-][\d_-]+)?|\d+:\d\d[\d:.]*(?:,\d{3}\b(?!\.))?"
    r"|(?<!\d)[012]\d-[0-5]\d-[0-5]\d(?![\d.])"
    r"|\d[\d.]*\s*(?:[mµun]?s|secs?|seconds?|mins?|minutes?|[a-z]*/s(?:ec)?|[KMG]i?B)\b"
    r"|\b(?:time|elapsed|took|eta|throughput|duration|fps)\b[ :=]+[\d.]+|, grad_fn=<\w+>",
    re.IGNORECASE,
)
# Progress bars, and speedgap's own notices.
_NO_RESULT = re.compile(r"[\r\b━]|\[=+\]|^speedgap")


def leaf_error(got: Leaf | None, expected: Leaf, again: Leaf | None) -> float | None:
    """The relative error, or None if the original's two runs leave nothing to compare with."""
    if isinstance(expected, Numbers) and isinstance(again, Numbers):
        return _table_error(got, expected, again)
    if isinstance(expected, str) and isinstance(again, str):
        return text_error(got, expected, again) if isinstance(got, str) else math.inf
    if isinstance(expected, Form) and expected == again:
        return 0.0 if got == expected else math.inf
    return None


def distance(got: Any, expected: Any) -> float:
    """Of two columns, relative to the second."""
    finite = np.isfinite(got) & np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    got, expected = got[finite], expected[finite]
    if np.abs(got - expected).max(initial=0) <= _NEGLIGIBLE:
        return 0.0
    # Each error is against its element or a typical one, so that a few huge elements hide nothing.
    sizes = np.abs(expected)
    typical = np.quantile(sizes[sizes > 0], 0.75) if sizes.any() else np.abs(got).max()
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square((got - expected) / np.maximum(sizes, typical)))))


def _table_error(got: Leaf | None, expected: Numbers, again: Numbers) -> float | None:
    if expected.table.shape != again.table.shape:
        return None
    if not isinstance(got, Numbers) or got.table.shape != expected.table.shape:
        return math.inf
    tables = got.table, expected.table, again.table
    if all(np.array_equal(table, expected.table) for table in tables):
        return 0.0
    # A short vector may be a record, of which only one field is a time.
    is_record = expected.table.size <= _LONGEST_RECORD and (expected.table == again.table).any()
    columns = zip(*(x.reshape(-1, 1) if is_record else x.T for x in tables), strict=True)
    if expected.exact:
        steady = [(a, b) for a, b, c in columns if np.array_equal(b, c)]
        errors = [0.0 if np.array_equal(a, b) else max(distance(a, b), _WHOLE_ERROR) for a, b in steady]
        return max(errors, default=None)
    steady = [(a, b) for a, b, c in columns if distance(c, b) <= _STEADY]
    if steady and is_record:
        steady = [tuple(map(np.concatenate, zip(*steady, strict=True)))]
    return max((distance(a, b) for a, b in steady), default=None)


def _lines(text: str) -> list[list[re.Match[str]]]:
    lines = (line for line in text.replace("\r\n", "\n").split("\n") if not _NO_RESULT.search(line))
    return list(filter(None, (list(_TOKEN.finditer(_TIMES.sub("", line))) for line in lines)))


def text_error(got: str, expected: str, again: str) -> float | None:
    """Words must be equal, and numbers within rounding. The same field of like lines makes a column."""
    if got == expected == again:
        return 0.0
    ours, theirs, repeated = map(_lines, (got, expected, again))
    if len(theirs) != len(repeated):
        return None
    if len(ours) != len(theirs):
        return math.inf
    columns: defaultdict[tuple[int, int], list[tuple[re.Match[str], ...]]] = defaultdict(list)
    for a, b, c in zip(ours, theirs, repeated, strict=True):
        if not len(a) == len(b) == len(c):
            if [token[0] for token in b] == [token[0] for token in c]:
                return math.inf
            continue  # a field that varies, such as a random name, may fall into more or fewer words
        shape = hash(tuple("" if token["number"] else token[0] for token in b))
        for place, tokens in enumerate(zip(a, b, c, strict=True)):
            columns[shape, place].append(tokens)
    return max(map(_column_error, columns.values()), default=0.0)


def _column_error(column: list[tuple[re.Match[str], ...]]) -> float:
    if all(a[0] == b[0] for a, b, _ in column):
        return 0.0
    repeats = all(b[0] == c[0] for _, b, c in column)
    if not all(token["number"] for tokens in column for token in tokens):
        return math.inf if repeats else 0.0
    got, expected, again = np.array([[float(token[0]) for token in tokens] for tokens in column]).T
    if not any(token["point"] or token["power"] for tokens in column for token in tokens):
        return max(distance(got, expected), _WHOLE_ERROR) if repeats else 0.0
    if distance(again, expected) > _STEADY:
        return 0.0
    last_digits = [
        10.0 ** (min(int(b["power"] or 0), 300) - len(b["digits"] or "")) if b["digits"] else 0.0
        for _, b, _ in column
    ]
    return distance(np.where(np.abs(got - expected) <= 1.01 * np.array(last_digits), expected, got), expected)
