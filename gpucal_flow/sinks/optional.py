"""The sinks that a run's options ask for, under any adapter. Each is imported only if it is asked for."""

from collections.abc import Callable

from gpucal_flow.monitor.settings import Settings
from gpucal_flow.sinks.sink import Sink


def optional_sinks(settings: Settings, warn: Callable[[str], None]) -> list[Sink]:
    sinks: list[Sink] = []
    if settings.on_finding and not settings.disabled:
        from gpucal_flow.sinks.alerts import Alerts

        sinks.append(Alerts(settings.on_finding, warn))
    return sinks
