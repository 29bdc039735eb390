import numpy as np
import pytest

from speedgap.diagnosis.child.state import WEIGHTS
from speedgap.diagnosis.records import END, Observation, Snapshot
from speedgap.diagnosis.verification import verify

PASSES = (1, 2, 16, 256, END)


def run(errors=(0,) * 5, printed="loss 0.1234\n", generators="", **variables):
    snapshots = {
        passes: Snapshot(
            {f"{WEIGHTS}net": np.ones(4) + error} | variables, generators, len(printed) * (passes == END)
        )
        for passes, error in zip(PASSES, errors, strict=False)
    }
    return Observation(snapshots=snapshots, printed=printed.encode())


@pytest.mark.parametrize(
    ("patched", "same", "words"),
    [
        (run(), True, "identical"),
        (run([1e-7] * 5, "loss 0.1235\n"), True, "within"),
        (run([1e-7, 1e-7, 1e-5, 1e-2, 0.3], "loss 0.2\n"), True, "same for 16 steps"),
        (run([1e-3] * 5), False, "in the first step"),
        (run([0, 0, 0, 1e-2, 1e-2]), False, "within 256 steps"),
        (run([1e-8, 1e-8, 1e-8, 1e-8, 0.5]), False, "by the end"),
        (run([np.nan] * 5), False, "weights"),
        (run(printed="loss 0.1334\n"), False, "printed output"),
        (run([1e-7] * 5, "loss 0.1334\n"), False, "printed output"),
        (run(printed=""), False, "printed lines"),
        (run(generators="other"), False, "random"),
        (run([0] * 4), False, "did not reach the end"),
    ],
)
def test_verdicts(patched, same, words):
    verdict = verify(patched, run(), run())
    assert verdict.same == same and words in verdict.detail


def test_clocks_are_not_results():
    first, second = (run(printed="loss 0.5 in 3s, time: 2.1\n", start=np.array([t])) for t in (1.0, 2.0))
    assert verify(run(printed="loss 0.5 in 1s, time: 0.2\n", start=np.array([9.0])), first, second).same


def test_nothing_is_verified_without_evidence():
    assert verify(run(), run(), run([0.1] * 5)).difference is None
    empty = Observation(snapshots={END: Snapshot({}, "", 0)})
    assert not verify(empty, empty, empty).same
