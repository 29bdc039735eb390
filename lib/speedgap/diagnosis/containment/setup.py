"""What the launcher tells a run about its containment."""

from typing import NamedTuple

OVERLAY, REDIRECT, UNCONTAINED = "overlay", "redirect", "uncontained"
READY = b"ready"  # what a run says once its guard is proved
# Files that a run leaves in its folder: its exit status, and a sign that it was given a map to read only.
STATUS_FILE, LARGE_MAP_FILE = "status", "large-map"


class Setup(NamedTuple):
    mode: str
    scratch: str  # the one folder that stays writable
    folder: str  # this run's part of it
    canary: str  # a file outside it, on which the guard is proved
    allow_network: bool = False
    addresses: tuple[str, ...] = ()  # this machine's own
    places: tuple[str, ...] = ()  # where the script is likely to write
    redirects: bool = False  # whether Python's writes go to a shadow folder
    copies_large_maps: bool = False
    launcher: int = 0  # a process id
    # The rest is filled in as the run starts.
    keeper: int = 0
    supervised: bool = False  # whether the keeper is asked about system calls


def is_within(path: str, *folders: str) -> bool:
    return f"{path}/".startswith(tuple(f"{folder.rstrip('/')}/" for folder in folders))
