"""Puts the launcher's parts together, and hands each command to the right one."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from airflow_fastpod import protocol
from airflow_fastpod.kube.client import ApiClient
from airflow_fastpod.launcher.admission.cache import EquivalenceCache
from airflow_fastpod.launcher.change_pod import PodChanger
from airflow_fastpod.launcher.create_pod import PodCreator
from airflow_fastpod.launcher.informer.events import explain_slow_starts
from airflow_fastpod.launcher.informer.skip_cache import SkipCache
from airflow_fastpod.launcher.informer.tracker import PodTracker
from airflow_fastpod.launcher.informer.watch import Watch
from airflow_fastpod.launcher.list_pods import list_pods
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.tasks import Clock, spawn
from airflow_fastpod.launcher.work_queue import CLEAN_UP, WARM_POOL, WorkQueue

if TYPE_CHECKING:
    from airflow_fastpod.launcher.warm_pool.service import WarmService


class Service:
    def __init__(
        self, config: protocol.Configure, connection: protocol.Connect, reporter: Reporter, clock: Clock
    ) -> None:
        self._config = config
        self._reporter = reporter
        self._clock = clock
        self._client = client = ApiClient(
            connection,
            deadline=config.timeouts.call_deadline,
            headers=config.headers,
            tcp_keepalive=config.tcp_keepalive,
            on_reply=reporter.record_reply,
        )
        self._queue = queue = WorkQueue(config.max_concurrent_requests, config.max_requests_per_second, reporter, clock)
        self._cache = EquivalenceCache(config, queue.submit, reporter, clock)
        self._skip_cache = SkipCache(reporter.counters, enabled=config.skip_completed, clock=clock)
        self._tracker = tracker = PodTracker(config, client, queue, self._cache, self._skip_cache, reporter)
        self._creator = PodCreator(config, client, queue, self._cache, tracker, reporter, clock)
        self._changer = PodChanger(config, client, queue, tracker, reporter, clock)
        self._warm: WarmService | None = None
        if config.warm.warm_pods:
            # It is imported only here, because its cryptography would add to the memory of every launcher.
            from airflow_fastpod.launcher.warm_pool import service

            self._warm = service.WarmService(config, client, queue, tracker, self._creator, reporter, clock)
        self._watches: dict[tuple[str, bool], Watch] = {}
        spawn("Reading events", explain_slow_starts(client, tracker, reporter, config.timeouts.wait_report / 3))
        for namespace in config.namespaces:
            self._ensure_watch(namespace, is_worker=True)
            if self._warm:
                self._ensure_watch(namespace, is_worker=False)

    def handle(self, command: protocol.Command) -> None:
        if self._warm and self._warm.handles(command):
            return
        match command:
            case protocol.Create():
                self._ensure_watch(command.namespace, is_worker=command.is_worker)
                self._creator.create(command)
            case protocol.ChangePod():
                self._ensure_watch(command.pod.namespace, is_worker=command.pod.is_worker)
                call = self._changer.change(command)
                self._creator.after_create(command.launch, lambda: self._queue.submit(call))
            case protocol.Cancel():
                self._creator.cancel(command.launch)
            case protocol.LaunchPermit():
                self._queue.permit.renew(command.until)
                self._queue.wake()
            case protocol.LimitPods():
                self._queue.pod_limit = command.limit
                self._queue.wake()
            case protocol.SweepPod():
                self._changer.sweep(command)
            case protocol.ListPods():
                for namespace in command.namespaces:
                    spawn("Listing pods", list_pods(command, namespace, self._client, self._reporter))
            case protocol.Resync():
                self._resync(command.pods)
            case protocol.Connect():
                self._connect(command)

    def tick(self) -> None:
        self._cache.tick()
        self._queue.wake()  # creates that wait for clean-up must go on if it has stalled
        self._creator.report_outage()
        gauges: dict[str, float] = {"skip_cache.size": len(self._skip_cache), "request_limit": int(self._queue.limit)}
        if self._warm:
            gauges["warm.idle_pods"] = self._warm.tick()
        heard_at = min((watch.heard_at for watch in self._watches.values()), default=self._clock())
        self._reporter.send_metrics(gauges, len(self._queue), heard_at)

    async def close(self, clean_up_seconds: float) -> None:
        """Create nothing more, and report which creates have left no pod.

        The next scheduler sweeps the pods that are not cleaned up in time.
        """
        if self._warm:
            self._warm.close()
        self._creator.cancel_all()
        for watch in self._watches.values():
            watch.stop()
        deadline = self._clock() + clean_up_seconds
        while self._has_work_left() and self._clock() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._reporter.flush()
        await asyncio.sleep(0.01)  # for the event loop to write it

    def _has_work_left(self) -> bool:
        return self._creator.has_calls_in_flight or any(map(self._queue.is_busy_with, (CLEAN_UP, WARM_POOL)))

    def _ensure_watch(self, namespace: str, *, is_worker: bool) -> None:
        """Start a watch, if there is none. Pods that are no workers need their own, and most schedulers have none."""
        key = ("" if "" in self._config.namespaces else namespace, is_worker)
        if key not in self._watches:
            parts = self._config, self._client, self._tracker, self._reporter, self._clock
            self._watches[key] = Watch(key[0], *parts, is_worker=is_worker)

    def _resync(self, pods: list[protocol.PodRef]) -> None:
        for pod in pods:
            self._ensure_watch(pod.namespace, is_worker=pod.is_worker)
            self._tracker.expect(pod)
        for watch in self._watches.values():
            watch.resync()

    def _connect(self, connection: protocol.Connect) -> None:
        try:
            self._client.connect(connection)
        except OSError as error:  # the files are being rotated, and are sent again when that is done
            self._reporter.warn("certificates", f"The new certificates cannot be used, so the last ones stay: {error}")
