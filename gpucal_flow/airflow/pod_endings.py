"""How a pod ended, from its status, and what that makes of its last update."""

from dataclasses import replace
from typing import Any

from gpucal_flow.airflow.pod_spec import VOLUME, container_of
from gpucal_flow.health.check.run import refusal
from gpucal_flow.model.failure import RootError
from gpucal_flow.result import Profile, recording_of, with_failure_cause, with_totals
from gpucal_flow.util.errors import one_line
from gpucal_flow.wrapper.launch import SHELL

# A page shows each of these after "It ended with".
_KILL = "a kill by Kubernetes."
STOPPED = RootError("AirflowTaskTerminated", "stopped")
TIMED_OUT = RootError("AirflowTaskTimeout", "task-timeout")
POD_DELETED = RootError(f"{_KILL} The pod was deleted", "pod-deleted")
_OOM_KILLED = RootError(f"{_KILL} The pod was OOMKilled", "pod-oom-killed")
_PAST_DEADLINE = RootError(f"{_KILL} The pod exceeded its activeDeadlineSeconds", "pod-deadline")
# The kubelet's reasons for ending a pod under pressure, for a critical pod, and as its node shuts down.
_EVICTIONS = ("Evicted", "Preempting", "Terminated", "Shutdown")
# How containerd, Docker and CRI-O say that a container's first program could not be run.
_START_ERRORS = ("StartError", "ContainerCannotRun", "CreateContainerError", "RunContainerError")


def ending_of(pod: Any, name: str) -> RootError | None:
    """What Kubernetes did to end the pod or that container, if it did anything."""
    status, terminated = pod.status, _state(pod, name, "terminated")
    disruptions = [c for c in status.conditions or () if (c.type, c.status) == ("DisruptionTarget", "True")]
    if terminated and terminated.reason == "OOMKilled":
        return _OOM_KILLED
    if status.reason == "DeadlineExceeded":
        return _PAST_DEADLINE
    if evicted := (status if status.reason in _EVICTIONS else next(iter(disruptions), None)):
        return RootError(one_line(f"{_KILL} The pod was evicted: {evicted.message or evicted.reason}"), "pod-evicted")
    return POD_DELETED if pod.metadata.deletion_timestamp else None


def is_running(pod: Any, name: str) -> bool:
    return _state(pod, name, "running") is not None


def lacks_shell(pod: Any, name: str) -> bool:
    """Whether that container never started, for want of the shell that we put before its command."""
    state, container = _state(pod, name, "terminated") or _state(pod, name, "waiting"), container_of(pod, name)
    is_wrapped = any(mount.name == VOLUME for mount in container.volume_mounts or ()) and container.command[0] == SHELL
    return bool(is_wrapped and state and state.reason in _START_ERRORS and SHELL in (state.message or ""))


def _state(pod: Any, name: str, kind: str) -> Any:
    statuses = (status for status in pod.status.container_statuses or () if status.name == name and status.state)
    return next((getattr(status.state, kind) for status in statuses), None)


def is_final(profile: Profile | None) -> bool:
    """A check that passed is not: the work comes after it."""
    if profile is None or (recording := recording_of(profile)).state == "running":
        return False
    return not recording.is_check or bool(refusal(profile))


def concluded(last: Profile, ending: RootError | None, has_succeeded: bool) -> Profile:
    """The pod's last update, with what only Kubernetes and Airflow know of how it ended."""
    recording = recording_of(last)
    if has_succeeded:  # though its last lines may be lost, and a skip has an exit code
        finished = replace(recording, state="finished", error=None, root_error=None)
        return last if recording.state == "finished" else with_failure_cause(finished, last.findings)
    if not is_final(last):
        recording = replace(recording, state="interrupted")
    elif ending is None or recording.state != "failed":
        return last
    if ending:
        recording = replace(recording, error=ending.text, root_error=ending)
    return with_failure_cause(recording, last.findings)


def on_node(profile: Profile, node: str | None) -> Profile:
    """With the host that Kubernetes names. `on_unhealthy` may drain it, so a line of the log must not choose it."""
    recording = recording_of(profile)
    if node in (None, recording.host.name):
        return profile
    placed = replace(recording, host=replace(recording.host, name=node))
    return with_totals(Profile(placed, profile.findings), profile.totals)
