"""Watch a program, name its causes, and try their fixes."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from speedgap.diagnosis.causes import Suspect, all_causes
from speedgap.diagnosis.containment.permissions import NOTHING_EXTRA, Permissions
from speedgap.diagnosis.evidence import THRESHOLD, Evidence, ranked, share, sites
from speedgap.diagnosis.launch import Launcher, launcher
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import Failure
from speedgap.diagnosis.results import Diagnosis, Finding, Step
from speedgap.diagnosis.steps import steady_blocks
from speedgap.diagnosis.trials import COMBINED, Trials
from speedgap.timing.machine import Machine, describe_machine

Progress = Callable[[str], None]
_BUDGET_SECONDS = 105
# A share that comes from comparing two processes is noisier than one sampled within a process.
_TRIAL_THRESHOLD = 0.2
_SHORTEST_FINDING_SECONDS = 0.03


def watch(program: Program, runs: Launcher, **options: Any) -> Evidence:
    """`options` are fields of `Plan`."""
    run = runs.run(plan := program.plan("watch", **options))
    if run.failure and run.failure.kind == "crash" and run.inspecting:
        seen = watch(program, runs, **options | {"inspect": False})
        seen.run.notes.append(
            "The step failed under inspection, so causes inside operations were not sought."
        )
        return seen
    if run.failure:
        raise program.explain(run.failure)
    seen = Evidence(program, run)
    if not run.finished:
        latest = [sample for sample in seen.samples if sample.time > run.seconds - plan.seconds / 2]
        endless = latest and not all(loop.length for loop in seen.loops(latest[-1].stack))
        working = [sample for sample in latest if seen.is_array_work(sample)]
        lasting = any(
            loop.timed[-1][1] > run.seconds - plan.seconds / 2 and loop.ops for loop in seen.pace.chain
        )
        if endless and not lasting and share(working) < share(latest) / 100:
            raise program.explain(
                Failure("hang", "it repeats a loop that does no array work", sites(latest)[0])
            )
        run.notes.append("What comes after the point where the run was cut short was not watched.")
    return seen


def find_causes(seen: Evidence, trials: Trials | None) -> list[tuple[Finding, Suspect]]:
    """The costliest first. Without `trials`, causes that only another run can measure are passed over."""
    found = []
    for cause in all_causes():
        if not (suspect := cause.detect(seen)):
            continue
        cost = suspect.share
        if cost is None:
            suspect = replace(suspect, rewrites=list(suspect.rewrites))
            cost = trials.saving(cause.id, suspect.rewrites) if trials else 0.0
        threshold = _TRIAL_THRESHOLD if suspect.share is None else THRESHOLD
        if cost >= threshold and cost * seen.pace.seconds >= _SHORTEST_FINDING_SECONDS:
            seen.claim(suspect.samples, suspect.ops)
            seen.found.append(cause.id)
            facts: dict[str, Any] = {
                "cause": cause.id,
                "share": min(cost, 1.0),
                "evidence": suspect.evidence,
                "change": cause.change,
            }
            found.append((Finding(**asdict(seen.program.place(suspect.site)), **facts), suspect))
    return sorted(found, key=lambda pair: -pair[0].share)


def after_trials(finding: Finding, suspect: Suspect, trials: Trials, busy: bool) -> Finding | None:
    """None if the trials refute it. Nor is the user advised to make a change that was seen to be wrong."""
    tried = [e for e in trials.entrants if e.cause == finding.cause and (e.seconds or e.wrong)]
    if not tried or not all(entrant.lost for entrant in tried):
        return finding
    if all(entrant.no_gain for entrant in tried) and not busy:  # a busy machine can hide any gain
        # The gain from a smaller share could be lost in the noise between two runs.
        refuted = suspect.refutable and finding.share >= _TRIAL_THRESHOLD
        return (
            None if refuted else replace(finding, change="The usual fix was tried here, and gained nothing.")
        )
    if all(entrant.wrong for entrant in tried):
        return replace(finding, change="The usual fix was tried here, and it failed or changed the results.")
    return finding


def _machine_and_step(seen: Evidence) -> tuple[Machine, dict[str, dict[str, float]], Step | None]:
    import torch  # only now, so that a script that cannot start is told so at once

    from speedgap.timing.ceilings import measure_ceilings

    products = [op for op in seen.ops if op.is_matrix and seen.run.whole_steps]
    heaviest = max(products, key=lambda op: op.calls * (op.flops or 0), default=None)
    device = "cuda" if heaviest and heaviest.device == "cuda" and torch.cuda.is_available() else "cpu"
    machine = describe_machine(torch.get_num_threads(), device)
    ceilings = measure_ceilings(device=device, seconds=0.02)
    if not seen.step or not (seconds := seen.pace.step_seconds):
        return machine, ceilings.matrix_rates, None
    flops, floor = seen.per_step(op.calls * (op.flops or 0) for op in products) or None, None
    if flops and heaviest and heaviest.device == device:
        floor = ceilings.floor(flops, dtype="float64" if heaviest.dtype == "float64" else "float32")
        floor = floor if floor < seconds else None  # half-precision units can beat the float32 rate
    place, blocks = seen.program.place(seen.step.site), steady_blocks(seen.step)
    return (
        machine,
        ceilings.matrix_rates,
        Step(place, seconds, seen.step.passes, seen.pace.steps, flops, floor, blocks),
    )


def time_by_part(seen: Evidence, whole: bool = True) -> dict[str, float]:
    samples = seen.all_samples if whole else seen.steady
    return ranked((seen.part_of(sample), sample.seconds) for sample in samples)


def diagnose(
    program: Program,
    *,
    fix: bool = True,
    seconds: float = 6.0,
    permissions: Permissions = NOTHING_EXTRA,
    tell: Progress = lambda _: None,
    progress: Progress = lambda _: None,
) -> Diagnosis:
    """`tell` gets what the user must know before a run, and `progress` what is being done now."""
    deadline = time.monotonic() + _BUDGET_SECONDS
    with launcher(tell, permissions) as runs:
        progress(f"Watching {program.name}")
        seen = watch(program, runs, seconds=seconds)
        trials = Trials(seen, runs, progress)
        found = find_causes(seen, trials)
        progress("Measuring this machine's floor")
        machine, matrix_rates, step = _machine_and_step(seen)
        rewrites = {finding.cause: suspect.rewrites for finding, suspect in found if fix}
        winners = trials.contest(rewrites, deadline)
    load_notes = runs.load_notes()
    keeping = [winner for winner in winners if winner.keeps_results]
    best = max(keeping, key=lambda e: (e.cause == COMBINED, trials.ratio(e).estimate), default=None)
    edits = best.rewrite.edits if best else ()
    findings = [after_trials(finding, suspect, trials, bool(load_notes)) for finding, suspect in found]
    lines = ranked((sample.stack[-1].place, sample.seconds) for sample in seen.all_samples)
    places = {sample.stack[-1].place: sample.stack[-1] for sample in seen.all_samples}
    idle = [sample for sample in seen.samples if not seen.is_array_work(sample)]
    return Diagnosis(
        program.name,
        seen.pace.seconds if seen.run.finished or seen.pace.steps else None,
        seen.run.finished,
        step,
        time_by_part(seen),
        [
            Finding(**asdict(program.place(places[line])), share=lines[line])
            for line in list(lines)[:5]
            if lines[line] >= 0.005
        ],
        share(idle),
        list(filter(None, findings)),
        [trials.fix(winner) for winner in winners],
        program.patch(edits),
        trials.rejections(rewrites, winners),
        runs.mode,
        [*seen.run.notes, *load_notes],
        bool(load_notes),
        machine,
        matrix_rates,
        program.public_patch(edits),
    )
