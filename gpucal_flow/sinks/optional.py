"""The sinks that a run's options ask for, under any adapter. Each is imported only if it is asked for."""

from collections.abc import Callable

from gpucal_flow.monitor.settings import Settings
from gpucal_flow.result import Profile
from gpucal_flow.sinks.sink import Sink


def optional_sinks(
    settings: Settings, warn: Callable[[str], None], so_far: Callable[[], Profile] | None = None
) -> list[Sink]:
    """`so_far` gives the profile of work that runs in this process."""
    sinks: list[Sink] = []
    if settings.export and not settings.disabled:
        from gpucal_flow.sinks.export import export_sinks

        sinks += export_sinks(settings.export, so_far, warn)
    if settings.on_finding and not settings.disabled:
        from gpucal_flow.sinks.alerts import Alerts

        sinks.append(Alerts(settings.on_finding, warn))
    return sinks
