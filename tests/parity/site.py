"""A whole Airflow in one mode, and what a platform engineer can do to it."""

import json
import queue
import re
import signal
import socket
import sys
import threading
import time
from http import HTTPStatus
from pathlib import Path

import psutil

from airflow_fastpod.devtools.sandbox.admin import AdminError
from airflow_fastpod.devtools.sandbox.installation import WORKER_IMAGE, Installation
from airflow_fastpod.devtools.sandbox.processes import free_port
from airflow_fastpod.provider_info import EXECUTOR_PATH
from tests.support.pods import is_ready
from tests.support.rest_api import POLL_SECONDS, RestApi, Shared
from tests.support.waiting import wait_for

HERE = Path(__file__).parent
WARM_PODS = 4
_POOL = {"fastpod.min_warm_pods": WARM_PODS, "fastpod.warm_pods": WARM_PODS + 2}  # the rest are for foreseen tasks
_POOL["fastpod.measure_usage"] = True  # which covers the cold pods of these modes too
MODES = {
    "stock": {
        "core.executor": "KubernetesExecutor",
        "kubernetes_executor.task_publish_max_retries": -1,  # or a full quota fails the task
        "kubernetes_executor.worker_pods_creation_batch_size": 100,
    },
    "cold": {},
    "warm": {**_POOL, "fastpod.queues_file": HERE / "config" / "queues.yaml", "fastpod.disruption_retries": 1},
    "reused": {**_POOL, "fastpod.warm_pod_max_tasks": 100, "fastpod.reuse_across_dags": True},
}
OUR_MODES = ("cold", "warm", "reused")
HOUR = 3600
# No timeout of Airflow's helps a scenario to its end, and none is set off by a busy machine.
TIMEOUTS = dict.fromkeys(
    (
        "scheduler.task_instance_heartbeat_timeout",
        "scheduler.task_queued_timeout",
        "core.dagbag_import_timeout",
        "dag_processor.dag_file_processor_timeout",
        "dag_processor.min_file_process_interval",
        "dag_processor.refresh_interval",
        "dag_processor.stale_dag_threshold",
        "triggerer.triggerer_health_check_threshold",
        "workers.execution_api_timeout",
        "execution_api.jwt_expiration_time",
    ),
    HOUR,
)
SETTINGS = {
    **TIMEOUTS,
    "core.executor": f"KubernetesExecutor:{EXECUTOR_PATH}",
    "api.maximum_page_limit": 1000,
    "core.min_serialized_dag_update_interval": 0,  # or an early edit is not saved
    "core.parallelism": 128,
    "database.sql_alchemy_max_overflow": 40,  # one for each of the API server's threads
    "logging.logging_config_class": "log_store.LOGGING_CONFIG",
    "scheduler.max_dagruns_per_loop_to_schedule": 100,
    "scheduler.max_tis_per_query": 128,
    "workers.min_heartbeat_interval": 3,
    # Tasks outlast a restart of the API server.
    "workers.execution_api_retries": 100,
    "workers.execution_api_retry_wait_max": 3,
    "workers.max_failed_heartbeats": 100,
}
# A limit for a scenario that hangs. No result depends on it.
PATIENCE = 300


