"""One heartbeat's work: reports in, rows read, pods built, orders out. None of it waits on Kubernetes."""

from __future__ import annotations

import contextlib
import math
import random
import time
from collections.abc import Callable
from typing import Any

from cachetools import TTLCache

from airflow_fastpod import compat
from airflow_fastpod import messages as m
from airflow_fastpod.bridge import sweep
from airflow_fastpod.bridge.adoption import Adoption
from airflow_fastpod.bridge.credentials import CredentialKeeper
from airflow_fastpod.bridge.database import Database
from airflow_fastpod.bridge.intake import Intake
from airflow_fastpod.bridge.link import Link
from airflow_fastpod.bridge.metrics import Metrics
from airflow_fastpod.bridge.settings import Settings
from airflow_fastpod.errors import PodBuildError
from airflow_fastpod.lifecycle.ledger import Ledger
from airflow_fastpod.lifecycle.records import Launch, Note, Task
from airflow_fastpod.lifecycle.states import State
from airflow_fastpod.redaction import explain

# Only the immutable path or a slow hook can reach this. The rest is built in the next heartbeat.
_BUILD_SECONDS = 2.0
_SEND_SECONDS = 0.1  # in a long batch, the launcher starts on the first pods while the rest are built
_DATABASE_RETRY_SECONDS = 1.0
_ADOPTION_POLL_SECONDS = 0.05
_REPEAT_WARNING_SECONDS = 300


