"""Lists the pods of all schedulers, for adoption and for the sweep."""

from __future__ import annotations

import asyncio
import itertools

from airflow_fastpod.backoff import backoff
from airflow_fastpod.kube.client import ANY_VERSION, NEWEST_VERSION, ApiClient, pods_path
from airflow_fastpod.kube.pod import Pod
from airflow_fastpod.kube.pod_state import listed_pod
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.protocol import ListedPod, ListPods, PodsListed

_MOST_SWEEP_TRIES = 6


async def list_pods(command: ListPods, namespaces: tuple[str, ...], client: ApiClient, reporter: Reporter) -> None:
    """Report the matching pods once every namespace has given a complete list."""
    found: dict[str, ListedPod] = {}
    version = ANY_VERSION if command.only_ended else NEWEST_VERSION

    def visit(pod: Pod) -> None:
        if (listed := listed_pod(pod)) and (listed.state.ended or not command.only_ended):
            found[listed.pod.uid] = listed

    async def list_namespace(namespace: str) -> None:
        for failures in range(1, _MOST_SWEEP_TRIES + 1) if command.only_ended else itertools.count(1):
            try:
                await client.list(pods_path(namespace), Pod, visit, version=version, labelSelector=command.selector)
                return
            except Exception as error:
                reporter.warn_of_retry("Listing worker pods", error)
                await asyncio.sleep(backoff(failures, 0.2, 10))

    await asyncio.gather(*map(list_namespace, command.namespaces or namespaces))
    reporter.send(PodsListed(command.id, list(found.values())))
