"""Screen three workers, and train on those that pass. Try it with: airflow dags test gpu_fleet_example"""

from airflow.sdk import DAG, task

from gpucal_flow.airflow import GpuFleetCheck

with DAG("gpu_fleet_example", tags=["example"]):
    # Each worker listens on a queue of its own: airflow celery worker --queues gpu01
    fleet = GpuFleetCheck(queues=["gpu01", "gpu02", "gpu03"], min_passing=2)

    @task
    def train(hosts: list[str]) -> None:
        print(f"Launching on {','.join(hosts)}")  # your launcher

    train(fleet.output["passing"])