class Site:
    def __init__(self, workspace, cluster, database_url, namespace, mode, settings):
        self.mode, self.namespace, self.admin = mode, namespace, cluster.admin
        self._workspace, self._cluster = workspace, cluster
        self.airflow = Installation(
            workspace, cluster, database_url, namespace, {**SETTINGS, **MODES[mode], **settings}
        )
        self.home = self.airflow.home
        (self.home / "notes").touch()
        self.airflow.environment["PYTHONPATH"] = f"{HERE / 'config'}:{self.home / 'late'}"
        worker = {"name": "base", "image": WORKER_IMAGE}
        spec = {"restartPolicy": "Never", "containers": [worker], "nodeSelector": {"site": namespace}}
        self.airflow.template_file.write_text(json.dumps({"spec": {**spec, "terminationGracePeriodSeconds": HOUR}}))
        self.starting = threading.Semaphore(3)  # so that the pool keeps up, and tasks start warm
        self.parsing = threading.Lock()
        self._statsd_port = free_port()
        self._metrics = {
            "metrics.statsd_on": True,
            "metrics.statsd_host": "127.0.0.1",
            "metrics.statsd_port": self._statsd_port,
        }
        self.pods = Shared(lambda: self.admin.pods(namespace))

    def start(self, *components):
        self.add_node(self.namespace)
        self.scheduler = self.airflow.start_scheduler(self._metrics)
        self._others = [self.airflow.start_triggerer(), *map(self.airflow.start, components)]
        started = queue.SimpleQueue()
        threading.Thread(target=self._keep_api_server, args=(started,), daemon=True).start()
        started.get(timeout=2 * PATIENCE)
        self.api = RestApi(self.airflow)

    def _keep_api_server(self, started):
        """Start it again after a crash of the interpreter, which happens now and then under this load."""
        while True:
            server = self.airflow.start_api_server()
            started.put(True)
            if server.process.wait() != -signal.SIGSEGV:
                return

    def add_node(self, name):
        port = free_port()
        capacity = {"pods": "500", "cpu": "1000", "memory": "10Ti", "ephemeral-storage": "10Ti"}
        self.admin.add_node(name, capacity, {"site": self.namespace, "kubernetes.io/hostname": name}, port)
        self._workspace.callback(self.admin.call, "DELETE", f"/api/v1/nodes/{name}")
        arguments = [HERE / "node.py", self._cluster.admin_kubeconfig, f"--name={name}", f"--log-port={port}"]
        node = self._workspace.run(f"node-{name}", [sys.executable, *arguments], env=self.airflow.environment)
        psutil.Process(node.process.pid).nice(5)  # a real cluster's tasks take no CPU from Airflow's servers

    def change_node(self, name, change):
        self.admin.call("PATCH", f"/api/v1/nodes/{name}", change)

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        try:
            self.admin.call("POST", f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction", eviction)
        except AdminError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def wait(self, condition, seconds=PATIENCE):
        def check_alive():
            for program in (self.scheduler, *self._others):
                program.check_alive()

        return wait_for(condition, seconds, check_alive)

    def parsed_at(self, dag_id):
        time.sleep(POLL_SECONDS)
        return self.api.request("GET", f"dags/{dag_id}").json().get("last_parsed_time")

    def wait_for_warm_pods(self):
        if "fastpod.warm_pods" in MODES[self.mode]:
            self.wait(lambda: sum(is_idle(pod) and is_ready(pod) for pod in self.pods()) >= WARM_PODS)

    def stop_scheduler(self, number=signal.SIGTERM):
        family = psutil.Process(self.scheduler.process.pid).children(recursive=True)
        self.scheduler.process.send_signal(number)
        self.scheduler.process.wait(PATIENCE)
        for process in psutil.wait_procs(family, 0)[1]:  # as at the end of its container
            process.kill()

    def start_scheduler(self):
        """Start the next scheduler, which soon takes over from one that was killed."""
        settings = {"scheduler.scheduler_health_check_threshold": 30, "scheduler.orphaned_tasks_check_interval": 5}
        self.scheduler = self.airflow.start_scheduler({**settings, **self._metrics})

    def slots_held(self):
        """Return the tasks that the executor has in hand, from the next gauges that the scheduler sends."""
        gauges = {}
        with socket.socket(type=socket.SOCK_DGRAM) as listener:
            listener.settimeout(PATIENCE)
            listener.bind(("127.0.0.1", self._statsd_port))
            while len(gauges) < 2:
                gauges.update(re.findall(rb"executor\.(queued|running)_tasks[^:]*:(\d+)", listener.recv(4096)))
        return sum(map(int, gauges.values()))


def is_idle(pod):
    return "dag_id" not in pod["metadata"]["labels"]


def is_kept(pod):
    return pod["status"]["phase"] == "Failed" or "airflow_executor_done" in pod["metadata"]["labels"]
