"""Builds a task's pod with this package and with the stock provider, and reports differences and mistakes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator

from airflow_fastpod import compat
from airflow_fastpod.cli.findings import Finding
from airflow_fastpod.cli.kube import Kube
from airflow_fastpod.cli.site import DagTask, Site
from airflow_fastpod.errors import PodBuildError
from airflow_fastpod.pods import stock
from airflow_fastpod.pods.body import BuiltPod
from airflow_fastpod.pods.builder import PodBuilder, PodConfig
from airflow_fastpod.pods.identity import Identity
from airflow_fastpod.pods.models import Wire, to_wire
from airflow_fastpod.pods.self_check import differences
from airflow_fastpod.pods.surprises import override_surprises
from airflow_fastpod.pods.validation import executor_config_warnings, invalid_names, invalid_quantities
from airflow_fastpod.redaction import HIDDEN, explain, redact

# Passwords are passed in all of these. Lists and mappings are hidden too, since they may hold any of them.
_SECRET_PATH = re.compile(r"\.(env|args|command|annotations|httpHeaders|options|volumeAttributes)\b")


class Comparison:
    def __init__(self, site: Site, kube: Kube | None) -> None:
        self.same = 0
        self._site = site
        self._kube = kube
        self._dry_run_results: dict[str, tuple[bool, str] | None] = {}
        self._builder = builder = site.workloads.builder
        # The NUMA profile differs from stock on purpose, so pods are compared without it.
        plain = replace(builder.options, numa_profile="none")
        self._plain_builder = PodBuilder(builder.defaults, plain, builder.templates, site.settings.mutation_hook)

    @property
    def dry_runs(self) -> int:
        return len(self._dry_run_results)

    def check(self, task: DagTask) -> Iterator[Finding]:
        """Yield the findings about one task, and count it in `same` if its pod equals stock's."""
        yield from (Finding("warning", str(task), text) for text in executor_config_warnings(task.executor_config))
        identity = self._site.identity(task)
        try:
            config = self._site.pod_config(task)
            final = self._builder.build(config, identity, "check")
            plain = json.loads(self._plain_builder.build(config, identity, "check").body)
        except (PodBuildError, ValueError, TypeError) as error:
            cause = str(error) if isinstance(error, PodBuildError) else explain(error)
            yield Finding("fault", str(task), f"the task would fail. {cause}")
            return
        path = config.template_file or self._builder.defaults.template_file or ""
        yield from self._against_stock(str(task), plain, path, config, identity)
        if self._builder.options.numa_profile != "none" and (added := list(differences(plain, json.loads(final.body)))):
            yield Finding("ok", str(task), f"the NUMA profile adds {', '.join(found.path for found in added)}")
        if final.warning:
            yield Finding("warning", str(task), final.warning)
        if config.override is not None:
            template = to_wire(self._builder.templates.get(path).pod)
            for message, fix in override_surprises(template, to_wire(config.override), plain):
                yield Finding("warning", str(task), message, fix)
        mistakes = invalid_names(plain) + invalid_quantities(plain)
        yield from (Finding("fault", str(task), f"the API server would refuse the pod. {text}") for text in mistakes)
        if self._kube and not mistakes:
            yield from self._dry_run(self._kube, str(task), final, identity)

    def _against_stock(
        self, subject: str, ours: Wire, path: str, config: PodConfig, identity: Identity
    ) -> Iterator[Finding]:
        defaults = self._builder.defaults
        try:
            template = PodGenerator.deserialize_model_file(path) if path else PodGenerator.deserialize_model_dict({})
            image = config.image or defaults.image
            theirs = compat.sanitize(
                stock.construct(template, config.override, identity, defaults.namespace, image, hook=True)
            )
        except Exception as error:
            # Only the type is shown, because a YAML error quotes the file.
            message = f"stock cannot build this pod ({type(error).__name__}), so a rollback would fail the task"
            yield Finding("warning", subject, message, f"save {path} as UTF-8, with one document and text in quotes")
            return
        # For some ids stock writes a label that starts with "-", which the server refuses. We leave the "-" out.
        found = [item for item in differences(theirs, ours) if item.stock != f"-{item.ours}"]
        self.same += not found
        for where, stock_value, our_value in found:
            values = [_describe_value(where, value, [theirs, ours]) for value in (stock_value, our_value)]
            yield Finding("fault", subject, f"{where} differs: stock has {values[0]}, fastpod has {values[1]}")

    def _dry_run(self, kube: Kube, subject: str, pod: BuiltPod, identity: Identity) -> Iterator[Finding]:
        """Submit the pod as a dry run, unless one that differs only in its task's identity has been submitted."""
        wire = json.loads(pod.body)
        metadata = wire["metadata"]
        for group, own in (("labels", identity.labels), ("annotations", identity.annotations)):
            metadata[group] = {key: value for key, value in metadata[group].items() if own.get(key) != value}
        metadata["name"] = None if pod.name == identity.name else pod.name
        key = json.dumps(wire, sort_keys=True)
        if key not in self._dry_run_results:
            self._dry_run_results[key] = kube.dry_run(pod.namespace, pod.body)
        if refusal := self._dry_run_results[key]:
            level: Any = "warning" if refusal[0] else "fault"
            yield Finding(level, subject, f"the dry run failed. {refusal[1]}")


def _describe_value(path: str, value: Any, pods: list[Wire]) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, list | dict):
        return f"{len(value)} entries"
    return HIDDEN if _SECRET_PATH.search(path) else redact(json.dumps(value), pods)
