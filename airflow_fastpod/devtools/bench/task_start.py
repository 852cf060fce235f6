"""The `start` scenario: how soon a real task begins, and what it costs, under each kind of executor."""

from __future__ import annotations

import contextlib
import os
import secrets
import statistics
import time
from collections.abc import Iterator
from typing import Any

import psutil

from airflow_fastpod.devtools.bench.plan import CELERY, FASTPOD, LOCAL, TUNED, WARM, WARM_REUSED, Contender
from airflow_fastpod.devtools.bench.scenario import Scenario
from airflow_fastpod.devtools.bench.whole_airflow import (
    NOTE_START,
    TaskTimes,
    WholeAirflow,
    available,
    is_ready,
    percentile,
)
from airflow_fastpod.kube.labels import OWNER_LABEL
from airflow_fastpod.warm.keys import CONFIG_LABEL
from airflow_fastpod.warm.program import agent_source

# One DAG for both measurements, because a reused pod stays with one DAG.
_DAG = """
from airflow.sdk import DAG, task

with DAG("start", schedule=None):
    @task
    def first(ti, dag_run):
        note_start(ti)
        return list(range(dag_run.conf["width"]))

    @task
    def empty(index, ti):
        note_start(ti)

    empty.expand(index=first())

with DAG("single", schedule=None):
    @task
    def only(ti):
        note_start(ti)

    only()
"""
_FEW_SINGLE_TASKS = 10
_FAN_OUT = 200
# These start an interpreter for every task, and would take minutes for the whole fan-out.
_SHORT_FAN_OUT = {TUNED.name: 20, FASTPOD.name: 20, WARM.name: 20}


def start(scenario: Scenario) -> None:
    slots = 4 * len(os.sched_getaffinity(0))
    pools = (each.having(warm_pods=slots) for each in (WARM, WARM_REUSED))
    contenders = available(scenario, (TUNED, FASTPOD, *pools, CELERY, LOCAL))
    with _airflow(scenario, slots) as site:
        for number in range(scenario.run.load.slow_repeats):
            for contender in reversed(contenders) if number % 2 else contenders:
                with site.running(contender, slots):
                    trial = _Trial(site, contender)
                    trial.time_single_tasks("start", _FEW_SINGLE_TASKS)
                    trial.time_fan_out(_SHORT_FAN_OUT.get(contender.name, _FAN_OUT))


def single(scenario: Scenario) -> None:
    """Many samples of the two that are closest: a fresh warm pod for each task, and Celery."""
    with _airflow(scenario, 2) as site:
        for contender in available(scenario, (WARM.having(warm_pods=1), CELERY)):
            with site.running(contender, 2):
                _Trial(site, contender).time_single_tasks("single", scenario.run.load.single_tasks)


@contextlib.contextmanager
def _airflow(scenario: Scenario, slots: int) -> Iterator[WholeAirflow]:
    limits = {"core.parallelism": slots, "core.max_active_tasks_per_dag": slots}
    site = WholeAirflow(scenario, {**limits, "scheduler.scheduler_idle_sleep_time": 0.1})
    (site.airflow.home / "dags" / "start.py").write_text(NOTE_START + _DAG)
    site.airflow.run_commands(["dags", "reserialize"])
    site.sql("UPDATE slot_pool SET slots = %s", slots)
    site.airflow.start_api_server()
    with site.node(6 * slots):
        yield site


class _Trial:
    def __init__(self, site: WholeAirflow, contender: Contender) -> None:
        self._site, self._contender = site, contender

    def time_single_tasks(self, dag_id: str, count: int) -> None:
        """Run one task at a time on an otherwise idle machine."""
        self._site.wait_until(self._pods_have_settled, "get its warm pods ready")
        if self._contender.warm_pods:
            self._record("memory of an idle pod", "MiB", statistics.median(_agents_mib()))
        waits = []
        for _ in range(1 + count):
            (task,) = self._run(dag_id, width=0)
            waits.append(task.first_line - task.queued)
            self._site.wait_until(self._pods_have_settled, "replace its pods")
        # The first task also waited for the scheduler or the worker to start.
        for percent in (50, 95):
            self._record(f"queued to first line, p{percent}", "s", percentile(waits[1:], percent))

    def time_fan_out(self, width: int) -> None:
        cpu_before = _cpu_seconds()
        _, *tasks = self._run("start", width)
        end = max(task.ended for task in tasks)
        self._site.wait_until(self._pods_have_settled, "replace its pods")
        if self._contender.name == WARM.name:
            end = time.time()  # or the pods that were ready beforehand would count as free
        self._record("fan-out", "tasks/s", width / (end - tasks[0].queued))
        self._record("CPU per task, all processes", "s", (_cpu_seconds() - cpu_before) / (width + 1))
        self._record("tasks in the fan-out", "", width)

    def _run(self, dag_id: str, width: int) -> list[TaskTimes]:
        self._site.trigger(dag_id, run_id := secrets.token_hex(4), width=width)
        time.sleep(0.7)  # each query would take CPU from the task that is starting
        self._site.wait_for_runs([run_id], pause=1 if width else 0.15)
        return self._site.tasks([run_id], may_skip=not width)  # a task that is mapped over nothing is skipped

    def _pods_have_settled(self) -> bool:
        """Whether no pod is starting or working, and every warm pod is at hand."""
        running = [pod for pod in self._site.pods() if not _has_ended(pod)]
        idle = [pod for pod in running if OWNER_LABEL in pod["metadata"]["labels"]]
        waiting = [pod for pod in running if CONFIG_LABEL in pod["metadata"]["labels"] and is_ready(pod)]
        at_hand = waiting if self._contender.name == WARM_REUSED.name else idle
        return len(waiting) == len(running) and len(at_hand) >= self._contender.warm_pods

    def _record(self, metric: str, unit: str, value: float) -> None:
        self._site.scenario.record(self._contender.name, metric, unit, value)


def _has_ended(pod: Any) -> bool:
    containers = pod["status"].get("containerStatuses", ())
    return any("terminated" in container["state"] for container in containers)


def _cpu_seconds() -> float:
    """The CPU time of everything that the benchmark has started, with the processes that those have waited for."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _agents_mib() -> Iterator[float]:
    """The resident memory of each agent, with the pages that it shares with others."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if agent_source() in process.cmdline():  # the stand-in node changes the other arguments
                yield process.memory_info().rss / 2**20
