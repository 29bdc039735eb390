import itertools
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import speedgap
from speedgap import FreshProcess, Variant, compare, frameworks
from speedgap.timing import sampling
from speedgap.timing.compare import BusyMachineWarning
from speedgap.timing.load import LoadMeter, is_busy

pytestmark = pytest.mark.filterwarnings("ignore::speedgap.timing.compare.BusyMachineWarning")


class Clock:
    def __init__(self):
        self.now, self.queued, self.log = 0.0, 0.0, []

    def taking(self, seconds, result=None, name=None):
        def call():
            self.now += seconds
            self.log.append(name)
            return result

        return call

    def drain(self):
        self.now, self.queued = self.now + self.queued, 0.0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    fake = {"perf_counter": lambda: clock.now, "sleep": lambda _: None, "process_time": lambda: 0.0}
    monkeypatch.setattr(sampling, "time", SimpleNamespace(monotonic=time.monotonic, **fake))
    monkeypatch.setattr(frameworks, "wait_for_devices", clock.drain)
    return clock


@pytest.mark.parametrize("seconds", [1e-6, 1e-3, 0.3, 20])
def test_calibrates_over_seven_orders_of_magnitude(clock, seconds):
    result = compare({"slow": clock.taking(2 * seconds), "fast": clock.taking(seconds)}, seconds=0.3)
    assert result["fast"].median == pytest.approx(seconds, rel=1e-3)
    assert result.speedup("fast", over="slow").estimate == pytest.approx(2, rel=1e-3)
    assert result.winner == "fast"
    assert clock.now < 3 + 5 * 3 * seconds + 6 * 3 * min(seconds, 1)


def test_first_call_is_reported_apart(clock):
    costs = iter([5.0])
    result = compare({"compiled": lambda: clock.taking(next(costs, 0.001))()}, rounds=3)
    assert (result["compiled"].first_call, result["compiled"].median) == pytest.approx((5, 0.001))


@pytest.mark.parametrize("compiling_call", [1, 2, 5])
def test_a_late_compilation_does_not_size_the_block(clock, compiling_call):
    costs = iter([1e-3] * compiling_call + [8.0])
    timing = compare({"late": lambda: clock.taking(next(costs, 1e-3))()}, rounds=3)["late"]
    assert timing.calls_per_sample == 20 and timing.median == pytest.approx(1e-3)


@pytest.mark.slow
def test_a_fresh_process_may_grow():
    def build():
        hoard = []

        def call():
            time.sleep(0.4)
            hoard.append(np.ones(2**24))

        return call

    assert compare({"grows": FreshProcess(build)}, rounds=5)["grows"].status == "unchecked"


def test_variants_take_turns_and_equal_ones_tie(clock):
    result = compare({name: clock.taking(2, name=name) for name in "ab"}, rounds=30)
    rounds = list(zip(clock.log[4::2], clock.log[5::2], strict=True))
    assert set(rounds) == {("a", "b"), ("b", "a")}
    assert result.speedup("b").tie and result.winner is None and "tie" in repr(result)


def test_queued_work_is_waited_for(clock):
    def launch():
        clock.now += 1e-5
        clock.queued += 1e-3

    assert compare({"gpu": launch}, rounds=3)["gpu"].median == pytest.approx(1.01e-3)


@pytest.mark.slow
def test_waiting_covers_jax_results_that_the_call_did_not_return():
    jax = pytest.importorskip("jax")
    matrix = jax.numpy.ones((1500, 1500))
    kept = [matrix @ matrix @ matrix]
    frameworks.wait_for_devices()
    assert kept[0].is_ready()


@pytest.mark.parametrize("good_calls", [0, 1, 3])
def test_a_variant_that_raises_does_not_lose_the_others(clock, good_calls):
    remaining = iter(range(good_calls))

    def breaks():
        clock.now += 2
        if next(remaining, None) is None:
            raise MemoryError("no room")

    result = compare({"a": clock.taking(1), "b": breaks, "c": clock.taking(0.5)}, rounds=4)
    assert result["b"].verdict() == "FAILED: MemoryError: no room"
    assert len(result["c"].samples) == 4 and result.winner == "c"
    with pytest.raises(ValueError, match="no room"):
        result.speedup("b")


