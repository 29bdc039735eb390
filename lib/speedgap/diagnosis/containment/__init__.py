"""Keeps a script from changing the user's files, reaching servers, or leaving anything behind."""

from contextlib import suppress

VARIABLE = "SPEEDGAP_CONTAINMENT"
# In the script's process: each folder that takes writes, and the path for which it stands.
layers: dict[str, str] = {}


def written_paths() -> list[str]:
    """The regular files that this run has made or changed so far, by the paths that the script uses."""
    from posix import scandir  # unlike `os.scandir`, never redirected

    found, folders = set(), list(layers.items())
    while folders:
        folder, meant = folders.pop()
        with suppress(OSError), scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, f"{meant}/{entry.name}"))
                elif entry.is_file(follow_symlinks=False):
                    found.add(f"{meant}/{entry.name}")
    return sorted(found)
