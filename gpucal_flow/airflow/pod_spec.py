"""Wraps the command of a pod's container."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kubernetes.client import V1EmptyDirVolumeSource, V1EnvVar, V1Volume, V1VolumeMount

from gpucal_flow.airflow.pod_requests import name_the_node
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.wrapper.container import WrapperConfig
from gpucal_flow.wrapper.launch import is_ours, launch_for

# A volume, because the image's own folders may be read-only, or not its user's.
VOLUME, FOLDER = "gpucal-wrapper", "/.gpucal"


def container_of(pod: Any, name: str) -> Any:
    return next(container for container in pod.spec.containers if container.name == name)


def wrap(pod: Any, name: str, config: WrapperConfig) -> dict[str, str]:
    """Put the wrapper before that container's command. Returns the archive, for `sending_archive`.

    The user's words stay words of their own, for `$(VAR)`.
    """
    container = container_of(pod, name)
    if not container.command:
        raise GpucalError("the image's entry point is not known here; give it as cmds")
    if pod.spec.os and pod.spec.os.name == "windows":
        raise GpucalError("it is a Windows pod")
    launch = launch_for(container.command[0], config, FOLDER)
    variables = [V1EnvVar(name=name, value=_escaped(value)) for name, value in launch.variables.items()]
    mount = V1VolumeMount(name=VOLUME, mount_path=FOLDER)
    pod.spec.volumes = [*(pod.spec.volumes or ()), V1Volume(name=VOLUME, empty_dir=V1EmptyDirVolumeSource())]
    container.volume_mounts = [*(container.volume_mounts or ()), mount]
    container.env = [*(container.env or ()), *variables]
    container.command = [launch.command[0], *map(_escaped, launch.command[1:]), *container.command]
    name_the_node(container)
    return launch.archive


@contextlib.contextmanager
def sending_archive(client: Any, name: str, archive: dict[str, str]) -> Iterator[None]:
    """Add the archive to the pod that a CoreV1Api creates. The operator logs a pod that is refused, as by a quota."""
    create = client.create_namespaced_pod

    def create_with_archive(*, body: dict[str, Any], **options: Any) -> Any:
        container = next(container for container in body["spec"]["containers"] if container["name"] == name)
        container["env"] += [{"name": key, "value": value} for key, value in archive.items()]
        return create(body=body, **options)

    client.create_namespaced_pod = create_with_archive
    try:
        yield
    finally:
        client.create_namespaced_pod = create


def _escaped(text: str) -> str:
    """The kubelet turns `$$` into `$`, and `$(NAME)` into a value."""
    return text.replace("$", "$$")


def hide_wrapper(pod: Any) -> None:
    """Drop our variables from a pod that may be printed: they hold half a megabyte."""
    for container in pod.spec.containers if pod and pod.spec else ():
        container.env = container.env and [variable for variable in container.env if not is_ours(variable.name)]