def test_a_wrong_variant_cannot_win(clock):
    right, wrong = np.ones(3), np.array([1, 1, 1.01])
    variants = {"a": clock.taking(3, right), "cheat": clock.taking(1, wrong), "b": clock.taking(2, right)}
    result = compare(variants, check=True, rounds=3)
    assert [t.status for t in result.timings] == ["verified", "wrong", "verified"]
    assert result.winner == "b" and "WRONG" in repr(result)
    with pytest.raises(ValueError, match="WRONG"):
        result.speedup("cheat")


@pytest.mark.parametrize("check", [speedgap.check_equal, np.allclose, np.testing.assert_allclose, "a"])
def test_other_ways_to_give_a_check(clock, check):
    variants = {
        name: clock.taking(1, np.full(2, value)) for name, value in zip("abc", (1.0, 1.0, 2.0), strict=True)
    }
    assert [t.status for t in compare(variants, check=check).timings] == ["verified", "verified", "wrong"]


def test_state_is_checked_after_several_steps(clock):
    def training(stops_at):
        weight = np.zeros(2)

        def step():
            clock.now += 1
            weight[:] = np.minimum(weight + 1, stops_at)

        return Variant(step, state=lambda: weight)

    result = compare({"a": training(99), "stalls": training(2)}, check=True, steps=5)
    assert "at call 5, result['state'] differs" in result["stalls"].detail


def test_nothing_to_compare_is_not_verified(clock):
    assert compare({"a": clock.taking(1), "b": clock.taking(1)}, check=True)["b"].status == "unchecked"


@pytest.mark.parametrize("check", [True, np.testing.assert_allclose])
def test_a_result_that_is_all_nan_is_not_verified(clock, check):
    variants = {name: clock.taking(1, (np.full(3, np.nan), np.arange(3))) for name in "ab"}
    assert compare(variants, check=check)["b"].verdict().endswith("result[0] is all NaN")


@pytest.mark.parametrize(("lazy", "check"), [(iter, True), (lambda xs: [map(abs, xs)], True), (None, False)])
def test_work_that_is_never_run_is_not_timed(clock, lazy, check):
    lazy = lazy or (lambda xs: (x for x in xs))
    result = compare({"list": clock.taking(1, [1.0]), "lazy": lambda: lazy([1.0])}, check=check)
    assert result["lazy"].status == "failed" and "would not be timed" in result["lazy"].detail


@pytest.mark.parametrize(
    ("seconds", "good_calls"), [*itertools.product([0.004], [1, 3, 5, 6, 20]), (3, 1), (3, 2), (3, 3)]
)
def test_a_variant_that_changes_once_warm_is_wrong(clock, seconds, good_calls):
    errors = iter([0.0] * good_calls)
    variants = {
        "a": clock.taking(seconds, np.float32([1, 2])),
        "b": lambda: clock.taking(seconds, np.float32([1, 2]) + next(errors, 1e-3))(),
    }
    assert compare(variants, check=True, rounds=4)["b"].status == "wrong"


@pytest.mark.parametrize("good_calls", [2, 3, 4])
def test_a_slow_reference_leaves_no_call_of_a_fast_variant_unchecked(clock, good_calls):
    errors = iter([0.0] * good_calls)
    variants = {"fast": lambda: clock.taking(0.005, 1 + next(errors, 0.1))(), "slow": clock.taking(13, 1.0)}
    assert compare(variants, check="slow", rounds=3)["fast"].status == "wrong"


