"""Takes out of an error's text what was only known while the script ran, and may be secret."""

import os
import re

_COMMAND = re.compile(r"Command ['\"].*?['\"] (?=returned non-zero|died with|timed out after)", re.DOTALL)
_LOGIN = re.compile(r"(?<=://)[^\s/@]+@")
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|_PWD|CREDENTIAL|AUTH", re.IGNORECASE)
# Shorter values would match ordinary words.
_SHORTEST_SECRET, _SHORTEST_OTHER = 4, 12


def without_secrets(text: str) -> str:
    """A value from the environment is shown as its variable's name, unless it is a path."""
    text = _COMMAND.sub("a command ", text)
    names = {
        value: name
        for name, value in os.environ.items()
        if len(value) >= (_SHORTEST_SECRET if _SECRET_NAME.search(name) else _SHORTEST_OTHER)
        and value in text
        and not (os.path.isabs(value) and os.path.exists(value))
    }
    for value in sorted(names, key=len, reverse=True):
        text = text.replace(value, f"${names[value]}")
    return _LOGIN.sub("", text)
