"""Knows the warm pods, keeps the right number of each configuration, and removes those that are in the way.

A new launcher knows none of its predecessor's idle pods. It removes them, and makes its own.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from dataclasses import dataclass

import msgspec
from cachetools import LRUCache, TTLCache

from airflow_fastpod.backoff import backoff
from airflow_fastpod.kube.client import METADATA_ONLY, ApiClient, pods_path
from airflow_fastpod.kube.errors import ApiError, RefusedError
from airflow_fastpod.kube.pod import Pod, decode_pod
from airflow_fastpod.kube.pod_state import pod_state
from airflow_fastpod.labels import OWNER_LABEL
from airflow_fastpod.launcher.informer.tracker import PodTracker
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.tasks import Clock
from airflow_fastpod.launcher.warm_pool import calls
from airflow_fastpod.launcher.work_queue import CLEAN_UP, WARM_POOL, WorkQueue
from airflow_fastpod.options import Options
from airflow_fastpod.protocol import Configure, PodRef, WarmPodConfig, WarmRequest
from airflow_fastpod.warm.claim import release_patch
from airflow_fastpod.warm.demand import Demand
from airflow_fastpod.warm.pods import idle_pod

_START_SECONDS = 360  # the startup probe allows five minutes for the imports
# A claim that follows a finished task this soon needs no release, which would make the kubelet slow to pass it on.
_RELEASE_AFTER_SECONDS = 3
_KUBELET_SYNC_SECONDS = 1
_SHORT_TASK_SECONDS = 5  # a pod that will be reused is replaced only once its task has run this long
# A new pod's imports would take CPU from the task that is starting, so with pods to spare it is created a little later.
_TASK_START_SECONDS = 0.5
_GIVE_WAY_SECONDS = 15  # longer than the time between two probes of a quota
_FIRST_RETRY, _LONGEST_RETRY = 4.0, 300.0


@dataclass(eq=False)
class WarmPod:
    ref: PodRef  # without a UID until the pod has been seen
    config: WarmPodConfig
    secret: str
    created_at: float
    expires_at: float
    is_ready: bool = False
    is_being_patched: bool = False
    is_claimed: bool = False  # from when a claim is decided on until its task has finished
    launch: str = ""  # the launch whose labels the pod has, or is getting
    dag_id: str | None = None
    tasks_run: int = 0
    patched_at: float = -math.inf
    free_since: float = -math.inf
    wait: str = "it has not been created"


class WarmPool:
    def __init__(
        self,
        config: Configure,
        client: ApiClient,
        queue: WorkQueue,
        tracker: PodTracker,
        reporter: Reporter,
        clock: Clock,
    ) -> None:
        self.demand = Demand()
        self._options = Options(**msgspec.structs.asdict(config.warm))
        self._size = config.warm.warm_pods
        self._report_wait_after = config.timeouts.wait_report
        self._client = client
        self._queue = queue
        self._tracker = tracker
        self._reporter = reporter
        self._clock = clock
        self._pods: dict[str, WarmPod] = {}  # by name
        # Pods that are being removed, each with its finished launch. They may still count against a quota.
        self._leaving: TTLCache[str, tuple[PodRef, str]] = TTLCache(10_000, 30, clock)
        self._removals: dict[str, bool] = {}  # whether the pod has changed since its removal began
        self._paused_until: dict[str, float] = {}  # by namespace
        # By configuration: how often its pods have failed in a row, and when to try again.
        self._failures: LRUCache[str, tuple[int, float]] = LRUCache(1000)

    @property
    def idle_pods(self) -> int:
        return sum(pod.is_ready and not pod.is_claimed for pod in self._pods.values())

    def take(self, request: WarmRequest) -> WarmPod | None:
        """Return the best pod for a task, and mark it as claimed. Count a miss if there is none."""
        now = self._clock()
        self.demand.record_task(request.config, now)
        ready = [
            pod
            for pod in self._pods.values()
            if pod.config.key == request.config.key and pod.is_ready and not (pod.is_claimed or pod.is_being_patched)
        ]
        current = [pod for pod in ready if pod.created_at > request.created_after and now < pod.expires_at]
        if usable := [pod for pod in current if pod.dag_id in (None, request.dag_id)]:
            # A fresh pod can serve any DAG, so it is spared unless the others were patched a moment ago.
            pod = min(
                usable, key=lambda pod: (now - pod.patched_at < _KUBELET_SYNC_SECONDS, not pod.dag_id, pod.free_since)
            )
            pod.is_claimed, pod.is_being_patched, pod.patched_at = True, True, now
            return pod
        self._reporter.counters[f"warm.misses:{'other_dag' if current else 'too_old' if ready else 'none_ready'}"] += 1
        # Make room for a pod that this task's successors can use.
        for pod in [min(current, key=lambda pod: pod.free_since)] if current else ready:
            self.remove(pod)
        return None

    def end_claim(self, pod: WarmPod) -> None:
        pod.is_being_patched = False
        self.rebalance()

    def reuse(self, ref: PodRef) -> bool:
        """Take back a pod whose task has finished. Return False if its agent will end by itself."""
        pod, now = self._pods.get(ref.name), self._clock()
        if pod is None or pod.tasks_run >= self._options.warm_pod_max_tasks or not self._tracker.is_live(ref.uid):
            return False
        self._tracker.untrack(ref.uid)
        pod.is_claimed, pod.free_since = False, now
        return True

    def give_way(self, namespace: str) -> bool:
        """Remove the idle pods of a namespace for a while. Return whether any may still count against its quota."""
        self._paused_until[namespace] = self._clock() + _GIVE_WAY_SECONDS
        self.rebalance()
        return any(ref.namespace == namespace for ref, _ in self._leaving.values())

    def observe(self, pod: Pod) -> bool:
        """Take in an event of a warm pod. Return False if the pod serves a task, and so is the tracker's."""
        metadata, is_idle = pod.metadata, OWNER_LABEL in pod.metadata.labels
        known = self._pods.get(metadata.name)
        if known is None:
            is_ours = is_idle or metadata.name in self._leaving
            if is_ours and not metadata.deletion_timestamp:
                self._remove(pod.ref, self._leaving.get(metadata.name, (None, ""))[1])
            return is_ours
        if known.is_claimed:
            return is_idle or pod.launch != known.launch  # an event from before the claim is of no use
        state = pod_state(pod)
        known.ref, known.wait = pod.ref, state.wait.detail if state.wait else "its agent has not become ready"
        if state.ended and not known.tasks_run and state.deletion_grace is None:
            self._record_failure(known.config, f"pod {pod.ref} has ended: {state.detail or 'exit code 0'}")
        if state.ended or state.deletion_grace is not None:
            self.remove(known)
        elif (is_ready := pod.condition("Ready").status == "True") != known.is_ready:
            known.is_ready = is_ready
            self._failures.pop(known.config.key, None)
        return True

    def remove(self, pod: WarmPod, failure: str | None = None) -> None:
        if self._pods.pop(pod.ref.name, None):
            self._remove(pod.ref, pod.launch)
        if failure:
            self._record_failure(pod.config, failure)

    def close(self) -> None:
        self._size = 0
        self.rebalance()

    def rebalance(self) -> None:
        now = self._clock()
        shares = self.demand.shares(self._size, now)
        for pod in list(self._pods.values()):
            self._review(pod, now, is_wanted=bool(shares.get(pod.config)) and not self._is_paused(pod.config, now))
        free = [pod for pod in self._pods.values() if not pod.is_claimed]
        ready = Counter(pod.config for pod in free if pod.is_ready)
        count = Counter(
            pod.config
            for pod in self._pods.values()
            if not pod.is_claimed
            or now - pod.patched_at < self._replacement_delay(pod, ready[pod.config], shares.get(pod.config, 0))
        )
        wanted = [config for config in shares if self._may_create(config, now)]
        while wanted:
            config = max(wanted, key=lambda config: shares[config] - count[config])
            lack = shares[config] - count[config]
            if lack <= 0 or (count.total() >= self._size and (lack < 1 or not free)):
                break
            if count.total() >= self._size:
                self._remove_surplus(free, count, shares)
            self._create(config, now)
            count[config] += 1
            if config.key in self._failures:  # one pod is enough to find out whether it works again
                wanted.remove(config)
        while free and sum(not pod.is_claimed for pod in self._pods.values()) > self._size:
            self._remove_surplus(free, count, shares)

    def _review(self, pod: WarmPod, now: float, *, is_wanted: bool) -> None:
        age = now - pod.created_at
        if pod.is_claimed:
            if not pod.is_being_patched and not self._tracker.is_tracking(pod.ref.uid):
                del self._pods[pod.ref.name]
        elif not pod.is_ready and not pod.tasks_run and age > _START_SECONDS:
            self.remove(pod, f"pod {pod.ref} did not become ready: {pod.wait}")
        elif not is_wanted or now >= pod.expires_at:
            self.remove(pod)
        elif not pod.is_ready and age > self._report_wait_after:
            self._reporter.warn("warm wait", f"Warm pod {pod.ref} is not ready after {age:.0f} s: {pod.wait}")
        elif pod.launch and not pod.is_being_patched and now - pod.free_since > _RELEASE_AFTER_SECONDS:
            pod.is_being_patched = True
            self._queue.submit(calls.PoolCall(WARM_POOL, lambda: self._release(pod)))

    def _replacement_delay(self, pod: WarmPod, ready: int, share: float) -> float:
        """Return how long after its claim a pod still counts toward its configuration's share."""
        if max(pod.tasks_run, 1) < self._options.warm_pod_max_tasks:
            return _SHORT_TASK_SECONDS
        return _TASK_START_SECONDS if ready >= share / 2 else 0

    def _is_paused(self, config: WarmPodConfig, now: float) -> bool:
        # New idle pods could take, bit by bit, the room that a larger pod is waiting for.
        return bool(self._tracker.waiting_for_room) or now < self._paused_until.get(config.namespace, 0)

    def _may_create(self, config: WarmPodConfig, now: float) -> bool:
        if failure := self._failures.get(config.key):
            is_trying = any(pod.config == config and not pod.is_ready for pod in self._pods.values())
            if is_trying or now < failure[1]:
                return False
        return not self._is_paused(config, now)

    def _remove_surplus(
        self, free: list[WarmPod], count: Counter[WarmPodConfig], shares: dict[WarmPodConfig, float]
    ) -> None:
        pod = max(free, key=lambda pod: (count[pod.config] - shares[pod.config], not pod.is_ready, -pod.created_at))
        free.remove(pod)
        count[pod.config] -= 1
        self.remove(pod)

    def _create(self, config: WarmPodConfig, now: float) -> None:
        name, body, secret = idle_pod(config, self._tracker.owner, self._options)
        # Pods that were created together must not all be replaced together.
        expires_at = now + self._options.warm_pod_lifetime * random.uniform(0.9, 1)
        pod = self._pods[name] = WarmPod(PodRef(config.namespace, name, "", False), config, secret, now, expires_at)

        async def create() -> None:
            if name not in self._pods:
                return
            try:
                reply = await self._client.request("POST", pods_path(config.namespace), body, accept=METADATA_ONLY)
                pod.ref = decode_pod(reply).ref
                if name not in self._pods:  # it was removed while the create was on its way
                    self._remove(pod.ref, "")
            except (ApiError, msgspec.DecodeError) as error:
                self._pods.pop(name, None)  # if it exists after all, the watch shows it, and it is removed
                words = (
                    error.describe(msgspec.json.decode(body)) if isinstance(error, ApiError) else "an unreadable reply"
                )
                self._record_failure(config, f"creating one fails with {words.replace(secret, '***')}")

        self._queue.submit(calls.PoolCall(WARM_POOL, create, needs_permit=True))

    async def _release(self, pod: WarmPod) -> None:
        operations = release_patch(pod.ref.uid, self._tracker.owner, pod.launch)
        try:
            await calls.patch(self._client, pod.ref.namespace, pod.ref.name, operations)
        except ApiError:
            self.remove(pod)
        pod.launch, pod.is_being_patched, pod.patched_at = "", False, self._clock()

    def _remove(self, ref: PodRef, finished_launch: str) -> None:
        self._leaving[ref.name] = ref, finished_launch
        if ref.name in self._removals:
            self._removals[ref.name] = True
            return
        self._removals[ref.name] = False

        async def remove() -> None:
            try:
                pod = await self._tracker.fetch(ref)
                if pod and pod.launch not in ("", finished_launch):  # a claim of the last launcher has landed
                    self._leaving.pop(ref.name, None)
                    self._tracker.observe(pod)
                elif pod and not pod.metadata.deletion_timestamp and pod.owner == self._tracker.owner:
                    await calls.remove(self._client, pod, self._tracker.owner, will_see_end=self._size > 0)
            except RefusedError as refusal:
                self._reporter.warn(
                    "warm removal", f"Cannot remove warm pod {ref}: {refusal}. Its agent ends by itself."
                )
            if self._removals.pop(ref.name):
                self._remove(ref, finished_launch)

        self._queue.submit(calls.PoolCall(CLEAN_UP, remove))

    def _record_failure(self, config: WarmPodConfig, why: str) -> None:
        failures, retry_at = self._failures.get(config.key, (0, 0))
        if self._clock() >= retry_at:  # pods that fail together count once
            self._failures[config.key] = (
                failures + 1,
                self._clock() + backoff(failures + 1, _FIRST_RETRY, _LONGEST_RETRY),
            )
        self._reporter.warn(f"warm {config.key}", f"Warm pods cannot start, so tasks start cold for now: {why}")
