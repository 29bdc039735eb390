"""snakeviz as one self-contained page, which a notebook keeps like any other output.

So it needs no port of its own, reaches only those who can open the notebook, and outlives the kernel.
snakeviz's own server would show any folder to every user of the machine.
"""

import pstats
import re
from dataclasses import dataclass, field
from html import escape
from importlib import resources
from pathlib import Path

from speedgap.optional import require

_SCRIPT = re.compile(r"""<script src=["']/static/(.+?)["']></script>""")
_STYLE = re.compile(r"""<link href="/static/(.+?)" rel="stylesheet">""")
# The page draws in a web worker, which would fetch these from the internet.
_WORKER = re.compile(r'<script id="hierarchy-worker".*?>')
_WORKER_LIBRARIES = ("vendor/immutable.min.js", "vendor/lodash.min.js")


@dataclass(frozen=True)
class Snakeviz:
    page: str = field(repr=False)
    path: Path

    def _repr_html_(self) -> str:
        # Jupyter removes the frame from a notebook that it does not trust, and then the hint remains.
        return (
            f'<iframe title="snakeviz" sandbox="allow-scripts" srcdoc="{escape(self.page)}" '
            'style="width: 100%; height: 900px; border: 0; background: white"></iframe>'
            "<p><em>If no snakeviz chart shows above, run this cell again.</em></p>"
        )

    def __repr__(self) -> str:
        return f"A notebook shows snakeviz here. In a terminal, run `snakeviz` on {self.path}"


def _packaged(name: str) -> str:
    return (resources.files("snakeviz") / name).read_text(encoding="utf-8")


def _in_script(value: object) -> str:
    return repr(value).replace("<", r"\x3c")


def view(path: Path) -> Snakeviz:
    require("the viewer", "snakeviz")
    from snakeviz.stats import json_stats, table_rows
    from tornado.template import Template

    stats = pstats.Stats(str(path))
    data = {"table_rows": _in_script(table_rows(stats)), "callees": _in_script(json_stats(stats))}
    page = Template(_packaged("templates/viz.html")).generate(profile_name=path.name, **data).decode()
    libraries = "\n".join(_packaged(f"static/{name}") for name in _WORKER_LIBRARIES)
    page = _WORKER.sub(lambda tag: f"{tag[0]}{libraries}\nself.importScripts = function () {{}};", page)
    page = _SCRIPT.sub(lambda tag: f"<script>{_packaged(f'static/{tag[1]}')}</script>", page)
    page = _STYLE.sub(lambda tag: f"<style>{_packaged(f'static/{tag[1]}')}</style>", page)
    # The style sheet names arrows that snakeviz does not ship.
    return Snakeviz(re.sub(r'url\("\.\./images/\w+\.png"\)', "none", page), path)
