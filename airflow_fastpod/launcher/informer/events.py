"""Looks in Kubernetes events for the reason why a pod has a node, but does not start."""

from __future__ import annotations

import asyncio

from airflow_fastpod.kube.client import ApiClient
from airflow_fastpod.kube.errors import ApiError
from airflow_fastpod.kube.events import waits_from_events
from airflow_fastpod.launcher.informer.tracker import PodTracker
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.protocol import PodRef


async def explain_slow_starts(client: ApiClient, tracker: PodTracker, reporter: Reporter, period: float) -> None:
    """Run for ever. Events are read only while some pod has been starting for a whole period."""
    earlier: set[PodRef] = set()
    while True:
        await asyncio.sleep(period)
        starting = tracker.starting_pods()
        for namespace in {pod.namespace for pod in starting & earlier}:
            try:
                waits = await waits_from_events(client, namespace)
            except ApiError as error:
                reporter.warn(
                    "events", f"The events in {namespace} cannot be read, so some waits lack a reason: {error}"
                )
            except Exception as error:
                reporter.warn_of_retry("Reading events", error)
            else:
                for pod in starting:
                    if pod.uid in waits:
                        tracker.explain_wait(pod.uid, waits[pod.uid])
        earlier = starting
