"""One offline HTML page: our script and style, and a payload as inert JSON."""

import functools
import json
from pathlib import Path

from gpucal_flow.record.codec import Document

_STATIC = Path(__file__).absolute().parent / "static"
PROFILE_ASSETS = ("page.css", "dom.js", "scales.js", "charts.js", "page.js")


def render_page(
    payload: Document | None,
    *,
    assets: tuple[str, ...] = PROFILE_ASSETS,
    reload_token: str | None = None,
    extra_script: str = "",
) -> str:
    """`reload_token` is for Metaflow's viewer, which reloads the page when the stored token changes."""
    style, script = _read(assets)
    token = "" if reload_token is None else f"window.METAFLOW_RELOAD_TOKEN = {_inert(reload_token)};"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>GPU profile</title>\n<style id="gpucal-style">{style}</style></head>\n'
        '<body><main id="gpucal"><noscript>This report needs JavaScript.</noscript></main>\n'
        f'<script id="gpucal-data" type="application/json">{_inert(payload)}</script>\n'
        f'<script id="gpucal-script">{script}</script>\n'
        f"<script>{token}{extra_script}</script></body></html>\n"
    )


def _inert(value: object) -> str:
    """JSON that cannot end its script element, whatever a name in it says."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


@functools.cache
def _read(assets: tuple[str, ...]) -> tuple[str, str]:
    style, script = (
        "".join((_STATIC / name).read_text(encoding="utf-8") for name in assets if name.endswith(kind))
        for kind in (".css", ".js")
    )
    return style, f'"use strict";\n{script}'
