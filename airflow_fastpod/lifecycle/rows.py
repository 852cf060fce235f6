"""What follows from a task's row: whether its pod is still wanted, and what its outcome is."""

from __future__ import annotations

import math

from airflow_fastpod.lifecycle import endings, patience
from airflow_fastpod.lifecycle.records import Launch, Row, Task, Verdict
from airflow_fastpod.lifecycle.register import Register
from airflow_fastpod.lifecycle.states import Event, State
from airflow_fastpod.messages import Cancel

# The states in which the row is read again and again, because nothing else would show it going stale.
_UNSTARTED = (State.BUILDING, State.CREATING, State.HALTED, State.SEEKING, State.CLAIMING, State.PENDING)
_MAY_HAVE_POD = (State.CREATING, State.HALTED, State.CLAIMING, State.PENDING)
_STILL_OURS = (Verdict.WAITING, Verdict.STARTED)


def needed(books: Register, *, recheck: bool, running_too: bool) -> list[Launch]:
    due = [launch for launch in books.in_state(State.QUEUED) if launch not in books.alarms]
    due += books.in_state(State.ENDED)
    if recheck:
        due += (launch for state in _UNSTARTED for launch in books.in_state(state) if not launch.unwanted)
        running = books.in_state(State.RUNNING) if running_too else books.suspects
        due += (launch for launch in running if launch.holds_slot)
    return due


def apply(books: Register, launch: Launch, task: Task, row: Row | None) -> None:
    verdict = task.judge(row, books.policy.job)
    launch.maybe_foreign |= row is not None and row.job != books.policy.job
    if launch.state is State.ENDED:
        _settle(books, launch, task, row, verdict)
        endings.clean_up(books, launch)
    elif launch.state is State.RUNNING:
        _recheck_running(books, launch, verdict)
    elif launch.state is State.QUEUED and verdict is Verdict.WAITING and row:
        task.queued_at = row.queued_at
        if task.expires <= books.now:
            endings.expire(books, launch)
        else:
            books.move(launch, Event.CONFIRMED)
    elif launch.state is State.QUEUED or verdict not in _STILL_OURS:
        _drop_stale(books, launch, row, verdict)
    # Its pod has been made, though we have not heard so. It may be gone again, and must not be made twice.
    if verdict is not Verdict.WAITING and books.move(launch, Event.ROW_STARTED):
        books.outbox.orders.append(Cancel(launch.id))


def _drop_stale(books: Register, launch: Launch, row: Row | None, verdict: Verdict) -> None:
    # A short task can finish before its pod is seen to start, so the watch gets one more round to tell.
    finished_as = row.state if row and verdict is Verdict.FINISHED and row.state != "failed" else None
    may_have_run = finished_as is not None and launch.state in _MAY_HAVE_POD
    if may_have_run and launch.stale_since is None:
        launch.stale_since = books.now
        return
    books.release(launch, finished_as if may_have_run else None)
    if verdict is Verdict.ELSEWHERE:  # its pod, if it has one, is left for its new scheduler to claim
        endings.stop_creating(books, launch, Event.WITHDRAWN)
    else:
        endings.abandon(books, launch)


def _recheck_running(books: Register, launch: Launch, verdict: Verdict) -> None:
    if verdict in _STILL_OURS:
        launch.stale_since = None
        books.suspects.discard(launch)
    elif launch.stale_since is None or books.now - launch.stale_since < books.policy.timings.stale_running:
        launch.stale_since = books.now if launch.stale_since is None else launch.stale_since
        books.suspects.add(launch)
    else:
        books.outbox.repairs.append(f"{launch.pod_name} held a slot for a task that is not ours to run")
        books.suspects.discard(launch)
        books.release(launch, None)


def _settle(books: Register, launch: Launch, task: Task, row: Row | None, verdict: Verdict) -> None:
    failure = launch.ending.failure
    never_started = verdict is Verdict.WAITING and launch.ending.may_relaunch
    relaunches = math.inf if books.policy.relaunches < 0 else books.policy.relaunches
    if row is None or verdict in (Verdict.STALE, Verdict.ELSEWHERE):
        books.release(launch, None)
    elif failure is None or row.state == "success":
        # A blind SUCCESS would fail a task that is still running, so repeat what the row says.
        books.release(launch, row.state)
    elif never_started and task.payload is None:
        # Adopted, so we cannot build its pod again. But Airflow may safely queue it anew.
        books.note(launch, "pod lost", f"{failure}. Airflow's queued timeout takes over.")
        books.release(launch, None)
    elif never_started and task.relaunches < relaunches:
        _relaunch(books, launch, task)
    else:
        books.note(launch, "pod failed", failure)
        books.release(launch, row.state if verdict is Verdict.FINISHED else "failed", failure)


def _relaunch(books: Register, launch: Launch, task: Task) -> None:
    delay = patience.relaunch_delay(task.relaunches, books.policy, books.rng.random())
    task.relaunches += 1
    text = f"{launch.ending.failure}. The task had not started, so it gets pod number {task.relaunches + 1}."
    books.note(launch, "pod relaunched", text)
    launch.holds_slot = False
    books.alarms[books.open(task, State.QUEUED)] = books.now + delay
