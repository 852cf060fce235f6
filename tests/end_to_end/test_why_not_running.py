"""An on-call engineer and a DAG's author find out why tasks do not run, with a real scheduler and without kubectl."""

import json
from importlib.metadata import version

import pytest
import urllib3

from airflow_fastpod.devtools.sandbox.postgres import query
from airflow_fastpod.devtools.sandbox.processes import free_port
from tests.support.commands import findings, run
from tests.support.waiting import wait_for

DAGS = """
import os, pathlib
from airflow.sdk import DAG, BaseOperator
from kubernetes.client import models as k8s

def save_cause(context):
    from airflow_fastpod import failure_cause

    pathlib.Path(os.environ["AIRFLOW_HOME"], "cause").write_text(str(failure_cause(context)))

def override(**parts):
    return {{"pod_override": k8s.V1Pod(**parts)}}

with DAG("stuck", schedule=None):
    elsewhere = k8s.V1ObjectMeta(namespace="{full}")
    held = BaseOperator(task_id="held", executor_config=override(metadata=elsewhere))
    nowhere = k8s.V1PodSpec(containers=[], node_selector={{"disk": "none"}})
    BaseOperator(task_id="no_node", executor_config=override(spec=nowhere))
    misnamed = k8s.V1ObjectMeta(name="My_Pod")
    BaseOperator(task_id="refused", executor_config=override(metadata=misnamed), on_failure_callback=save_cause)
    BaseOperator(task_id="limited", max_active_tis_per_dag=0)
    held >> BaseOperator(task_id="downstream")
"""


def fastpod(airflow, *arguments, **environment):
    result = run("fastpod", *arguments, environment={**airflow.environment, **environment})
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def get(airflow, path):
    headers = {"Authorization": f"Bearer {airflow.log_in()}", "Accept": "application/x-ndjson"}
    return urllib3.request("GET", airflow.url + path, headers=headers, timeout=120)


def task_log(airflow, task_id):
    """Return the log's lines, as the UI fetches them."""
    reply = get(airflow, f"/api/v2/dags/stuck/dagRuns/run/taskInstances/{task_id}/logs/1")
    return [json.loads(line)["event"] for line in reply.data.splitlines()]


def has_wait_entry(airflow, task_id):
    return query(airflow.database_url, "SELECT 1 FROM log WHERE event = 'pod waiting' AND task_id = %s", task_id)


@pytest.fixture
def airflow(install, cluster, namespace, new_namespace):
    full = new_namespace()
    cluster.admin.add_quota(full, {"pods": "1"})
    wait_for(lambda: cluster.admin.quota(full).get("used"))
    spec = {"containers": [{"name": "main", "image": "other"}]}
    cluster.admin.call("POST", f"/api/v1/namespaces/{full}/pods", {"metadata": {"name": "other"}, "spec": spec})
    settings = {
        "kubernetes_executor.multi_namespace_mode": True,
        "kubernetes_executor.multi_namespace_mode_namespace_list": f"{namespace},{full}",
        "logging.logging_config_class": "airflow_fastpod.task_log.LOGGING_CONFIG",
    }
    airflow = install(DAGS.format(full=full), settings)
    airflow.full_namespace = full
    return airflow


@pytest.mark.every_version
def test_every_reason_can_be_found(airflow, cluster, namespace):
    airflow.run_commands(["dags", "reserialize"], ["dags", "trigger", "--run-id", "run", "stuck"])
    airflow.start_scheduler()
    airflow.start("dag-processor")
    airflow.start_api_server()
    cause = airflow.home / "cause"
    wait_for(lambda: cause.exists() and cause.read_text())
    wait_for(lambda: has_wait_entry(airflow, "held"))

    assert 'Invalid value: "My_Pod"' in cause.read_text()
    assert task_log(airflow, "refused")[-1] == f"Pod failed: {cause.read_text()}"
    assert "exceeded quota" in task_log(airflow, "held")[-1]

    status = fastpod(airflow, "status", "--json")
    assert {(group["reason"], group["namespace"], group["oldest_task"]["task_id"]) for group in status["groups"]} == {
        ("quota", airflow.full_namespace, "held"),
        ("unschedulable", namespace, "no_node"),
        ("max_active_tis_per_dag", "", "limited"),
    }
    if not version("apache-airflow").startswith("3.0."):
        shown = get(airflow, "/fastpod/api/status").json()
        assert (shown["totals"], shown.keys() >= status.keys()) == (status["totals"], True)
        assert get(airflow, "/fastpod/api/task?dag_id=stuck&task_id=held&run_id=run").json()["reason"] == "quota"
        assert get(airflow, "/fastpod/api/usage").json()["tasks"] == []
    assert "raise the ResourceQuota" in fastpod(airflow, "why", "stuck", "held")
    downstream = fastpod(airflow, "why", "stuck", "downstream", "--run", "run", "--json")
    assert (downstream["reason"], downstream["detail"].split()[-1]) == ("upstream", "held")

    unreachable = str(cluster.kubeconfig(port=free_port()))
    text = fastpod(airflow, "status", AIRFLOW__KUBERNETES_EXECUTOR__CONFIG_FILE=unreachable)
    assert "so reasons come from the audit log" in text
    assert f"quota in namespace {airflow.full_namespace}: " in text

    wait_for(lambda: has_wait_entry(airflow, "no_node"))  # which takes as long as doctor allows a task to wait
    warnings = findings(run("fastpod", "doctor", "--json", environment=airflow.environment), "warning")
    assert any(f"in namespace {namespace}, 1 task waits (unschedulable)" in line for line in warnings), warnings
