"""The summaries of an Airflow server's tasks, from our plugin there. It serves those that the token's user may read."""

import http.client
import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

from gpucal_flow.model.plain import from_plain
from gpucal_flow.model.task_summary import TaskSummary
from gpucal_flow.util import bounded
from gpucal_flow.util.errors import GpucalError, describe

PREFIX = "/gpucal-history"
FORMAT, VERSION = "gpucal.task-summaries", 1
TOKEN_VARIABLE = "AIRFLOW_CLI_TOKEN"  # airflowctl's
TIMEOUT_S = 120
MAX_BYTES = 256 * 2**20
_A_DAGS_PAGE = re.compile(r"(.*?)(?:/dags(?:/([^/]+).*)?)?/*", re.DOTALL)
_LOG_IN = f"set {TOKEN_VARIABLE} to a token from its /auth/token"
_REFUSALS = {401: f"Airflow wants a login: {_LOG_IN}", 403: "the token is not valid, or may not read that DAG"}
_NO_PLUGIN = "it does not serve gpucal's history, which needs Airflow 3.3 with gpucal-flow on the API server"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The token goes only to the address that the user named."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def served_tasks(
    url: str, since: datetime | None, unreadable: dict[str, str], notes: list[str]
) -> Iterator[TaskSummary]:
    """`url` is the server's, or that of one DAG's page."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise GpucalError(f"Airflow's address is not valid: {error}") from None
    if "@" in parts.netloc:
        raise GpucalError(f"leave the user and password out of Airflow's address, and {_LOG_IN}")
    base, dag = _A_DAGS_PAGE.fullmatch(parts.path).groups()  # type: ignore[union-attr]
    server = f"{parts.scheme}://{parts.netloc}{base}"
    query = {"dag": dag and unquote(dag), "since": since and since.isoformat()}
    try:
        answer = _get(f"{server}{PREFIX}/tasks?{urlencode({key: value for key, value in query.items() if value})}")
        if answer.get("version") != VERSION:
            raise GpucalError("its gpucal is newer than this one: upgrade gpucal-flow")
        unreadable.update(from_plain(dict[str, str], answer.get("unreadable"), "unreadable"))
        notes += from_plain(list[str], answer.get("notes"), "notes")
        return iter(from_plain(list[TaskSummary], answer.get("tasks"), "tasks"))
    except GpucalError as error:
        raise GpucalError(f"{server}: {error}") from None


def _get(url: str) -> dict[str, Any]:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise GpucalError(f"{TOKEN_VARIABLE} is not a token")
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    try:
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_S) as response:
            text = bounded.read_stream(response, MAX_BYTES, "history").decode(errors="replace")
    except urllib.error.HTTPError as error:
        other = _NO_PLUGIN if error.code == 404 else f"it answered with status {error.code}"
        raise GpucalError(_REFUSALS.get(error.code, other)) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise GpucalError(f"cannot reach it: {getattr(error, 'reason', None) or describe(error)}") from None
    # Airflow answers an unknown path with the page of its UI.
    if not text.startswith(f'{{"format":"{FORMAT}"'):
        raise GpucalError(_NO_PLUGIN)
    try:
        return dict(bounded.parse_json(text))
    except ValueError as error:
        raise GpucalError(f"its answer is cut short or damaged: {error}") from None
