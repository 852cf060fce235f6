"""Lists the pods of all schedulers, for adoption and for the sweep."""

from __future__ import annotations

from airflow_fastpod.kube.client import ANY_VERSION, NEWEST_VERSION, ApiClient, pods_path
from airflow_fastpod.kube.errors import RefusedError
from airflow_fastpod.kube.pod import Pod
from airflow_fastpod.kube.pod_state import listed_pod
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.protocol import ListedPod, ListPods, PodsListed


async def list_pods(command: ListPods, namespace: str, client: ApiClient, reporter: Reporter) -> None:
    """Try once to list one namespace, and report its matching pods or the failure."""
    found: dict[str, ListedPod] = {}
    version = ANY_VERSION if command.only_ended else NEWEST_VERSION

    def visit(pod: Pod) -> None:
        if (listed := listed_pod(pod)) and (listed.state.ended or not command.only_ended):
            found[listed.pod.uid] = listed

    try:
        await client.list(pods_path(namespace), Pod, visit, version=version, labelSelector=command.selector)
    except Exception as error:
        reporter.warn_of_retry(f"Listing worker pods in {namespace or 'the cluster'}", error)
        reporter.send(PodsListed(command.id, namespace, None, is_refused=isinstance(error, RefusedError)))
    else:
        reporter.send(PodsListed(command.id, namespace, list(found.values())))
