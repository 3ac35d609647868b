"""What runs in the container once gpucal is unpacked: the gate, the command, and updates in the log."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpucal_flow.model import codec
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.plain import from_plain
from gpucal_flow.model.recording import Context
from gpucal_flow.monitor.settings import resolve_settings
from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.result import Profile, card_of
from gpucal_flow.session import Session
from gpucal_flow.sinks.sink import FunctionSink
from gpucal_flow.util.bounded import parse_json
from gpucal_flow.util.errors import warn
from gpucal_flow.workload.job import variables_for
from gpucal_flow.wrapper.pid_1 import reap_orphans
from gpucal_flow.wrapper.updates import marked_lines
from gpucal_flow.wrapper.watched_command import WatchedCommand

CONFIG_FILE = "config.json"
_REFUSED = 1  # as `gpucal check` exits
_STDERR = 2  # standard output may be the task's result


@dataclass(frozen=True)
class WrapperConfig:
    """What the orchestrator tells the wrapper."""

    context: Context
    options: dict[str, str] = field(default_factory=dict)
    """For `resolve_settings`, as text."""
    criteria: Criteria | None = None
    sends_full_profile: bool = False
    """At the end, and not only one with as much history as a card has."""
    is_python_inside: bool = False
    """The command is a shell's that is known to start only Pythons, and to leave PYTHONPATH alone."""


class _SessionOfPythons(Session):
    """Follows PyTorch in the Pythons that a shell starts, as if each were the command."""

    def start(self, wait_for_sinks: bool = False) -> None:
        super().start(wait_for_sinks)
        os.environ.update(variables_for(["python"]))


def prepare(folder: str, command: Sequence[str]) -> Callable[[], int]:
    """Returns what runs the command and gives its exit code. Until that is called, it can still run without us."""
    config = from_plain(WrapperConfig, parse_json(Path(folder, CONFIG_FILE).read_text()))
    settings = replace(resolve_settings(**config.options), export=())  # the orchestrator has the libraries for that
    sinks = [FunctionSink("the GPU profile to the log", _send_card, "parallel", is_live=True)]
    if config.sends_full_profile:
        sinks.append(FunctionSink("the full GPU profile to the log", lambda p: _send(p.to_dict()), "ordered"))
    session = (_SessionOfPythons if config.is_python_inside else Session)(
        settings, config.context, sinks, config.criteria, is_command=True
    )

    def run() -> int:
        if refusal := session.gate(lambda line: warn(line.removeprefix("gpucal: "))):
            warn(f"the command was not run. {refusal.splitlines()[0].rstrip(':')}")
            session.finish(None)
            return _REFUSED
        if os.getpid() == 1:
            start_with_signals_blocked(threading.Thread(target=reap_orphans, name="gpucal-reaper", daemon=True))
        return WatchedCommand(command, settings, is_pod=True).run(session)

    return run


def _send_card(profile: Profile) -> None:
    _send({key: value for key, value in card_of(profile).items() if key != "report"})


def _send(document: codec.Document) -> None:
    for line in marked_lines(document):
        os.write(_STDERR, line)
