"""Serves the tab's page, which is the same for everyone and holds no data.

A plugin's routes are open to anonymous users. So the page's script fetches profiles from Airflow's own
API, and a run's list from `run_api`, where Airflow's login and per-DAG permissions apply. This is plain ASGI
because task processes load the plugin too, and importing FastAPI would cost each of them two seconds.
"""

import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

_STATIC = Path(__file__).absolute().parent / "static"


class TabApp:
    async def __call__(self, scope: dict[str, Any], receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
        if scope["type"] != "http":
            return
        if scope["path"].endswith("/tries"):
            from gpucal_flow.airflow.run_api import app

            await app(scope, receive, send)
            return
        found = scope["method"] == "GET" and scope["path"].endswith("/tab")
        body, policy = _page() if found else (b"Not found", b"default-src 'none'")
        headers = [(b"content-type", b"text/html; charset=utf-8"), (b"content-security-policy", policy)]
        await send({"type": "http.response.start", "status": 200 if found else 404, "headers": headers})
        await send({"type": "http.response.body", "body": body})


@functools.cache
def _page() -> tuple[bytes, bytes]:
    """The page and its Content-Security-Policy."""
    from gpucal_flow.airflow.content_policy import policy_for
    from gpucal_flow.fleet.view import FLEET_ASSETS
    from gpucal_flow.report.page import PROFILE_ASSETS, render_page

    script = "".join((_STATIC / name).read_text(encoding="utf-8") for name in ("api.js", "run_list.js", "tab.js"))
    page = render_page(None, assets=(*PROFILE_ASSETS, *FLEET_ASSETS, str(_STATIC / "tab.css")), extra_script=script)
    return page.encode(), policy_for(page).encode()
