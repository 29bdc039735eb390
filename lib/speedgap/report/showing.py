"""Shows things in a notebook's output, or prints them where there is no Jupyter."""

from collections.abc import Callable
from typing import Any

from speedgap.frameworks import loaded


def _ipython() -> Any:
    return loaded("ipykernel") and loaded("IPython.display")


def show(*items: object) -> None:
    for item in items:
        (_ipython().display if _ipython() else print)(item)


def say(text: str) -> None:
    show(_ipython().Markdown(text) if _ipython() else text)


def show_figure(png: bytes, name: str) -> None:
    if _ipython():
        show(_ipython().Image(png, alt=f"Figure: {name}"))


def placeholder(text: str) -> Callable[[str], None]:
    """Show `text`, and return what replaces it."""
    if not (ipython := _ipython()):
        return say
    handle = ipython.display(ipython.Markdown(text), display_id=True)
    return lambda final: handle.update(ipython.Markdown(final))
