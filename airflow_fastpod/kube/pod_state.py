"""Reads from a pod's status how far its task has come, why it waits, and why it has failed."""

from __future__ import annotations

from airflow_fastpod.kube.pod import ContainerStatus, Pod, StateDetails
from airflow_fastpod.protocol import NO_TASK, ListedPod, Phase, PodState
from airflow_fastpod.redaction import redact
from airflow_fastpod.waits import Wait, WaitReason
from airflow_fastpod.warm.agent import EXIT_NOT_REUSABLE

_ORDINARY_WAITS = ("", "ContainerCreating", "PodInitializing")
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError")
_NEVER_STARTED = ("StartError", "ContainerCannotRun", "ContainerStatusUnknown")
_LONGEST_CONTAINER_MESSAGE = 500


def pod_state(pod: Pod) -> PodState:
    """Return the verdict on a pod, from its task's container, its phase, its reason and its conditions."""
    status, metadata = pod.status, pod.metadata
    name = pod.task_container.name
    task = next((each for each in status.container_statuses if each.name == name), None) or ContainerStatus(name)
    ended = task.first_exit
    disruption = _disruption(pod)
    container, reason, detail, wait = name, "", disruption, None
    clean_exits = (0, EXIT_NOT_REUSABLE) if pod.is_warm else (0,)
    # An exit code of 0 proves little: the worker survives the death of the task's own process.
    if (
        status.reason == "ProviderFailed"
        or (status.phase == "Failed" and (status.reason or not ended))
        or (ended and (ended.exit_code not in clean_exits or ended.reason == "OOMKilled" or disruption))
    ):
        phase = Phase.FAILED
        container, reason, detail = _failure(pod, task, disruption)
    elif ended or status.phase == "Succeeded":
        phase = Phase.SUCCEEDED
    elif task.state.running or (status.phase == "Running" and not task.state.waiting):
        phase = Phase.RUNNING
    else:
        phase = Phase.WAITING
        container, reason, wait = _wait(pod, task)
    return PodState(
        phase,
        pod.spec.node_name,
        container,
        reason,
        detail,
        wait,
        deletion_grace=(metadata.deletion_grace_period_seconds or 0) if metadata.deletion_timestamp else None,
        disrupted=bool(disruption),
        stopped=status.phase in ("Succeeded", "Failed"),
        restarts=bool(ended) and pod.spec.restart_policy != "Never",
        has_run=phase is Phase.RUNNING or bool(ended and ended.reason not in _NEVER_STARTED),
        is_warm=pod.is_warm,
    )


def listed_pod(pod: Pod) -> ListedPod | None:
    """Return what adoption and the sweep need of a pod, or None if no executor made it."""
    task, created = pod.task or (NO_TASK if pod.is_warm else None), pod.metadata.creation_timestamp
    if task is None or created is None:
        return None
    exits = [each.state.terminated for each in (*pod.status.init_container_statuses, *pod.status.container_statuses)]
    finished = max([created, *(each.finished_at for each in exits if each and each.finished_at)])
    times = created.timestamp(), finished.timestamp()
    return ListedPod(pod.ref, pod.metadata.resource_version, pod.owner, pod.workload_id, task, *times, pod_state(pod))


def _disruption(pod: Pod) -> str:
    condition = pod.condition("DisruptionTarget")
    return f"{condition.reason}: {condition.message}".strip(": ") if condition.status == "True" else ""


def _failure(pod: Pod, task: ContainerStatus, disruption: str) -> tuple[str, str, str]:
    """Return the container that failed, the reason as one word, and the whole cause."""
    status = pod.status
    parts = [disruption, f"{status.reason}: {status.message}".strip(": ")]
    # A native sidecar is killed whenever its pod ends, so its exit code is the cause of nothing.
    sidecars = {container.name for container in pod.spec.init_containers if container.restart_policy}
    candidates = [each for each in status.init_container_statuses if each.name not in sidecars]
    container, reason = "", ""
    for candidate in (*candidates, task):
        ended = candidate.first_exit if candidate is task else candidate.state.terminated
        if ended and (ended.exit_code or ended.reason == "OOMKilled"):
            container, reason = candidate.name, ended.reason
            parts.append(_describe_exit(pod, container, ended))
            break
    cause = "; ".join(filter(None, parts)) or "Kubernetes gave no reason"
    return container, disruption.partition(":")[0] or status.reason or reason, cause + _on_node(pod)


def _describe_exit(pod: Pod, container: str, ended: StateDetails) -> str:
    text = f"container {container!r} ended with {ended.reason or 'no reason given'}, exit code {ended.exit_code}"
    specs = [each for each in (*pod.spec.init_containers, *(pod.spec.containers or ())) if each.name == container]
    # Under this policy the message can be the tail of the container's log, which may hold anything.
    if not ended.message or not specs or specs[0].termination_message_policy == "FallbackToLogsOnError":
        return text
    return f"{text} ({redact(ended.message, pod.secrets())[:_LONGEST_CONTAINER_MESSAGE]})"


def _wait(pod: Pod, task: ContainerStatus) -> tuple[str, str, Wait]:
    """Return the container that is in trouble, if any, the reason for that, and why the task has not started."""
    namespace = pod.metadata.namespace
    for each in (*pod.status.init_container_statuses, task):
        if (waiting := each.state.waiting) and waiting.reason not in _ORDINARY_WAITS:
            message = redact(waiting.message, pod.secrets())
            detail = f"container {each.name!r} waits with {waiting.reason}: {message}{_on_node(pod)}"
            kind = WaitReason.PULLING_IMAGE if waiting.reason in _PULL_ERRORS else WaitReason.CONTAINER_ERROR
            # The kubelet's own throttle is no fault of the image.
            reason = "" if "pull QPS exceeded" in waiting.message else same_waiting_reason(waiting.reason)
            return each.name, reason, Wait(kind, namespace, detail)
    if not pod.spec.node_name:
        return "", "", _wait_for_node(pod)
    if running := [each.name for each in pod.status.init_container_statuses if each.state.running]:
        return "", "", Wait(WaitReason.INIT_CONTAINER, namespace, f"init container {running[-1]!r} is running")
    return "", "", Wait(WaitReason.STARTING, namespace, f"node {pod.spec.node_name} has not started its container")


def same_waiting_reason(reason: str) -> str:
    """Return one name for the two reasons between which the kubelet swings while it cannot pull an image."""
    return "ErrImagePull" if reason == "ImagePullBackOff" else reason


def _wait_for_node(pod: Pod) -> Wait:
    namespace, scheduled = pod.metadata.namespace, pod.condition("PodScheduled")
    if not scheduled.reason:
        name = pod.spec.scheduler_name or "default-scheduler"
        return Wait(WaitReason.NO_SCHEDULER, namespace, f"no scheduler named {name!r} has looked at it")
    reason = WaitReason.GATED if scheduled.reason == "SchedulingGated" else WaitReason.UNSCHEDULABLE
    return Wait(reason, namespace, f"{scheduled.reason}: {scheduled.message}")


def _on_node(pod: Pod) -> str:
    return f", on node {pod.spec.node_name}" if pod.spec.node_name else ""
