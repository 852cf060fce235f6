"""What `status`, `usage` and `why` say, cut down to what one user of the page may read."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from airflow.models.dag import DagModel
from sqlalchemy import select

from airflow_fastpod.cli.live import LiveAirflow, TaskPods
from airflow_fastpod.diagnosis.connection import connect
from airflow_fastpod.diagnosis.database import NoSuchTaskError, find_task
from airflow_fastpod.diagnosis.snapshot import Viewer
from airflow_fastpod.diagnosis.usage import read_usage
from airflow_fastpod.errors import FastPodError
from airflow_fastpod.redaction import safe_traceback
from airflow_fastpod.web.recent import Recent, Result

_CLUSTER_SECONDS = 1.0
_SLOW_CLUSTER = TaskPods({}, ["The cluster is slow to list pods, so for now reasons come from the audit log."])
_SLOW_POOL = "The cluster is slow to list warm pods, so for now none is shown."
_USAGE_REST = 20  # so that an open page keeps the database busy for a twentieth of the time at most


class Reports:
    def __init__(self) -> None:
        self._recent = Recent()

    def answer(
        self, report: str, dag_ids: list[str], reads_audit_log: bool, arguments: dict[str, Any]
    ) -> tuple[int, dict[str, Any]]:
        """Return an HTTP status and a body."""
        reports: dict[str, Callable[..., Result]] = {"status": self._status, "usage": self._usage, "task": self._task}
        try:
            has_all_dags = self._recent.read("dags", _read_dag_ids).value <= set(dag_ids)
            # An idle pod's DAG is "", and it may have been made for any.
            viewer = Viewer(frozenset([*dag_ids, *[""] * has_all_dags]), reads_audit_log)
            body, read_at, _ = reports[report](viewer, **arguments)
            return 200, {**body, "age_seconds": round(time.time() - read_at, 1), "has_all_dags": has_all_dags}
        except NoSuchTaskError:
            return 404, {"detail": "There is no such task instance."}
        except FastPodError as error:
            return 503, {"detail": str(error)}
        except Exception as error:
            logging.getLogger(__name__).error("The page's %s cannot be read.\n%s", report, safe_traceback(error))
            return 500, {"detail": "This cannot be read. The API server's log says where it has failed."}

    @property
    def _live(self) -> LiveAirflow:
        live: LiveAirflow = self._recent.read("settings", LiveAirflow, rest=math.inf).value
        return live

    def _status(self, viewer: Viewer) -> Result:
        live, recent = self._live, self._recent
        recent.read_within(0, "pods", live.read_pods)  # meanwhile the database is read
        recent.read_within(0, "pool", live.read_pool)
        snapshot = recent.read("snapshot", live.read_snapshot)
        pods = recent.read_within(_CLUSTER_SECONDS, "pods", live.read_pods) or snapshot._replace(value=_SLOW_CLUSTER)
        pool = recent.read_within(_CLUSTER_SECONDS, "pool", live.read_pool) or snapshot._replace(value=None)

        def describe() -> dict[str, Any]:
            summary = live.summarize(pods.value.added_to(snapshot.value), viewer)
            warm_pods = live.describe_warm_pods(pool.value or [], viewer)
            if warm_pods and pool.value is None:
                summary = summary._replace(warnings=[*summary.warnings, _SLOW_POOL])
            return {**summary.as_json(), "warm_pods": warm_pods}

        times = snapshot.read_at, pods.read_at, pool.read_at
        return recent.read((viewer, times), describe)._replace(read_at=min(times))

    def _usage(self, viewer: Viewer, days: float) -> Result:
        usage = self._recent.read(days, partial(_read_usage, days), rest=_USAGE_REST)
        tasks = [task for task in usage.value["tasks"] if viewer.may_read(task["dag_id"])]
        return usage._replace(value={**usage.value, "tasks": tasks})

    def _task(self, viewer: Viewer, dag_id: str, task_id: str, run_id: str, map_index: int) -> Result:
        def read_pods(*own: Any) -> TaskPods:
            key = (dag_id, task_id, map_index) if own else "pods"
            found = self._recent.read_within(_CLUSTER_SECONDS, key, partial(live.read_pods, *own))
            return found.value if found else _SLOW_CLUSTER

        with connect() as connection:
            task = find_task(connection, dag_id, task_id, run_id, map_index)
        live = self._live
        snapshot = self._recent.read("snapshot", live.read_snapshot)
        return snapshot._replace(value=live.describe_task(task, snapshot.value, viewer, read_pods))


def _read_dag_ids() -> set[str]:
    with connect() as connection:
        return set(connection.execute(select(DagModel.__table__.c.dag_id)).scalars())


def _read_usage(days: float) -> dict[str, Any]:
    with connect() as connection:
        return read_usage(connection, days)
