"""A pod's resources as Kubernetes sees them: defaults, QoS class, and what is held exclusively."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from airflow_fastpod.pods.models import Wire
from airflow_fastpod.quantities import describe, millis

Amounts = dict[str, int]  # in thousandths
_QOS_RESOURCES = ("cpu", "memory")


def is_native(resource: str) -> bool:
    return "/" not in resource or "kubernetes.io/" in resource


def is_memory(resource: str) -> bool:
    return resource == "memory" or resource.startswith("hugepages-")


def amounts(quantities: Wire | None) -> Amounts:
    return {name: millis(quantity) for name, quantity in (quantities or {}).items()}


@dataclass(frozen=True)
class Consumer:
    """A container, or the pod itself where it has pod-level resources."""

    kind: str
    name: str
    requests: Amounts
    limits: Amounts

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"

    @property
    def whole_cpus(self) -> int:
        cpus, fraction = divmod(self.requests.get("cpu", 0), 1000)
        return 0 if fraction else cpus

    def guarantee_faults(self) -> list[str]:
        """Why this keeps the pod from being Guaranteed, each with its remedy."""
        faults = []
        for resource in _QOS_RESOURCES:
            request, limit = self.requests.get(resource, 0), self.limits.get(resource, 0)
            if limit <= 0:
                faults.append(f"{self} has no {resource} limit: give it one, equal to its request")
            elif request != limit:
                faults.append(
                    f"{self} requests {describe(resource, request)} {resource} but is limited to "
                    f"{describe(resource, limit)}: make the two equal"
                )
        return faults


class PodResources:
    """Raises ValueError for a quantity that cannot be read."""

    def __init__(self, spec: Wire) -> None:
        self.apps = [_container("container", c) for c in spec.get("containers") or ()]
        self.inits = [
            _container("sidecar" if c.get("restartPolicy") == "Always" else "init container", c)
            for c in spec.get("initContainers") or ()
        ]
        self.containers = self.inits + self.apps
        self.overhead = amounts(spec.get("overhead"))
        self.pod_level = None if spec.get("resources") is None else self._pod_level(spec["resources"])

    @cached_property
    def total_requests(self) -> Amounts:
        """The most that the containers request at any one time."""
        running: Counter[str] = Counter()
        peak: Counter[str] = Counter()
        for container in self.containers:
            if container.kind == "init container":
                peak |= running + Counter(container.requests)
            else:
                running.update(container.requests)
        requested = {name for container in self.containers for name in container.requests}
        return {name: max(running[name], peak[name]) for name in requested}

    @property
    def _qos_deciders(self) -> list[Consumer]:
        return [self.pod_level] if self.pod_level else self.containers

    def guarantee_faults(self) -> list[str]:
        return [fault for decider in self._qos_deciders for fault in decider.guarantee_faults()]

    @cached_property
    def qos_class(self) -> str:
        sides = [side for decider in self._qos_deciders for side in (decider.requests, decider.limits)]
        if not any(side.get(resource, 0) > 0 for side in sides for resource in _QOS_RESOURCES):
            return "BestEffort"
        return "Burstable" if self.guarantee_faults() else "Guaranteed"

    @property
    def holds_exclusive_resources(self) -> bool:
        """The rule of released scheduler-plugins. Memory alone satisfies it, so it is wider than pinning."""
        guaranteed = self.qos_class == "Guaranteed"
        return any(
            not is_native(name)
            or (guaranteed and amount > 0 and (is_memory(name) or (name == "cpu" and container.whole_cpus > 0)))
            for container in self.containers
            for name, amount in container.requests.items()
        )

    @property
    def pinned_cpus(self) -> dict[str, int]:
        """The CPUs that a kubelet with the static policy gives to each container alone."""
        if self.qos_class != "Guaranteed" or self.pod_level:
            return {}
        return {container.name: container.whole_cpus for container in self.containers if container.whole_cpus}

    def _pod_level(self, resources: Wire) -> Consumer:
        """Even an empty block decides the QoS class alone, as Kubernetes 1.34 has it."""
        requests, limits = amounts(resources.get("requests")), amounts(resources.get("limits"))
        if limits:
            requests = {**limits, **self.total_requests, **requests}
        return Consumer("the pod-level block", "spec.resources", requests, limits)


def _container(kind: str, container: Wire) -> Consumer:
    resources = container.get("resources") or {}
    limits = amounts(resources.get("limits"))
    return Consumer(kind, container.get("name", ""), {**limits, **amounts(resources.get("requests"))}, limits)
