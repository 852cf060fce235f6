"""Every difference between the supported versions of Airflow, the provider and the Kubernetes client.

Features are detected, not looked up by version, because users mix Airflow and provider releases.
"""

from __future__ import annotations

import inspect
import re
import uuid
from collections import deque
from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, Protocol

import airflow
from airflow import settings
from airflow.models.taskinstancekey import TaskInstanceKey
from airflow.providers.cncf.kubernetes import kube_client, pod_generator
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from airflow.utils.state import TaskInstanceState
from kubernetes.client import ApiClient, Configuration, V1Pod
from packaging.version import Version
from sqlalchemy import null

# The oldest and newest releases that the test matrix covers.
TESTED_VERSIONS = {
    "apache-airflow": ("3.0.6", "3.4.0b2"),
    "apache-airflow-providers-cncf-kubernetes": ("10.7.0", "12.1.0"),
}

# Client 36 and later generate pydantic models, which also accept snake_case keys in a template.
PYDANTIC_MODELS = hasattr(V1Pod, "model_fields")
# Provider 10.7 appends init containers. Later ones merge those of the same name.
MERGES_INIT_CONTAINERS_BY_NAME = hasattr(PodGenerator, "reconcile_init_containers")
# Airflow 3.2 hands callbacks to executors, but its worker command takes only tasks.
WORKER_RUNS_CALLBACKS = util.find_spec("airflow.sdk.execution_time.callback_supervisor") is not None
# The file is looked for, because importing it would load the whole API server.
_EXECUTION_ROUTES = Path(airflow.__file__).parent / "api_fastapi" / "execution_api" / "routes"
WORKER_MARKS_CALLBACKS_RUNNING = (_EXECUTION_ROUTES / "callbacks.py").exists()

# The newest provider's defaults for the options that older ones lack.
NEWEST_DEFAULTS = {
    "pod_launch_failure_retries": "1",
    "pod_launch_failure_excluded_container_reasons": "Error",
}

_COLLECTION_TYPE = re.compile(r"[lL]ist\[(?P<item>.+)]|[dD]ict[(\[]str, (?P<value>.+)[)\]]")


class WorkloadTaskInstance(Protocol):
    """What we read of the task instance in a workload."""

    id: uuid.UUID
    priority_weight: int

    @property
    def key(self) -> TaskInstanceKey: ...


class TaskWorkload(Protocol):
    token: str
    ti: WorkloadTaskInstance


class Callback(Protocol):
    id: str


class CallbackWorkload(Protocol):
    token: str
    callback: Callback
    log_path: str | None


def version_warnings() -> list[str]:
    """Return a warning for each package that is of a later minor release than any that was tested."""
    return [
        f"{package} {installed} is newer than {newest}, the newest that airflow-fastpod was tested with."
        for package, (_, newest) in TESTED_VERSIONS.items()
        if Version(installed := metadata.version(package)).release[:2] > Version(newest).release[:2]
    ]


def _first_available(*paths: str) -> Any:
    for path in paths:
        module, _, name = path.rpartition(".")
        try:
            return getattr(import_module(module), name)
        except (ImportError, AttributeError):
            continue
    raise ImportError(f"None of {', '.join(paths)} exists")


def stats() -> Any:
    """Return the metrics client that the installed stock executor writes to."""
    return _first_available(
        "airflow.providers.cncf.kubernetes.executors.kubernetes_executor.Stats", "airflow.stats.Stats"
    )


def load_dags(folder: str, **options: Any) -> Any:
    """Return the folder's DagBag. Options that this Airflow lacks are left out."""
    dag_bag = _first_available("airflow.dag_processing.dagbag.DagBag", "airflow.models.dagbag.DagBag")
    known = inspect.signature(dag_bag).parameters
    return dag_bag(folder, **{k: v for k, v in {**options, "include_examples": False}.items() if k in known})


def policy_plugins() -> Any:
    getter = getattr(settings, "get_policy_plugin_manager", None)
    return getter() if getter else vars(settings)["POLICY_PLUGIN_MANAGER"]


def mutation_hook() -> Callable[[V1Pod], object] | None:
    """Return what stock would call for a pod now, or None if that is known to do nothing.

    A plugin may assign its own function at any time, in place of the one that calls the registered policies.
    """
    hook = settings.pod_mutation_hook
    return (
        hook if not _is_defined_in(hook, settings) or policy_plugins().hook.pod_mutation_hook.get_hookimpls() else None
    )


def is_pod_generator_patched() -> bool:
    """Return whether a plugin has replaced a function by which stock builds its pods."""
    return not _is_defined_in(PodGenerator.construct_pod, pod_generator) or not _is_defined_in(
        PodGenerator.reconcile_pods, pod_generator
    )


