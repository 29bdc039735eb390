"""snakeviz on loopback. Its own notebook magic listens on every interface."""

import asyncio
import threading
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from speedgap.optional import require


@cache
def _port() -> int:
    """Start the server, on a thread that ends with the program."""
    from snakeviz.main import app
    from tornado.httpserver import HTTPServer
    from tornado.netutil import bind_sockets
    from tornado.routing import HostMatches, Rule, RuleRouter

    sockets = bind_sockets(0, "127.0.0.1")

    async def listen() -> None:
        # snakeviz lists any folder, so refuse web pages that point a name of their own at loopback.
        HTTPServer(RuleRouter([Rule(HostMatches(r"(127\.0\.0\.1|localhost)"), app)])).add_sockets(sockets)
        await asyncio.Event().wait()

    threading.Thread(target=lambda: asyncio.run(listen()), daemon=True, name="snakeviz").start()
    return sockets[0].getsockname()[1]


def serve(path: Path) -> Any:
    require("the viewer", "snakeviz", "IPython")
    from IPython.display import IFrame

    return IFrame(f"http://127.0.0.1:{_port()}/snakeviz/{quote(str(path), safe='')}", "100%", 900)
