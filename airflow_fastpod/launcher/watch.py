"""Follows our pods in one namespace: list, watch, resume, and list again when history is lost."""

from __future__ import annotations

import asyncio
import random
import time
from contextlib import aclosing
from typing import Literal

import msgspec

from airflow_fastpod.labels import OWNER_LABEL
from airflow_fastpod.launcher.api import Api, Reply, Status, StreamError, pods_path
from airflow_fastpod.launcher.backoff import backoff
from airflow_fastpod.launcher.listing import ANY_VERSION, NOT_DONE, describe_failure, list_pods
from airflow_fastpod.launcher.pod_view import Pod
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.tracker import Tracker
from airflow_fastpod.messages import Configure

# client-go's spread, so that schedulers started together do not reconnect together.
_WATCH_SECONDS = (300, 600)
# client-go waits up to a minute, but every second that we are blind keeps finished tasks in their slots.
_FIRST_RETRY, _LONGEST_RETRY = 0.4, 8.0


class _PodEvent(msgspec.Struct, gc=False):
    type: str
    object: Pod


class _ErrorEvent(msgspec.Struct):
    type: Literal["ERROR"]  # a pod that we cannot read must not pass for lost history
    object: Status


_decode_event = msgspec.json.Decoder(_PodEvent).decode


class Watch:
    def __init__(self, namespace: str, config: Configure, api: Api, tracker: Tracker, reporter: Reporter) -> None:
        self._namespace = namespace
        self._config = config
        self._api = api
        self._tracker = tracker
        self._reporter = reporter
        self._selector = f"{OWNER_LABEL}={config.owner},{NOT_DONE}"
        self._version = ANY_VERSION
        self._must_list = True
        self._listed_before = False
        self._task = asyncio.create_task(self._run())

    def compare(self) -> None:
        """List again at once."""
        self._task.cancel()
        self._must_list = self._listed_before = True
        self._task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        failures = 0
        while True:
            began, version, at_least = time.monotonic(), self._version, 0.0
            try:
                if self._must_list:
                    await self._list()
                    version = self._version
                await self._follow()
            except Exception as error:
                reply = error.reply if isinstance(error, StreamError) else None
                # After an event that we could not take in, only a list shows what it held.
                self._must_list |= reply is None or reply.status in (410, 504)
                at_least = min(reply.retry_after, _LONGEST_RETRY) if reply else 0
                if reply is None or reply.status != 410:
                    where = self._namespace or "the cluster"
                    self._reporter.warn("watch", f"The watch on {where} broke ({describe_failure(error)}). Resuming.")
            # The server ends a watch that falls behind a burst. That one is resumed without delay.
            healthy = self._version != version or time.monotonic() - began > _LONGEST_RETRY
            failures = 0 if healthy and not self._must_list else failures + 1
            await asyncio.sleep(at_least + (backoff(failures, _FIRST_RETRY, _LONGEST_RETRY) if failures else 0))

    async def _list(self) -> None:
        listed: set[str] = set()

        def visit(pod: Pod) -> None:
            listed.add(pod.metadata.uid)
            self._tracker.observe(pod, by_comparison=self._listed_before)

        self._version = await list_pods(self._api, self._namespace, self._selector, self._version, visit)
        # Taken after the list: a pod created while it was on its way may already be gone from it.
        self._tracker.missing_from_list(self._tracker.uids_in(self._namespace) - listed)
        self._must_list, self._listed_before = False, True

    async def _follow(self) -> None:
        params = {
            "watch": "true",
            "labelSelector": self._selector,
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(self._config.watch_seconds or random.randint(*_WATCH_SECONDS)),
        }
        stream = self._api.stream(pods_path(self._namespace), params, self._config.timings.watch_silence)
        async with aclosing(stream) as batches:
            async for lines in batches:
                for line in filter(None, lines):
                    self._take(line)

    def _take(self, line: bytes) -> None:
        try:
            event = _decode_event(line)
        except msgspec.ValidationError:  # an ERROR event holds a Status, whose `status` is a string
            status = msgspec.json.decode(line, type=_ErrorEvent).object
            raise StreamError(Reply(status.code or 410, msgspec.json.encode(status))) from None
        if event.type == "ERROR":
            raise StreamError(Reply(410, b""))
        if event.type == "DELETED":
            self._tracker.left_watch(event.object)
        elif event.type != "BOOKMARK":
            self._tracker.observe(event.object)
        self._version = event.object.metadata.resource_version
