"""The calls that create, release and remove the pool's own pods."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable

import msgspec

from airflow_fastpod.kube.client import JSON_PATCH, METADATA_ONLY, ApiClient, pods_path
from airflow_fastpod.kube.errors import NotFoundError
from airflow_fastpod.kube.pod import Pod
from airflow_fastpod.kube.pod_state import pod_state
from airflow_fastpod.launcher.work_queue import Call
from airflow_fastpod.warm.agent import RETIRE
from airflow_fastpod.warm.claim import release_patch, retire_patch
from airflow_fastpod.warm.keys import CLAIM_ANNOTATION, USED_ANNOTATION


class PoolCall(Call):
    def __init__(self, queue: str, work: Callable[[], Awaitable[None]], *, needs_permit: bool = False) -> None:
        super().__init__(queue, "warm")
        self.needs_permit = needs_permit
        self._work = work

    async def run(self) -> None:
        await self._work()


async def patch(client: ApiClient, namespace: str, name: str, operations: bytes) -> None:
    await client.request("PATCH", pods_path(namespace, name), operations, accept=METADATA_ONLY, content_type=JSON_PATCH)


async def delete(client: ApiClient, pod: Pod, grace_seconds: int | None = 1) -> None:
    """Delete a pod, unless it has changed since it was read, as it has if a claim has landed.

    By default its grace period is cut short: it has no task to finish, and a sidecar might take all of it.
    """
    metadata = pod.metadata
    preconditions = {"uid": metadata.uid, "resourceVersion": metadata.resource_version}
    body = msgspec.json.encode({"gracePeriodSeconds": grace_seconds, "preconditions": preconditions})
    with contextlib.suppress(NotFoundError):
        await client.request("DELETE", pods_path(metadata.namespace, metadata.name), body, accept=METADATA_ONLY)


async def remove(client: ApiClient, pod: Pod, owner: str, *, will_see_end: bool) -> None:
    """Get rid of a pod that has no unfinished task.

    A pod that has run a task may still be running its callbacks or uploading its log, so its agent is asked to end
    after that. The pod is deleted when its end is seen.
    """
    metadata = pod.metadata
    if pod_state(pod).ended or not (pod.launch or USED_ANNOTATION in metadata.annotations):
        await delete(client, pod)
        return
    if not pod.launch and not will_see_end:
        # An agent that has seen its release keeps SIGTERM from the last task, which so gets the grace period.
        await delete(client, pod, grace_seconds=None)
        return
    if pod.launch:
        await patch(client, metadata.namespace, metadata.name, release_patch(metadata.uid, owner, pod.launch))
    if metadata.annotations.get(CLAIM_ANNOTATION) != RETIRE:
        await patch(client, metadata.namespace, metadata.name, retire_patch(metadata.uid, owner))
