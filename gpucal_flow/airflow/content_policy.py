"""The Content-Security-Policy of our pages in Airflow's UI."""

import base64
import hashlib
import re

_SCRIPT = re.compile(r'<script(?: id="gpucal-script")?>(.*?)</script>', re.DOTALL)


def policy_for(page: str) -> str:
    """The frame shares the UI's origin, so the policy lets no script run but the page's own."""
    hashes = (base64.b64encode(hashlib.sha256(one.encode()).digest()).decode() for one in _SCRIPT.findall(page))
    allowed = " ".join(f"'sha256-{digest}'" for digest in hashes)
    policy = f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; connect-src 'self'"
    return f"{policy}; base-uri 'none'; frame-ancestors 'self'"
