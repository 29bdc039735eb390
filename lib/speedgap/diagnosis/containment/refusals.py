"""What a run was refused, and how the user is told. No address or command is kept: they may hold secrets."""

import json
import os
import re
import sys
import traceback
from pathlib import Path

from speedgap.diagnosis.records import Failure, Observation, Site

NETWORK, WRITE, COMMAND = "network", "write", "command"
_FILE_NAME = "refusals"
_NEEDS_NETWORK = (
    "needs the network or a server, which diagnosis withholds because it runs the script many times. "
    "If that would do no harm, pass --allow-network"
)
_NEEDS_WRITE = "writes in a way that cannot be kept from your files here, so the write was refused ({})"
_NOTES = {
    NETWORK: "The script was refused the network or a server{}. To let it through, pass --allow-network.",
    WRITE: "A write by native code or by another program was refused{}.",
    COMMAND: "A command{} was not run, since nothing here could contain it.",
}
# Libraries often pass on only the text of an error.
_UNREACHABLE = re.compile(r"Network is unreachable|name resolution|resolve host|translate host name", re.I)
_OFFLINE = re.compile(
    r"offline.?mode|LocalEntryNotFound|HF_HUB_OFFLINE|outgoing traffic|couldn't connect to", re.I
)
_READ_ONLY = re.compile(r"Read-only file system|readonly database|unable to open database file")


def record(folder: str, kind: str, site: Site | None) -> None:
    with open(os.path.join(folder, _FILE_NAME), "a") as file:
        file.write(json.dumps([kind, site]) + "\n")


def record_here(folder: str, kind: str) -> None:
    from speedgap.diagnosis.child.imports import is_user_file  # which hooks imports, so not for the launcher

    sites = (Site(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    record(folder, kind, next((site for site in sites if is_user_file(site.file)), None))


def _read(folder: Path) -> dict[str, list[Site]]:
    found: dict[str, list[Site]] = {}
    path = folder / _FILE_NAME
    for line in path.read_text().split("\n")[:-1] if path.exists() else ():
        kind, site = json.loads(line)
        found.setdefault(kind, []).extend([Site(*site)] if site else [])
    return found


def _note(kind: str, sites: list[Site]) -> str:
    # A notebook's lines are numbered through all of its cells here, which would mean nothing to its author.
    places = (f"{os.path.relpath(s.file)}:{s.line}" for s in sites if not s.file.lower().endswith(".ipynb"))
    named = ", ".join(list(dict.fromkeys(places))[:3])
    return _NOTES[kind].format(f" at {named}" if named else "")


def explain(run: Observation, folder: Path, offline: bool) -> None:
    """Blame a failure on the refusal that caused it, and mention all others."""
    refused = _read(folder)
    notes = [_note(kind, sites) for kind, sites in refused.items()]
    run.notes += notes
    if not (failure := run.failure):
        return

    def caused_by(kind: str, words: re.Pattern[str]) -> bool:
        same_line = failure.site and failure.site.place in (site.place for site in refused.get(kind, ()))
        return kind in refused and bool(
            words.search(failure.message) or (same_line and failure.kind != "input")
        )

    if caused_by(NETWORK, _UNREACHABLE) or (offline and _OFFLINE.search(failure.message)):
        run.failure = Failure(
            "refused", _NEEDS_NETWORK, failure.site or next(iter(refused.get(NETWORK, ())), None)
        )
    elif caused_by(WRITE, _READ_ONLY):
        run.failure = Failure("refused", _NEEDS_WRITE.format(failure.message[:200]), failure.site)
    elif notes:
        failure.message = " ".join([f"{failure.message[:200].rstrip('. ')}.", *notes]).rstrip(".")
