"""`export=`: one sink for each destination, on its maker's library."""

from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec

from gpucal_flow.result import Profile
from gpucal_flow.sinks.sink import Sink
from gpucal_flow.util.errors import describe

# A destination's module here and its extra have its name. This is the package that it needs.
_PACKAGES = {"otlp": "opentelemetry", "mlflow": "mlflow", "wandb": "wandb"}


def export_sinks(
    destinations: Iterable[str], so_far: Callable[[], Profile] | None, warn: Callable[[str], None]
) -> list[Sink]:
    """A destination that cannot be set up costs one warning.

    `so_far` gives the profile of work that runs in this process. It is None for a command, whose active runs are out
    of reach.
    """
    sinks = []
    for name in destinations:
        try:
            if find_spec(_PACKAGES[name]) is None:
                raise ModuleNotFoundError(f"No module named {_PACKAGES[name]!r}")
            sinks.append(import_module(f"{__name__}.{name}").open_sink(so_far))
        except ImportError as error:
            warn(f"export to {name} needs its extra: pip install 'gpucal-flow[{name}]' ({describe(error)})")
        except Exception as error:  # noqa: BLE001
            warn(f"could not export to {name}; the work is not affected ({describe(error)})")
    return sinks
