"""Gives a task a warm pod with one patch. If that does not work at once, the task starts cold."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from airflow_fastpod.kube.client import JSON_PATCH, ApiClient, pods_path
from airflow_fastpod.kube.errors import ApiError, NotFoundError, RefusedError
from airflow_fastpod.kube.pod import Pod, decode_pod
from airflow_fastpod.launcher.informer.tracker import PodTracker
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.warm_pool import calls
from airflow_fastpod.launcher.warm_pool.pool import WarmPod, WarmPool
from airflow_fastpod.launcher.work_queue import Call, WorkQueue
from airflow_fastpod.protocol import Create, CreateEnded, WarmRequest
from airflow_fastpod.warm.claim import WorkloadTooLargeError, claim_patch

_PATCH_SECONDS = 2  # about what a cold start takes


class _Claim(Call):
    needs_permit = gives_task_a_pod = True

    def __init__(self, command: Create, request: WarmRequest, claimer: PodClaimer) -> None:
        super().__init__("Claiming a warm pod", priority=command.priority)
        self.command, self.request = command, request
        self.pod: WarmPod | None = None
        self.finished_launch = ""  # whose labels the pod still had
        self.cancelled = False
        self._claimer = claimer

    async def run(self) -> None:
        await self._claimer.attempt(self)


class PodClaimer:
    def __init__(
        self,
        pool: WarmPool,
        client: ApiClient,
        queue: WorkQueue,
        tracker: PodTracker,
        reporter: Reporter,
        start_cold: Callable[[Create], None],
    ) -> None:
        self._pool = pool
        self._client = client
        self._queue = queue
        self._tracker = tracker
        self._reporter = reporter
        self._start_cold = start_cold
        self._open: dict[str, _Claim] = {}

    def claim(self, command: Create, request: WarmRequest) -> None:
        claim = self._open[command.launch] = _Claim(command, request, self)
        self._queue.submit(claim)

    def cancel(self, launch: str) -> None:
        if claim := self._open.get(launch):
            claim.cancelled = True
            if claim.pod is None:
                self._end(claim, None)

    def cancel_all(self) -> None:
        for launch in list(self._open):
            self.cancel(launch)

    async def attempt(self, claim: _Claim) -> None:
        """Send the claim. If this raises, the next attempt goes on finding out what became of it."""
        if claim.pod is None and claim.cancelled:
            return
        if claim.pod:
            self._end(claim, await self._resolve(claim, claim.pod))
        elif pod := self._pool.take(claim.request):
            claim.pod, claim.finished_launch, pod.launch = pod, pod.launch, claim.command.launch
            self._end(claim, await self._send(claim, pod))
        else:
            self._end(claim, None)

    async def _send(self, claim: _Claim, pod: WarmPod) -> Pod | None:
        """Return the pod if it has taken the claim, and None if it surely never will."""
        cold = decode_pod(claim.command.body)
        keys, workload = (
            (cold.metadata.labels, cold.metadata.annotations),
            msgspec.json.decode(cold.task_container.args)[-1],
        )
        try:
            operations = claim_patch(
                pod.ref.uid, self._tracker.owner, pod.secret, *keys, workload, previous_launch=claim.finished_launch
            )
        except WorkloadTooLargeError:
            pod.is_claimed = pod.is_being_patched = False
            pod.launch, claim.pod = claim.finished_launch, None
            self._reporter.counters["warm.misses:too_large"] += 1
            return None
        path = pods_path(pod.ref.namespace, pod.ref.name)
        try:
            request = self._client.request("PATCH", path, operations, content_type=JSON_PATCH)
            return decode_pod(await asyncio.wait_for(request, _PATCH_SECONDS))
        except RefusedError as refusal:
            pod.launch = claim.finished_launch
            if not isinstance(refusal, NotFoundError) and refusal.status != 422:  # which is a failed test
                self._pool.remove(pod, f"claiming one fails with {refusal}")
            return None
        except (ApiError, asyncio.TimeoutError):
            return await self._resolve(claim, pod)

    async def _resolve(self, claim: _Claim, pod: WarmPod) -> Pod | None:
        """Find out whether a claim whose reply was lost has landed. If not, see to it that it never can."""
        found = await self._tracker.fetch(pod.ref)
        if found and found.launch == claim.command.launch:
            return found
        if found:
            # If this is refused, Airflow itself still lets only one pod start the task.
            with contextlib.suppress(RefusedError):
                await calls.delete(self._client, found)
        return None

    def _end(self, claim: _Claim, claimed: Pod | None) -> None:
        del self._open[claim.command.launch]
        pod = claim.pod
        if pod and claimed:
            pod.dag_id, pod.tasks_run, pod.is_ready = claim.request.dag_id, pod.tasks_run + 1, True
            self._reporter.counters["warm.hits"] += 1
            if not self._tracker.has_seen(pod.ref.uid):  # else the watch has got further already
                self._tracker.observe(claimed)
        else:
            if pod:
                pod.launch = claim.finished_launch
                self._reporter.counters["warm.misses:claim_failed"] += 1
                self._pool.remove(pod)
            if claim.cancelled:
                self._reporter.send(CreateEnded(claim.command.launch))
            else:
                self._start_cold(claim.command)
        if pod:
            self._pool.end_claim(pod)
