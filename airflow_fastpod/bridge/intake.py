"""From Airflow's workloads to the ledger's tasks, and from a confirmed launch to the order for its pod."""

from __future__ import annotations

import base64
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import msgspec

from airflow_fastpod import compat
from airflow_fastpod.bridge.settings import Settings
from airflow_fastpod.errors import TemplateError
from airflow_fastpod.lifecycle.records import Task
from airflow_fastpod.messages import Create
from airflow_fastpod.pods import self_check
from airflow_fastpod.pods.builder import BuiltPod, PodBuilder, Recipe
from airflow_fastpod.pods.identity import Identity, identify, task_name
from airflow_fastpod.pods.templates import TemplateCache


class _Claims(msgspec.Struct):
    exp: float = math.inf


_decode_claims = msgspec.json.Decoder(_Claims).decode


class Intake:
    def __init__(self, executor: Any, settings: Settings, warn: Callable[[str], None]) -> None:
        self._executor = executor
        self._owner = settings.launcher.owner
        self._token_margin = settings.policy.timings.token_margin
        self._coordinators: dict[str | None, tuple[str | None, str | None]] = {}
        options = settings.options
        self.merge_mismatch = self_check.merge_mismatch() if options.inplace_merge else None
        if self.merge_mismatch:
            options = replace(options, inplace_merge=False)
            warn(
                f"The installed provider merges pods differently ({self.merge_mismatch}). Pods are built by its "
                "own code instead, as with [fastpod] inplace_merge = False."
            )
        self.builder = PodBuilder(settings.defaults, options, TemplateCache(warn), settings.mutation_hook)

    def check_template(self) -> str | None:
        """What is wrong with the configured template. It can be mended while the scheduler runs."""
        self.recipe("default", None)  # its imports would otherwise fall into the first heartbeat
        try:
            self.builder.templates.get(self.builder.defaults.template_file)
        except TemplateError as error:
            return f"{error}. Every task that uses it will fail."
        return None

    def task(self, key: Hashable, workload: Any, queue: str | None, executor_config: Any) -> Task:
        ti = workload.ti
        payload = (workload, queue, executor_config)
        return Task(key, str(ti.id), task_name(ti), payload, ti.priority_weight, self._last_start(workload.token))

    def orphan(self, key: Hashable, ti: Any) -> Task:
        return Task(key, str(ti.id), task_name(ti))

    def recipe(self, queue: str | None, executor_config: Any) -> Recipe:
        if queue not in self._coordinators:
            self._coordinators[queue] = compat.coordinator_choice(self._executor, queue)
        return Recipe.read(executor_config, self._coordinators[queue])

    def order(self, task: Task, launch: str) -> tuple[Create, BuiltPod, Identity]:
        """Raises PodBuildError."""
        workload, queue, executor_config = task.payload
        identity = identify(workload, self._owner)
        if compat.uses_uuid_keys(self._executor):
            labels, annotations = compat.uuid_identity(task.key)
            identity.labels.update(labels)
            identity.annotations.update(annotations)
        pod = self.builder.build(self.recipe(queue, executor_config), identity, launch)
        create = Create(
            launch,
            pod.namespace,
            pod.name,
            pod.body,
            pod.shape,
            pod.placed_alone,
            task.priority,
            task.expires,
        )
        return create, pod, identity

    def _last_start(self, token: str) -> float:
        """When it becomes pointless to create a pod, because its token would be dead before the task starts."""
        try:
            left = _decode_claims(base64.urlsafe_b64decode(token.split(".")[1] + "==")).exp - time.time()
        except (IndexError, ValueError, msgspec.DecodeError):
            return math.inf
        # A short-lived token must still leave time to launch in.
        return time.monotonic() + left - min(self._token_margin, abs(left) / 4)
