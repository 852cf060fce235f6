"""The stand-in for a kubelet. It runs each worker pod's task as a local process, or only records its success.

Sidecars, init containers, images and volumes are ignored.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import os
import re
import signal
import ssl
import sys
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import asyncpg
import msgspec
from aiohttp import web

from airflow_fastpod.launcher.api import METADATA_ONLY, Api, StreamError, pods_path
from airflow_fastpod.messages import Connect
from airflow_fastpod.sandbox.processes import die_with_parent

_WORKER_COMMAND = ["python", "-m", "airflow.sdk.execution_time.execute_workload"]
_FIELD = re.compile(r"metadata\.(\w+)(?:\['(.+)'])?")
_CALLS_IN_FLIGHT = 32


class Node:
    """Follows pods, and reports what `run` makes of each."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._calls = asyncio.Semaphore(_CALLS_IN_FLIGHT)
        self._taken: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, pod: Any) -> None:
        raise NotImplementedError

    def stop(self, uid: str) -> bool:
        """Ask a pod that is being deleted to end. False if nothing of it runs."""
        return False

    async def follow(self, namespace: str, selector: dict[str, str]) -> None:
        path = pods_path(namespace)
        while True:
            listing = await self._api.call("GET", path, params=selector)
            if listing.ok:
                print("watching", flush=True)
                page = msgspec.json.decode(listing.body)
                for pod in page["items"]:
                    self._consider(pod)
                params = {**selector, "watch": "true", "resourceVersion": page["metadata"]["resourceVersion"]}
                with contextlib.suppress(StreamError):
                    async for lines in self._api.stream(path, params, silence=600):
                        for event in map(msgspec.json.decode, lines):
                            if event["type"] == "DELETED":
                                self._taken.discard(event["object"]["metadata"]["uid"])
                            elif event["type"] != "ERROR":
                                self._consider(event["object"])
            await asyncio.sleep(0.1)

    async def report(self, pod: Any, exit_code: int | None, message: str | None = None) -> None:
        """`exit_code` is None for a pod that runs."""
        main = pod["spec"]["containers"][0]
        state: dict[str, Any] = {"running": {}}
        phase = "Running"
        if exit_code is not None:
            state = {"terminated": {"exitCode": exit_code, "reason": "Error" if exit_code else "Completed"}}
            phase = "Failed" if exit_code else "Succeeded"
        container = {"name": main["name"], "image": main["image"], "imageID": "", "restartCount": 0, "state": state}
        status = {"phase": phase, "message": message, "containerStatuses": [{**container, "ready": exit_code is None}]}
        await self._send("PATCH", pod, "/status", {"status": status})

    def _consider(self, pod: Any) -> None:
        uid = pod["metadata"]["uid"]
        if pod["metadata"].get("deletionGracePeriodSeconds"):
            if not self.stop(uid):
                self._spawn(self._send("DELETE", pod, "", {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}))
        elif uid not in self._taken and pod["status"].get("phase") == "Pending":
            self._taken.add(uid)
            self._spawn(self.run(pod))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _send(self, method: str, pod: Any, suffix: str, body: Any) -> None:
        path = pods_path(pod["metadata"]["namespace"], pod["metadata"]["name"]) + suffix
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        payload = msgspec.json.encode(body)
        async with self._calls:
            for _ in range(100):
                if not (await self._api.call(method, path, payload, accept=METADATA_ONLY, content_type=kind)).passing:
                    return
                await asyncio.sleep(0.3)


class ProcessNode(Node):
    def __init__(self, api: Api) -> None:
        super().__init__(api)
        self._processes: dict[str, asyncio.subprocess.Process] = {}

    async def run(self, pod: Any) -> None:
        main, metadata = pod["spec"]["containers"][0], pod["metadata"]
        if main.get("args", [])[:3] != _WORKER_COMMAND:
            # Any other command was written for its image, and is not safe to run on this machine.
            await self.report(pod, 1, "The sandbox's node runs only Airflow's own worker command.")
            return
        environment = {variable["name"]: _value(variable, metadata) for variable in main.get("env", ())}
        with _log_file(metadata["namespace"], metadata["name"]).open("wb") as log:
            process = self._processes[metadata["uid"]] = await asyncio.create_subprocess_exec(
                sys.executable,
                *main["args"][1:],
                env={**os.environ, **environment},
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
            )
        await self.report(pod, None)
        code = await process.wait()
        del self._processes[metadata["uid"]]
        await self.report(pod, code if code >= 0 else 128 - code)

    def stop(self, uid: str) -> bool:
        if process := self._processes.get(uid):
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(signal.SIGTERM)
        return process is not None


