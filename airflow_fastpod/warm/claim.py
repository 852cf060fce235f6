"""The JSON patches that give a warm pod a task, and that take a finished task off it.

Each patch first tests that the pod is as the caller last knew it. The API server answers 422 if it is not, and also
to the repeat of a patch that it has applied. Only reading the pod tells the two apart.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
from cryptography.fernet import Fernet

from airflow_fastpod.errors import FastPodError
from airflow_fastpod.labels import LAUNCH_ANNOTATION, OWNER_LABEL, WORKER_LABEL
from airflow_fastpod.warm.agent import CLAIM_ID_LENGTH, RETIRE
from airflow_fastpod.warm.keys import (
    CLAIM_ANNOTATION,
    EVICTION_ANNOTATIONS,
    SAFE_TO_EVICT,
    TASK_ANNOTATIONS,
    TASK_LABELS,
    USED_ANNOTATION,
)

CONTENT_TYPE = "application/json-patch+json"
# The API server allows 256 KiB of annotations. Some are added by others, such as the network plugin.
MAX_ANNOTATION_BYTES = 240 * 1024

_LATE_ANNOTATIONS = TASK_ANNOTATIONS | EVICTION_ANNOTATIONS | {CLAIM_ANNOTATION}
_Operation = dict[str, Any]


class WorkloadTooLargeError(FastPodError):
    """The workload does not fit into an annotation, so its task has to start cold."""


def claim_patch(
    uid: str,
    owner: str,
    secret: str,
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
    workload: str,
    *,
    previous_launch: str | None = None,
) -> bytes:
    """Give an idle pod the task whose cold pod would have had these labels and annotations.

    `workload` is the worker command's last argument. With `previous_launch`, the pod is not idle but still has
    that finished launch. This saves the release, after which the kubelet would be slow to pass on the claim.
    """
    # The sealing keeps the task's token from whatever copies annotations, as log shippers do.
    sealed = secrets.token_hex(CLAIM_ID_LENGTH // 2) + Fernet(secret).encrypt(workload.encode()).decode()
    annotations = {**annotations, CLAIM_ANNOTATION: sealed}
    size = sum(len(f"{key}{value}".encode()) for key, value in annotations.items())
    if size > MAX_ANNOTATION_BYTES:
        raise WorkloadTooLargeError(
            f"The sealed workload and the pod's annotations take {size} bytes, and {MAX_ANNOTATION_BYTES} fit."
        )
    # The rest is on the pod already, and admission webhooks may have changed it, as they would on a cold pod.
    late_labels = {key: labels[key] for key in labels.keys() & TASK_LABELS}
    late_annotations = {key: annotations[key] for key in annotations.keys() & _LATE_ANNOTATIONS}
    tests = _tests_of_launch(uid, owner, previous_launch) if previous_launch else _tests_of_idle(uid, owner)
    return _patch(tests, late_labels, late_annotations)


def release_patch(uid: str, owner: str, launch: str) -> bytes:
    """Make a pod idle again whose task instance has finished."""
    idle = {CLAIM_ANNOTATION: "", SAFE_TO_EVICT: "true"}
    first = [*_tests_of_launch(uid, owner, launch), _add("annotations", USED_ANNOTATION, "true")]
    return _patch(first, {OWNER_LABEL: owner}, idle)


def retire_patch(uid: str, owner: str) -> bytes:
    """Ask the agent of a released pod to exit, with code 0, once its last task's supervisor has.

    Deleting the pod instead could interrupt that task's callbacks or the upload of its log.
    """
    return msgspec.json.encode([*_tests_of_idle(uid, owner), _add("annotations", CLAIM_ANNOTATION, RETIRE)])


def _patch(tests: list[_Operation], labels: Mapping[str, str], annotations: Mapping[str, str]) -> bytes:
    """Set these keys, and remove all others that differ between an idle pod and a claimed one."""
    operations = list(tests)
    for group, wanted, keys in (
        ("labels", labels, TASK_LABELS | {OWNER_LABEL}),
        ("annotations", annotations, _LATE_ANNOTATIONS),
    ):
        for key in sorted(keys):
            # Removing a key that is absent would fail the patch, so it is added first.
            operations.append(_add(group, key, wanted.get(key, "")))
            if key not in wanted:
                operations.append({"op": "remove", "path": _path(group, key)})
    return msgspec.json.encode(operations)


def _tests_of_idle(uid: str, owner: str) -> list[_Operation]:
    return [
        _test("/metadata/uid", uid),
        _test(_path("labels", OWNER_LABEL), owner),
        _test(_path("annotations", CLAIM_ANNOTATION), ""),
    ]


def _tests_of_launch(uid: str, owner: str, launch: str) -> list[_Operation]:
    return [
        _test("/metadata/uid", uid),
        _test(_path("labels", WORKER_LABEL), owner),  # another scheduler may have adopted it
        _test(_path("annotations", LAUNCH_ANNOTATION), launch),
    ]


def _test(path: str, value: str) -> _Operation:
    return {"op": "test", "path": path, "value": value}


def _add(group: str, key: str, value: str) -> _Operation:
    return {"op": "add", "path": _path(group, key), "value": value}


def _path(group: str, key: str) -> str:
    return f"/metadata/{group}/{key.replace('/', '~1')}"
