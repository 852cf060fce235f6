"""A whole Airflow that runs real tasks, under one contender after another."""

from __future__ import annotations

import contextlib
import json
import secrets
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

from airflow_fastpod.devtools.bench.plan import Contender
from airflow_fastpod.devtools.bench.scenario import TIMEOUT_SECONDS, Scenario
from airflow_fastpod.devtools.sandbox.binaries import conda_prefix
from airflow_fastpod.devtools.sandbox.installation import Installation
from airflow_fastpod.devtools.sandbox.postgres import query
from airflow_fastpod.devtools.sandbox.processes import Program, free_port
from airflow_fastpod.kube.labels import OWNER_LABEL
from airflow_fastpod.provider_info import EXECUTOR_PATH

_REDIS = ("redis-server==8.8.0",)
# For DAG files. Each task calls it first.
NOTE_START = """
import json, os, time

def note_start(ti):
    fields = [ti.dag_id, ti.task_id, ti.run_id, ti.map_index, time.time()]
    with open(os.path.join(os.environ["AIRFLOW_HOME"], "starts"), "a") as file:
        file.write(json.dumps(fields) + "\\n")
"""
_TASKS = """
SELECT dag_id, task_id, run_id, map_index, queued_dttm, end_date, hostname, EXISTS (
    SELECT 1 FROM log WHERE event = 'warm start'
    AND (log.dag_id, log.task_id, log.run_id, log.map_index) = (ti.dag_id, ti.task_id, ti.run_id, ti.map_index))
FROM task_instance ti WHERE run_id IN %s AND queued_dttm IS NOT NULL ORDER BY queued_dttm
"""


class TaskTimes(NamedTuple):
    dag_id: str
    task_id: str
    queued: float
    first_line: float
    ended: float
    hostname: str
    was_warm: bool


def is_installed(scenario: Scenario, extra: str, *modules: str) -> bool:
    with contextlib.suppress(ModuleNotFoundError):
        if all(map(find_spec, modules)):
            return True
    print(f"{scenario.name}: what needs the extra named {extra} is left out.", file=sys.stderr)
    return False


def available(scenario: Scenario, contenders: Iterable[Contender]) -> list[Contender]:
    has_celery = is_installed(scenario, "celery", "airflow.providers.celery", "redis")
    return [each for each in contenders if has_celery or not each.is_celery]


