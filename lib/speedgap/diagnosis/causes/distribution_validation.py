"""The checks that `torch.distributions` makes on every parameter and sample."""

import ast
from collections.abc import Iterator

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.evidence import Evidence, share, sites
from speedgap.diagnosis.source import Rewrite, find, keyword

_CHECKS = (
    "distributions.constraints:",
    "Distribution._validate_sample",
    "distribution:Distribution.__init__",
)


def detect(seen: Evidence) -> Suspect | None:
    samples = seen.where(lambda sample: sample.within(*_CHECKS))
    if not samples:
        return None
    evidence = "Each distribution checks its parameters when it is made, and each sample that it scores."
    return Suspect(sites(samples)[0], share(samples), evidence, _rewrites(seen), samples)


def _rewrites(seen: Evidence) -> Iterator[Rewrite]:
    source = seen.program.source(seen.program.script)
    torch, edits = source.module("torch")
    edits.append(source.at_start(f"{torch}.distributions.Distribution.set_default_validate_args(False)"))
    for home in seen.sources():
        asked = (keyword(call, "validate_args") for call in find(home.tree, ast.Call))
        edits += [home.replace(value, "False") for value in asked if value]
    relied_on = "the script never catches a failed check" * seen.code.catches("ValueError")
    yield Rewrite("skip the checks", edits, assumes=relied_on)


CAUSE = Cause(
    "distribution-validation",
    detect,
    "Once the code works, call `torch.distributions.Distribution.set_default_validate_args(False)`.",
    order=25,
)
