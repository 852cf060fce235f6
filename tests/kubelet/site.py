"""A cluster with a real node, and an Airflow that runs the DAGs of `dags/` on it."""

import json
import os
import secrets
import shutil
from pathlib import Path

import pytest

from airflow_fastpod.devtools.sandbox.cluster import Cluster
from airflow_fastpod.devtools.sandbox.installation import Installation
from airflow_fastpod.devtools.sandbox.postgres import Postgres, query
from tests.kubelet.pod_watch import PodWatch
from tests.support.waiting import wait_for

NAMESPACE = "airflow"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
CPUS = os.sched_getaffinity(0)
RESERVED_CPU = min(CPUS)  # the static policy needs one that it never gives away
KUBELET_CONFIG = {
    "cpuManagerPolicy": "static",
    "reservedSystemCPUs": str(RESERVED_CPU),
    "cpuManagerReconcilePeriod": "1s",
}
_WITH_POD_EVENTS = "airflow_fastpod.task_log.LOGGING_CONFIG"
SETTINGS = {
    "fastpod.numa_profile": "nri",
    "fastpod.sidecar_grace_period": 1,
    # A dead scheduler's tasks are adopted within seconds.
    "scheduler.scheduler_heartbeat_sec": 1,
    "scheduler.scheduler_health_check_threshold": 20,
    "scheduler.orphaned_tasks_check_interval": 2,
    # Far beyond any test, so that Airflow's own time-outs cannot stand in for the executor.
    "scheduler.task_instance_heartbeat_timeout": 3600,
    "scheduler.task_queued_timeout": 3600,
}


def container_status(pod, name="base"):
    """Return a container's status, or an empty dict while it has none."""
    statuses = [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]
    return next((status for status in statuses if status["name"] == name), {})


def container_state(pod, kind, name="base"):
    """Return the details of a container that is `kind` (waiting, running or terminated), or else an empty dict."""
    return container_status(pod, name).get("state", {}).get(kind, {})


class Site:
    patience = 180  # in seconds, for anything that a pod does

    def __init__(self, workspace, settings=None):
        """The caller starts `node`."""
        self.cluster = Cluster(workspace)
        self.admin = self.cluster.admin
        self.admin.add_namespace(NAMESPACE)
        self.admin.let_scheduler_watch_nodes()
        self.cluster.start_scheduler()
        self.watch = PodWatch(self.admin, NAMESPACE)
        self.airflow = Installation(
            workspace, self.cluster, Postgres(workspace).url(), NAMESPACE, {**SETTINGS, **(settings or {})}
        )
        shutil.copytree(Path(__file__).with_name("dags"), self.airflow.home / "dags", dirs_exist_ok=True)
        template = json.loads(self.airflow.template_file.read_text())
        template["spec"]["terminationGracePeriodSeconds"] = 3
        self.airflow.template_file.write_text(json.dumps(template))
        (self.airflow.home / "no-restart-policy.json").write_text(
            json.dumps({"spec": {"containers": template["spec"]["containers"]}})
        )
        self.airflow.load_dags()
        assert self.sql("SELECT stacktrace FROM import_error") == []
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(self.airflow.environment, "AIRFLOW__LOGGING__LOGGING_CONFIG_CLASS", _WITH_POD_EVENTS)
            self.airflow.start_api_server()
        self._token = self.airflow.log_in()
        self.node = self.scheduler = self._scheduler_settings = None
        self._runs = []

    def trigger(self, dag_id, settings=None):
        """Start a run of a DAG. The scheduler is restarted if it has ended, or if it has other `settings`."""
        self.use_scheduler(settings)
        run = Run(self, dag_id, f"run-{secrets.token_hex(3)}")
        run.folder.mkdir(parents=True)
        self._runs.append(run)
        self.rest("POST", f"/dags/{dag_id}/dagRuns", {"dag_run_id": run.run_id, "logical_date": None})
        return run

    def use_scheduler(self, settings=None):
        """Make sure that one scheduler runs, with these settings beside `SETTINGS`."""
        if self.scheduler and self.scheduler.process.poll() is None:
            if settings == self._scheduler_settings:
                return
            self.scheduler.stop()
        self.scheduler, self._scheduler_settings = self.airflow.start_scheduler(settings), settings

    def rest(self, method, path, body=None):
        """Call Airflow's REST API."""
        return self.airflow.call(method, f"/api/v2{path}", self._token, body).json()

    def sql(self, statement, *parameters):
        return query(self.airflow.database_url, statement, *parameters)

    def act_on(self, pod, method, path, body=None):
        """Make a Kubernetes call that concerns a pod, and note it in that pod's recording."""
        self.watch.note_action(pod, f"{method} {path}", body)
        return self.admin.call(method, path, body)

    def delete(self, pod):
        self.act_on(pod, "DELETE", f"{PODS}/{pod['metadata']['name']}")

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.act_on(pod, "POST", f"{PODS}/{name}/eviction", eviction)

    def end_test(self, request):
        """Save the recordings if they are wanted, and print what helps to understand a failed test."""
        if folder := request.config.getoption("--record-events"):
            self.watch.save(folder, request.node.name.removeprefix("test_"))
        lines = [f"{run.dag_id}: {run.task()} {run.audit_log()}" for run in self._runs]
        for pod in self.watch.pods():
            states = {status["name"]: status["state"] for status in pod["status"].get("containerStatuses", ())}
            lines.append(f"{pod['metadata']['name']}: gone={self.watch.is_gone(pod)} {pod['status']['phase']} {states}")
        if self.scheduler:
            lines += self.scheduler.log.read_text().splitlines()[-25:]
        print(*lines, sep="\n")

    def reset(self):
        """End whatever a test has left running."""
        for dag_id, run_id in self.sql("SELECT dag_id, run_id FROM dag_run WHERE state IN ('queued', 'running')"):
            self.rest("PATCH", f"/dags/{dag_id}/dagRuns/{run_id}", {"state": "failed"})
        self.admin.call("DELETE", f"{PODS}?gracePeriodSeconds=1")
        wait_for(lambda: all(self.watch.is_gone(pod) for pod in self.watch.pods()))
        self.watch.clear()
        self._runs.clear()
        self.node.check_alive()