def trainer(clock, rate_at, seconds=0.002, optimizer=torch.optim.Adam, returns_weights=False):
    weight, calls = torch.linspace(50, 90, 20).requires_grad_(), itertools.count(1)
    descent = optimizer([weight])

    def step():
        clock.now += seconds
        descent.param_groups[0]["lr"] = rate_at(next(calls))
        weight.grad = weight.detach().sin() + torch.rand(20)
        descent.step()
        return weight if returns_weights else None

    return step if returns_weights else Variant(step, state=lambda: weight)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("good_calls", [0, 3, 5, 30])
def test_a_step_that_stops_updating_large_weights_is_wrong(clock, optimizer, good_calls):
    rates = {"a": lambda _: 1e-3, "same": lambda _: 1e-3, "stops": lambda call: 1e-3 * (call <= good_calls)}
    variants = {name: trainer(clock, rate, optimizer=optimizer) for name, rate in rates.items()}
    result = compare(variants, check=True, seed=0, rounds=3)
    assert result["same"].verdict() == "verified"
    assert result["stops"].status == "wrong" and "in its update" in result["stops"].detail


def test_the_update_of_returned_weights_is_checked(clock):
    variants = {str(rate): trainer(clock, lambda _, r=rate: r, returns_weights=True) for rate in (1e-3, 0)}
    assert "in its update" in compare(variants, check=True, seed=0, rounds=3)["0"].detail


def test_a_schedule_that_only_the_faster_variant_reaches_is_no_alarm(clock):
    def schedule(call):
        return 1e-2 if call < 40 else 1e-3

    variants = {"slow": trainer(clock, schedule, 0.05), "fast": trainer(clock, schedule)}
    assert compare(variants, check=True, seed=0, rounds=3)["fast"].verdict() == "verified: first 5 calls"


@pytest.mark.parametrize("period", [2, 3, 7])
def test_changing_inputs_are_no_alarm_but_a_stale_cache_is(clock, period):
    def reader(seconds, batches):
        return lambda: clock.taking(seconds, 1.0 + next(batches))()

    variants = {
        "a": reader(0.01, itertools.cycle(range(period))),
        "b": reader(0.003, itertools.cycle(range(period))),
        "cached": reader(0.001, itertools.repeat(0)),
    }
    assert [t.status for t in compare(variants, check=True).timings] == ["verified", "verified", "wrong"]


def test_float64_results_are_held_to_the_precision_that_the_reference_computes_in(clock):
    def status(x):
        def scaled(factor):
            return lambda: clock.taking(0.1, (x * factor).double() / 3)()

        return compare({"a": scaled(1.0), "b": scaled(1 + 1e-6)}, check=True, rounds=3)["b"].status

    x = torch.linspace(1, 2, 30)
    assert (status(x), status(x.double())) == ("verified", "wrong")


def erratic(clock, seconds, spread):
    noise = np.random.default_rng(0)
    return lambda: clock.taking(seconds * noise.lognormal(0, spread))()


def test_rounds_go_to_the_wide_intervals(clock):
    variants = {"a": clock.taking(0.03), "steady": clock.taking(0.1), "erratic": erratic(clock, 0.02, 0.3)}
    result = compare(variants, seconds=2)
    assert len(result["erratic"].samples) == len(result["a"].samples) > 2 * len(result["steady"].samples)


@pytest.mark.parametrize("headline", [[("fix", "posted")], lambda so_far: [(so_far.recommended(), "posted")]])
def test_a_headline_gets_its_rounds_and_a_slow_variant_holds_no_other_back(clock, headline):
    variants = {
        "posted": erratic(clock, 13, 0.1),
        "other": clock.taking(11),
        "fix": erratic(clock, 0.07, 0.1),
        "half a fix": clock.taking(0.2),
    }
    result = compare(variants, headline=headline)
    assert [len(timing.samples) for timing in result.timings] == [7, 3, 7, 7]
    assert "3 to 7 rounds" in repr(result)


