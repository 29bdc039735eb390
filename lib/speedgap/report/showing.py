"""Shows things in a notebook's output, or prints them where there is no Jupyter.

Keywords mark an output for the pages that are made from the notebook: see `document.Part`.
"""

from collections.abc import Callable
from typing import Any

from speedgap.frameworks import loaded


def _ipython() -> Any:
    return loaded("ipykernel") and loaded("IPython.display")


def show(*items: object, **marks: object) -> None:
    for item in items:
        _ipython().display(item, metadata={"speedgap": marks}) if _ipython() else print(item)


def say(text: str, **marks: object) -> None:
    show(_ipython().Markdown(text) if _ipython() else text, **marks)


def show_figure(png: bytes, alt: str, **marks: object) -> None:
    if _ipython():
        show(_ipython().Image(png, alt=alt), alt=alt, **marks)


def placeholder(text: str, **marks: object) -> Callable[[str], None]:
    """Show `text`, and return what replaces it."""
    if not (ipython := _ipython()):
        return say
    handle = ipython.display(ipython.Markdown(text), display_id=True)
    return lambda final: handle.update(ipython.Markdown(final), metadata={"speedgap": marks})