class HollowNode(Node):
    """Sets each task's row to success, with `start_date` as the moment when its pod was first seen."""

    def __init__(self, api: Api, database: Any, seconds: float, endless_dag: str | None) -> None:
        super().__init__(api)
        self._database = database
        self._seconds = seconds
        self._endless_dag = endless_dag
        self._endings = asyncio.Semaphore(_CALLS_IN_FLIGHT)

    async def run(self, pod: Any) -> None:
        seen = time.time()
        task = json.loads(pod["spec"]["containers"][0]["args"][-1])["ti"]
        endless = task["dag_id"] == self._endless_dag
        if self._seconds or endless:
            await self.report(pod, None)
            await asyncio.sleep(self._seconds)
        async with self._endings:  # a real pod's end follows its row's at once, however long the queue
            # `pid` counts the pods that each task had, which shows any that ran twice.
            await self._database.execute(
                "UPDATE task_instance SET state = $1, start_date = to_timestamp($2), end_date = now(), "
                "pid = coalesce(pid, 0) + 1 WHERE id = $3",
                *("running" if endless else "success", seen, task["id"]),
            )
            if not endless:
                await self.report(pod, 0)


def _value(variable: Any, metadata: Any) -> str:
    if field := _FIELD.fullmatch(variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")):
        found = metadata.get(field[1], {})
        return str(found.get(field[2], "") if field[2] else found)
    return str(variable.get("value", ""))


def _log_file(namespace: str, name: str) -> Path:
    return Path(f"pod_{namespace}_{name}.log")


async def _serve_logs(port: int, certificate: Path) -> None:
    """The one kubelet endpoint that Airflow reaches, through the API server, for live task logs."""

    async def tail(request: web.Request) -> web.Response:
        log = _log_file(request.match_info["namespace"], request.match_info["name"])
        if not log.is_file():
            raise web.HTTPNotFound
        lines = log.read_bytes().splitlines(keepends=True)
        return web.Response(body=b"".join(lines[-int(request.query.get("tailLines", 0)) :]))

    application = web.Application()
    application.router.add_get("/containerLogs/{namespace:[-a-z0-9]+}/{name:[-.a-z0-9]+}/{container}", tail)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()


async def _main(arguments: argparse.Namespace, kubeconfig: Any) -> None:
    cluster, user = kubeconfig["clusters"][0]["cluster"], kubeconfig["users"][0]["user"]
    authority = cluster["certificate-authority"]
    api = Api(Connect(cluster["server"], {"Authorization": f"Bearer {user['token']}"}, ca_file=authority))
    if arguments.name:
        await _serve_logs(arguments.log_port, Path(authority))
        await ProcessNode(api).follow("", {"fieldSelector": f"spec.nodeName={arguments.name}"})
    else:
        database = await asyncpg.create_pool(os.environ["HOLLOW_DATABASE"], min_size=1, max_size=2, reset=_no_reset)
        node = HollowNode(api, database, arguments.seconds, arguments.endless_dag)
        await node.follow(arguments.hollow, {"fieldSelector": "status.phase=Pending"})


async def _no_reset(connection: Any) -> None:
    """The pool would otherwise send a second query after each of ours."""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kubeconfig", type=Path)
    parser.add_argument("--name", help="run the pods that are bound to this node")
    parser.add_argument("--log-port", type=int)
    parser.add_argument("--hollow", metavar="NAMESPACE", help="finish this namespace's pods, bound or not")
    parser.add_argument("--seconds", type=float, default=0, help="how long a hollow pod runs")
    parser.add_argument("--endless-dag", help="this DAG's hollow pods never end")
    parsed = parser.parse_args()
    asyncio.run(_main(parsed, json.loads(parsed.kubeconfig.read_text())))
