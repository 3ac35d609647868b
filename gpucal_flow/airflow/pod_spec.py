"""Wraps the command of a pod's container."""

from typing import Any

from kubernetes.client import V1EmptyDirVolumeSource, V1EnvVar, V1Volume, V1VolumeMount

from gpucal_flow.util.errors import GpucalError
from gpucal_flow.wrapper.container import WrapperConfig
from gpucal_flow.wrapper.launch import is_ours, launch_for

# A volume, because the image's own folders may be read-only, or not its user's.
VOLUME, FOLDER = "gpucal-wrapper", "/.gpucal"


def container_of(pod: Any, name: str) -> Any:
    return next(container for container in pod.spec.containers if container.name == name)


def wrap(pod: Any, name: str, config: WrapperConfig) -> None:
    """Put the wrapper before that container's command. The user's words stay words of their own, for `$(VAR)`."""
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


def _escaped(text: str) -> str:
    """The kubelet turns `$$` into `$`, and `$(NAME)` into a value."""
    return text.replace("$", "$$")


def hide_wrapper(pod: Any) -> None:
    """Drop our variables from a pod that may be printed: they hold half a megabyte."""
    for container in pod.spec.containers if pod and pod.spec else ():
        container.env = container.env and [variable for variable in container.env if not is_ours(variable.name)]
