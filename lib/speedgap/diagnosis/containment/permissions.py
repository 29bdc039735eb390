"""What the user lets a script do while it is diagnosed."""

from dataclasses import dataclass

from speedgap.diagnosis.records import CannotDiagnose


@dataclass(frozen=True)
class Permissions:
    allow_network: bool = False  # to reach other machines, and servers on this one
    uncontained: bool = False  # to run even where the kernel cannot guard the user's files


NOTHING_EXTRA = Permissions()


class NoGuard(CannotDiagnose):
    """Nothing was run, because the kernel cannot guard it. Ask the user, and retry with `uncontained`."""
