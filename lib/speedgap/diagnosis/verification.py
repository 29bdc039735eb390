"""Whether a patched run produced what the original did: variables, output and files."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from speedgap.diagnosis.leaves import LIMIT, leaf_error, text_error
from speedgap.diagnosis.records import END, WEIGHTS, Form, Leaves, Numbers, Observation, Snapshot
from speedgap.diagnosis.source import Rewrite

# Past this many steps, training may have amplified rounding into any difference at all.
_STRICT_PASSES = 16
# Rounding grows by degrees. A difference that leaps further between two snapshots is a change.
_STEEPEST_GROWTH, _ROUNDING = 3e4, 1e-9
# Of the way that training has moved the weights, by which large weights could hide a wrong update.
_UPDATE_LIMIT, _WEIGHT_ROUNDING = 0.1, 1e-6
_MOST_NAMED = 4
_ANY_REWRITE = Rewrite("", ())


@dataclass(frozen=True)
class Verdict:
    same: bool
    difference: float | None  # the largest relative error seen, or None if nothing could be compared
    detail: str
    steps: int = 0  # after which the last comparison was made
    drifted: bool = False  # late differences were put down to rounding


class _Error(NamedTuple):
    subject: str  # for the report, so it holds no text that the script made as it ran
    size: float | None  # None for what differs between two runs of the original
    of_weights: bool = False


def _leaf_errors(subject: str, ours: Leaves, theirs: Leaves, again: Leaves) -> Iterator[_Error]:
    # What holds a varying number of items, such as a log that is kept by the clock, cannot be compared.
    varying = tuple(
        path.removeprefix("Form").removesuffix(".length") + "["
        for path in theirs
        if path.endswith(".length") and theirs[path] != again.get(path)
    )
    for path, leaf in theirs.items():
        if re.sub("^[A-Za-z]+", "", path).startswith(varying):
            continue
        size = leaf_error(ours.get(path), leaf, again.get(path))
        if path.endswith(WEIGHTS):
            yield _Error(f"the weights of {subject}", size, True)
        elif isinstance(leaf, Form):
            yield from [_Error(f"the type, shape or content of {subject}", size)] if size != 0 else ()
        else:
            yield _Error(subject, size)
    if theirs.keys() == again.keys() and ours.keys() - theirs.keys():
        yield _Error(f"the content of {subject}", math.inf)


def _by_pattern(files: dict[str, Leaves]) -> dict[tuple[str, int], Leaves]:
    """A file's name may hold a date, a process number or a rounded loss."""
    counts, found = Counter[str](), {}
    for path in sorted(files):
        pattern = re.sub(r"[^\W_]*\d[^\W_]*", "#", path)
        counts[pattern] += 1
        found[pattern, counts[pattern]] = files[path]
    return found


def _file_errors(*snapshots: Snapshot) -> Iterator[_Error]:
    ours, theirs, again = (_by_pattern(snapshot.files) for snapshot in snapshots)
    if theirs.keys() == again.keys() != ours.keys():
        yield _Error("the list of written files", math.inf)
    for key in sorted(theirs.keys() & again.keys() & ours.keys()):
        suffix = os.path.splitext(key[0])[1]
        subject = f"a written {suffix} file" if re.fullmatch(r"\.[a-z]{1,11}", suffix) else "a written file"
        errors = list(_leaf_errors(subject, ours[key], theirs[key], again[key]))
        yield from errors or [_Error(subject, 0.0)]


def _errors(runs: tuple[Observation, ...], passes: int, rewrite: Rewrite) -> Iterator[_Error]:
    ours, theirs, again = snapshots = [run.snapshots[passes] for run in runs]
    excused = {*rewrite.drops, *(rewrite.defers if passes != END else ())}
    scopes = {scope for scope, _ in ours.variables}
    for (scope, name), leaves in theirs.variables.items():
        if name in excused or scope not in scopes or (scope, name) not in again.variables:
            continue
        if (scope, name) in ours.variables:
            yield from _leaf_errors(
                f"`{name}`", ours.variables[scope, name], leaves, again.variables[scope, name]
            )
        else:
            yield _Error(f"the existence of `{name}`", math.inf)
    if theirs.generators == again.generators != ours.generators:
        yield _Error("the random generators' state", math.inf)
    printed = [run.printed[: run.snapshots[passes].printed].decode(errors="replace") for run in runs]
    for subject, texts in {"printed": printed, "logged": [each.logged for each in snapshots]}.items():
        if any(texts):
            yield _Error(f"the {subject} output", text_error(*texts))
    yield from _file_errors(*snapshots)


