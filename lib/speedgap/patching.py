"""Standing in for other libraries' functions."""

import sys
from collections.abc import Callable, Iterable
from functools import reduce, wraps
from types import ModuleType
from typing import Any


def wrap(owner: Any, path: str, around: Callable[..., Any]) -> None:
    """Send calls of `owner`'s dotted `path` to `around(original, ...)`, if this version has that name."""
    *parents, name = path.split(".")
    owner = reduce(lambda parent, part: getattr(parent, part, None), parents, owner)
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


def rebind(replacements: Iterable[tuple[Any, Any]], wanted: Callable[[str], bool]) -> None:
    """Replace each old object with its new one in the `wanted` modules, under whatever name they hold it."""
    new_by_id = {id(old): new for old, new in replacements}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and wanted(name):
            names = vars(module)
            names.update({key: new_by_id[id(old)] for key, old in names.items() if id(old) in new_by_id})
