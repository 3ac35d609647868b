"""What Airflow's provider manager is told about us, the [gpucal] config section included."""

from typing import Any

from gpucal_flow.version import __version__

# name: (description, example)
OPTIONS = {
    "interval": ("Seconds between readings, for tasks that do not say. The default is 1.", "0.5"),
    "torch": ("Whether to time PyTorch's steps, for tasks that do not say. The default is True.", "False"),
    "stacks": ("Whether to look at what the code does while the GPUs idle or hang. The default is True.", "False"),
    "hang_after_s": ("Seconds without progress that make a hang. The default is 300.", "600"),
    "stop_on": ("End a profiled task on any of: hang, idle. Comma-separated. The default is neither.", "hang"),
    "idle_after_s": (
        "Seconds for which all of a task's GPUs must idle for stop_on = idle. The default is 1800.",
        "900",
    ),
    "on_finding": ("A function to call with each new warning or failure, as module:function.", "alerts:notify"),
    "export": ("Also send profiles to any of: otlp, mlflow, wandb. Comma-separated.", "otlp"),
    "artifact_path": ("Where full profiles and their pages are stored, for tasks that do not say.", "s3://bucket/gpu"),
    "conn_id": ("The connection for artifact_path.", "aws_default"),
    "profile_queues": ("Profile every task on these queues, without editing its DAG. Comma-separated.", "gpu,a100"),
    "profile_pools": ("Profile every task in these pools. Comma-separated.", "gpu"),
    "profile_dag_tags": ("Profile every task of DAGs with one of these tags. Comma-separated.", "gpu"),
    "skip_operators": ("More operator classes that those three leave alone. Comma-separated.", "SlurmOperator"),
}


def get_provider_info() -> dict[str, Any]:
    options = {
        name: {"description": text, "version_added": "0.1.0", "type": "string", "example": example, "default": ""}
        for name, (text, example) in OPTIONS.items()
    }
    return {
        "package-name": "gpucal-flow",
        "name": "gpucal",
        "description": "Checks and profiles the GPUs of Airflow tasks.",
        "versions": [__version__],
        "task-decorators": [
            {"name": "gpu_profile", "class-name": "gpucal_flow.airflow.decorators.gpu_profile_task"},
            {"name": "gpu_pod", "class-name": "gpucal_flow.airflow.pod_decorator.gpu_pod_task"},
        ],
        "config": {"gpucal": {"description": "GPU profiling by gpucal.", "options": options}},
    }