def _is_defined_in(function: object, module: Any) -> bool:
    # Not `__module__`, which a wrapper copies.
    return isinstance(function, FunctionType | MethodType) and getattr(function, "__globals__", None) is vars(module)


def load_plugins() -> None:
    """Load the plugins, as a scheduler has before it builds its first pod."""
    _first_available("airflow.plugins_manager.get_plugin_info")()


@cache
def _api_client() -> Any:
    return ApiClient(configuration=Configuration())


def model_from_wire(wire: dict[str, Any], model_class: type) -> Any:
    return _api_client()._ApiClient__deserialize_model(wire, model_class)


def sanitize(value: Any) -> Any:
    """Convert a model to wire form with the client's own code, which is slow."""
    return _api_client().sanitize_for_serialization(value)


@cache
def stored_fields(model_class: Any) -> dict[str, tuple[str, str]]:
    """Return each field's key in a model's `__dict__`, mapped to its attribute name and its wire name."""
    if PYDANTIC_MODELS:
        return {key: (key, f.serialization_alias or key) for key, f in model_class.model_fields.items()}
    return {
        # Python mangles the storage of `_exec` and its like, whose names already start with an underscore.
        f"_{model_class.__name__}_{name}" if name.startswith("_") else f"_{name}": (name, wire_name)
        for name, wire_name in model_class.attribute_map.items()
    }


def shallow_copy(model: Any) -> Any:
    twin = object.__new__(type(model))
    write = object.__setattr__
    write(twin, "__dict__", model.__dict__.copy())
    if PYDANTIC_MODELS:
        write(twin, "__pydantic_fields_set__", set(model.__pydantic_fields_set__))
        write(twin, "__pydantic_extra__", None)
        write(twin, "__pydantic_private__", None)
    return twin


def collection_type(declared: str) -> tuple[str | None, str | None]:
    """Return the item type if `declared` names a list, and the value type if it names a map."""
    match = _COLLECTION_TYPE.fullmatch(declared)
    return (match["item"], match["value"]) if match else (None, None)


def stop_stock_manager(executor: Any) -> None:
    """Stop the queue server that older providers fork in `__init__`, for which we have no use."""
    if (manager := executor._manager) is not None:
        executor.task_queue = executor.result_queue = executor._manager = None
        manager.shutdown()


def executor_conf(executor: Any) -> Any:
    """Return the configuration of the executor's team, where Airflow has teams."""
    from airflow.configuration import conf

    own = getattr(executor, "conf", None)
    return own if hasattr(own, "getint") else conf


def team_name(executor: Any) -> str | None:
    return getattr(executor, "team_name", None)


def client_maker(executor: Any) -> Callable[[], Any]:
    """Return a function that builds the API client which the stock executor would use."""
    factory = getattr(executor, "client_factory", None)
    if make := getattr(kube_client, "_get_executor_kube_client", None):
        return lambda: make(team_name=team_name(executor), executor_client_factory=factory)
    factory = factory or executor_conf(executor).get("kubernetes_executor", "client_factory", fallback=None)
    maker: Callable[[], Any] = _first_available(factory) if factory else kube_client.get_kube_client
    return maker


def coordinator_choice(executor: Any, queue: str | None) -> tuple[str | None, str | None]:
    """Return the template file and image that the queue's coordinator names, where there are coordinators."""
    extra = executor._coordinator_extra(queue) if hasattr(executor, "_coordinator_extra") else None
    if extra is None:
        return None, None
    has_image = hasattr(executor, "_coordinator_kube_image")
    image = executor._coordinator_kube_image(extra) if has_image else None
    return executor._coordinator_pod_template_file(extra), image


def uses_uuid_keys(executor: Any) -> bool:
    return bool(getattr(executor, "supports_task_instance_uuid", False))


def task_key(executor: Any, ti: Any) -> Hashable:
    key: Hashable = executor.get_task_key(ti) if uses_uuid_keys(executor) else ti.key
    return key


def session_for_callback(executor: Any, request: Any) -> Any:
    """Return the scheduler's session if a callback request must be saved in it, and otherwise None.

    By itself the sink would close that session. Airflow 3.4 then ends with an IntegrityError as it adds the next try.
    """
    if not (uses_uuid_keys(executor) and hasattr(request, "ti")):
        return None
    from airflow.callbacks.database_callback_sink import DatabaseCallbackSink

    sessions: Any = settings.Session
    return (
        sessions() if isinstance(executor.callback_sink, DatabaseCallbackSink) and sessions().in_transaction() else None
    )


