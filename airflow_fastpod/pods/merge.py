"""Merges pods by the provider's rules, without its deep copies.

The rules, oddities included: a client value that is false, 0 or empty loses to the base; labels and
annotations are united; containers pair by position; a few lists append; all else is replaced whole.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from kubernetes.client import V1Pod

from airflow_fastpod import compat
from airflow_fastpod.pods.models import clone

_APPENDED_IN_CONTAINERS = ("volume_mounts", "env", "env_from", "ports", "volume_devices")


def reconcile_pods(base: V1Pod, client: V1Pod | None, *, inplace: bool = False) -> V1Pod:
    """Merge `client` into `base`, with the same result as `PodGenerator.reconcile_pods`.

    `base` is never changed, and the result shares nothing with it. `client` is left alone too, unless
    `inplace` is true: then it becomes the result.
    """
    merge = merge_into if inplace else PodGenerator.reconcile_pods
    return merge(clone(base), client)


def merge_into(base: V1Pod, client: V1Pod | None) -> V1Pod:
    """Fill in `client` from `base`, and return it. `base` is only read, but the result shares its parts."""
    if client is None:
        return base
    if base.spec and client.spec:
        _merge_spec(base.spec, client.spec)
    if base.metadata and client.metadata:
        _merge_metadata(base.metadata, client.metadata)
    _inherit_unset_fields(base, client)
    return client


def _merge_metadata(base: Any, client: Any) -> None:
    for name in ("labels", "annotations"):
        if (inherited := getattr(base, name)) and (own := getattr(client, name)):
            setattr(client, name, {**inherited, **own})
    _inherit_unset_fields(base, client)


def _merge_spec(base: Any, client: Any) -> None:
    if base.containers and client.containers:
        client.containers = [_merge_container(*pair) for pair in zip_longest(base.containers, client.containers)]
    if compat.MERGES_INIT_CONTAINERS_BY_NAME and base.init_containers and client.init_containers:
        client.init_containers = _merge_by_name(base.init_containers, client.init_containers)
    else:
        _append(base, client, "init_containers")
    _append(base, client, "volumes")
    _inherit_unset_fields(base, client)


def _merge_by_name(inherited: list[Any], own: list[Any]) -> list[Any]:
    own_by_name = {container.name: container for container in own}
    inherited_names = {container.name for container in inherited}
    # Copied, because two inherited containers may have one name, and so match the same override.
    merged = [_merge_container(container, clone(own_by_name.get(container.name))) for container in inherited]
    return merged + [container for container in own if container.name not in inherited_names]


def _merge_container(base: Any, client: Any) -> Any:
    if base is None or client is None:
        return base or client
    # The caller may have listed one container object twice.
    client = compat.shallow_copy(client)
    for name in _APPENDED_IN_CONTAINERS:
        _append(base, client, name)
    _inherit_unset_fields(base, client)
    return client


def _append(base: Any, client: Any, name: str) -> None:
    if (inherited := getattr(base, name)) and (own := getattr(client, name)):
        setattr(client, name, inherited + own)


def _inherit_unset_fields(base: Any, client: Any) -> None:
    names = compat.stored_fields(base.__class__)
    own = client.__dict__
    for key, inherited in base.__dict__.items():
        if inherited is not None and key in names and not own[key]:
            setattr(client, names[key][0], inherited)
