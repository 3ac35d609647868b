"""Work that runs in a pod, a container or over SSH: gpucal must run there, and the operator returns its profile.

Each image or host needs gpucal-flow installed. These tasks have been parsed by Airflow, and never run.
"""

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.docker.operators.docker import DockerOperator
from airflow.providers.ssh.operators.ssh import SSHOperator
from airflow.sdk import DAG
from docker.types import DeviceRequest
from kubernetes.client import V1ResourceRequirements

with DAG("gpu_remote_example", tags=["example"]):
    KubernetesPodOperator(
        task_id="in_a_pod",
        image="my-training-image",
        cmds=["gpucal", "run", "--xcom", "/airflow/xcom/return.json", "--", "python", "train.py"],
        container_resources=V1ResourceRequirements(limits={"nvidia.com/gpu": "1"}),
        do_xcom_push=True,
    )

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
