"""The few fields of a pod that matter to us, and what they say about its task. All else is skipped unparsed."""

from __future__ import annotations

from msgspec import Struct, field

from airflow_fastpod import labels
from airflow_fastpod.messages import Phase, PodRef, PodState, TaskName, Worker
from airflow_fastpod.redaction import redact

_ORDINARY_WAITS = ("", "ContainerCreating", "PodInitializing")


class _View(Struct, rename="camel", gc=False):
    pass


class Metadata(_View):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)


class _Moment(_View):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class _ContainerState(_View):
    waiting: _Moment | None = None
    running: _Moment | None = None
    terminated: _Moment | None = None


class _ContainerStatus(_View):
    name: str = ""
    state: _ContainerState = field(default_factory=_ContainerState)
    last_state: _ContainerState = field(default_factory=_ContainerState)


class _Condition(_View):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class _Status(_View):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: list[_Condition] = field(default_factory=list)
    init_container_statuses: list[_ContainerStatus] = field(default_factory=list)
    container_statuses: list[_ContainerStatus] = field(default_factory=list)


class _Container(_View):
    name: str = ""


class _Spec(_View):
    containers: list[_Container] | None = None  # null in a bookmark
    node_name: str = ""
    restart_policy: str = ""


class Pod(_View):
    metadata: Metadata = field(default_factory=Metadata)
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def ref(self) -> PodRef:
        return PodRef(self.metadata.namespace, self.metadata.name, self.metadata.uid)

    @property
    def owner(self) -> str:
        return self.metadata.labels.get(labels.OWNER_LABEL, "")

    @property
    def launch(self) -> str:
        return self.metadata.annotations.get(labels.LAUNCH_ANNOTATION, "")

    @property
    def shape(self) -> str:
        return self.metadata.annotations.get(labels.SHAPE_ANNOTATION, "")

    @property
    def task(self) -> TaskName | None:
        """None for a pod that is no scheduler's worker, whatever its labels."""
        notes = self.metadata.annotations
        try:
            numbers = int(notes["try_number"]), int(notes.get("map_index", -1))
            return TaskName(notes["dag_id"], notes["task_id"], notes["run_id"], *numbers)
        except (KeyError, ValueError):
            return None

    def as_worker(self) -> Worker | None:
        task, metadata = self.task, self.metadata
        if task is None or max(abs(task.try_number), abs(task.map_index)) >= 2**31:
            return None
        created = metadata.creation_timestamp or ""
        return Worker(self.ref, metadata.resource_version, self.owner, task, created, self.state())

    def unschedulable_because(self) -> str | None:
        if not self.spec.node_name and not self.metadata.deletion_timestamp:
            for condition in self.status.conditions:
                if condition.type == "PodScheduled" and condition.reason == "Unschedulable":
                    return condition.message
        return None

    def state(self) -> PodState:
        metadata = self.metadata
        grace = (metadata.deletion_grace_period_seconds or 0) if metadata.deletion_timestamp else None
        phase, reason, detail = self._progress()
        return PodState(phase, self.status.phase in ("Succeeded", "Failed"), reason, detail, grace)

    def _progress(self) -> tuple[Phase, str, str]:
        status, main = self.status, self._task_container()
        # Under restartPolicy Always a finished container is soon started again.
        exits = [state.terminated for state in (main.state, main.last_state) if state.terminated]
        if status.phase == "Succeeded" or any(done.exit_code == 0 for done in exits):
            return Phase.SUCCEEDED, "", ""
        is_final = main.state.terminated and self.spec.restart_policy == "Never"
        if is_final or status.phase == "Failed" or status.reason == "ProviderFailed":
            return Phase.FAILED, *self._failure(main)
        if main.state.running or exits or (status.phase == "Running" and not main.state.waiting):
            return Phase.RUNNING, "", ""
        for container in (*status.init_container_statuses, main):
            if (waiting := container.state.waiting) and waiting.reason not in _ORDINARY_WAITS:
                detail = f"container {container.name!r} waits with {waiting.reason}: {waiting.message}"
                return Phase.WAITING, waiting.reason, redact(detail + self._place())
        return Phase.WAITING, "", ""

    def _task_container(self) -> _ContainerStatus:
        # Statuses come sorted by name, not in the order of the spec.
        name = self.spec.containers[0].name if self.spec.containers else ""
        return next((c for c in self.status.container_statuses if c.name == name), None) or _ContainerStatus()

    def _failure(self, main: _ContainerStatus) -> tuple[str, str]:
        reason = self.status.reason
        parts = [f"{reason}: {self.status.message}".strip(": ")] if reason or self.status.message else []
        for container in (*self.status.init_container_statuses, main):
            # Not its message, which can be the tail of the container's log.
            if (done := container.state.terminated) and done.exit_code:
                reason = done.reason
                parts.append(
                    f"container {container.name!r} ended with {done.reason or 'no reason given'}, "
                    f"exit code {done.exit_code}"
                )
                if container is not main and not main.state.terminated:
                    break
        return reason, redact(("; ".join(parts) or "Kubernetes gave no reason") + self._place())

    def _place(self) -> str:
        return f", on node {self.spec.node_name}" if self.spec.node_name else ""


class _ListMetadata(_View):
    resource_version: str = ""
    next_page: str = field(default="", name="continue")


class PodList(_View):
    metadata: _ListMetadata
    items: list[Pod] | None = None