def _wrong_update(ours: Snapshot, theirs: Snapshot, start: Snapshot) -> str:
    """The name of weights whose error is a real share of the way that they have moved since the start."""
    for key, leaves in theirs.variables.items():
        for path in (path for path in leaves if path.endswith(WEIGHTS)):
            found = (snapshot.variables.get(key, {}).get(path) for snapshot in (ours, theirs, start))
            tables = [leaf.table for leaf in found if isinstance(leaf, Numbers)]
            if len(tables) == 3 and len({table.shape for table in tables}) == 1:
                error, moved, size = (np.linalg.norm(x - tables[1]) for x in (tables[0], tables[2], 0))
                if error > _UPDATE_LIMIT * moved + _WEIGHT_ROUNDING * size and moved:
                    return key[1]
    return ""


def course_of(run: Observation) -> object:
    """How many steps, files and lines the run made. If the clock steers a script, these change with it."""
    taken = run.snapshots.values()
    written = (leaf for each in taken for file in each.files.values() for leaf in file.values())
    texts = [*(each.logged for each in taken), *(leaf for leaf in written if isinstance(leaf, str))]
    lines = [run.printed.count(b"\n"), *(text.count("\n") for text in texts)]
    return [(each.steps, len(each.files)) for each in taken], lines


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def _extent(original: Observation, last: int, total: float | None) -> str:
    steps = original.snapshots[last].steps
    if original.finished:
        return f"over all {_steps(steps)}" if steps else "over the whole run, which has no repeating step"
    of = f" of {total:,.0f}" if total and total > steps else ""
    after = "" if last == END else ", without the code after the loop"
    return f"over the first {_steps(steps)}{of}{after}"


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def _caveats(errors: list[_Error], rewrite: Rewrite) -> str:
    varying = list(dict.fromkeys(error.subject for error in errors if error.size is None))
    compared = {error.subject for error in errors if error.size is not None}
    varying = [f"part of {subject}" if subject in compared else subject for subject in varying]
    said = [f"left out, as different on every run: {_listed(varying)}"] if varying else []
    if rewrite.drops:
        names = _listed([f"`{name}`" for name in rewrite.drops])
        said.append(f"it does not keep {names}, which no later line reads")
    return "".join(f"; {text}" for text in said)


def verify(
    run: Observation,
    first: Observation,
    second: Observation,
    rewrite: Rewrite = _ANY_REWRITE,
    total: float | None = None,
) -> Verdict:
    """`first` and `second` are two runs of the original, and `total` is the steps of a whole run."""
    expected = first.snapshots.keys() & second.snapshots.keys()
    if END in expected and END not in run.snapshots:
        return Verdict(False, None, "it did not reach the end of the script")
    if END not in expected and rewrite.defers:
        return Verdict(False, None, "its results are only ready after the loop, where no trial came")
    drift, largest, compared, agreed, fault = 0.0, 0.0, False, 0, ""
    moments = sorted(expected & run.snapshots.keys(), key=lambda passes: (passes == END, passes))
    for passes in moments:
        every = list(_errors((run, first, second), passes, rewrite))
        reseeded = first.snapshots[passes].generators != second.snapshots[passes].generators
        if passes == moments[0] and any(e.size is None and (e.of_weights or reseeded) for e in every):
            return Verdict(False, None, "two runs of the original differ, so nothing can be checked")
        sizes = {error: error.size for error in every if error.size is not None}
        subject, error = max(
            ((e.subject, size) for e, size in sizes.items()), key=lambda x: x[1], default=("", 0.0)
        )
        weights = max((size for e, size in sizes.items() if e.of_weights), default=0.0)
        late = passes == END or passes > _STRICT_PASSES
        gradual = drift > _ROUNDING and weights <= _STEEPEST_GROWTH * drift and math.isfinite(error)
        amplified = late and gradual and agreed > 0 and weights > LIMIT / 100
        steps = first.snapshots[passes].steps
        when = "by the end" if passes == END else f"within {_steps(steps)}"
        if error > (LIMIT / 10 if passes == 1 else LIMIT) and not amplified:
            fault = fault or f"{subject} changed {when}"
        if not late and 1 in expected:
            name = _wrong_update(run.snapshots[passes], first.snapshots[passes], first.snapshots[1])
            fault = fault or (name and f"the updates of `{name}` changed {when}")
        largest = max([largest, *filter(math.isfinite, sizes.values())])
        drift, compared = weights, compared or bool(sizes)
        agreed = steps if largest <= LIMIT else agreed
    if not compared:
        return Verdict(False, None, "the script leaves no variables, output or files to compare")
    extent = _extent(first, moments[-1], total)
    if fault:
        reach = f"; relative differences reach {largest:.1e} {extent}" if largest else ""
        return Verdict(False, largest, fault + reach, steps)
    if largest > LIMIT:
        detail = f"same results for {_steps(agreed)}, after which rounding grows to {largest:.1e} {extent}"
    else:
        detail = f"same results, within {largest:.1e}, {extent}" if largest else f"identical results {extent}"
    return Verdict(True, largest, detail + _caveats(every, rewrite), steps, largest > LIMIT)