class Run:
    """One run of a DAG. The tasks of `dags/scenarios.py` talk to the test through files in `folder`."""

    def __init__(self, site, dag_id, run_id):
        self._site, self.dag_id, self.run_id = site, dag_id, run_id
        self.folder = site.airflow.home / "runs" / run_id

    def task(self):
        """Return the state and try number of the run's first task."""
        latest = "SELECT state, try_number FROM task_instance WHERE run_id = %s ORDER BY task_id, try_number DESC"
        return next(iter(self._site.sql(latest, self.run_id)), None)

    def result(self, seconds=0):
        """Wait for the run to end, and return `task()`."""
        ended = "SELECT 1 FROM dag_run WHERE run_id = %s AND state IN ('success', 'failed')"
        wait_for(lambda: self._site.sql(ended, self.run_id), seconds or self._site.patience)
        return self.task()

    def audit_log(self):
        """Return the executor's entries, as pairs of event and text."""
        return self._site.sql(
            "SELECT event, extra FROM log WHERE run_id = %s AND event LIKE 'pod %%' ORDER BY id", self.run_id
        )

    def entries(self, event):
        return [text for name, text in self.audit_log() if name == event]

    def usage(self, task_id):
        """Wait for the `usage` entry of a task's first try, which must be the only one, and return its fields."""
        entry = "SELECT extra FROM log WHERE run_id = %s AND task_id = %s AND try_number = 1 AND event = 'usage'"
        ((extra,),) = wait_for(lambda: self._site.sql(entry, self.run_id, task_id), self._site.patience)
        return json.loads(extra)

    def cause(self):
        """Wait for a `pod failed` entry, which must be the only one, and return its text."""
        (text,) = wait_for(lambda: self.entries("pod failed"), self._site.patience)
        return text

    def pods(self):
        """Return the run's pods as last seen, deleted ones too."""
        return [
            pod
            for pod in self._site.watch.pods()
            if pod["metadata"].get("annotations", {}).get("run_id") == self.run_id
        ]

    def wait_for_pod(self, condition):
        return wait_for(lambda: next(filter(condition, self.pods()), None), self._site.patience)

    def wait_until_pods_are_gone(self):
        wait_for(lambda: all(map(self._site.watch.is_gone, self.pods())), 90)

    def starts(self):
        """Return a record of each time that the task's own code began: its `try`, `pod`, `uid` and `cpus`."""
        file = self.folder / "starts"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def wait_until_running(self):
        """Wait until the task's code has begun, and return its pod."""
        name = wait_for(self.starts, self._site.patience)[-1]["pod"]
        return self.wait_for_pod(lambda pod: pod["metadata"]["name"] == name and container_state(pod, "running"))

    def release(self):
        """Let a task, or an init container, that waits for the test go on."""
        (self.folder / "release").touch()
