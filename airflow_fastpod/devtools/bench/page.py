"""The `page` scenario: how soon the page has 10,000 waiting tasks, and what open pages do to tasks' heartbeats."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jwt

from airflow_fastpod.devtools.bench.many_dags import add_dags
from airflow_fastpod.devtools.bench.plan import FASTPOD
from airflow_fastpod.devtools.bench.scenario import TIMEOUT_SECONDS, Scenario
from airflow_fastpod.devtools.bench.whole_airflow import percentile
from airflow_fastpod.devtools.sandbox.installation import Installation
from airflow_fastpod.devtools.sandbox.postgres import query
from airflow_fastpod.errors import FastPodError

_WAITING, _PAGES, _REFRESH_SECONDS = 10_000, 20, 4
_HEARTBEATS, _HEARTBEAT_PAUSE = 300, 0.04
_START_ONE = "UPDATE task_instance SET state = 'running', hostname = 'pod', pid = 1 WHERE run_id = %s RETURNING id"
_TOLD = "SELECT count(DISTINCT task_id) FROM log WHERE event = 'pod waiting'"


def page(scenario: Scenario) -> None:
    scenario.cluster.start_controllers()
    add_dags(scenario, 24, 1, 1000)
    (executor,) = scenario.start_executors([FASTPOD])
    scenario.admin.add_quota(executor.namespace, {"pods": "0"})
    executor.program.wait_until(lambda: scenario.admin.quota(executor.namespace).get("used"), "get its quota")
    executor.ask("start")
    executor.ask("prepare", count=_WAITING, dag_id="dag_1")
    executor.ask("queue")
    ((running,),) = query(scenario.database, _START_ONE, executor.ask("prepare", count=1, dag_id="dag_2"))
    airflow = scenario.installation(executor.namespace, {"scheduler.scheduler_health_check_threshold": 3600})
    executor.program.wait_until(lambda: query(scenario.database, _TOLD)[0][0] >= _WAITING, "hold", TIMEOUT_SECONDS)
    _measure(scenario, "held by a quota", airflow, str(running))
    scenario.say("creating their pods")
    scenario.admin.call("DELETE", f"/api/v1/namespaces/{executor.namespace}/resourcequotas")
    executor.wait_for_pods(_WAITING)
    _measure(scenario, "Pending pods", airflow, str(running))


def _measure(scenario: Scenario, case: str, airflow: Installation, task_id: str) -> None:
    scenario.say(case)
    now = int(time.time())
    claims = {"sub": task_id, "aud": "urn:airflow.apache.org:task", "iss": airflow.settings["api_auth.jwt_issuer"]}
    claims |= {"iat": now, "nbf": now, "exp": now + 3600}
    token = jwt.encode(claims, str(airflow.settings["api_auth.jwt_secret"]), "HS512")
    heartbeat_path = f"/execution/task-instances/{task_id}/heartbeat"
    beat = partial(airflow.call, "PUT", heartbeat_path, token, {"hostname": "pod", "pid": 1})
    for _ in range(scenario.run.load.slow_repeats):
        server = airflow.start_api_server()
        show = partial(airflow.call, "GET", "/fastpod/api/status", airflow.log_in())
        beat()
        scenario.record(case, "heartbeat p99, no page", "ms", _time_heartbeats(beat))
        scenario.record(case, "first answer, with the reader's start", "s", _time(show))
        time.sleep(3 * _REFRESH_SECONDS)
        scenario.record(case, "a later answer, read anew", "s", _time(show))
        if (totals := show().json()["totals"])["waiting"] != _WAITING:
            raise FastPodError(f"page: it shows {totals}, and {_WAITING} tasks wait.")
        with ThreadPoolExecutor(_PAGES) as pages:
            closed = threading.Event()
            ages = pages.map(partial(_keep_open, show, closed), range(_PAGES))
            try:
                scenario.record(case, f"heartbeat p99, {_PAGES} pages", "ms", _time_heartbeats(beat))
            finally:
                closed.set()
            scenario.record(case, "oldest answer", "s", max(ages))
        server.stop()


def _time(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def _time_heartbeats(beat: Callable[[], object]) -> float:
    times = []
    for _ in range(_HEARTBEATS):
        times.append(_time(beat) * 1000)
        time.sleep(_HEARTBEAT_PAUSE)
    return percentile(times, 99)


def _keep_open(show: Callable[[], Any], closed: threading.Event, number: int) -> float:
    """Refresh as a page does, and return the greatest age of an answer."""
    pause, ages = number * _REFRESH_SECONDS / _PAGES, [0.0]
    while not closed.wait(pause):
        pause = _REFRESH_SECONDS
        ages.append(show().json()["age_seconds"])
    return max(ages)
