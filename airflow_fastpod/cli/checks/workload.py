"""Checks of Airflow's limits on throughput, and of the tasks that wait now."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone

from airflow.configuration import conf
from airflow.models.pool import Pool

from airflow_fastpod.audit.events import TRY_NOT_GIVEN_BACK
from airflow_fastpod.audit.reader import count_entries
from airflow_fastpod.cli.findings import Finding
from airflow_fastpod.cli.live import read_summary
from airflow_fastpod.diagnosis import database
from airflow_fastpod.diagnosis.connection import DatabaseError, connect
from airflow_fastpod.protocol import WaitReason

_LONG_WAIT_SECONDS = 30
# Each setting, the least value that leaves the executor room, and what a lower one does. See docs/tuning.md.
_THROUGHPUT_SETTINGS = (
    ("core", "parallelism", 256, "no more tasks than this start or run at once"),
    ("core", "max_active_tasks_per_dag", 128, "a DAG that sets no limit of its own runs no more tasks than this"),
    ("scheduler", "max_tis_per_query", 128, "each scheduler loop queues no more tasks than this"),
)


def check_throughput() -> Iterator[Finding]:
    low = [
        Finding("warning", "throughput", f"[{section}] {name} is {value}: {effect}", f"raise it to {least} or more")
        for section, name, least, effect in _THROUGHPUT_SETTINGS
        if 0 < (value := conf.getint(section, name)) < least
    ]
    yield from low or [Finding("ok", "throughput", "Airflow's settings leave the executor room")]
    try:
        with connect() as connection:
            pool = database.read_pools(connection).get(Pool.DEFAULT_POOL_NAME)
    except DatabaseError as error:  # as in an image build
        yield Finding("skipped", "throughput", f"the size of default_pool is unknown. {error}")
        return
    if pool and 0 <= pool.slots < (parallelism := conf.getint("core", "parallelism")):
        fix = f"airflow pools set default_pool {parallelism} 'Default pool'"
        yield Finding("warning", "throughput", f"default_pool has {pool.slots} slots, fewer than parallelism", fix)


def check_waiting_tasks() -> Iterator[Finding]:
    """Warn of each group of tasks that has waited long for its pods. Airflow's own limits are no fault."""
    try:
        summary = read_summary()
    except DatabaseError as error:
        yield Finding("skipped", "tasks", f"it is unknown whether any wait. {error}")
        return
    stuck = [
        group
        for group in summary.groups
        if group.reason in set(WaitReason) and (group.oldest_wait_seconds or 0) >= _LONG_WAIT_SECONDS
    ]
    for group in stuck:
        place = f"in namespace {group.namespace}, " if group.namespace else ""
        count = "1 task waits" if group.tasks == 1 else f"{group.tasks} tasks wait"
        message = f"{place}{count} ({group.reason}), for up to {group.oldest_wait_seconds} s: {group.detail}"
        yield Finding("warning", "tasks", message, group.fix or "see `fastpod status`")
    yield from (Finding("warning", "usage", text, "`fastpod diff` names such tasks") for text in summary.usage_warnings)
    if summary.warnings:
        yield Finding("skipped", "tasks", " ".join(summary.warnings))
    elif not stuck:
        yield Finding("ok", "tasks", f"none has waited {_LONG_WAIT_SECONDS} s for its pod")


def check_lost_tries() -> Iterator[Finding]:
    since = datetime.now(timezone.utc) - timedelta(days=1)
    with contextlib.suppress(DatabaseError), connect() as connection:
        for text, count in count_entries(connection, TRY_NOT_GIVEN_BACK, "text", since).items():
            message = f"in the last day, {count} could not be given back. {text}"
            yield Finding("warning", "disrupted tries", message, "see the runbook for spot nodes")
