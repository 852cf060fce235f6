"""A task with its own environment, resources and label, laid over the worker template."""

import os

from airflow.sdk import dag, task
from kubernetes.client import models as k8s

LARGER_POD = k8s.V1Pod(
    metadata=k8s.V1ObjectMeta(labels={"team": "analytics"}),
    spec=k8s.V1PodSpec(
        containers=[
            k8s.V1Container(
                name="base",
                env=[k8s.V1EnvVar(name="REPORT_REGION", value="north")],
                resources=k8s.V1ResourceRequirements(requests={"cpu": "250m", "memory": "512Mi"}),
            )
        ]
    ),
)


@dag(schedule=None, tags=["fastpod"])
def overrides():
    @task(executor_config={"pod_override": LARGER_POD})
    def with_override():
        return os.environ["REPORT_REGION"]

    @task
    def without_override(region):
        if region != "north" or "REPORT_REGION" in os.environ:
            raise ValueError("The override must reach its own pod, and no other")

    without_override(with_override())


overrides()
