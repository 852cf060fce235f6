"""What the pods on a node mean to the plugin's cache: which are foreign, and whether its data is stale."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from airflow_fastpod.labels import EXECUTOR_LABEL, OWNER_LABEL
from airflow_fastpod.pods.models import Wire
from airflow_fastpod.pods.resources import PodResources

DETECTION_MODES = ("all", "none", "only-exclusive")


class Resident(NamedTuple):
    namespace: str
    name: str
    phase: str
    scheduler: str
    exclusive: bool
    airflow_worker: bool

    @classmethod
    def read(cls, pod: Wire) -> Resident:
        metadata, labels = pod["metadata"], pod["metadata"].get("labels") or {}
        return cls(
            metadata["namespace"],
            metadata["name"],
            pod["status"].get("phase", ""),
            pod["spec"].get("schedulerName", "default-scheduler"),
            PodResources(pod["spec"]).holds_exclusive_resources,
            OWNER_LABEL in labels and EXECUTOR_LABEL in labels,
        )


def foreign_pods(residents: Iterable[Resident], scheduler: str, mode: str) -> list[Resident]:
    """The live pods that another scheduler placed, and that the plugin minds in this detection mode."""
    return [
        pod
        for pod in residents
        if pod.scheduler != scheduler
        and pod.phase not in ("Succeeded", "Failed")
        and (mode == "all" or (mode == "only-exclusive" and pod.exclusive))
    ]


def fingerprint(pods: Iterable[tuple[str, str]]) -> str:
    hashes = sorted(
        xxhash.xxh64_intdigest(name.encode(), xxhash.xxh64_intdigest(space.encode())) for space, name in pods
    )
    return "pfp0v001" + xxhash.xxh64_hexdigest(b"".join(value.to_bytes(8, "little") for value in hashes))


def is_stale(published: str, residents: Iterable[Resident], method: str) -> bool:
    """Exporters differ on whether finished pods count, so a match either way shows fresh data."""
    counted = [pod for pod in residents if method == "all" or pod.exclusive]
    return all(
        fingerprint((pod.namespace, pod.name) for pod in counted if pod.phase in phases) != published
        for phases in (("Running",), ("Running", "Succeeded", "Failed"))
    )
