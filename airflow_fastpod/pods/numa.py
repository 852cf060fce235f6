"""NUMA profiles: which pods get one, and the keys that each consumer reads."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_fastpod.errors import PodBuildError, suggest
from airflow_fastpod.options import BOOLEANS, NUMA_POLICIES, Options
from airflow_fastpod.pods.models import Wire
from airflow_fastpod.pods.resources import PodResources

# None: the task does not say. True or False: it opts in or out. Text: it opts in, with that policy.
Wish = bool | str | None

NUMA_KEY_MARKS = re.compile(r"volcano\.sh/|koordinator\.sh/|\.nri\.io/")
_KOORDINATOR_POLICIES = {
    "single-numa-node": "SingleNUMANode",
    "restricted": "Restricted",
    "best-effort": "BestEffort",
}


@dataclass
class _Keys:
    scheduler: str = ""
    annotations: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    shortfall: str = ""  # what the pod does not get, and why


def read_wish(executor_config: Mapping[str, Any]) -> Wish:
    settings = executor_config.get("fastpod")
    if settings is None:
        return None
    if not isinstance(settings, Mapping):
        raise PodBuildError('executor_config["fastpod"] must be a dict, such as {"numa": True}.')
    for name in settings.keys() - {"numa"}:
        raise PodBuildError(
            f'executor_config["fastpod"] has no setting {name!r}. Allowed: numa.{suggest(str(name), ["numa"])}'
        )
    if (wish := settings.get("numa")) is None:
        return None
    text = str(wish).strip().lower().replace("_", "-")
    if text in BOOLEANS or text in NUMA_POLICIES:
        return BOOLEANS.get(text, text)
    raise PodBuildError(
        f'executor_config["fastpod"]["numa"] cannot be {str(wish)[:80]!r}. '
        f"Allowed: True, False, {', '.join(NUMA_POLICIES)}."
    )


def apply_profile(pod: Wire, wish: Wish, options: Options) -> str:
    """Add the profile's keys to `pod`, if it is to have them. Returns what its task should be told, if anything.

    Only the top level of `pod` is written to, because its parts may belong to the cached template.
    """
    if options.numa_profile == "none":
        return "The task asks for NUMA placement, but [fastpod] numa_profile is none." if wish else ""
    if wish is False or (not wish and options.numa_pods == "none"):
        return ""
    try:
        resources = PodResources(pod["spec"])
    except ValueError as error:
        raise PodBuildError(f"The pod's resources cannot be read: {error}.") from None
    if options.numa_pods != "all" and not resources.holds_exclusive_resources:
        if not wish:
            return ""
        faults = resources.guarantee_faults() or [
            f"{resources.apps[0]} requests nothing of its own: set its cpu and memory, not only the pod's"
        ]
        raise PodBuildError(
            f"The task asks for NUMA placement, but its pod holds no exclusive resources. {'; '.join(faults)}."
        )
    policy = wish if isinstance(wish, str) else options.numa_policy
    keys = _PROFILES[options.numa_profile](policy, resources, pod)
    for group, added in (("labels", keys.labels), ("annotations", keys.annotations)):
        pod["metadata"] = {**pod["metadata"], group: {**added, **(pod["metadata"].get(group) or {})}}
    if (scheduler := options.numa_scheduler_name or keys.scheduler) and not pod["spec"].get("schedulerName"):
        pod["spec"] = {**pod["spec"], "schedulerName": scheduler}
    return keys.shortfall if wish else ""


def scheduler_name(options: Options) -> str:
    """The scheduler that scheduler-plugins is taken to run as."""
    return options.numa_scheduler_name or "topo-aware-scheduler"


def _topology_aware(policy: str, resources: PodResources, pod: Wire) -> _Keys:
    # It reads no annotation: the policy is that of each node's kubelet.
    return _Keys(scheduler_name(Options()))


def _volcano(policy: str, resources: PodResources, pod: Wire) -> _Keys:
    return _Keys("volcano", {"volcano.sh/numa-topology-policy": policy})


def _koordinator(policy: str, resources: PodResources, pod: Wire) -> _Keys:
    topology = json.dumps({"numaTopologyPolicy": _KOORDINATOR_POLICIES[policy]}, separators=(",", ":"))
    keys = _Keys("koord-scheduler", {"scheduling.koordinator.sh/numa-topology-spec": topology})
    # Koordinator's webhook refuses an LSR pod with a fractional CPU total, or without its prod priority.
    if not resources.pinned_cpus:
        keys.shortfall = _not_pinned(resources)
    elif resources.total_requests["cpu"] % 1000:
        keys.shortfall = "No CPUs are pinned: Koordinator needs the pod's CPU requests to add up to a whole number."
    elif not pod["spec"].get("priorityClassName"):
        keys.shortfall = "No CPUs are pinned: Koordinator needs a priorityClassName such as koord-prod."
    else:
        keys.labels["koordinator.sh/qosClass"] = "LSR"
        keys.annotations["scheduling.koordinator.sh/resource-spec"] = '{"preferredCPUBindPolicy":"FullPCPUs"}'
    return keys


def _nri(policy: str, resources: PodResources, pod: Wire) -> _Keys:
    if not resources.pinned_cpus:
        return _Keys(shortfall=_not_pinned(resources))
    return _Keys(annotations={"prefer-shared-cpus.resource-policy.nri.io/pod": "false"})


def _not_pinned(resources: PodResources) -> str:
    faults = resources.guarantee_faults() or [
        "the kubelet pins none for a pod with pod-level resources: remove spec.resources"
        if resources.pod_level
        else f"{resources.apps[0]} asks for a fraction of a CPU: ask for a whole number"
    ]
    return f"No CPUs are pinned: {'; '.join(faults)}."


_PROFILES: dict[str, Callable[[str, PodResources, Wire], _Keys]] = {
    "topology-aware": _topology_aware,
    "volcano": _volcano,
    "koordinator": _koordinator,
    "nri": _nri,
}
