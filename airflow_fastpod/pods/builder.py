"""From a task's template, override and identity to the bytes that create its pod."""

from __future__ import annotations

import os
import secrets
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from cachetools import LRUCache
from kubernetes.client import V1Container, V1EnvVar, V1ObjectMeta, V1Pod, V1PodSpec

from airflow_fastpod import compat
from airflow_fastpod.errors import PodBuildError
from airflow_fastpod.labels import DONE_LABEL, LAUNCH_ANNOTATION, OWNER_LABEL, SHAPE_ANNOTATION
from airflow_fastpod.messages import TaskName
from airflow_fastpod.numa import profiles
from airflow_fastpod.options import Options
from airflow_fastpod.pods import stock
from airflow_fastpod.pods.identity import Identity, mend_labels
from airflow_fastpod.pods.merge import merge_into
from airflow_fastpod.pods.models import Wire, clone, to_wire
from airflow_fastpod.pods.shape import is_placed_alone, shape_of
from airflow_fastpod.pods.templates import Template, TemplateCache
from airflow_fastpod.redaction import explain

_MAX_MOULDS = 512
_MAX_BODY_BYTES = 3 * 1024 * 1024  # the API server's own limit
# Stands where each task's name and arguments go. Random, so that no user's text can be taken for it.
_GAP = secrets.token_hex(16)
_NOBODY = Identity(TaskName("", "", "", 0, -1), _GAP, {}, {}, [_GAP])
_encode = msgspec.json.Encoder(enc_hook=compat.sanitize).encode


@dataclass(frozen=True)
class Defaults:
    """What `[kubernetes_executor]` says about every pod."""

    namespace: str
    image: str | None
    template_file: str | None
    watched_namespaces: tuple[str, ...] = ("",)  # an empty name stands for all


class Recipe(NamedTuple):
    """What one task asks for."""

    template_file: str | None = None
    image: str | None = None
    override: V1Pod | None = None
    numa: profiles.NumaRequest = None

    @classmethod
    def read(cls, executor_config: Any, coordinator: tuple[str | None, str | None] = (None, None)) -> Recipe:
        template_file, image = coordinator
        if not executor_config:
            return cls(template_file, image)
        if not isinstance(executor_config, Mapping):
            raise PodBuildError(f"executor_config must be a dict, not {type(executor_config).__name__}.")
        try:
            override = PodGenerator.from_obj(executor_config)
        except Exception as error:
            raise PodBuildError(f"executor_config has no valid pod_override. {explain(error)}") from None
        if template_file is None:
            template_file = executor_config.get("pod_template_file")
        if template_file and not isinstance(template_file, str | os.PathLike):
            raise PodBuildError('executor_config["pod_template_file"] must be the path of a file.')
        path = os.fspath(template_file) if template_file else None
        return cls(path, image, override, profiles.read_request(executor_config))


class BuiltPod(NamedTuple):
    namespace: str
    name: str
    body: bytes
    shape: str
    placed_alone: bool
    note: str  # for the task's audit log


class _Mould:
    """A finished pod, already encoded but for its metadata and the gap where a task's arguments go."""

    def __init__(self, pod: Wire, note: str, override: Wire | None = None) -> None:
        self._metadata: Wire = pod["metadata"]
        self._overridden: Wire = (override or {}).get("metadata") or {}
        self._shape, self._placed_alone, self._note = shape_of(pod), is_placed_alone(pod), note
        rest = b"," + _encode({key: part for key, part in pod.items() if key != "metadata"})[1:]
        self._before_args, self._gap, self._after_args = rest.partition(_encode([_GAP]))
        if len(rest) > _MAX_BODY_BYTES:
            raise PodBuildError("The pod is larger than the 3 MiB that the API server accepts.")

    def cast(self, identity: Identity, launch: str, owner: str) -> BuiltPod:
        metadata = dict(self._metadata)
        if metadata.get("name") in (_GAP, None, ""):
            # Without a name of our own, a repeated create could not be told from a new pod.
            metadata["name"] = identity.name
        for group, own in (("labels", identity.labels), ("annotations", identity.annotations)):
            metadata[group] = {**metadata.get(group, {}), **own, **self._overridden.get(group, {})}
        metadata["annotations"].update({LAUNCH_ANNOTATION: launch, SHAPE_ANNOTATION: self._shape})
        _check_trackable(metadata, owner)
        args = _encode(identity.args) if self._gap else b""
        body = b"".join((b'{"metadata":', _encode(metadata), self._before_args, args, self._after_args))
        return BuiltPod(metadata["namespace"], metadata["name"], body, self._shape, self._placed_alone, self._note)


