"""Loads the settings, DAGs and credentials of the Airflow in which a command runs. It starts no executor."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from airflow.configuration import conf
from airflow.exceptions import AirflowConfigException
from kubernetes.client import V1Pod

from airflow_fastpod import compat
from airflow_fastpod.cli.kube import CALL_SECONDS, Kube
from airflow_fastpod.errors import ConfigError, FastPodError, suggest
from airflow_fastpod.executor import FastPodKubernetesExecutor
from airflow_fastpod.pods.body import BuiltPod
from airflow_fastpod.pods.builder import PodBuilder, PodConfig
from airflow_fastpod.pods.identity import Identity, identity_of
from airflow_fastpod.protocol import TaskName, WarmPodConfig
from airflow_fastpod.redaction import explain, redact
from airflow_fastpod.scheduler.credentials import describe_connection
from airflow_fastpod.scheduler.log import Log
from airflow_fastpod.scheduler.settings import Settings
from airflow_fastpod.scheduler.workloads import Workloads
from airflow_fastpod.warm.pods import StartsCold


class DagTask(NamedTuple):
    dag_id: str
    task_id: str
    queue: str | None = None
    executor_config: Any = None

    def __str__(self) -> str:
        return f"{self.dag_id}.{self.task_id}"


PLAIN_TASK = DagTask("fastpod", "check")


def configured_executors() -> list[str]:
    """Return the entries of `[core] executor` that belong to no team."""
    entries = conf.get_mandatory_value("core", "executor").split(";")[0].rpartition("=")[2]
    return [entry.strip() for entry in entries.split(",") if entry.strip()]


class _WarningCollector(NamedTuple):
    """Takes the place of the executor's logger."""

    texts: list[str]

    def warning(self, template: str, *arguments: object) -> None:
        self.texts.append(template % arguments)


class LocalAirflow:
    """Builds pods and connects to the cluster as the executor would with this Airflow's settings."""

    def __init__(self, template: str | None = None) -> None:
        """Read the settings, with `template` in place of the configured pod template. Raises ConfigError."""
        compat.load_plugins()
        try:
            self.executor = FastPodKubernetesExecutor()
            self.executor.job_id = 0
            settings = Settings.read(self.executor, self.executor.timeouts)
        except (AirflowConfigException, ValueError) as error:
            raise ConfigError(redact(str(error))) from None
        if template:
            settings = replace(settings, defaults=replace(settings.defaults, template_file=template))
        self.settings = settings
        self.warnings = list(settings.warnings)
        self.workloads = Workloads(self.executor, settings, Log(lambda: _WarningCollector(self.warnings)))
        self._warm_builder = self.builder_with(warm_pods=1)

    def builder_with(self, **options: Any) -> PodBuilder:
        """Return a pod builder like the executor's, but with these `[fastpod]` options."""
        builder = self.workloads.builder
        return PodBuilder(builder.defaults, replace(builder.options, **options), builder.templates)

    def connect(self, call_seconds: float = CALL_SECONDS) -> Kube:
        """Return a client with the executor's credentials. Raises FastPodError."""
        try:
            return Kube(describe_connection(compat.client_maker(self.executor)()), call_seconds)
        except FastPodError:
            raise
        except Exception as error:
            raise FastPodError(f"The executor's credentials cannot be loaded. {explain(error)}") from None

    def identity(self, task: DagTask) -> Identity:
        args = ["python", "-m", "airflow.sdk.execution_time.execute_workload", "--json-string", "{}"]
        return identity_of(TaskName(task.dag_id, task.task_id, "fastpod-check", 1, -1), args, "0")

    def pod_config(self, task: DagTask) -> PodConfig:
        """Return the template, image and override that the task asks for. Raises PodBuildError."""
        config = self.workloads.pod_config(task.queue, task.executor_config)
        if config.override is None:
            return config
        # The scheduler reads overrides back from the database, which makes models of any plain dicts in them.
        return config._replace(override=compat.model_from_wire(compat.sanitize(config.override), V1Pod))

    def build(self, task: DagTask) -> tuple[BuiltPod, Any]:
        """Return the task's pod, and its wire form. Raises PodBuildError."""
        pod = self.workloads.builder.build(self.pod_config(task), self.identity(task), "check")
        return pod, json.loads(pod.body)

    def warm_config(self, task: DagTask) -> WarmPodConfig | StartsCold:
        """Return the warm pod that could run the task, or why there is none. Raises PodBuildError."""
        config = self._warm_builder.build(self.pod_config(task), self.identity(task), "check").warm
        return cast("WarmPodConfig | StartsCold", config)  # it is None only while warm pods are off

    def read_dags(self, folder: str | None, dag_id: str | None) -> tuple[list[DagTask], dict[str, str]]:
        """Return the tasks that run on Kubernetes, and the last line of each file's import error."""
        folder = folder or conf.get_mandatory_value("core", "dags_folder")
        if not Path(folder).expanduser().exists():
            raise FastPodError(f"The DAG folder {folder} does not exist. Name one with --dags.")
        bag = compat.load_dags(str(Path(folder).expanduser().absolute()))
        errors = {
            str(name): redact(str(trace).strip().rpartition("\n")[2]) for name, trace in bag.import_errors.items()
        }
        broken = f" These files cannot be imported: {', '.join(errors)}." if errors else ""
        if dag_id and dag_id not in bag.dags:
            raise FastPodError(f"There is no DAG {dag_id!r} in {folder}.{suggest(dag_id, bag.dags)}{broken}")
        if not bag.dags and not errors:
            raise FastPodError(f"There is no DAG in {folder}.")
        dags = [dag for name, dag in sorted(bag.dags.items()) if dag_id in (None, name)]
        tasks = [
            DagTask(dag.dag_id, task.task_id, task.queue, task.executor_config)
            for dag in dags
            for task in dag.tasks
            if runs_on_kubernetes(getattr(task, "executor", None))
        ]
        return tasks, errors


@cache
def runs_on_kubernetes(executor: str | None) -> bool:
    """Return whether a task with this `executor` argument goes to a Kubernetes executor, ours or stock."""
    entries = configured_executors()
    ours = [entry for entry in entries if "KubernetesExecutor" in entry]
    if not executor:
        # With none configured, as in a CI job, it is taken to be the default.
        return not ours or ours[0] == entries[0]
    return executor.endswith("KubernetesExecutor") or any(executor in entry.split(":") for entry in ours)