def add_uuid_keys(labels: dict[str, str], annotations: dict[str, str], task_instance_id: str) -> None:
    """Add the label and the annotation that stock gives a pod where keys are UUIDs, as from Airflow 3.4."""
    names = import_module("airflow.providers.cncf.kubernetes.executors.kubernetes_executor_types")
    labels[names.TASK_INSTANCE_ID_LABEL] = annotations[names.TASK_INSTANCE_ID_ANNOTATION] = task_instance_id


def queued_tasks(executor: Any) -> dict[Any, Any]:
    """Return the tasks that Airflow has queued and the executor has not yet taken, by key."""
    queues = getattr(executor, "executor_queues", None)
    tasks: dict[Any, Any] = executor.queued_tasks if queues is None else queues[_workload_types().EXECUTE_TASK]
    return tasks


def queued_callbacks(executor: Any) -> dict[Any, Any]:
    queues = getattr(executor, "executor_queues", None)
    found: dict[Any, Any] = executor.queued_callbacks if queues is None else queues[_workload_types().EXECUTE_CALLBACK]
    return found


@cache
def _workload_types() -> Any:
    return _first_available("airflow.executors.workloads.base.WorkloadType")


def accept_tasks_and_callbacks(executor: Any) -> None:
    """Accept no other workload, whatever the inherited class does. From provider 12.1 it takes connection tests."""
    if hasattr(executor, "supported_workload_types"):
        types = _workload_types()
        executor.supported_workload_types = frozenset({types.EXECUTE_TASK, types.EXECUTE_CALLBACK})
    else:
        executor.supports_callbacks, executor.supports_connection_test = WORKER_RUNS_CALLBACKS, False


def is_callback(workload: object) -> bool:
    return type(workload).__name__ == "ExecuteCallback"


def callback_key(callback_id: str) -> Hashable:
    """Return the key of a callback's events. In Airflow 3.2 its class is `str`."""
    key: Hashable = _first_available("airflow.models.callback.CallbackKey")(callback_id)
    return key


def is_routed_to(executor: Any, executor_name: str | None) -> bool:
    """Return whether Airflow surely gives this executor the callbacks that name that one, or that name none."""
    from airflow.configuration import conf
    from airflow.executors.executor_loader import ExecutorLoader

    own = executor.name
    if conf.getboolean("core", "multi_team", fallback=False):
        return False  # it depends on the team of the callback's DAG
    if executor_name is None:
        return own is None or bool(own == ExecutorLoader.get_default_executor_name())
    return executor_name in (type(executor).__name__, own and own.alias, own and own.module_path)


def event_state(key: object, state: str) -> Any:
    """Return a state as the enum that Airflow expects for this kind of key."""
    if isinstance(key, str) or type(key).__name__ == "CallbackKey":
        return _first_available("airflow.utils.state.CallbackState")(state)
    return TaskInstanceState(state)


def save_audit_rows(rows: list[Any], session: Any) -> None:
    """Save the rows as the scheduler does an executor's. From Airflow 3.4 that gives each its team."""
    _first_available("airflow.jobs.scheduler_job_runner.SchedulerJobRunner")._process_task_event_logs(
        deque(rows), session
    )


def audit_id_column(log_table: Any) -> Any:
    """Return the audit log's column for the task instance's id, which it has from Airflow 3.4."""
    return log_table.c.get("task_instance_id", null())


def current_rows_only(task_instance_table: Any) -> list[Any]:
    """Return the conditions that leave past tries out. Airflow 3.4 keeps them in the same table."""
    column = task_instance_table.c.get("working_set")
    return [] if column is None else [column.is_(True)]


def past_tries_table() -> Any:
    """Return the table in which Airflow keeps past tries before 3.4, or None."""
    return _table("airflow.models.taskinstancehistory.TaskInstanceHistory", "task_instance_history")


def bundle_teams_table() -> Any:
    """Return the table that gives a DAG bundle's team. Only for an Airflow with `[core] multi_team` on."""
    return _first_available("airflow.models.team.dag_bundle_team_association_table")


def callback_table() -> Any:
    return _table("airflow.models.callback.Callback", "callback")


def _table(model_path: str, name: str) -> Any:
    try:
        table = _first_available(model_path).__table__
    except (ImportError, AttributeError):
        return None
    return table if table.name == name else None


def holds_uuids(column: Any) -> bool:
    """Return whether an id column takes UUID objects. Before Airflow 3.2 they take text."""
    try:
        return column.type.python_type is not str
    except NotImplementedError:
        return False
