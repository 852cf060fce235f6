"""Puts the launcher's parts together, and hands each order to the right one."""

from __future__ import annotations

import asyncio
import time

from airflow_fastpod import messages as m
from airflow_fastpod.launcher.api import Api
from airflow_fastpod.launcher.creates import Creator
from airflow_fastpod.launcher.dispatch import Dispatcher
from airflow_fastpod.launcher.disposals import CLEAN_UP, Claiming, Disposal, Hands, Sweeping
from airflow_fastpod.launcher.gates import Gates
from airflow_fastpod.launcher.listing import survey
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.skip_cache import SkipCache
from airflow_fastpod.launcher.tracker import Tracker
from airflow_fastpod.launcher.watch import Watch


class Service:
    def __init__(self, config: m.Configure, connection: m.Connect, reporter: Reporter) -> None:
        self._config = config
        self._reporter = reporter
        self._api = api = Api(
            connection,
            deadline=config.timings.call_deadline,
            headers=config.headers,
            tcp_keepalive=config.tcp_keepalive,
            observe=reporter.observe_call,
        )
        self._dispatcher = Dispatcher(config.max_concurrent_requests, config.max_requests_per_second, reporter)
        self._gates = Gates(config, self._dispatcher.submit, reporter)
        self._skip = SkipCache(reporter.counters, enabled=config.skip_completed)
        self._tracker = Tracker(config.owner, api, self._dispatcher, self._gates, self._skip, reporter)
        self._creator = Creator(config, api, self._dispatcher, self._gates, self._tracker, reporter)
        self._hands = Hands(api, self._tracker, self._dispatcher.lease, reporter, config.delete_options)
        self._watches = [Watch(namespace, config, api, self._tracker, reporter) for namespace in config.namespaces]
        self._surveys: set[asyncio.Task[None]] = set()
        self._being_swept: set[str] = set()

    def obey(self, order: m.Order) -> None:
        submit = self._dispatcher.submit
        match order:
            case m.Create():
                self._creator.add(order)
            case m.Dispose():
                disposal = Disposal(order, self._hands)
                self._creator.when_no_create_in_flight(order.launch, lambda: submit(disposal))
            case m.Cancel():
                self._creator.cancel(order.launch)
            case m.Lease():
                self._dispatcher.lease.renew(order.until)
                self._dispatcher.wake()
            case m.Claim():
                submit(Claiming(order, self._hands))
            case m.Sweep() if order.worker.pod.uid not in self._being_swept:
                submit(Sweeping(order, self._hands, self._being_swept))
            case m.Survey():
                task = asyncio.create_task(survey(order, self._config, self._api, self._reporter))
                self._surveys.add(task)
                task.add_done_callback(self._surveys.discard)
            case m.Compare():
                for pod in order.pods:
                    self._tracker.expect(pod)
                for watch in self._watches:
                    watch.compare()
            case m.Connect():
                self._api.connect(order)

    def tick(self) -> None:
        self._creator.drop_expired()
        self._gates.tidy()
        self._reporter.send_tally(
            {
                **self._gates.gauges(),
                "skip_cache.size": len(self._skip),
                "request_limit": int(self._dispatcher.limit),
            }
        )

    async def close(self, clean_up_seconds: float) -> None:
        """Create nothing more. Pods that are not cleaned up in time are swept by the next scheduler."""
        self._creator.cancel_all()
        for watch in self._watches:
            watch.stop()
        deadline = time.monotonic() + clean_up_seconds
        while self._dispatcher.is_busy_with(CLEAN_UP) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
