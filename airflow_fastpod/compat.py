"""Every difference between the supported versions of Airflow, the provider and the Kubernetes client.

Features are detected, not looked up by version, because users mix Airflow and provider releases.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module
from typing import Any

from airflow import settings
from airflow.providers.cncf.kubernetes import kube_client
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from kubernetes.client import ApiClient, Configuration, V1Pod

# The oldest and newest releases that the test matrix covers.
TESTED_VERSIONS = {
    "apache-airflow": ("3.0.6", "3.3.2"),
    "apache-airflow-providers-cncf-kubernetes": ("10.7.0", "12.0.0"),
}

# Client 36 and later generate pydantic models, which also accept snake_case keys in a template.
PYDANTIC_MODELS = hasattr(V1Pod, "model_fields")
# Provider 10.7 appends init containers. Later ones merge those of the same name.
MERGES_INIT_CONTAINERS_BY_NAME = hasattr(PodGenerator, "reconcile_init_containers")

# The newest provider's defaults for the options that older ones lack.
NEWEST_DEFAULTS = {
    "pod_launch_failure_retries": "1",
    "pod_launch_failure_excluded_container_reasons": "Error",
}

_COLLECTION_TYPE = re.compile(r"[lL]ist\[(?P<item>.+)]|[dD]ict[(\[]str, (?P<value>.+)[)\]]")


def _first_available(*paths: str) -> Any:
    for path in paths:
        module, _, name = path.rpartition(".")
        try:
            return getattr(import_module(module), name)
        except (ImportError, AttributeError):
            continue
    raise ImportError(f"None of {', '.join(paths)} exists")


def stats() -> Any:
    """The metrics client that the installed stock executor writes to."""
    return _first_available(
        "airflow.providers.cncf.kubernetes.executors.kubernetes_executor.Stats", "airflow.stats.Stats"
    )


def load_dags(folder: str) -> Any:
    dag_bag = _first_available("airflow.dag_processing.dagbag.DagBag", "airflow.models.dagbag.DagBag")
    takes_examples = "include_examples" in dag_bag.__init__.__code__.co_varnames
    return dag_bag(folder, **({"include_examples": False} if takes_examples else {}))


def policy_plugins() -> Any:
    getter = getattr(settings, "get_policy_plugin_manager", None)
    return getter() if getter else vars(settings)["POLICY_PLUGIN_MANAGER"]


def has_mutation_hook() -> bool:
    return bool(policy_plugins().hook.pod_mutation_hook.get_hookimpls())


@cache
def _api_client() -> Any:
    return ApiClient(configuration=Configuration())


def model_from_wire(wire: dict[str, Any], model_class: type) -> Any:
    return _api_client()._ApiClient__deserialize_model(wire, model_class)


def sanitize(value: Any) -> Any:
    """The client's own, slow, conversion of a model to wire form."""
    return _api_client().sanitize_for_serialization(value)


@cache
def stored_fields(model_class: Any) -> dict[str, tuple[str, str]]:
    """For each field of a model: its key in `__dict__`, mapped to its attribute name and its wire name."""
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
    """The item type if `declared` names a list, and the value type if it names a map."""
    match = _COLLECTION_TYPE.fullmatch(declared)
    return (match["item"], match["value"]) if match else (None, None)


def stop_stock_manager(executor: Any) -> None:
    """Older providers fork a queue server in `__init__`, which we have no use for."""
    if (manager := executor._manager) is not None:
        executor.task_queue = executor.result_queue = executor._manager = None
        manager.shutdown()


def executor_conf(executor: Any) -> Any:
    """The executor's team's configuration, where Airflow has teams."""
    from airflow.configuration import conf

    own = getattr(executor, "conf", None)
    return own if hasattr(own, "getint") else conf


def team_name(executor: Any) -> str | None:
    return getattr(executor, "team_name", None)


def client_maker(executor: Any) -> Callable[[], Any]:
    """A function that builds the API client which the stock executor would use."""
    factory = getattr(executor, "client_factory", None)
    if make := getattr(kube_client, "_get_executor_kube_client", None):
        return lambda: make(team_name=team_name(executor), executor_client_factory=factory)
    factory = factory or executor_conf(executor).get("kubernetes_executor", "client_factory", fallback=None)
    maker: Callable[[], Any] = _first_available(factory) if factory else kube_client.get_kube_client
    return maker


def coordinator_choice(executor: Any, queue: str | None) -> tuple[str | None, str | None]:
    """The template file and image that the queue's coordinator names, where there are coordinators."""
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


def queued_tasks(executor: Any) -> dict[Any, Any]:
    """The workloads that Airflow has queued and the executor has not yet taken, by key."""
    queues = getattr(executor, "executor_queues", None)
    if queues is None:
        tasks: dict[Any, Any] = executor.queued_tasks
    else:
        tasks = queues[_first_available("airflow.executors.workloads.base.WorkloadType").EXECUTE_TASK]
    return tasks


def current_rows_only(task_instance_table: Any) -> list[Any]:
    """Airflow 3.4 keeps past tries in the same table."""
    column = task_instance_table.c.get("working_set")
    return [] if column is None else [column.is_(True)]


@cache
def ids_are_uuids(task_instance_table: Any) -> bool:
    """Before Airflow 3.2 the id column holds text."""
    try:
        return task_instance_table.c.id.type.python_type is not str
    except NotImplementedError:
        return False


def uuid_identity(key: Hashable) -> tuple[dict[str, str], dict[str, str]]:
    """The label and the annotation that stock adds to a pod where keys are UUIDs, from Airflow 3.4."""
    names = import_module("airflow.providers.cncf.kubernetes.executors.kubernetes_executor_types")
    return {names.TASK_INSTANCE_ID_LABEL: str(key)}, {names.TASK_INSTANCE_ID_ANNOTATION: str(key)}
