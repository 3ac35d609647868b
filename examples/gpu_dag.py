"""A gate, a profiled operator and a mapped TaskFlow task. Try it with: airflow dags test gpu_example"""

import time

from airflow.sdk import DAG, task

from gpucal_flow.airflow import GpuCheckOperator


def train(seconds: float) -> str:
    time.sleep(seconds)  # your training loop
    return "model.pt"


with DAG("gpu_example", params={"free_gib": 4}, tags=["example"]):
    gate = GpuCheckOperator(task_id="gate", min_gpus=1, min_compute_capability="7.0")

    trained = GpuCheckOperator(
        task_id="train",
        min_free_memory_gib="{{ params.free_gib }}",
        python_callable=train,
        op_kwargs={"seconds": 3},
    )

    @task.gpu_profile(interval=0.5)
    def evaluate(model: str, dataset: str) -> str:
        time.sleep(1)  # your evaluation
        return f"{model} on {dataset}"

    gate >> trained
    evaluate.partial(model=trained.output).expand(dataset=["validation", "test"])
