"""A profile's findings as notes: one for each cause, however many GPUs have it and however many rules saw it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpucal_flow.model.findings import Finding, ranked
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.totals import Totals
from gpucal_flow.report.causes import by_cause, is_sign_of_failure, sentences
from gpucal_flow.report.view import Note
from gpucal_flow.util import wording

_WORTH_SAYING_USD = 0.01
# The evidence that tells one rule's kinds of finding apart.
_KIND_EVIDENCE = ("xid", "cause", "stage", "kind", "reason")
# These rules have kinds that no evidence tells apart, so they are alike only with the same message.
_UNKEYED_RULES = ("smoke", "burn", "readings")


def notes_of(recording: Recording, findings: Sequence[Finding], totals: Totals) -> list[Note]:
    """The same finding on several GPUs is one note, with the first one's evidence."""
    labels = {device.uuid: device.label for device in recording.devices}
    shown = [finding for finding in ranked(findings) if _is_shown(finding, totals)]
    alike: dict[object, list[tuple[Finding, list[Finding]]]] = {}
    causes = by_cause(shown, lambda one: [one.subject] if one.subject in labels else [])
    for place, (finding, signs) in enumerate(causes):
        kind = (*kind_of(finding), finding.id in _UNKEYED_RULES and finding.message)
        alike.setdefault(kind if finding.subject in labels else place, []).append((finding, signs))
    notes: list[Note] = []
    keys: Counter[str] = Counter()
    for (first, signs), *others in alike.values():
        title, message = first.title or first.id, first.message
        if others:
            label, subjects = labels[first.subject or ""], {first.subject, *(other.subject for other, _ in others)}
            gpus = wording.gpu_list([device for device in recording.devices if device.uuid in subjects])
            title = title.replace(label, f"Each of {gpus}" if title.startswith(label) else gpus)
            message = message if label in message else f"{label}: {message}"
        is_said = first.topic == "usage" and any(note.action == first.action for note in notes)
        status = "fail" if first.topic == "failure" else first.status  # older profiles store some as "info"
        action, cost = (
            None if is_said else first.action,
            _cost([first, *(other for other, _ in others)], findings, totals),
        )
        also = sentences({sign.id: sign for _, theirs in (*others[::-1], (first, signs)) for sign in theirs}.values())
        key = " ".join(str(part) for part in (first.id, *map(first.evidence.get, ("file", "line"))) if part)
        keys[key] += 1
        note = Note(status, title, message, action, first.blame, cost=cost, also=also, key=f"{key} {keys[key]}")
        if notes and is_sign_of_failure(first, shown[0]):
            notes[0] = _with_sign(notes[0], note)
        else:
            notes.append(note)
    return notes


def _with_sign(failure: Note, sign: Note) -> Note:
    """The failure takes its sign's cost, and its evidence if it has none of its own."""
    message, *also = filter(None, [failure.message, *failure.also, f"{sign.title}. {sign.message}", *sign.also])
    return replace(failure, message=message, also=also, cost=failure.cost or sign.cost)


def kind_of(finding: Finding) -> tuple[object, ...]:
    """Equal for findings that say the same of different GPUs."""
    return finding.id, finding.status, finding.action, finding.blame, *map(finding.evidence.get, _KIND_EVIDENCE)


def _is_shown(finding: Finding, totals: Totals) -> bool:
    """A run that cannot be judged gets no tips."""
    is_a_tip = finding.status == "info" and finding.topic == "usage" and finding.action
    return finding.status not in ("pass", "skipped") and not finding.optional and not (is_a_tip and totals.too_short)


def _cost(own: Sequence[Finding], findings: Sequence[Finding], totals: Totals) -> str | None:
    """The totals have a cost for each id, which several notes may share, as idle lines do."""
    of_id = [finding for finding in ranked(findings) if finding.id == own[0].id] if own[0].id in totals.lost_usd else []
    if not of_id or own[0].status != of_id[0].status:
        return None
    all_s = sum(finding.lost_gpu_s or 0 for finding in of_id if finding.status == own[0].status)
    lost_usd = totals.lost_usd[own[0].id] * (sum(finding.lost_gpu_s or 0 for finding in own) / all_s if all_s else 1)
    return f"about {wording.dollars(lost_usd)}" if totals.usd and lost_usd >= _WORTH_SAYING_USD else None
