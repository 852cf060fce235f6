"""Blocking calls to the API server, made through the launcher's own HTTP code so that they prove it works."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from airflow_fastpod.errors import FastPodError
from airflow_fastpod.launcher.api import Api, Reply, pods_path
from airflow_fastpod.launcher.refusals import Refusal, classify
from airflow_fastpod.messages import Connect
from airflow_fastpod.redaction import redact

_DEADLINE_SECONDS = 35


class KubeError(FastPodError):
    def __init__(self, what: str, reply: Reply) -> None:
        super().__init__(f"Cannot {what}: {reply.summary()}")
        self.status = reply.status


class Kube:
    def __init__(self, connection: Connect) -> None:
        self._connection = connection

    def call(self, method: str, path: str, body: bytes | None = None, **params: str) -> Reply:
        async def once() -> Reply:
            api = Api(self._connection, deadline=_DEADLINE_SECONDS)
            try:
                return await api.call(method, path, body, params=params)
            finally:
                await api.close()

        return asyncio.run(once())

    def items(self, path: str) -> Iterator[Any]:
        """Raises KubeError."""
        params = {"limit": "500"}
        while True:
            reply = self.call("GET", path, None, **params)
            if not reply.ok:
                raise KubeError(f"list {path.rpartition('/')[2]}", reply)
            page = json.loads(reply.body)
            yield from page["items"]
            if not page["metadata"].get("continue"):
                return
            params["continue"] = page["metadata"]["continue"]

    def may(self, verb: str, resource: str, namespace: str) -> bool:
        """Raises KubeError."""
        kind, _, part = resource.partition("/")
        asked = {"verb": verb, "resource": kind, "subresource": part, "namespace": namespace}
        body = json.dumps({"spec": {"resourceAttributes": asked}}).encode()
        reply = self.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", body)
        if not reply.ok:
            raise KubeError("ask the API server for our rights", reply)
        return bool(json.loads(reply.body)["status"]["allowed"])

    def dry_run(self, namespace: str, body: bytes) -> tuple[Refusal, str] | None:
        """Why the server would refuse this pod, if it would. Nothing is created."""
        reply = self.call("POST", pods_path(namespace), body, dryRun="All")
        if reply.ok:
            return None
        refusal, message = classify(reply)
        quoted = None if refusal in (Refusal.QUOTA_FULL, Refusal.NEVER_FITS) else json.loads(body)
        return refusal, f"{reply.summary()}: {redact(message, quoted)}" if reply.status else reply.summary()