def percentile(values: Sequence[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


class WholeAirflow:
    def __init__(self, scenario: Scenario, settings: Mapping[str, object]) -> None:
        scenario.say("starting Airflow")
        self.scenario, self.namespace = scenario, scenario.new_namespace()
        settings = {"kubernetes_executor.config_file": scenario.cluster.kubeconfig(port=scenario.port), **settings}
        self.airflow = Installation(scenario.workspace, scenario.cluster, scenario.database, self.namespace, settings)
        (self.airflow.home / "starts").touch()
        self._schedulers: list[Program] = []
        scenario.cluster.start_scheduler()

    @contextlib.contextmanager
    def node(self, pods: int, start_seconds: float = 0) -> Iterator[None]:
        is_real = self.scenario.run.node == "kubelet"
        node = self.airflow.start_kubelet(pods) if is_real else self.airflow.start_node("bench", pods, start_seconds)
        yield
        node.stop()
        self.scenario.admin.call("DELETE", "/api/v1/nodes")

    @contextlib.contextmanager
    def running(self, contender: Contender, slots: int = 0, schedulers: int = 1) -> Iterator[None]:
        """Run the contender's schedulers, and whatever else it needs. `slots` are those of Celery's worker."""
        airflow, scenario = self.airflow, self.scenario
        scenario.say(contender.name)
        executor = "KubernetesExecutor" if contender.is_stock else EXECUTOR_PATH
        settings = {"core.executor": executor, **contender.settings}
        with contextlib.ExitStack() as stack:
            all_pods = f"/api/v1/namespaces/{self.namespace}/pods?gracePeriodSeconds=0"
            stack.callback(scenario.admin.call, "DELETE", all_pods)
            if contender.is_celery:
                port, password = free_port(), secrets.token_hex(16)
                flags = ["--bind", "127.0.0.1", "--port", port, "--requirepass", password, "--save", ""]
                redis = scenario.workspace.run("redis", [conda_prefix(_REDIS) / "bin" / "redis-server", *flags])
                stack.callback(redis.stop)
                settings["celery.broker_url"] = f"redis://:{password}@127.0.0.1:{port}/0"
                command = ["celery", "worker", f"--concurrency={slots}", "--skip-serve-logs"]
                stack.callback(airflow.start(*command, settings=settings).stop)
            self._schedulers = [airflow.start_scheduler(settings) for _ in range(schedulers)]
            for scheduler in self._schedulers:
                stack.callback(scheduler.stop, signal.SIGTERM)
            yield

    def trigger(self, dag_id: str, run_id: str, **conf: object) -> None:
        body = {"dag_run_id": run_id, "logical_date": None, "conf": conf}
        self.airflow.call("POST", f"/api/v2/dags/{dag_id}/dagRuns", self._token, body)

    def pods(self) -> list[Any]:
        return self.scenario.admin.pods(self.namespace)

    def idle_pods(self) -> list[Any]:
        """Return the pods without a task, whether or not they are ready."""
        path = f"/api/v1/namespaces/{self.namespace}/pods?labelSelector={OWNER_LABEL}"
        pods = self.scenario.admin.call("GET", path)["items"]
        return [pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]

    def wait_for_warm_pods(self, count: int) -> None:
        self.wait_until(lambda: sum(map(is_ready, self.idle_pods())) >= count, "get its warm pods ready")

    def wait_for_runs(self, run_ids: Sequence[str], count: int = 1, pause: float = 0.4) -> None:
        ended = "SELECT count(*) FROM dag_run WHERE run_id IN %s AND state IN ('success', 'failed')"
        self.wait_until(lambda: self.sql(ended, tuple(run_ids))[0][0] >= count, "finish its runs", pause)

    def wait_until(self, condition: Callable[[], bool], what: str, pause: float = 0.15) -> None:
        def now_or_later() -> bool:
            if not (holds := condition()):
                time.sleep(pause)
            return holds

        self._schedulers[0].wait_until(now_or_later, what, TIMEOUT_SECONDS)

    def tasks(self, run_ids: Sequence[str], may_skip: bool = False) -> list[TaskTimes]:
        """Return the times of these runs' tasks, and check that each ran exactly once."""
        lines = (self.airflow.home / "starts").read_text().splitlines()
        starts = [fields for fields in map(json.loads, lines) if fields[2] in run_ids]
        first_lines = {tuple(fields[:4]): fields[4] for fields in starts}
        rows = self.sql(_TASKS, tuple(run_ids))
        if len(starts) > len(first_lines):
            raise self._schedulers[0].failure(f"has begun {len(first_lines)} tasks {len(starts)} times")
        self.check_success(run_ids, may_skip)
        if len(starts) != len(rows):
            raise self._schedulers[0].failure(f"has begun {len(starts)} of {len(rows)} tasks")
        return [
            TaskTimes(row[0], row[1], row[4].timestamp(), first_lines[row[:4]], row[5].timestamp(), *row[6:])
            for row in rows
        ]

    def check_success(self, run_ids: Sequence[str], may_skip: bool = False) -> None:
        others = "SELECT 1 FROM task_instance WHERE run_id IN %s AND (state NOT IN %s OR try_number > 1)"
        if self.sql(others, tuple(run_ids), ("success", "skipped") if may_skip else ("success",)):
            errors = {self.airflow.last_error(task) for task in self.airflow.tasks() if task.state == "failed"}
            raise self._schedulers[0].failure(f"has tasks that did not succeed at once: {errors}")

    def sql(self, statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return query(self.scenario.database, statement, *parameters)

    @cached_property
    def _token(self) -> str:
        return self.airflow.log_in()


def is_ready(pod: Any) -> bool:
    return any((c["type"], c["status"]) == ("Ready", "True") for c in pod["status"].get("conditions", ()))
