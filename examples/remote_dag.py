"""Work that runs in a pod, a container or over SSH, where the GPU is not the worker's.

A pod's image needs only Python. A container or an SSH host needs gpucal-flow installed, and its operator returns the
profile if the work succeeds. The container's command has been run, but not under Docker.
"""

from airflow.providers.docker.operators.docker import DockerOperator
from airflow.providers.ssh.operators.ssh import SSHOperator
from airflow.sdk import DAG, task
from docker.types import DeviceRequest
from kubernetes.client import V1ResourceRequirements

from gpucal_flow.airflow import GpuPodOperator

ONE_GPU = V1ResourceRequirements(limits={"nvidia.com/gpu": "1"})

with DAG("gpu_remote_example", tags=["example"]):
    # In place of KubernetesPodOperator. The GPU is checked first, and a job that hangs is stopped.
    GpuPodOperator(
        task_id="in_a_pod",
        image="my-training-image",
        cmds=["python", "train.py"],
        container_resources=ONE_GPU,
        deferrable=True,
        gpu_profile={"min_free_memory_gib": 20, "stop_on": "hang"},
    )

    # In place of @task.kubernetes.
    @task.gpu_pod(image="my-training-image", container_resources=ONE_GPU, do_xcom_push=True)
    def function_in_a_pod():
        import torch

        return torch.ones(8, device="cuda").sum().item()

    function_in_a_pod()

    # This operator returns the container's last line of output.
    DockerOperator(
        task_id="in_a_container",
        image="my-training-image",
        command=["sh", "-c", "exec gpucal run --xcom /dev/stdout -- python train.py 2>&1"],
        device_requests=[DeviceRequest(count=1, capabilities=[["gpu"]])],
    )

    # This one returns all of standard output, so the work's own goes to standard error.
    SSHOperator(
        task_id="over_ssh",
        ssh_conn_id="gpu_host",
        command="gpucal run --xcom /dev/stdout -- sh -c 'exec python train.py >&2'",
        cmd_timeout=None,
    )
