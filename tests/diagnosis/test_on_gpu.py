"""The causes that need a GPU to cost anything."""

import pytest

from speedgap.diagnosis.diagnose import diagnose
from speedgap.diagnosis.program import Program

pytestmark = pytest.mark.gpu
SCRIPT = """
    import torch

    data, weight = torch.randn(2**14, 1024), torch.randn(1024, 1024, device="cuda")
    held, total = data.cuda(), 0
    for _ in range(100_000):
        {line}
    print(float(total))
    """


@pytest.mark.parametrize(
    ("line", "causes"),
    [
        ("total += (data.cuda()[:64] @ weight).mean()", ["host-copy"]),
        ("total += sum(held[0, n].item() for n in range(200))", ["host-sync"]),
        ("total += (held @ weight @ weight @ weight).mean().item()", []),
    ],
)
def test_round_trips_count_and_waiting_for_real_work_does_not(write, line, causes):
    report = diagnose(Program.load(write("train.py", SCRIPT.format(line=line))), fix=False, seconds=1.5)
    assert [(finding.cause, finding.line) for finding in report.findings] == [(cause, 6) for cause in causes]
    assert bool(report.machine.gpu) == ("@" in line)
