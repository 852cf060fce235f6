"""Adds the scheduler name, labels and annotations that the cluster's NUMA-aware software reads."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_fastpod.errors import PodBuildError, suggest
from airflow_fastpod.numa.resources import PodResources, Wire
from airflow_fastpod.options import BOOLEANS, NUMA_POLICIES, Options

# What a task asks for: nothing (None), to opt in or out (True or False), or to opt in with a named policy.
NumaRequest = bool | str | None

NUMA_KEY_PATTERN = re.compile(r"volcano\.sh/|koordinator\.sh/|\.nri\.io/")
_KOORDINATOR_POLICIES = {
    "single-numa-node": "SingleNUMANode",
    "restricted": "Restricted",
    "best-effort": "BestEffort",
}


@dataclass
class _PodKeys:
    scheduler: str = ""
    annotations: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    warning: str = ""  # what the pod does not get, and why


def read_request(executor_config: Mapping[str, Any]) -> NumaRequest:
    """Return the task's executor_config["fastpod"]["numa"]. Raises PodBuildError if it is not valid."""
    settings = executor_config.get("fastpod")
    if settings is None:
        return None
    if not isinstance(settings, Mapping):
        raise PodBuildError('executor_config["fastpod"] must be a dict, such as {"numa": True}.')
    for name in settings.keys() - {"numa", "warm"}:
        raise PodBuildError(
            f'executor_config["fastpod"] has no setting {name!r}. Allowed: numa, warm.'
            + suggest(str(name), ["numa", "warm"])
        )
    if (request := settings.get("numa")) is None:
        return None
    text = str(request).strip().lower().replace("_", "-")
    if text in BOOLEANS or text in NUMA_POLICIES:
        return BOOLEANS.get(text, text)
    raise PodBuildError(
        f'executor_config["fastpod"]["numa"] cannot be {str(request)[:80]!r}. '
        f"Allowed: True, False, {', '.join(NUMA_POLICIES)}."
    )


def apply_profile(pod: Wire, request: NumaRequest, options: Options) -> str:
    """Add the configured profile's keys to `pod`, if it qualifies. Return a warning for its task, or empty text.

    Only the top level of `pod` is written to, because its parts may belong to the cached template.
    """
    if options.numa_profile == "none":
        return "The task asks for NUMA placement, but [fastpod] numa_profile is none." if request else ""
    if request is False or (not request and options.numa_pods == "none"):
        return ""
    try:
        resources = PodResources(pod["spec"])
    except ValueError as error:
        raise PodBuildError(f"The pod's resources cannot be read: {error}.") from None
    if options.numa_pods != "all" and not resources.holds_exclusive_resources:
        if not request:
            return ""
        reasons = resources.why_not_guaranteed() or [
            f"{resources.app_containers[0]} requests nothing of its own: set its cpu and memory, not only the pod's"
        ]
        raise PodBuildError(
            f"The task asks for NUMA placement, but its pod holds no exclusive resources. {'; '.join(reasons)}."
        )
    policy = request if isinstance(request, str) else options.numa_policy
    keys = _PROFILES[options.numa_profile](policy, resources, pod)
    for group, added in (("labels", keys.labels), ("annotations", keys.annotations)):
        pod["metadata"] = {**pod["metadata"], group: {**added, **(pod["metadata"].get(group) or {})}}
    if (scheduler := options.numa_scheduler_name or keys.scheduler) and not pod["spec"].get("schedulerName"):
        pod["spec"] = {**pod["spec"], "schedulerName": scheduler}
    return keys.warning if request else ""


def scheduler_name(options: Options) -> str:
    """Return the scheduler name under which scheduler-plugins is expected to run."""
    return options.numa_scheduler_name or "topo-aware-scheduler"


def _topology_aware(policy: str, resources: PodResources, pod: Wire) -> _PodKeys:
    # It reads no annotation: the policy is that of each node's kubelet.
    return _PodKeys(scheduler_name(Options()))


def _volcano(policy: str, resources: PodResources, pod: Wire) -> _PodKeys:
    return _PodKeys("volcano", {"volcano.sh/numa-topology-policy": policy})


def _koordinator(policy: str, resources: PodResources, pod: Wire) -> _PodKeys:
    topology = json.dumps({"numaTopologyPolicy": _KOORDINATOR_POLICIES[policy]}, separators=(",", ":"))
    keys = _PodKeys("koord-scheduler", {"scheduling.koordinator.sh/numa-topology-spec": topology})
    # Koordinator's webhook refuses an LSR pod with a fractional CPU total, or without its prod priority.
    if not resources.pinned_cpus:
        keys.warning = _not_pinned(resources)
    elif resources.total_requests["cpu"] % 1000:
        keys.warning = "No CPUs are pinned: Koordinator needs the pod's CPU requests to add up to a whole number."
    elif not pod["spec"].get("priorityClassName"):
        keys.warning = "No CPUs are pinned: Koordinator needs a priorityClassName such as koord-prod."
    else:
        keys.labels["koordinator.sh/qosClass"] = "LSR"
        keys.annotations["scheduling.koordinator.sh/resource-spec"] = '{"preferredCPUBindPolicy":"FullPCPUs"}'
    return keys


def _nri(policy: str, resources: PodResources, pod: Wire) -> _PodKeys:
    if not resources.pinned_cpus:
        return _PodKeys(warning=_not_pinned(resources))
    return _PodKeys(annotations={"prefer-shared-cpus.resource-policy.nri.io/pod": "false"})


def _not_pinned(resources: PodResources) -> str:
    reasons = resources.why_not_guaranteed() or [
        "the kubelet pins none for a pod with pod-level resources: remove spec.resources"
        if resources.pod_level
        else f"{resources.app_containers[0]} asks for a fraction of a CPU: ask for a whole number"
    ]
    return f"No CPUs are pinned: {'; '.join(reasons)}."


_PROFILES: dict[str, Callable[[str, PodResources, Wire], _PodKeys]] = {
    "topology-aware": _topology_aware,
    "volcano": _volcano,
    "koordinator": _koordinator,
    "nri": _nri,
}