class Engine:
    def __init__(self, executor: Any, settings: Settings) -> None:
        self.settings = settings
        self._log = executor.log
        self._recent_warnings: TTLCache[str, None] = TTLCache(1000, _REPEAT_WARNING_SECONDS)
        self.metrics = Metrics(compat.team_name(executor))
        self.ledger = Ledger(settings.policy, random.Random())
        self._adoption = Adoption(self.ledger)
        self._database = Database()
        self._sweeper = sweep.Sweeper(self._database, settings.policy, settings.sweep_period, settings.job_silence)
        self._timings = settings.policy.timings
        self._recheck_at = self._database_back_at = -math.inf
        self._resync_period = settings.options.resync_period or math.inf
        self._resync_at = time.monotonic() + self._resync_period
        self.resync_done = False
        credentials = CredentialKeeper(compat.client_maker(executor), self._timings.credential_check, self._warn)
        self.intake = Intake(executor, settings, self._warn)
        if fault := self.intake.check_template():
            self._warn(fault)
        self.link = Link(settings.launcher, credentials, self._warn)

    def step(self) -> None:
        # Each part goes on if another fails.
        for part in (self._listen, self._check_rows, self._build, self._sweep):
            self._guarded(part)
        self.flush()

    def wind_down(self) -> None:
        """Settle the pods that have ended, launch nothing more, and stop the launcher."""
        try:
            self._guarded(self._take_reports)
            self._guarded(self._apply_rows, self.ledger.in_state(State.ENDED))
            self.flush()
        finally:
            self.link.close()
            self._database.close()

    def flush(self) -> None:
        orders = self.ledger.outbox.orders
        if orders:
            self.link.send(orders)
            orders.clear()

    def adopt(self, tasks: dict[Task, bool]) -> list[Task]:
        """Wait, up to a deadline, to learn which of these have no pod. The others are ours from now on."""
        search = self._adoption.begin(tasks)
        deadline = time.monotonic() + self._timings.adoption_deadline
        while not search.done and time.monotonic() < deadline:
            self.flush()
            self._guarded(self._listen, _ADOPTION_POLL_SECONDS)
        search.airflow_waits = False
        self.flush()
        if not search.done:
            self._warn(f"Kubernetes is slow to list pods. {len(tasks)} tasks are kept while the search goes on.")
        return search.handed_back

    def _warn(self, text: str) -> None:
        self._log.warning("%s", text)

    def _warn_rarely(self, topic: str, text: str) -> None:
        if topic not in self._recent_warnings:
            self._recent_warnings[topic] = None
            self._warn(text)

    def _guarded(self, part: Callable[..., None], *arguments: Any) -> None:
        try:
            part(*arguments)
        except Exception as error:
            # No traceback: Airflow's log renderers can print local variables, and so tokens.
            with contextlib.suppress(Exception):  # the metrics back end may be what failed
                self.metrics.count("errors")
            text = f"Part of the heartbeat failed, and is tried again. {explain(getattr(error, 'orig', error))}"
            self._warn_rarely(type(error).__name__, text)

    def _listen(self, wait: float = 0) -> None:
        self._take_reports(wait)
        if self.link.restart_if_dead():
            self.metrics.count("launcher_restarts")
            self.ledger.outbox.orders.clear()
            for part in (self.ledger, self._adoption, self._sweeper):
                part.launcher_restarted()
            self._recheck_at = -math.inf

    def _take_reports(self, wait: float = 0) -> None:
        reports = self.link.receive(wait)
        self.ledger.now = now = time.monotonic()
        for report in reports:
            self._guarded(self._take_report, report)
        # After the reports: a scheduler that was frozen must not give up on pods that have since recovered.
        self.ledger.advance(now)

    def _take_report(self, report: m.Report) -> None:
        match report:
            case m.Tally():
                self.metrics.tally(report)
            case m.Found() if report.survey == sweep.SURVEY_ID:
                self._sweeper.found(report.workers, self.ledger.now)
            case m.Found():
                self._adoption.found(report)
            case m.Notice():
                self._warn(report.text)
            case m.Unauthorized():
                self.link.credentials.renew()
            case m.Held():
                self._warn_rarely(report.shape, f"Holding pods of shape {report.shape}. {report.reason}")
                self.ledger.apply(report)
            case _:
                self.ledger.apply(report)

    def _check_rows(self) -> None:
        now = time.monotonic()
        if now < self._database_back_at:
            return
        resync = now >= self._resync_at
        recheck = resync or now >= self._recheck_at
        self._database_back_at = now + _DATABASE_RETRY_SECONDS
        self._apply_rows(self.ledger.needing_rows(recheck=recheck, running_too=resync))
        self._database_back_at = -math.inf
        if recheck:
            # After the cancellations that the rows have just caused, and before any new create.
            self.ledger.outbox.orders.append(m.Lease(now + self._timings.lease))
            self._recheck_at = now + self._timings.row_recheck
        if resync:
            self.ledger.compare_pods()
            self._resync_at, self.resync_done = now + self._resync_period, True

    def _apply_rows(self, launches: list[Launch]) -> None:
        if launches:
            rows = self._database.read_rows([launch.task.row_id for launch in launches if launch.task])
            self.ledger.apply_rows(launches, rows)

    def _build(self) -> None:
        launches = self.ledger.in_state(State.BUILDING)
        if not launches:
            return
        launches.sort(key=lambda launch: -launch.task.priority if launch.task else 0)
        began = sent = time.monotonic()
        built = 0
        for launch in launches:
            built += 1
            if launch.task:
                self._build_one(launch, launch.task)
            if (now := time.monotonic()) - sent > _SEND_SECONDS:
                self.flush()
                sent = now
            if now - began > _BUILD_SECONDS:
                break
        self.metrics.batch_built(built, time.monotonic() - began)

    def _build_one(self, launch: Launch, task: Task) -> None:
        try:
            create, pod, identity = self.intake.order(task, launch.id)
        except Exception as error:
            self.ledger.unbuildable(launch, str(error) if isinstance(error, PodBuildError) else explain(error))
            return
        self.ledger.built(launch, create)
        if pod.note and not task.relaunches:
            self.ledger.outbox.notes.append(Note(task, "pod not pinned", pod.note))
        if self.settings.logs_task_metadata:
            self._log.info("Creating pod %s/%s, annotations: %s", pod.namespace, pod.name, identity.annotations)

    def _sweep(self) -> None:
        self.ledger.outbox.orders += self._sweeper.step(time.monotonic())
