import math

import pytest
import simulator
import torch
from torch.utils._device import device_decorator

from speedgap.engine import budget, choice
from speedgap.engine.capture import confinement

# The simulator stands in for parts of the engine.
confinement.LIBRARY_PLACES.append(simulator.__file__)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPEEDGAP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def no_stopwatch():
    """A right compiled candidate always wins, and compiling is free, so that no test depends on a timing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "_WORTH_SWITCHING", math.inf)
        patch.setattr(choice, "_MOST_TRIALS", 2)
        patch.setattr(budget, "FOR_LOOKING", 1e9)
        patch.setattr(budget, "PROOF_OF_USE", 0)
        yield


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        marks = {"cuda": [pytest.mark.gpu], "simulated": [pytest.mark.simulated, pytest.mark.slow]}
        only = metafunc.definition.get_closest_marker("only_on")
        devices = [name for name in ("cpu", "simulated", "cuda") if not only or name in only.args]
        cases = [pytest.param(name, marks=marks.get(name, ())) for name in devices]
        if cases:  # otherwise the test names its own
            metafunc.parametrize("device", cases, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """Where the test's tensors are made. On a GPU eager PyTorch is held to full precision."""
    if request.param == "simulated":
        simulator.install(monkeypatch)
    if request.param != "cuda":
        yield request.param
        return
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for kind in (torch.optim.Adam, torch.optim.RMSprop):
        # Without a default device, an optimizer counts its steps on the CPU.
        monkeypatch.setattr(kind, "_init_group", device_decorator(torch.device("cpu"), kind._init_group))
    with torch.device("cuda"):
        yield request.param