def test_changed_results_and_lower_precision_are_ranked_apart(clock):
    variants = {
        "a": clock.taking(3, np.ones(2)),
        "float32": clock.taking(1, np.ones(2, np.float32)),
        "smaller": Variant(clock.taking(2, np.zeros(2)), changes_results=True),
    }
    result = compare(variants, check=True)
    assert result.winner == "a"
    assert [t.name for t in result.ranking(changes_results=True)] == ["float32", "smaller"]


def test_every_pool_gets_the_budget_and_it_is_restored():
    def pools():
        cores = len(frameworks.usable_cores()) if sys.platform == "linux" else 1
        return torch.get_num_threads(), max(pool["num_threads"] for pool in threadpool_info()), cores

    before, seen = pools(), set()
    compare({"a": lambda: seen.add(pools())}, threads=1, rounds=3)
    assert seen == {(1, 1, 1)} and pools() == before


def test_settling_outlasts_a_spinning_thread(monkeypatch):
    spins = iter([0, 1, 1, 2, 2, 2])
    monkeypatch.setattr(sampling.time, "process_time", lambda: next(spins))
    sampling.settle()
    assert next(spins, "all read") == "all read"


def test_fresh_process_gets_its_environment_and_a_crash_is_contained():
    def build():
        return lambda: (os.environ.get("SPEEDGAP_TEST"), os.getpid() == parent)

    parent = os.getpid()
    variants = {
        "here": lambda: ("set", False),
        "there": FreshProcess(build, {"SPEEDGAP_TEST": "set"}),
        "crash": FreshProcess(lambda: lambda: os._exit(1)),
    }
    result = compare(variants, check=True, rounds=3)
    assert [t.status for t in result.timings] == ["verified", "verified", "failed"]
    assert "SPEEDGAP_TEST" not in os.environ


def test_another_busy_process_is_seen_and_our_own_work_is_not(monkeypatch):
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as hog:
        hog.stdout.readline()
        meter = LoadMeter()
        threading.Event().wait(0.5)
        load = meter.other_load()
        hog.kill()
    assert is_busy(load, threads=2, cores=2) and not is_busy(1.0, threads=2, cores=16)
    monkeypatch.setattr(LoadMeter, "other_load", lambda self: 1e3)
    with pytest.warns(BusyMachineWarning):
        assert "busy" in repr(compare({"a": int}, rounds=3))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({}, {}, "at least one"),
        ([int], {}, "dict of names"),
        ({"a": 3}, {}, "'a' is a int, not a callable"),
        ({"a": int}, {"check": "b"}, "names no variant"),
        ({"a": int}, {"threads": 0}, "threads must"),
        ({"a": int}, {"rounds": 2}, "at least 3"),
        ({"a": int}, {"seconds": -1}, "positive"),
        ({"a": int}, {"headline": [("a", "b")]}, "pairs of names"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(arguments, **options)


def test_names_stay_text_in_html(clock):
    assert "<script>" not in compare({"<script>": clock.taking(1)})._repr_html_()


def test_importing_loads_no_framework():
    code = "import speedgap, sys; speedgap.compare; print({'torch', 'tensorflow', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(("rate", "size"), [(2.5e11, 2048), (5e13, 8192)])
def test_a_gpus_product_is_sized_to_its_speed(monkeypatch, rate, size):
    from speedgap.timing import ceilings

    monkeypatch.setattr(ceilings, "time_calls", lambda product, _: 2 * len(product.args[0]) ** 3 / rate)
    assert len(ceilings._large_matrix(torch.float64, "meta")) == size


def test_floor_is_the_larger_of_arithmetic_and_traffic():
    from speedgap.timing.ceilings import Ceilings

    ceilings = Ceilings({"float32": {"slow": 1e9, "fast": 2e9}}, {100: 1e9, 10_000: 1e8})
    assert ceilings.floor(4e9) == 2
    assert ceilings.floor(1, bytes_moved=1000) == 1e-6
    assert ceilings.floor(1, bytes_moved=1e8) == 1
