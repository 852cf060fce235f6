"""Reads the last lines of a failed pod's output, before the pod is cleaned up."""

from __future__ import annotations

from airflow_fastpod.kube.client import ApiClient, pods_path
from airflow_fastpod.kube.pod import Pod
from airflow_fastpod.kube.pod_state import pod_state
from airflow_fastpod.redaction import redact_lines

_LINES, _MOST_BYTES, _MOST_CHARACTERS = "30", str(1 << 18), 6000


async def last_output(client: ApiClient, pod: Pod) -> str:
    """Return the output of the container that has failed, or else of the task's, without tokens and env values."""
    name = pod_state(pod).container or pod.task_container.name
    has_restarted = any(
        each.name == name and each.last_state.terminated and each.state.running
        for each in pod.status.container_statuses
    )
    params = {"container": name, "tailLines": _LINES, "limitBytes": _MOST_BYTES, "previous": str(has_restarted).lower()}
    path = f"{pods_path(pod.metadata.namespace, pod.metadata.name)}/log"
    output = await client.request("GET", path, params=params, accept="*/*")
    return redact_lines(output.decode(errors="replace"), pod.secrets(), _MOST_CHARACTERS).strip()
