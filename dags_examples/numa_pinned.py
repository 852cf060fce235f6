"""A task that asks for two CPUs of its own on one NUMA node.

Every container of its pod needs cpu and memory limits equal to its requests, and the cluster needs what
`[fastpod] numa_profile` names:

- topology-aware: scheduler-plugins' NodeResourceTopologyMatch, its CRD and a per-node exporter, and kubelets
  with the static CPU policy and the topology policy single-numa-node.
- volcano: the numa-aware plugin, Volcano's resource-exporter, and kubelets with the static CPU policy and the
  very topology policy that the task asks for.
- koordinator: koord-scheduler and koordlet. To pin CPUs, also a priorityClassName valued 9000 to 9999.
- nri: a container runtime with NRI on, and the topology-aware resource policy plugin.

No profile has been run against its real consumer, or on NUMA hardware. `fastpod demo` uses the nri profile,
which shows the annotation on the pod, and pins nothing.
"""

import os

from airflow.sdk import dag, task
from kubernetes.client import models as k8s

PINNING_KEY = k8s.V1ObjectFieldSelector(
    field_path="metadata.annotations['prefer-shared-cpus.resource-policy.nri.io/pod']"
)
GUARANTEED = k8s.V1Container(
    name="base",
    resources=k8s.V1ResourceRequirements(limits={"cpu": "2", "memory": "1Gi"}),
    env=[k8s.V1EnvVar(name="PREFER_SHARED_CPUS", value_from=k8s.V1EnvVarSource(field_ref=PINNING_KEY))],
)


@dag(schedule=None, tags=["fastpod"])
def numa_pinned():
    @task(
        executor_config={
            "pod_override": k8s.V1Pod(spec=k8s.V1PodSpec(containers=[GUARANTEED])),
            "fastpod": {"numa": "single-numa-node"},
        }
    )
    def crunch():
        return {"cpus": sorted(os.sched_getaffinity(0)), "prefer_shared_cpus": os.environ["PREFER_SHARED_CPUS"]}

    crunch()


numa_pinned()
