"""The doctor's checks."""

from __future__ import annotations

import json
import pkgutil
import platform
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version

from airflow.configuration import conf
from packaging.version import Version

from airflow_fastpod import compat
from airflow_fastpod.bridge.database import Database
from airflow_fastpod.cli.findings import Finding
from airflow_fastpod.cli.kube import Kube, KubeError
from airflow_fastpod.cli.site import PLAIN_TASK, Site, configured_executors
from airflow_fastpod.errors import ConfigError, FastPodError, PodBuildError
from airflow_fastpod.launcher.refusals import Refusal
from airflow_fastpod.numa.resources import Amounts, PodResources, amounts
from airflow_fastpod.pods.models import Wire
from airflow_fastpod.provider_info import EXECUTOR_PATH

_POD_VERBS = ("create", "list", "get", "patch", "watch", "delete")
_CREDENTIAL_OPTIONS = "check [kubernetes_executor] in_cluster, config_file, cluster_context and ssl_ca_cert"
# Each with the least value that leaves the executor room, and what a lower one does. docs/tuning.md has figures.
_THROUGHPUT = (
    ("core", "parallelism", 256, "no more pods than this exist or wait at once"),
    ("core", "max_active_tasks_per_dag", 128, "a DAG that sets no limit of its own runs no more tasks than this"),
    ("scheduler", "max_tis_per_query", 128, "each scheduler loop queues no more tasks than this"),
)


def examine(template: str | None) -> Iterator[Finding]:
    yield from _versions()
    yield _executor_setting()
    try:
        site = Site(template)
    except ConfigError as error:
        yield Finding("fault", "options", str(error), "correct the value; the scheduler would not start with it")
        return
    pod = None
    try:
        pod = site.build(PLAIN_TASK)
    except PodBuildError as error:
        yield Finding("fault", "template", str(error), "correct it; every task that uses it would fail")
    yield from (Finding("warning", "settings", warning) for warning in site.warnings)
    if not site.warnings:
        yield Finding("ok", "settings", "every option and template field is known, and the merge equals stock's")
    if pod:
        yield from _template_habits(pod[1])
    try:
        kube = site.connect()
        yield from _access(kube, site)
    except FastPodError as error:
        yield Finding("fault", "credentials", str(error), _CREDENTIAL_OPTIONS)
    else:
        if pod:
            yield _dry_run(kube, pod[0].namespace, pod[0].body)
            yield from _quotas(kube, site, pod[1])
    yield from _throughput()


def _versions() -> Iterator[Finding]:
    for package, (oldest, newest) in compat.TESTED_VERSIONS.items():
        installed = Version(Version(version(package)).base_version)
        found = f"{package} {installed}"
        if installed < Version(oldest):
            yield Finding("fault", "versions", f"{found} is too old", f"install {oldest} or later")
        elif installed > Version(newest):
            yield Finding("warning", "versions", f"{found} is newer than the tested {newest}", "run `fastpod diff`")
        else:
            yield Finding("ok", "versions", f"{found}, on Python {platform.python_version()}")


def _executor_setting() -> Finding:
    entries = [entry.rpartition(":")[2] for entry in configured_executors()]
    ours = [entry for entry in entries if entry.endswith("FastPodKubernetesExecutor")]
    stock = [entry for entry in entries if entry.rpartition(".")[2] == "KubernetesExecutor"]
    switch = f"set [core] executor = KubernetesExecutor:{EXECUTOR_PATH} for the scheduler"
    if ours and stock:
        return Finding(
            "fault", "executor", "stock and fastpod would handle each other's pods", f"{switch}, without stock"
        )
    if wrong := [e for e in entries if "fastpod" in e.lower() and not _can_be_imported(e)]:
        return Finding("fault", "executor", f"Airflow cannot load {wrong[0]}", switch)
    if ours:
        return Finding("ok", "executor", ours[0])
    return Finding("warning", "executor", f"[core] executor is still {', '.join(entries)}", switch)


def _can_be_imported(path: str) -> bool:
    try:
        return isinstance(pkgutil.resolve_name(path), type)
    except (ImportError, AttributeError, ValueError):
        return False


def _template_habits(pod: Wire) -> Iterator[Finding]:
    if pod["spec"].get("restartPolicy") != "Never":
        message = "restartPolicy is not Never, so the kubelet restarts workers that have ended"
        yield Finding("warning", "template", message, "set spec.restartPolicy: Never")


