"""One offline HTML page: our script and style, and a payload as inert JSON."""

import functools
import json
from pathlib import Path

from gpucal_flow.model.codec import Document

_STATIC = Path(__file__).absolute().parent / "static"
LAYOUT_ASSETS = ("page.css", "dom.js", "layout.js")
PROFILE_ASSETS = (*LAYOUT_ASSETS, "scales.js", "charts.js", "cursor.js", "evidence.js", "page.js")


def render_page(
    payload: Document | str | None,
    *,
    assets: tuple[str, ...] = PROFILE_ASSETS,
    reload_token: str | None = None,
    extra_script: str = "",
) -> str:
    """A `payload` that is text must come from `inert_json`.

    An asset is a file's name in report/static, or the absolute path of a feature's own file.
    `reload_token` is for Metaflow's viewer, which reloads the page when the stored token changes.
    """
    data = payload if isinstance(payload, str) else inert_json(payload)
    style, script = _read(assets)
    token = "" if reload_token is None else f"window.METAFLOW_RELOAD_TOKEN = {inert_json(reload_token)};"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>GPU profile</title>\n<style id="gpucal-style">{style}</style></head>\n'
        '<body><main id="gpucal"><noscript>This report needs JavaScript.</noscript></main>\n'
        f'<script id="gpucal-data" type="application/json">{data}</script>\n'
        f'<script id="gpucal-script">{script}</script>\n'
        f"<script>{token}{extra_script}</script></body></html>\n"
    )


def framed(page: str) -> str:
    """For a notebook: in a frame, so that the page's style and the notebook's leave each other alone."""
    import html  # a task does not pay for its table of entities

    style = "width:100%;height:760px;border:0"
    return f'<iframe srcdoc="{html.escape(page)}" sandbox="allow-scripts" style="{style}"></iframe>'


def inert_json(value: object) -> str:
    """JSON that cannot end its script element, whatever a name in it says."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False).replace("<", "\\u003c")


@functools.cache
def _read(assets: tuple[str, ...]) -> tuple[str, str]:
    style, script = (
        "".join((_STATIC / name).read_text(encoding="utf-8") for name in assets if name.endswith(kind))
        for kind in (".css", ".js")
    )
    return style, f'"use strict";\n{script}'
