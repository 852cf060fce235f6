"""Three tasks behind a quota with room for one. They take turns, and none fails.

`fastpod demo` sets the quota up. Elsewhere: kubectl create quota scratch --hard=requests.ephemeral-storage=1Gi
"""

from airflow.sdk import dag, task
from kubernetes.client import models as k8s

SCRATCH = k8s.V1ResourceRequirements(requests={"ephemeral-storage": "1Gi"})
NEEDS_SCRATCH = k8s.V1Pod(spec=k8s.V1PodSpec(containers=[k8s.V1Container(name="base", resources=SCRATCH)]))


@dag(schedule=None, tags=["fastpod"])
def quota_wait():
    @task(executor_config={"pod_override": NEEDS_SCRATCH})
    def sort_on_disk(part):
        return part

    sort_on_disk.expand(part=["a", "b", "c"])


quota_wait()