def _access(kube: Kube, site: Site) -> Iterator[Finding]:
    """Raises KubeError."""
    reply = kube.call("GET", "/version")
    if not reply.ok:
        raise KubeError("reach the API server", reply)
    yield Finding("ok", "credentials", f"connected to Kubernetes {json.loads(reply.body).get('gitVersion')}")
    for namespace in site.settings.launcher.namespaces:
        place = f"namespace {namespace}" if namespace else "the whole cluster"
        role = "Role" if namespace else "ClusterRole"
        if missing := ", ".join(verb for verb in _POD_VERBS if not kube.may(verb, "pods", namespace)):
            mend = f"bind the scheduler's account to a {role} that grants {missing} on pods"
            yield Finding("fault", "permissions", f"in {place}, cannot {missing} pods", mend)
        else:
            yield Finding("ok", "permissions", f"in {place}, may {', '.join(_POD_VERBS)} pods")
        if not kube.may("get", "pods/log", namespace):
            mend = "grant get on pods/log to the account of Airflow's API server"
            yield Finding("warning", "permissions", f"in {place}, this account cannot read live task logs", mend)


def _dry_run(kube: Kube, namespace: str, body: bytes) -> Finding:
    verdict = kube.dry_run(namespace, body)
    if verdict is None:
        return Finding("ok", "template", f"the API server accepts a worker pod in namespace {namespace} (dry run)")
    if verdict[0] is Refusal.QUOTA_FULL:
        return Finding("warning", "template", f"a worker would have to wait now: {verdict[1]}", "raise the quota")
    mend = "change pod_template_file, the worker image or the namespace's policy as the message says"
    return Finding("fault", "template", f"the API server refuses a worker pod: {verdict[1]}", mend)


def _quotas(kube: Kube, site: Site, pod: Wire) -> Iterator[Finding]:
    try:
        usage = _quota_usage(PodResources(pod["spec"]))
    except ValueError:
        return  # the dry run has told of it
    parallelism = site.executor.parallelism
    for namespace in site.settings.launcher.namespaces:
        try:
            quotas = list(kube.items(f"/api/v1{'/namespaces/' + namespace if namespace else ''}/resourcequotas"))
        except KubeError as error:
            yield Finding("ok", "quotas", f"not read, which the executor does not need. {error}")
            continue
        if not quotas:
            yield Finding("ok", "quotas", f"none in {namespace or 'the cluster'}")
        for quota in quotas:
            hard = amounts(quota["spec"].get("hard"))
            room = min((limit // usage[name] for name, limit in hard.items() if usage.get(name)), default=None)
            name = f"{quota['metadata']['namespace']}/{quota['metadata']['name']}"
            if room is None or room >= parallelism or quota["spec"].keys() & {"scopes", "scopeSelector"}:
                yield Finding("ok", "quotas", f"{name} leaves room for parallelism, or applies to some pods only")
            else:
                fate = "wait" if site.settings.options.wait_for_quota else "fail, since wait_for_quota is off"
                message = f"{name} has room for {room} workers, parallelism is {parallelism}, and the rest {fate}"
                yield Finding(
                    "warning", "quotas", message, "raise the quota, or put these tasks in a pool of that size"
                )


def _quota_usage(pod: PodResources) -> Amounts:
    usage = {"pods": 1000, "count/pods": 1000}
    for name, amount in pod.total_requests.items():
        usage[name] = usage[f"requests.{name}"] = amount
        usage[f"limits.{name}"] = sum(container.limits.get(name, 0) for container in pod.app_containers)
    return usage


def _throughput() -> Iterator[Finding]:
    low = [
        Finding("warning", "throughput", f"[{section}] {name} is {value}: {effect}", f"raise it to {least} or more")
        for section, name, least, effect in _THROUGHPUT
        if 0 < (value := conf.getint(section, name)) < least
    ]
    parallelism, slots = conf.getint("core", "parallelism"), _default_pool_slots()
    if slots is not None and 0 <= slots < parallelism:
        mend = f"airflow pools set default_pool {parallelism} 'Default pool'"
        low.append(Finding("warning", "throughput", f"default_pool has {slots} slots, fewer than parallelism", mend))
    if (sleep := conf.getfloat("scheduler", "scheduler_idle_sleep_time")) > 0.25:
        message = f"[scheduler] scheduler_idle_sleep_time is {sleep:g}: a freed slot can stay empty for that long"
        low.append(Finding("warning", "throughput", message, "lower it to 0.1 if the scheduler has CPU to spare"))
    yield from low or [Finding("ok", "throughput", "Airflow's own limits leave the executor room")]


def _default_pool_slots() -> int | None:
    try:
        with closing(Database()) as database:
            return database.default_pool_slots()
    except Exception:  # no database here, as in an image build
        return None
