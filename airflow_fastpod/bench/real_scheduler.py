"""Scenarios with a real Airflow scheduler on PostgreSQL, and hollow pods."""

from __future__ import annotations

import itertools
import re
import secrets
import statistics
import time
from collections.abc import Mapping

from airflow_fastpod.bench.plan import DISTANCE_MS, FASTPOD, FULL, TUNED, Contender
from airflow_fastpod.bench.stage import PATIENCE_SECONDS, Stage
from airflow_fastpod.sandbox.installation import Installation
from airflow_fastpod.sandbox.postgres import query

_DAG = """
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

with DAG("bench", schedule=None):
    BashOperator.partial(task_id="hollow").expand(bash_command=["true"] * {count})
"""
_POOL = "default_pool slots"
# Airflow's limits, raised out of the way for every contender, and what each is as shipped.
_RAISED_AND_SHIPPED: dict[str, tuple[object, object]] = {
    "core.parallelism": (2000, 32),
    "core.max_active_tasks_per_dag": (2000, 16),
    _POOL: (2000, 128),
    "scheduler.max_tis_per_query": (512, 16),
    "scheduler.scheduler_idle_sleep_time": (0.1, 1),
}
_RAISED = {name: raised for name, (raised, _) in _RAISED_AND_SHIPPED.items()}
_TUNING_TASK_SECONDS = 1  # a task that ends at once holds no slot, so no limit on slots would show


def scheduler(stage: Stage) -> None:
    airflow = _install(stage)
    rounds = [("", stage.port)] * stage.run.load.slow_repeats
    if stage.run.latency_ms is None and stage.run.load.scheduled >= FULL.scheduled:
        rounds.append(("far: ", stage.relay(DISTANCE_MS)))  # once, for stock takes minutes there
    for number, (place, port) in enumerate(rounds):
        for contender in (FASTPOD, TUNED) if number % 2 else (TUNED, FASTPOD):
            stage.say(f"round {number + 1}, {place}{contender.name}")
            settings = {**_RAISED, "kubernetes_executor.config_file": stage.cluster.kubeconfig(port=port)}
            for (metric, unit), value in _trial(stage, airflow, contender, settings).items():
                stage.record(contender.name, place + metric, unit, value)


def tuning(stage: Stage) -> None:
    """Fastpod alone, with each of Airflow's limits in turn put back to what it is as shipped."""
    airflow = _install(stage)
    cases: dict[str, dict[str, object]] = {"all raised": {}}
    cases |= {f"{name} = {shipped}": {name: shipped} for name, (_, shipped) in _RAISED_AND_SHIPPED.items()}
    cases["all as shipped"] = {name: shipped for name, (_, shipped) in _RAISED_AND_SHIPPED.items()}
    for case, changes in cases.items():
        stage.say(case)
        figures = _trial(stage, airflow, FASTPOD, {**_RAISED, **changes}, _TUNING_TASK_SECONDS)
        stage.record(FASTPOD.name, case, "tasks/s", figures["throughput", "tasks/s"])


def _install(stage: Stage) -> Installation:
    airflow = stage.installation("", {"core.max_map_length": 100_000})
    (airflow.home / "dags" / "bench.py").write_text(_DAG.format(count=stage.run.load.scheduled))
    return airflow


def _trial(
    stage: Stage, airflow: Installation, contender: Contender, limits: Mapping[str, object], task_seconds: float = 0
) -> dict[tuple[str, str], float]:
    run_id, namespace, count = secrets.token_hex(4), stage.new_namespace(), stage.run.load.scheduled
    settings = {
        **{name: value for name, value in limits.items() if name != _POOL},
        **contender.settings,
        "core.executor": f"airflow_fastpod.bench.timed.{'Stock' if contender.is_stock else 'FastPod'}",
        "kubernetes_executor.namespace": namespace,
    }
    query(stage.database, "UPDATE slot_pool SET slots = %s", limits[_POOL])
    # A DAG takes its limit on active tasks from the settings with which it is parsed.
    airflow.run_commands(["dags", "reserialize"], ["dags", "trigger", "bench", f"--run-id={run_id}"], settings=settings)
    node = stage.hollow_node(namespace, f"--seconds={task_seconds}")
    process = airflow.start_scheduler(settings)

    def has_ended() -> bool:
        time.sleep(0.5)
        return query(stage.database, "SELECT state FROM dag_run WHERE run_id = %s", run_id)[0][0] in (
            "success",
            "failed",
        )

    process.wait_until(has_ended, "finish the run", PATIENCE_SECONDS)
    process.stop()
    node.stop()
    query(stage.database, "DELETE FROM job")  # or the next scheduler would take its pods for its own to sweep
    stage.check_each_ran_once(contender.name, run_id, count)
    rows = query(
        stage.database, "SELECT queued_dttm, start_date, end_date FROM task_instance WHERE run_id = %s", run_id
    )
    first, last = min(row[0] for row in rows).timestamp(), max(row[2] for row in rows).timestamp()
    waits = statistics.quantiles([(seen - queued).total_seconds() for queued, seen, _ in rows], n=100)
    beats = [float(at) for at in re.findall(r"heartbeat-at ([\d.]+)", process.log.read_text())]
    loops = [later - earlier for earlier, later in itertools.pairwise(beats) if later >= first and earlier <= last]
    return {
        ("throughput", "tasks/s"): count / (last - first),
        ("mean loop", "s"): statistics.mean(loops),
        ("longest loop", "s"): max(loops),
        ("queued to pod, p50", "s"): waits[49],
        ("queued to pod, p99", "s"): waits[98],
    }