class PodBuilder:
    def __init__(
        self,
        defaults: Defaults,
        options: Options,
        templates: TemplateCache,
        mutation_hook: Callable[[V1Pod], object] | None = None,
    ) -> None:
        self.defaults = defaults
        self.options = options
        self.templates = templates
        self._hook = mutation_hook
        self._moulds: LRUCache[tuple[Any, ...], _Mould] = LRUCache(_MAX_MOULDS)

    def build(self, recipe: Recipe, identity: Identity, launch: str) -> BuiltPod:
        """Raises PodBuildError, with a message that is safe to show, whatever goes wrong."""
        template = self.templates.get(recipe.template_file or self.defaults.template_file)
        try:
            return self.build_from(template, recipe, identity, launch)
        except PodBuildError:
            raise
        except Exception as error:
            cause = explain(error.__cause__ or error, to_wire([template.pod, recipe.override]))
            raise PodBuildError(f"The template and pod_override cannot be merged. {cause}") from None

    def build_from(self, template: Template, recipe: Recipe, identity: Identity, launch: str) -> BuiltPod:
        image = recipe.image or self.defaults.image
        owner = identity.labels[OWNER_LABEL]
        if self.options.inplace_merge and self._hook is None:
            return self._shared_mould(template, recipe, image).cast(identity, launch, owner)
        if self.options.inplace_merge:
            pod = self._merge(clone(template.pod), recipe.override, identity, image)
        else:
            pod = stock.construct(clone(template.pod), recipe.override, identity, self.defaults.namespace, image)
            mend_labels(pod.metadata.labels)
        self._run_hook(pod)
        # The pod has its identity already, and what the hook made of it stands.
        return self._mould(to_wire(pod), recipe).cast(_NOBODY._replace(name=identity.name), launch, owner)

    def _shared_mould(self, template: Template, recipe: Recipe, image: str | None) -> _Mould:
        override = to_wire(recipe.override)
        key = (template, image, recipe.numa, _encode(override))
        mould = self._moulds.get(key)
        if mould is None:
            # No user code sees this pod, so it can share the template's parts.
            pod = self._merge(template.pod, recipe.override, _NOBODY, image)
            mould = self._moulds[key] = self._mould(to_wire(pod, template.wire_forms), recipe, override)
        return mould

    def _merge(self, template: V1Pod, override: V1Pod | None, identity: Identity, image: str | None) -> V1Pod:
        marker = V1EnvVar(name="AIRFLOW_IS_K8S_EXECUTOR_POD", value="True")
        worker = V1Pod(
            metadata=V1ObjectMeta(
                name=identity.name,
                namespace=self.defaults.namespace,
                labels=dict(identity.labels),
                annotations=dict(identity.annotations),
            ),
            spec=V1PodSpec(containers=[V1Container(name="base", image=image, args=list(identity.args), env=[marker])]),
        )
        return merge_into(merge_into(template, worker), clone(override))

    def _run_hook(self, pod: V1Pod) -> None:
        if self._hook is None:
            return
        try:
            self._hook(pod)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((f for f in reversed(frames) if f.name == "pod_mutation_hook"), frames[-1])
            raise PodBuildError(
                f"pod_mutation_hook failed in {frame.filename}, line {frame.lineno}: {explain(error, to_wire(pod))}"
            ) from None

    def _mould(self, pod: Wire, recipe: Recipe, override: Wire | None = None) -> _Mould:
        namespace = pod.get("metadata", {}).get("namespace")
        watched = self.defaults.watched_namespaces
        if not namespace or not pod.get("spec", {}).get("containers"):
            raise PodBuildError("The pod has no namespace or no container.")
        if namespace not in watched and "" not in watched:
            # Its end would go unseen, and after a failover its task would be run a second time.
            raise PodBuildError(
                f"The pod's namespace {namespace!r} is not watched, only {', '.join(watched)}. Turn on "
                "[kubernetes_executor] multi_namespace_mode, and name it in multi_namespace_mode_namespace_list."
            )
        return _Mould(pod, profiles.apply_profile(pod, recipe.numa, self.options), override)


def _check_trackable(metadata: Wire, owner: str) -> None:
    labels = metadata["labels"]
    if not isinstance(metadata["name"], str) or not isinstance(metadata["namespace"], str):
        raise PodBuildError("The pod's name and namespace must be text.")
    if labels.get(OWNER_LABEL) != owner or labels.get(DONE_LABEL) == "True":
        raise PodBuildError(
            f"The labels {OWNER_LABEL} and {DONE_LABEL} belong to the executor, which cannot follow a pod "
            "without them. Leave them alone in the template, pod_override and pod_mutation_hook."
        )
