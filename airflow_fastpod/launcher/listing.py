"""Paged lists of pods, by client-go's rules."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import msgspec

from airflow_fastpod import labels
from airflow_fastpod.launcher.api import Api, StreamError, pods_path
from airflow_fastpod.launcher.backoff import backoff
from airflow_fastpod.launcher.pod_view import Pod, PodList
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.messages import Configure, Found, Survey, Worker
from airflow_fastpod.redaction import explain

ANY_VERSION, NEWEST_VERSION = "0", ""
NOT_DONE = f"{labels.DONE_LABEL}!=True"
_PAGE_SIZE = "500"
_decode_list = msgspec.json.Decoder(PodList).decode


async def list_pods(api: Api, namespace: str, selector: str, version: str, visit: Callable[[Pod], None]) -> str:
    """Visit every pod, as of `version` or later, and return the list's version. Raises StreamError."""
    everything = {"labelSelector": selector}
    params = {**everything, "limit": _PAGE_SIZE}
    if version:
        params |= {"resourceVersion": version, "resourceVersionMatch": "NotOlderThan"}
    while True:
        reply = await api.call("GET", pods_path(namespace), params=params)
        if reply.status == 410 and "continue" in params:
            params = everything  # history was compacted between two pages
            continue
        if reply.status in (410, 504) and "resourceVersion" in params:  # too old, or too new for this server
            params = {**everything, "limit": _PAGE_SIZE}
            continue
        if not reply.ok:
            raise StreamError(reply)
        page = _decode_list(reply.body)
        for pod in page.items or ():
            visit(pod)
        if not page.metadata.next_page:
            return page.metadata.resource_version
        params = {**everything, "limit": _PAGE_SIZE, "continue": page.metadata.next_page}


async def survey(order: Survey, config: Configure, api: Api, reporter: Reporter) -> None:
    """Report every scheduler's worker pods, but only from complete lists."""
    selector = f"{labels.EXECUTOR_LABEL}=True,{labels.OWNER_LABEL},{NOT_DONE}"
    selector += f",{labels.OWNER_LABEL}!={config.owner}" if order.leftovers else f",!{labels.REVOKED_LABEL}"
    workers: dict[str, Worker] = {}

    def visit(pod: Pod) -> None:
        if (worker := pod.as_worker()) and (worker.state.ended or not order.leftovers):
            workers[worker.pod.uid] = worker

    async def cover(namespace: str) -> None:
        failures = 0
        while True:
            try:
                await list_pods(api, namespace, selector, ANY_VERSION if order.leftovers else NEWEST_VERSION, visit)
                return
            except Exception as error:
                failures += 1
                reporter.warn("survey", f"Cannot list worker pods ({describe_failure(error)}). Trying again.")
                await asyncio.sleep(backoff(failures, 0.2, 10))

    await asyncio.gather(*map(cover, config.namespaces))
    reporter.send(Found(order.id, list(workers.values())))


def describe_failure(error: Exception) -> str:
    return error.reply.summary() if isinstance(error, StreamError) else explain(error)
