"""Real schedulers on PostgreSQL, with real task processes."""

import json
import re
from collections import Counter

import psutil
import pytest

from airflow_fastpod.devtools.sandbox.postgres import query
from airflow_fastpod.provider_info import EXECUTOR_PATH
from tests.support.rig import label
from tests.support.waiting import wait_for

STOCK_EXECUTOR_PATH = "airflow.providers.cncf.kubernetes.executors.kubernetes_executor.KubernetesExecutor"
# Each task notes that it has begun, and then waits until the test lets it end.
GATED_DAG = """
import os, pathlib, time
from airflow.sdk import dag, task

HOME = pathlib.Path(os.environ["AIRFLOW_HOME"])

@dag(schedule=None)
def gated():
    def work(name):
        print("hello from", name)
        with (HOME / "begun").open("a") as file:
            print(name, os.environ.get("AIRFLOW_IS_K8S_EXECUTOR_POD"), file=file)
        while not (HOME / "gate").exists():
            time.sleep(0.2)

    for name, executor in {tasks}.items():
        task(task_id=name, executor=executor)(work)(name)

gated()
"""
QUICK_FAILOVER = {
    "scheduler.scheduler_heartbeat_sec": 1,
    "scheduler.scheduler_health_check_threshold": 12,
    "scheduler.orphaned_tasks_check_interval": 2,
}


@pytest.fixture
def gated_run(install, cluster, namespace):
    def begin(tasks, settings):
        airflow = install(GATED_DAG.format(tasks=tasks), settings)
        airflow.run_commands(["dags", "reserialize"], ["dags", "trigger", "gated"])
        airflow.start_node(namespace, pods=10)
        airflow.start_api_server()
        (airflow.home / "begun").touch()
        return airflow

    yield begin
    cluster.admin.call("DELETE", f"/api/v1/nodes/{namespace}")


def begun(airflow):
    return (airflow.home / "begun").read_text().splitlines()


def owners(cluster, namespace):
    return Counter(label(pod, "airflow-worker") for pod in cluster.admin.pods(namespace))


def kill(scheduler):
    """SIGKILL for the scheduler alone. Returns the processes that it had started."""
    children = psutil.Process(scheduler.process.pid).children(recursive=True)
    scheduler.process.kill()
    scheduler.process.wait()
    return children


def finish_with_each_task_run_once(airflow, cluster, namespace, tasks):
    (airflow.home / "gate").touch()
    wait_for(lambda: airflow.runs()["gated"] in ("success", "failed"))
    assert [(task.state, task.tries) for task in airflow.tasks()] == [("success", 1)] * len(tasks)
    assert sorted(line.split()[0] for line in begun(airflow)) == sorted(tasks)
    wait_for(lambda: not cluster.admin.pods(namespace))


def test_one_of_two_schedulers_is_killed_in_mid_run(gated_run, cluster, namespace):
    tasks = dict.fromkeys("abcdef")
    airflow = gated_run(tasks, {**QUICK_FAILOVER, "core.parallelism": 2})
    created = cluster.admin.pod_calls()["POST", 201]
    victim, _ = airflow.start_scheduler(), airflow.start_scheduler()
    wait_for(lambda: len(begun(airflow)) == 4)
    assert list(owners(cluster, namespace).values()) == [2, 2]
    launcher = kill(victim)
    assert launcher
    wait_for(lambda: list(owners(cluster, namespace).values()) == [4])
    assert not [child for child in launcher if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    finish_with_each_task_run_once(airflow, cluster, namespace, tasks)
    assert cluster.admin.pod_calls()["POST", 201] - created == len(tasks)


def test_upgrade_and_rollback_with_tasks_in_flight(gated_run, cluster, namespace):
    tasks = dict.fromkeys("abc")
    airflow = gated_run(tasks, QUICK_FAILOVER)
    scheduler = None
    for count, executor in enumerate((STOCK_EXECUTOR_PATH, EXECUTOR_PATH, STOCK_EXECUTOR_PATH), 1):
        if scheduler:
            scheduler.process.terminate()
            scheduler.process.wait(180)
        scheduler = airflow.start_scheduler({"core.executor": executor, "core.parallelism": count})
        wait_for(lambda count=count: len(begun(airflow)) >= 1 and len(jobs(airflow)) == count)
        wait_for(lambda: set(owners(cluster, namespace)) == {str(jobs(airflow)[-1])})
        wait_for(lambda count=count: len(begun(airflow)) == count)
    finish_with_each_task_run_once(airflow, cluster, namespace, tasks)


def jobs(airflow):
    return [
        job for (job,) in query(airflow.database_url, "SELECT id FROM job WHERE job_type = 'SchedulerJob' ORDER BY id")
    ]


@pytest.mark.every_version
def test_alias_beside_local_executor_with_live_logs(gated_run, cluster, namespace):
    tasks = {"by_default": None, "by_alias": "KubernetesExecutor", "locally": "LocalExecutor"}
    executors = f"KubernetesExecutor:{EXECUTOR_PATH},LocalExecutor"
    airflow = gated_run(tasks, {"core.executor": executors, "core.parallelism": 3})
    scheduler = airflow.start_scheduler()
    wait_for(lambda: len(begun(airflow)) == 3)
    assert sorted(begun(airflow)) == ["by_alias True", "by_default True", "locally None"]
    assert all("airflow-fastpod/launch" in pod["metadata"]["annotations"] for pod in cluster.admin.pods(namespace))

    ((run_id,),) = query(airflow.database_url, "SELECT run_id FROM dag_run")
    path = f"/api/v2/dags/gated/dagRuns/{run_id}/taskInstances/by_alias/logs/1"
    log = json.dumps(airflow.call("GET", path, airflow.log_in()).json())
    assert "Found logs through kube API" in log
    assert "hello from by_alias" in log

    finish_with_each_task_run_once(airflow, cluster, namespace, tasks)
    launcher = int(re.search(r"launcher pid (\d+)", scheduler.log.read_text())[1])
    scheduler.process.terminate()
    scheduler.process.wait(180)
    assert not psutil.pid_exists(launcher)
