"""OpenTelemetry: readings as the semantic conventions' hardware metrics, and findings as log events.

The providers are our own and never the global ones, which belong to the work. The exporters read the usual OTEL_*
variables themselves.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from opentelemetry.logs import SeverityNumber
from opentelemetry.metrics import Observation
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource

from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.result import Profile, recording_of
from gpucal_flow.sinks.export import figures
from gpucal_flow.sinks.sink import FunctionSink, Sink
from gpucal_flow.version import __version__

_MIB = 2**20
# Name: the kind of instrument, and the unit. Those in `hw` are the conventions' (opentelemetry.io/docs/specs/semconv).
_INSTRUMENTS = {
    "hw.gpu.utilization": ("gauge", "1"),
    "hw.gpu.memory.usage": ("up_down_counter", "By"),
    "hw.gpu.memory.limit": ("up_down_counter", "By"),
    "hw.gpu.memory.utilization": ("gauge", "1"),
    "hw.power": ("gauge", "W"),
    "hw.energy": ("counter", "J"),
    "hw.temperature": ("gauge", "Cel"),
    "gpucal.finding": ("gauge", "{finding}"),
    **{f"gpucal.{name}": ("gauge", "") for name in figures.TOTALS},
}
_SEVERITIES = {"info": SeverityNumber.INFO, "warn": SeverityNumber.WARN, "fail": SeverityNumber.ERROR}


def open_sink(so_far: Callable[[], Profile] | None) -> Sink:
    return FunctionSink("the metrics to OpenTelemetry", _OtlpWriter().write, "background", is_live=True)


class _OtlpWriter:
    def __init__(self) -> None:
        self._metrics = _exporter("METRICS", "metric_exporter", "OTLPMetricExporter")
        self._logs = _exporter("LOGS", "log_exporter", "OTLPLogExporter")
        self._readings = figures.NewReadings()
        self._observed: list[tuple[str, Observation]] = []
        self._reader = InMemoryMetricReader()
        self._provider: MeterProvider | None = None

    def write(self, profile: Profile) -> None:
        recording = recording_of(profile)
        self._provider = self._provider or self._instruments(recording)
        self._observed = list(self._observations(profile))
        if self._metrics and (data := self._reader.get_metrics_data()):
            _send(self._metrics, data)
        if self._logs and figures.is_final(profile) and (events := _finding_events(profile)):
            _send(self._logs, events)

    def _instruments(self, recording: Recording) -> MeterProvider:
        provider = MeterProvider([self._reader], _resource(recording), shutdown_on_exit=False)
        meter = provider.get_meter("gpucal_flow", __version__)
        for name, (kind, unit) in _INSTRUMENTS.items():
            getattr(meter, f"create_observable_{kind}")(name, [partial(self._observe, name)], unit)
        return provider

    def _observe(self, name: str, options: object) -> list[Observation]:
        return [observation for metric, observation in self._observed if metric == name]

    def _observations(self, profile: Profile) -> Iterator[tuple[str, Observation]]:
        recording = recording_of(profile)
        for device, values in self._readings.of_gpus(recording):
            attributes = _gpu_attributes(device, recording)
            for name, value in _hardware_metrics(device, values).items() if values else ():
                task = {"hw.gpu.task": "general"} if name == "hw.gpu.utilization" else {}
                yield name, Observation(value, attributes | task)
        for name, value in figures.known_totals(profile).items():
            yield f"gpucal.{name}", Observation(value)
        for finding in figures.notable(profile) if figures.is_final(profile) else ():
            yield "gpucal.finding", Observation(1, {"gpucal.finding.id": finding.id, "gpucal.status": finding.status})


def _hardware_metrics(device: Device, values: dict[str, float]) -> dict[str, float]:
    def scaled(key: str, factor: float | None) -> float | None:
        return values[key] * factor if key in values and factor else None

    total_mib = device.memory_total_mib
    metrics = {
        "hw.gpu.utilization": scaled("utilization_pct", 0.01),
        "hw.gpu.memory.usage": scaled("memory_used_mib", _MIB),
        "hw.gpu.memory.limit": total_mib and total_mib * _MIB,
        "hw.gpu.memory.utilization": scaled("memory_used_mib", total_mib and 1 / total_mib),
        "hw.power": values.get("power_w"),
        "hw.energy": device.energy_j,
        "hw.temperature": values.get("temperature_c"),
    }
    return {name: value for name, value in metrics.items() if value is not None}


def _gpu_attributes(device: Device, recording: Recording) -> dict[str, str]:
    known = {"id": device.uuid, "type": "gpu", "name": device.label, "model": device.name, "vendor": device.vendor}
    known |= {"parent": device.parent_uuid, "driver_version": recording.driver.version}
    return {f"hw.{name}": value for name, value in known.items() if value}


def _resource(recording: Recording) -> Resource:
    context = {name: getattr(recording.context, name) for name in ("orchestrator", "task", "attempt", "project")}
    known = {f"gpucal.{name}": value for name, value in context.items()} | {"gpucal.simulated": recording.simulated}
    resource = Resource.create({name: value for name, value in known.items() if value is not None})
    defaults = {"host.name": recording.host.name or os.uname().nodename, "service.name": "gpucal"}
    # What OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES say stands.
    is_unset = {name: str(resource.attributes.get(name, "unknown_")).startswith("unknown_") for name in defaults}
    return resource.merge(Resource({name: value for name, value in defaults.items() if is_unset[name]}))


def _finding_events(profile: Profile) -> Any:
    collected = InMemoryLogRecordExporter()
    provider = LoggerProvider(_resource(recording_of(profile)), shutdown_on_exit=False)
    provider.add_log_record_processor(SimpleLogRecordProcessor(collected))
    logger = provider.get_logger("gpucal_flow", __version__)
    for finding in figures.notable(profile):
        fields = {f"gpucal.finding.{name}": getattr(finding, name) for name in ("id", "action", "blame", "subject")}
        fields |= {f"gpucal.finding.evidence.{name}": value for name, value in finding.evidence.items()}
        logger.emit(
            event_name="gpucal.finding",
            severity_number=_SEVERITIES[finding.status],
            body=f"{finding.title}. {finding.message}".strip(),
            attributes={name: value for name, value in fields.items() if value is not None},
        )
    return collected.get_finished_logs()


def _exporter(signal: str, module: str, name: str) -> Any:
    """The exporter that the variables choose for "METRICS" or "LOGS"; None if they switch that signal off."""
    variable = os.environ.get
    if variable("OTEL_SDK_DISABLED", "").lower() == "true" or variable(f"OTEL_{signal}_EXPORTER") == "none":
        return None
    protocol = variable(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    transport = f"opentelemetry.exporter.otlp.proto.{'grpc' if protocol == 'grpc' else 'http'}"
    exporter = getattr(import_module(f"{transport}.{module}"), name)()
    for logger in (f"{transport}.{module}", f"{transport}.exporter"):
        logging.getLogger(logger).addFilter(_is_not_ours)
    return exporter


def _is_not_ours(record: logging.LogRecord) -> bool:
    """An exporter logs every retry. Ours cost one warning in all, and the work's own still log theirs."""
    return not threading.current_thread().name.startswith("gpucal")


def _send(exporter: Any, data: Any) -> None:
    if exporter.export(data).name != "SUCCESS":
        raise ConnectionError("the collector did not take them; check OTEL_EXPORTER_OTLP_ENDPOINT")
