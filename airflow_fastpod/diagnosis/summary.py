"""Groups the diagnoses of many tasks, for `fastpod status` and `fastpod doctor`. No I/O."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from airflow_fastpod.diagnosis.fixes import FIXES
from airflow_fastpod.diagnosis.reasons import SLOT_STATES, Diagnoser, Diagnosis
from airflow_fastpod.diagnosis.snapshot import TaskRow

STATES = ("waiting", "starting", "running")
_MAX_SLOT_HOLDERS = 10


class Group(NamedTuple):
    """The tasks that share a state, a reason and a namespace. The detail is that of the one that has waited longest."""

    state: str
    reason: str
    namespace: str
    tasks: int
    oldest_wait_seconds: int | None
    oldest_task: dict[str, Any] | None
    detail: str
    fix: str


class Summary(NamedTuple):
    totals: dict[str, int]
    groups: list[Group]
    schedulers: list[dict[str, Any]]
    pools: list[dict[str, Any]]
    slot_holders: list[dict[str, Any]]
    queues: list[dict[str, Any]]
    warnings: list[str]
    unmeasured_tries: int = 0  # in the last hour

    @property
    def usage_warnings(self) -> list[str]:
        text = f"In the last hour, {self.unmeasured_tries} tries gave no usage."
        return [f"{text} A container with a command of its own is not measured."] if self.unmeasured_tries else []

    def as_json(self) -> dict[str, Any]:
        groups = [group._asdict() for group in self.groups]
        return {**self._asdict(), "groups": groups, "warnings": self.warnings + self.usage_warnings}


def summarize(diagnoser: Diagnoser, tasks: Iterable[TaskRow]) -> Summary:
    """Summarize those of `tasks` that are scheduled, queued or running."""
    snapshot = diagnoser.snapshot
    diagnosed = [(task, diagnoser.diagnose(task)) for task in tasks if task.state in ("scheduled", *SLOT_STATES)]
    members = defaultdict(list)
    for task, diagnosis in diagnosed:
        members[diagnosis.state, diagnosis.reason, diagnosis.namespace].append((task, diagnosis))
    groups = [_group(items, snapshot.now) for items in members.values()]
    holders = Counter(
        (task.dag_id, task.pool, diagnosis.state, diagnosis.reason)
        for task, diagnosis in diagnosed
        if task.state in SLOT_STATES
    )
    by_queue = Counter((task.queue, diagnosis.state) for task, diagnosis in diagnosed)
    return Summary(
        totals={state: sum(group.tasks for group in groups if group.state == state) for state in STATES},
        groups=sorted(groups, key=lambda group: (STATES.index(group.state), -group.tasks, group[:3])),
        schedulers=[
            {
                "job_id": job_id,
                "host": host,
                "used": diagnoser.visible.slots_by_scheduler[job_id],
                "slots": snapshot.parallelism,
            }
            for job_id, host in sorted(snapshot.schedulers.items())
        ],
        pools=[
            {"name": name, "used": used, "slots": snapshot.pools[name].slots}
            for name, used in diagnoser.visible.slots_by_pool.most_common()
            if name in snapshot.pools
        ],
        slot_holders=[
            {"dag_id": dag_id, "pool": pool, "state": state, "reason": reason, "tasks": count}
            for (dag_id, pool, state, reason), count in holders.most_common(_MAX_SLOT_HOLDERS)
        ],
        queues=[
            {"name": name, **{state: by_queue[name, state] for state in STATES}}
            for name in sorted({name for name, _ in by_queue})
        ],
        warnings=snapshot.cluster_errors,
    )


def seconds_since(time: datetime | None, now: datetime) -> int | None:
    return max(0, round((now - time).total_seconds())) if time else None


def _group(members: list[tuple[TaskRow, Diagnosis]], now: datetime) -> Group:
    task, oldest = min(members, key=lambda member: member[1].since or now)
    name = {"dag_id": task.dag_id, "task_id": task.task_id, "run_id": task.run_id, "map_index": task.map_index}
    return Group(
        state=oldest.state,
        reason=oldest.reason,
        namespace=oldest.namespace,
        tasks=len(members),
        oldest_wait_seconds=seconds_since(oldest.since, now),
        oldest_task=None if oldest.state == "running" else name,
        detail=oldest.detail,
        fix=FIXES.get(oldest.reason, ""),
    )
