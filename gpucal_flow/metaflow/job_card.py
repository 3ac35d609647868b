"""The card of a @parallel step's first node, which shows the whole job. The others' part comes from their cards."""

import contextlib
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any

from gpucal_flow.model.codec import Document
from gpucal_flow.multinode.run import MAX_IN_FULL, job_of
from gpucal_flow.report.page import inert_json
from gpucal_flow.result import CardText, Profile, card_of, card_text_of, recording_of, restored
from gpucal_flow.sinks.dispatcher import refresh_wait_s
from gpucal_flow.storage.metaflow_tasks import OWN_NODE
from gpucal_flow.util.errors import GpucalError

# For the other nodes' last cards. After a failure it takes longer to tell a killed node from one that is still ending.
_WAIT_S = {"finished": 3.0, "failed": 12.0}
_POLL_S = 0.5


def job_card_writer(write: Callable[[CardText], None], peers: Callable[[], Sequence[Any]]) -> Callable[[Profile], None]:
    """`peers` reads the payload of each card that the other nodes have written, for any attempt."""

    def write_job(own: Profile) -> None:
        recording = recording_of(own)
        is_over = recording.state != "running"
        # Joining a large job takes seconds, which the work must not pay at each refresh.
        if recording.is_check or (not is_over and (recording.context.node_count or 0) > MAX_IN_FULL):
            return write(card_text_of(own))
        if is_over:  # in case the rest takes too long
            write(card_text_of(own))
        deadline_s = time.monotonic() + _WAIT_S.get(recording.state, 0)
        others = _of_this_attempt(peers(), own)
        while time.monotonic() < deadline_s and any(card["state"] == "running" for card in others):
            time.sleep(_POLL_S)
            others = _of_this_attempt(peers(), own)
        card = card_of(own)
        with contextlib.suppress(GpucalError):  # a node that stopped at its gate has no run to join
            card = {**card_of(job_of([own, *map(restored, others)], is_over)), OWN_NODE: card}
        return write(CardText(inert_json(card), not is_over))

    return write_job


def _of_this_attempt(cards: Sequence[Document], own: Profile) -> list[Document]:
    attempt = recording_of(own).context.attempt
    ours = (card for card in cards if card["context"]["attempt"] == attempt and not card["criteria"]["level"])
    return [{**card, "state": "interrupted"} if _is_silent(card) else card for card in ours]


def _is_silent(card: Document) -> bool:
    """Whether it has missed two refreshes, as only a killed node does."""
    if card["state"] != "running" or not card["started_at"]:
        return False
    age_s = (datetime.now(timezone.utc) - datetime.fromisoformat(card["started_at"])).total_seconds()
    return bool(age_s - card["duration_s"] > 2 * refresh_wait_s(max(card["duration_s"], 1)))
