"""What a page draws: a stored profile with less history, plus its Report under the key "report"."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from gpucal_flow.model.codec import Document, encode
from gpucal_flow.model.findings import Finding, ranked
from gpucal_flow.model.plain import to_plain
from gpucal_flow.model.recorder import Detail, coarsened
from gpucal_flow.model.recording import Measured, Recording
from gpucal_flow.model.totals import Analysis
from gpucal_flow.model.training import Training
from gpucal_flow.report.build import build_report
from gpucal_flow.report.charts import CHARTED, ESSENTIAL
from gpucal_flow.util.errors import shown_error

_M = TypeVar("_M", bound=Measured)

FILE = Detail(metrics=CHARTED)
CARD = Detail(256, CHARTED)
XCOM = Detail(128, CHARTED)
# Airflow warns above 65,535 bytes. This is under 64 KB however a KB is counted.
XCOM_BYTES = 63_000
_SMALLER = (Detail(64, CHARTED), *(Detail(points, ESSENTIAL) for points in (128, 64, 32, 16)), Detail(1, ()))
_FEW = 20
_MAX_WHOLE_DEVICES = 16
_NEVER_DROPPED = (
    "uuid",
    "name",
    "host",
    "index",
    "mig_index",
    "memory_total_mib",
    "energy_j",
    "summary",
    "series",
    "gaps",
)


def payload(recording: Recording, findings: Sequence[Finding], analysis: Analysis, detail: Detail) -> Document:
    recording = replace(coarsened(recording, detail), error=shown_error(recording.error))
    report = build_report(recording, findings, analysis)
    if report.outliers is not None and len(recording.devices) > _MAX_WHOLE_DEVICES:
        return {**_of_a_large_job(recording, findings, analysis, report.outliers), "report": to_plain(report)}
    return {**encode(recording, findings, analysis), "report": to_plain(report)}


def _of_a_large_job(
    recording: Recording, findings: Sequence[Finding], analysis: Analysis, outliers: Sequence[int]
) -> Document:
    """Its charts hold the spread, so only the outliers keep their history. The others keep their main figures."""
    devices = [d if i in outliers else replace(_essentials(d), series={}) for i, d in enumerate(recording.devices)]
    hosts = [replace(_essentials(host), series={}) for host in recording.hosts]
    document = encode(replace(recording, devices=devices, hosts=hosts, topology=[]), findings, analysis)
    document["devices"] = [
        device if index in outliers else {key: device[key] for key in (*_NEVER_DROPPED, "assigned")}
        for index, device in enumerate(document["devices"])
    ]
    return document


def xcom_payload(recording: Recording, findings: Sequence[Finding], analysis: Analysis) -> Document:
    """The most detailed payload that fits in an XCom value, as Airflow would serialise it."""
    for candidate in _ever_smaller(coarsened(recording, XCOM), findings, analysis):
        if len(json.dumps(candidate)) <= XCOM_BYTES:
            break
    return candidate


def _ever_smaller(recording: Recording, findings: Sequence[Finding], analysis: Analysis) -> Iterator[Document]:
    yield (whole := payload(recording, findings, analysis, XCOM))
    for detail in _SMALLER[:-1]:
        if len(recording.devices) * len(detail.metrics) * detail.points < XCOM_BYTES:  # or it has no chance
            yield payload(recording, findings, analysis, detail)
    # Dozens of MIG slices, or a storm of events: the verdict stays, and the particulars go.
    findings = ranked(findings)[: 2 * _FEW]
    lean = replace(recording, devices=[_essentials(d) for d in recording.devices], events=recording.events[:_FEW])
    lean = replace(lean, hang=None, stacks=[replace(stack, frames=stack.frames[:8]) for stack in lean.stacks[:3]])
    lean = replace(lean, topology=[], training=lean.training and _without_particulars(lean.training))
    for detail in _SMALLER[-3:]:
        smallest = payload(lean, findings, analysis, detail)
        smallest["report"] |= {key: whole["report"][key] for key in ("headline", "tiles")} | {
            "stacks": whole["report"]["stacks"][:3]
        }
        yield smallest
    report = {**smallest["report"], "folded": []}
    devices = [{key: device[key] for key in _NEVER_DROPPED} for device in smallest["devices"]]
    while devices:
        yield {**smallest, "report": report, "devices": devices, "hosts": smallest["hosts"][: len(devices)]}
        devices = devices[: len(devices) // 2]
        note = f"only {len(devices)} of {len(recording.devices)} GPUs fit in this summary"
        report = {
            **report,
            "facts": [*smallest["report"]["facts"], note],
            "gpu_labels": report["gpu_labels"][: len(devices)],
            "outliers": report["outliers"] and [index for index in report["outliers"] if index < len(devices)],
            "tables": [{**table, "rows": table["rows"][: len(devices)]} for table in report["tables"]],
        }


def _without_particulars(training: Training) -> Training:
    return replace(training, ranks=[], regions=[replace(region, spans_s=[]) for region in training.regions])


def _essentials(subject: _M) -> _M:
    summary = {key: value for key, value in subject.summary.items() if key in ESSENTIAL}
    return replace(subject, summary=summary, gaps={k: why for k, why in subject.gaps.items() if k in ESSENTIAL})
