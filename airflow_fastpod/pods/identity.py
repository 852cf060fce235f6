"""The parts of a pod that name its task: all that differs between two pods of one template and override."""

from __future__ import annotations

import base64
import os
from functools import lru_cache
from typing import Any, NamedTuple

from airflow.providers.cncf.kubernetes.kubernetes_helper_functions import (
    POD_NAME_MAX_LENGTH,
    create_unique_id,
)
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator, workload_to_command_args

from airflow_fastpod.messages import TaskName

_SUFFIX_LENGTH = 8


class Identity(NamedTuple):
    task: TaskName
    name: str
    labels: dict[str, str]
    annotations: dict[str, str]
    args: list[str]


def task_name(ti: Any) -> TaskName:
    return TaskName(ti.dag_id, ti.task_id, ti.run_id, ti.try_number, ti.map_index)


def identify(workload: Any, owner: str) -> Identity:
    return identity_of(task_name(workload.ti), workload_to_command_args(workload), owner)


def identity_of(task: TaskName, args: list[str], owner: str) -> Identity:
    labels = PodGenerator.build_labels_for_k8s_executor_pod(
        dag_id=task.dag_id,
        task_id=task.task_id,
        run_id=task.run_id,
        try_number=task.try_number,
        map_index=task.map_index,
        airflow_worker=owner,
    )
    mend_labels(labels)
    annotations = {"dag_id": task.dag_id, "task_id": task.task_id, "try_number": str(task.try_number)}
    if task.map_index >= 0:
        annotations["map_index"] = str(task.map_index)
    if task.run_id:
        annotations["run_id"] = task.run_id
    suffix = base64.b32encode(os.urandom(5)).decode().lower()
    return Identity(task, f"{_name_stem(task.dag_id, task.task_id)}-{suffix}", labels, annotations, args)


def mend_labels(labels: dict[str, str]) -> None:
    """An id with no ASCII letter or digit leaves the provider with `-<hash>`, which is no valid label."""
    for key in ("dag_id", "task_id", "run_id"):
        if labels.get(key, "").startswith("-"):
            labels[key] = labels[key][1:]


@lru_cache(maxsize=1024)
def _name_stem(dag_id: str, task_id: str) -> str:
    room = POD_NAME_MAX_LENGTH - _SUFFIX_LENGTH - 1
    return create_unique_id(dag_id, task_id, max_length=room, unique=False) or "task"
