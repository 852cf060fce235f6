"""The `reuse` scenario: 200 short tasks on a node that holds four pods, and on a roomy one with a small pool."""

from __future__ import annotations

import secrets

from airflow_fastpod.devtools.bench.plan import CELERY, TUNED, WARM_REUSED, Contender
from airflow_fastpod.devtools.bench.scenario import Scenario
from airflow_fastpod.devtools.bench.whole_airflow import NOTE_START, WholeAirflow, available

_DAGS, _TASKS_PER_DAG, _SLOTS, _FEW_PODS = 20, 10, 32, 4
_STOCK_DAGS = 2  # it would take a quarter of an hour for all
_DAG = """
from airflow.sdk import DAG, task

with DAG("{dag_id}", schedule=None):
    for index in range({tasks}):
        task(task_id=f"task_{{index}}")(lambda ti: note_start(ti))()
"""
_REUSE = WARM_REUSED.having(warm_pods=_FEW_PODS, reuse_across_dags=True)


def reuse(scenario: Scenario) -> None:
    # So many pods starve the API server of a small machine, and a worker that gives up on it fails its task.
    patience = {"workers.execution_api_timeout": 120}
    site = WholeAirflow(scenario, {"core.parallelism": _SLOTS, "scheduler.scheduler_idle_sleep_time": 0.1, **patience})
    for dag_id, tasks in {"first": 1, **{f"short_{number}": _TASKS_PER_DAG for number in range(_DAGS)}}.items():
        (site.airflow.home / "dags" / f"{dag_id}.py").write_text(NOTE_START + _DAG.format(dag_id=dag_id, tasks=tasks))
    site.airflow.run_commands(["dags", "reserialize"])
    site.airflow.start_api_server()
    for number in range(scenario.run.load.slow_repeats):
        with site.node(_FEW_PODS):
            contenders = [CELERY.having("Celery, 4 slots"), _REUSE.having("small node"), *[TUNED] * (number == 0)]
            for contender in available(scenario, contenders):
                _run_all(site, contender)
        with site.node(2 * _SLOTS):
            _run_all(site, _REUSE.having("4 warm pods"))
            _run_all(site, _REUSE.having("32 warm pods", warm_pods=_SLOTS))


def _run_all(site: WholeAirflow, contender: Contender) -> None:
    scenario, dags = site.scenario, _STOCK_DAGS if contender.is_stock else _DAGS
    run_id, created_before = secrets.token_hex(4), _pods_created(scenario)
    # The runs are held until all are there, so that making them is no part of the time.
    site.sql("UPDATE dag SET is_paused = (dag_id != 'first')")
    with site.running(contender, _FEW_PODS):
        site.wait_for_warm_pods(contender.warm_pods)
        site.trigger("first", f"before_{run_id}")  # so that the worker and the API server have done their imports
        for number in range(dags):
            site.trigger(f"short_{number}", run_id)
        site.wait_for_runs([f"before_{run_id}"])
        site.wait_for_warm_pods(contender.warm_pods)
        site.sql("UPDATE dag SET is_paused = false")
        site.wait_for_runs([run_id], dags, pause=1)
        tasks = site.tasks([run_id])
        began = tasks[0].queued
        scenario.record(contender.name, "rate", "tasks/s", len(tasks) / (max(task.ended for task in tasks) - began))
        if not contender.is_celery:
            scenario.record(contender.name, "pods that ran tasks", "", len({task.hostname for task in tasks}))
            scenario.record(contender.name, "pods created", "", _pods_created(scenario) - created_before)


def _pods_created(scenario: Scenario) -> int:
    return scenario.admin.pod_calls()["POST", 201]
