"""What `diff` and `doctor` say about warm pods."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec

import msgspec
from airflow.configuration import conf
from packaging.version import Version

from airflow_fastpod.cli.findings import Finding
from airflow_fastpod.numa.resources import PodResources
from airflow_fastpod.options import BOOLEANS, Options
from airflow_fastpod.protocol import WarmPodConfig
from airflow_fastpod.quantities import describe
from airflow_fastpod.warm.pods import StartsCold, Wire, idle_pod

_SUBJECT = "warm pods"
_NEW_INTERPRETER = "execute_tasks_new_python_interpreter"


def describe_start(task: str, config: WarmPodConfig | StartsCold) -> Finding:
    """Say whether a task can start in a warm pod, and if not, why."""
    if isinstance(config, StartsCold):
        return Finding("ok", task, f"always starts cold. {config.explanation}")
    return Finding("ok", task, f"can start warm, in pods of the configuration {config.key}")


def check_warm_pods(
    options: Options, config: WarmPodConfig | StartsCold, dry_run: Callable[[str, bytes], str | None] | None
) -> Iterator[Finding]:
    """Check the warm pods of the default template, whose configuration is `config`.

    `dry_run` takes a namespace and a pod, and returns why the cluster refuses it. It is None without a cluster.
    """
    if not options.warm_pods:
        return
    yield from _check_imports(options)
    if isinstance(config, StartsCold):
        message = f"a task with the default template always starts cold. {config.explanation}"
        yield Finding("warning", _SUBJECT, message, "change the template or the hook, or set [fastpod] warm_pods = 0")
        return
    spec = msgspec.json.decode(config.pod)["spec"]
    worker = spec["containers"][config.container]
    yield Finding("ok", _SUBJECT, _describe_cost(options.warm_pods, spec))
    if _starts_new_interpreter(worker):
        message = f"with [core] {_NEW_INTERPRETER}, each task imports Airflow again, which undoes most of the gain"
        yield Finding("warning", _SUBJECT, message, "turn it off for worker pods")
    if worker.get("livenessProbe"):
        message = "the task's container has a liveness probe, which also runs while the pod has no task"
        yield Finding("warning", _SUBJECT, message, "make sure that it passes then")
    if config.has_init_containers:
        message = (
            "init containers run when the pod is created, so the files that they fetch can be up to "
            f"{options.warm_pod_lifetime:g} s old when a task starts. A new DAG version gets new pods"
        )
        yield Finding("ok", _SUBJECT, message)
    if dry_run and (refusal := dry_run(config.namespace, idle_pod(config, "0", options).body)):
        fix = "let admission policies accept pods with the label airflow-fastpod/warm, which have no task labels yet"
        yield Finding("warning", _SUBJECT, f"the cluster refuses an idle pod, so tasks start cold. {refusal}", fix)


def _check_imports(options: Options) -> Iterator[Finding]:
    # Only the top-level package, because looking for a submodule would import its parent.
    if missing := [name for name in options.warm_pod_imports if not find_spec(name.partition(".")[0])]:
        message = f"[fastpod] warm_pod_imports names {', '.join(missing)}, which this environment lacks"
        yield Finding("warning", _SUBJECT, message, "check the spelling, and that the worker image has it")


def _describe_cost(count: int, spec: Wire) -> str:
    requests = {}
    with contextlib.suppress(ValueError):  # another check reports a quantity that cannot be read
        requests = PodResources(spec).total_requests
    held = ", ".join(f"{describe(name, amount * count)} {name}" for name, amount in sorted(requests.items()) if amount)
    return f"the default template can start warm. {count} idle pods of it request {held or 'no resources'}"


def _starts_new_interpreter(worker: Wire) -> bool:
    if Version(version("apache-airflow-core")).release < (3, 4):
        return False  # the supervisor ignores the option
    values = {variable.get("name"): variable.get("value") for variable in worker.get("env") or ()}
    value = values.get(f"AIRFLOW__CORE__{_NEW_INTERPRETER.upper()}") or conf.get("core", _NEW_INTERPRETER, fallback="")
    return BOOLEANS.get(str(value).strip().lower(), False)
