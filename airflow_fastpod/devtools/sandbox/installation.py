"""An Airflow installation for the embedded cluster: its settings, its database and its components."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import urllib3
from cryptography.fernet import Fernet

from airflow_fastpod.devtools.sandbox.cluster import Cluster
from airflow_fastpod.devtools.sandbox.kubelet import node as kubelet
from airflow_fastpod.devtools.sandbox.kubelet.plan import NODE_ADDRESS
from airflow_fastpod.devtools.sandbox.kubelet.process import start_process
from airflow_fastpod.devtools.sandbox.postgres import query
from airflow_fastpod.devtools.sandbox.processes import Program, Workspace, clean_environment, free_port
from airflow_fastpod.errors import FastPodError
from airflow_fastpod.provider_info import EXECUTOR_PATH

WORKER_IMAGE = "apache/airflow"
_WORKER = {"name": "base", "image": WORKER_IMAGE, "imagePullPolicy": "IfNotPresent"}
WORKER_TEMPLATE = {"spec": {"restartPolicy": "Never", "containers": [_WORKER]}}
# Airflow takes seconds to import, so one interpreter runs all the commands of a batch.
_RUN_COMMANDS = """
import json, sys
from airflow.cli.cli_parser import get_parser
for command in json.loads(sys.argv[1]):
    sys.argv = ["airflow", *command]
    arguments = get_parser().parse_args(command)
    arguments.func(arguments)
"""


def as_environment(settings: Mapping[str, object]) -> dict[str, str]:
    """Return the environment variables for settings such as `{"core.parallelism": 8}`."""
    return {_variable(name): str(value) for name, value in settings.items()}


def _variable(setting: str) -> str:
    section, _, option = setting.rpartition(".")
    return f"AIRFLOW__{section.replace('.', '_')}__{option}".upper()


def _own_home(home: Path, kubeconfig: Path) -> dict[str, str]:
    """Make a home folder, and return the variables that keep clients from the user's cluster and cloud accounts."""
    (home / ".kube").mkdir(parents=True)
    kubeconfig = kubeconfig.rename(home / ".kube" / "config")
    no_machine_identity = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    return {"HOME": str(home), "KUBECONFIG": str(kubeconfig), **no_machine_identity}


def default_pod_capacity() -> int:
    """Return how many pods a node takes. A task needs seconds of CPU to start, so only a few fit at once."""
    return max(4, 2 * len(os.sched_getaffinity(0)))


def example_dags() -> Path:
    packaged = Path(__file__).with_name("dags_examples")
    return packaged if packaged.is_dir() else Path(__file__).parents[3] / "dags_examples"


class TaskResult(NamedTuple):
    dag_id: str
    task_id: str
    map_index: int
    state: str | None
    tries: int
    seconds: float | None


