"""Tells from a task instance's host name which pod has started it. By default that is the name of the pod."""

from __future__ import annotations

from airflow_fastpod.protocol import PodRef
from airflow_fastpod.warm.keys import NAME_PREFIX


def is_of_pod(hostname: str, pod: PodRef) -> bool:
    # The kubelet cuts a host name to 63 characters.
    return hostname == pod.name[:63].rstrip("-.").partition(".")[0]


def is_of_other_pod(hostname: str, pod: PodRef) -> bool:
    """Return whether the host is surely another pod of the same task. An IP address or a node's name is neither."""
    stem = hostname.rpartition("-")[0]
    return bool(stem) and stem in (pod.name.rpartition("-")[0], NAME_PREFIX[:-1]) and not is_of_pod(hostname, pod)
