import math

import pytest

from speedgap.engine import choice


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPEEDGAP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def no_stopwatch():
    """A right compiled candidate always wins, so that no test depends on a timing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "_WORTH_SWITCHING", math.inf)
        patch.setattr(choice, "_MOST_TRIALS", 2)
        yield