class Installation:
    def __init__(
        self,
        workspace: Workspace,
        cluster: Cluster,
        database_url: str,
        namespace: str,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self._workspace = workspace
        self._cluster = cluster
        self.database_url = database_url
        # A container's user may be any member of the root group. The private parent keeps the machine's users out.
        self.home = workspace.new_folder() / "airflow"
        for folder in (self.home, self.home / "dags", self.home / "logs"):
            folder.mkdir()
            folder.chmod(0o775)
        self.password = secrets.token_urlsafe(12)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._connections = urllib3.PoolManager(maxsize=32, timeout=120)
        self.template_file = self.home / "worker.json"
        self.template_file.write_text(json.dumps(WORKER_TEMPLATE))
        (self.home / "passwords.json").write_text(json.dumps({"admin": self.password}))
        defaults = {
            "core.executor": EXECUTOR_PATH,
            "core.load_examples": False,
            "core.dags_are_paused_at_creation": False,
            "core.execution_api_server_url": f"{self.url}/execution/",
            "core.fernet_key": Fernet.generate_key().decode(),
            "core.simple_auth_manager_users": "admin:admin",
            "core.simple_auth_manager_passwords_file": self.home / "passwords.json",
            "api.base_url": self.url,
            "api.secret_key": secrets.token_hex(32),
            "api_auth.jwt_secret": secrets.token_hex(32),
            "api_auth.jwt_issuer": "sandbox",  # with none, Airflow 3.0 cannot log anyone in on a recent PyJWT
            "database.sql_alchemy_conn": database_url.replace("postgresql:", "postgresql+psycopg2:"),
            "scheduler.use_job_schedule": False,
            "logging.colored_console_log": False,
            "kubernetes_executor.in_cluster": False,
            "kubernetes_executor.config_file": cluster.kubeconfig(),
            "kubernetes_executor.namespace": namespace,
            "kubernetes_executor.pod_template_file": self.template_file,
        }
        self.passed_on: dict[str, str] = {}  # the user's variables that tasks are to have
        self.settings = {**defaults, **(settings or {})}
        self.environment = {
            **clean_environment(),
            **_own_home(self.home.with_name("home"), cluster.kubeconfig(namespace=namespace)),
            "AIRFLOW_HOME": str(self.home),
            **as_environment(self.settings),
        }

    @property
    def task_logs(self) -> Path:
        return Path(str(self.settings.get("logging.base_log_folder", self.home / "logs")))

    def run_commands(self, *commands: Sequence[str], settings: Mapping[str, object] | None = None) -> None:
        command = [sys.executable, "-c", _RUN_COMMANDS, json.dumps(commands)]
        self._workspace.run("airflow-commands", command, env=self._with(settings)).finish()

    def load_dags(self) -> list[str]:
        """Set the database up, parse the DAGs, and return their ids."""
        self.run_commands(["db", "migrate"], ["dags", "reserialize"])
        return sorted(
            dag_id for (dag_id,) in query(self.database_url, "UPDATE dag SET is_paused = false RETURNING dag_id")
        )

    def trigger(self, dag_ids: Sequence[str]) -> None:
        self.run_commands(*(["dags", "trigger", "--", dag_id] for dag_id in dag_ids))

    def start(self, *arguments: object, settings: Mapping[str, object] | None = None) -> Program:
        name = f"airflow-{arguments[0]}-{secrets.token_hex(2)}"
        return self._workspace.run(name, [sys.executable, "-m", "airflow", *arguments], env=self._with(settings))

    # The scheduler and the triggerer are started without their log server, which listens on every address.

    def start_scheduler(self, settings: Mapping[str, object] | None = None) -> Program:
        return self.start("scheduler", "--skip-serve-logs", settings=settings)

    def start_triggerer(self) -> Program:
        return self.start("triggerer", "--skip-serve-logs")

    def start_api_server(self, settings: Mapping[str, object] | None = None) -> Program:
        server = self.start("api-server", "--host=127.0.0.1", f"--port={self.port}", "--workers=1", settings=settings)
        server.wait_until(self._api_answers, "answer")
        return server

    def start_node(self, name: str = "sandbox", pods: int | None = None, start_seconds: float = 0) -> Program:
        """Start the stand-in node, which runs tasks as local processes."""
        port, room = free_port(), pods or default_pod_capacity()
        capacity = {"pods": str(room), "cpu": "1000", "memory": "10Ti", "ephemeral-storage": "10Ti"}
        self._cluster.admin.add_node(
            name, capacity, {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}, port
        )
        arguments = f"--name={name}", f"--log-port={port}", f"--start-seconds={start_seconds}"
        return self._cluster.start_node(*arguments, environment=self._with(None))

    def start_kubelet(
        self,
        pods: int | None = None,
        config: Mapping[str, Any] | None = None,
        images: Iterable[str] = (),
        start_on_machine: kubelet.StartProcess = start_process,
    ) -> Program:
        """Start a real node, which runs tasks in containers. They have the home and DAG folders at the same paths.

        `config` is laid over the KubeletConfiguration, and `images` are further names for the worker image.
        """
        api_url = {"core.execution_api_server_url": f"http://{NODE_ADDRESS}:{self.port}/execution/"}
        dags_folder = self.settings.get("core.dags_folder", self.home / "dags")
        worker = kubelet.Worker(
            image_names={WORKER_IMAGE, *images},
            environment={
                name: value
                for name, value in self._with(api_url).items()
                if name.startswith("AIRFLOW") or name in self.passed_on
            },
            read_only_paths=[Path(str(dags_folder))],
            writable_paths=[self.home],
            ports=[self.port],
        )
        config = {"maxPods": pods or default_pod_capacity(), **(config or {})}
        return kubelet.start(self._workspace, self._cluster, worker, config, start_on_machine)

    def log_in(self, username: str = "admin") -> str:
        """Return a token for the API server."""
        account = {"username": username, "password": self.password}
        return str(self.call("POST", "/auth/token", "", account).json()["access_token"])

    def call(self, method: str, path: str, token: str, body: Any = None) -> Any:
        """Return the API server's reply. Raises FastPodError unless that is a success."""
        headers = {"Accept": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}
        reply = self._connections.request(method, self.url + path, json=body, headers=headers)
        if reply.status >= 300:
            raise FastPodError(f"Airflow answered {reply.status} to {method} {path}: {reply.data[:300]!r}")
        return reply

    def tasks(self) -> list[TaskResult]:
        """Return the latest try of every task instance."""
        has_regions = (
            "SELECT 1 FROM pg_attribute WHERE attrelid = 'task_instance'::regclass AND attname = 'region_index'"
        )
        # Airflow 3.4 renamed map_index, and keeps past tries in the same table.
        index, latest = (
            ("region_index", "working_set") if query(self.database_url, has_regions) else ("map_index", "true")
        )
        columns = f"dag_id, task_id, {index}, state, try_number, duration"
        rows = query(self.database_url, f"SELECT {columns} FROM task_instance WHERE {latest} ORDER BY 1, 2, 3")
        return [TaskResult(*row) for row in rows]

    def runs(self) -> dict[str, str]:
        """Return the state of each DAG's latest run."""
        return dict(query(self.database_url, "SELECT dag_id, state FROM dag_run ORDER BY id"))

    def last_error(self, task: TaskResult) -> str | None:
        """Return the exception that ended the task, from its log."""
        index = f"map_index={task.map_index}/" if task.map_index >= 0 else ""
        pattern = f"dag_id={task.dag_id}/*/task_id={task.task_id}/{index}attempt={task.tries}.log"
        for log in self.task_logs.glob(pattern):
            for line in reversed(log.read_text(errors="replace").splitlines()):
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    error = json.loads(line)["error_detail"][0]
                    return f"{error['exc_type']}: {error['exc_value']}"
        return None

    def _with(self, settings: Mapping[str, object] | None) -> dict[str, str]:
        return {**self.passed_on, **self.environment, **as_environment(settings or {})}

    def _api_answers(self) -> bool:
        try:
            return (
                urllib3.PoolManager().request("GET", f"{self.url}/api/v2/version", retries=False, timeout=10).status
                == 200
            )
        except urllib3.exceptions.HTTPError:
            return False
