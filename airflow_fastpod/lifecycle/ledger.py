"""The one record of every launch. The launcher can die at any time, and is set going again from here.

Two rules hold throughout. Each task gets exactly one outcome, unless Airflow takes it back first. And a launch
that has lost its slot is still followed, in silence, until its pod is cleaned up.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from airflow_fastpod import messages as m
from airflow_fastpod.lifecycle import patience
from airflow_fastpod.lifecycle.records import Ending, Launch, Note, Outcome, Policy, Row, Task, Verdict
from airflow_fastpod.lifecycle.states import TRANSITIONS, Event, State

# The states in which the task's row is read again and again, because nothing else would show it going stale.
_UNSTARTED = (State.BUILDING, State.CREATING, State.EXPIRED, State.SEEKING, State.CLAIMING, State.PENDING)
_LIVE = (State.PENDING, State.RUNNING)


@dataclass
class Outbox:
    orders: list[m.Order] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)


class Ledger:
    def __init__(self, policy: Policy, rng: random.Random) -> None:
        self.policy = policy
        self.now = 0.0
        self.slots: dict[Hashable, Launch] = {}
        self.launches: dict[str, Launch] = {}
        self.outbox = Outbox()
        self._rng = rng
        # Two teams' executors in one scheduler share its job id, so the label alone does not make a pod ours.
        self._prefix = f"{rng.getrandbits(48):012x}-"
        self._serial = itertools.count(1)
        self._by_uid: dict[str, Launch] = {}
        self._by_state: dict[State, dict[str, Launch]] = {state: {} for state in State}
        self._alarms: dict[Launch, float] = {}
        self._suspects: set[Launch] = set()

    def take_outbox(self) -> Outbox:
        taken, self.outbox = self.outbox, Outbox()
        return taken

    def in_state(self, state: State) -> list[Launch]:
        return list(self._by_state[state].values())

    # What Airflow asks

    def submit(self, task: Task) -> None:
        self.withdraw(task.key)
        self._open(task, State.QUEUED)

    def adopt(self, task: Task) -> Launch:
        """Give the task a slot. `claim` or `found_no_pod` must follow."""
        self.withdraw(task.key)
        return self._open(task, State.SEEKING)

    def withdraw(self, key: Hashable, *, revoke: bool = False) -> None:
        """Free the key's slot with no outcome. A pod that has started is deleted only on revocation."""
        if launch := self.slots.pop(key, None):
            launch.holds_slot = False
            launch.doomed |= revoke
            self._abandon(launch)

    # What the executor has done

    def built(self, launch: Launch, create: m.Create) -> None:
        if self._move(launch, Event.BUILT):
            launch.create = create
            self.outbox.orders.append(create)

    def unbuildable(self, launch: Launch, cause: str) -> None:
        self._end(launch, Ending(cause))

    def claim(self, launch: Launch, worker: m.Worker) -> None:
        if self._move(launch, Event.FOUND):
            if earlier := self._by_uid.get(worker.pod.uid):  # the task has been away, and is back
                self._move(earlier, Event.TAKEN)
            self._attach(launch, worker.pod)
            self._send_errand(launch, m.Claim(worker.pod, worker.owner))

    def found_no_pod(self, launch: Launch) -> None:
        if launch.state is State.SEEKING:
            self._end(launch, Ending("The task's scheduler died, and left no pod for it", may_relaunch=True))

    def launcher_restarted(self) -> None:
        """Order again all that is unanswered. Creates wait for a lease, which comes after a row check."""
        for launch in self.launches.values():
            if launch.create:
                self.outbox.orders.append(replace(launch.create, maybe_exists=True))
            elif isinstance(launch.errand, m.Dispose):
                self.outbox.orders.append(replace(launch.errand, check_owner=True))
            elif launch.errand:
                self.outbox.orders.append(launch.errand)
        self.compare_pods()

    def compare_pods(self) -> None:
        followed = [launch for state in (*_LIVE, State.LINGERING) for launch in self.in_state(state)]
        self.outbox.orders.append(m.Compare([launch.pod for launch in followed if launch.pod]))

    # What the launcher reports

    def apply(self, report: m.Seen | m.Gone | m.Taken | m.Refused | m.Dropped | m.Disposed | m.Held) -> None:
        if isinstance(report, m.Seen):
            launch = self._by_uid.get(report.pod.uid) or self._owner_of_new_pod(report)
        elif isinstance(report, m.Refused | m.Dropped | m.Held):
            launch = self.launches.get(report.launch)
        else:
            launch = self._by_uid.get(report.uid)
        if launch is None:
            return
        before, pod = launch.state, launch.pod
        match report:
            case m.Seen():
                self._seen(launch, report.state)
            case m.Disposed() if launch.state is State.CLEANING:
                self._move(launch, Event.NOTHING_LEFT)
            case m.Gone():
                self._gone(launch)
            case m.Taken():
                self._move(launch, Event.TAKEN)
            case m.Refused() | m.Dropped() | m.Held():
                self._create_answered(launch, report)
        if before in _LIVE and launch.state not in _LIVE and getattr(report, "by_comparison", False):
            self.outbox.repairs.append(f"the watch had missed the end of {_describe(pod)}")

    def _owner_of_new_pod(self, report: m.Seen) -> Launch | None:
        if not report.launch.startswith(self._prefix):
            return None
        launch = self.launches.get(report.launch)
        if launch is None or launch.state not in (State.CREATING, State.CANCELLING, State.EXPIRED):
            # A create that landed long after it had timed out, or a pod that was given back.
            launch = self._open(None, State.CANCELLING)
            launch.unwanted = True
        self._attach(launch, report.pod)
        return launch

    def _seen(self, launch: Launch, state: m.PodState) -> None:
        if state.phase < launch.seen.phase or (launch.seen.stopped and not state.stopped):
            return  # a list can be older than the watch
        launch.seen = state
        if launch.state is State.LINGERING:
            if state.stopped or state.deletion_grace is not None:
                self._clean_up(launch)
        elif state.phase is m.Phase.FAILED:
            may_relaunch = state.reason not in self.policy.no_relaunch_reasons
            self._end(launch, Ending(f"{_describe(launch.pod)} failed: {state.detail}", may_relaunch))
        elif state.ended:
            self._end(launch, Ending())
        else:
            self._move(launch, Event.POD_STARTED if state.phase is m.Phase.RUNNING else Event.POD_WAITING)
            if launch.state in _LIVE:
                self._tend(launch)

    def _tend(self, launch: Launch) -> None:
        if launch.unwanted:
            self._abandon(launch)
        limit = patience.give_up_at(launch, self.policy, self.now) if launch.state in _LIVE else None
        if limit is None:
            self._alarms.pop(launch, None)
        elif limit[0] > self.now:
            self._alarms[launch] = limit[0]
        else:
            launch.doomed = True  # or it might start after all, beside its replacement
            self._end(launch, Ending(f"{_describe(launch.pod)} {limit[1]}", may_relaunch=True))

    def _gone(self, launch: Launch) -> None:
        cause = f"{_describe(launch.pod)} was deleted before its task ended"
        self._detach(launch)
        if not self._end(launch, Ending(cause, may_relaunch=True)) and launch.state is not State.ENDED:
            self._move(launch, Event.NOTHING_LEFT)

    def _create_answered(self, launch: Launch, report: m.Refused | m.Dropped | m.Held) -> None:
        if launch.state is State.CANCELLING:
            if isinstance(report, m.Refused) or (isinstance(report, m.Dropped) and not report.maybe_exists):
                self._move(launch, Event.NOTHING_LEFT)
        elif launch.state is not State.CREATING or launch.task is None:
            return
        elif isinstance(report, m.Refused):
            self._end(launch, Ending(report.cause))
        elif isinstance(report, m.Dropped):
            self._expire(launch)
        elif not launch.task.told_of_wait:
            launch.task.told_of_wait = True
            self._note(launch, "pod waiting", report.reason)

    # Time

    def advance(self, now: float) -> None:
        self.now = now
        for launch in [launch for launch, due in self._alarms.items() if due <= now]:
            del self._alarms[launch]
            if launch.state in _LIVE:
                self._tend(launch)
            elif launch.state is State.CANCELLING:
                self._move(launch, Event.NOTHING_LEFT)
            elif launch.state is State.LINGERING:
                self._stop_sidecars(launch)

    # Task rows

    def needing_rows(self, *, recheck: bool = False, running_too: bool = False) -> list[Launch]:
        """The launches whose rows `apply_rows` should now be given."""
        due = [launch for launch in self._by_state[State.QUEUED].values() if launch not in self._alarms]
        due += self._by_state[State.ENDED].values()
        if recheck:
            due += (launch for state in _UNSTARTED for launch in self.in_state(state) if not launch.unwanted)
            running = self.in_state(State.RUNNING) if running_too else self._suspects
            due += (launch for launch in running if launch.holds_slot)
        return due

    def apply_rows(self, launches: Iterable[Launch], rows: Mapping[str, Row]) -> None:
        for launch in launches:
            if launch.task is None:
                continue
            row = rows.get(launch.task.row_id)
            verdict = launch.task.judge(row, self.policy.job)
            launch.maybe_foreign |= row is not None and row.job != self.policy.job
            if launch.state is State.ENDED:
                self._settle(launch, launch.task, row, verdict)
            elif launch.state is State.RUNNING:
                self._recheck_running(launch, verdict)
            elif launch.state is State.QUEUED and verdict is Verdict.WAITING and row:
                launch.task.queued_at = row.queued_at
                self._confirm(launch, launch.task)
            elif launch.state is State.QUEUED or verdict not in (Verdict.WAITING, Verdict.STARTED):
                self._drop_stale(launch, row, verdict)

    def _confirm(self, launch: Launch, task: Task) -> None:
        if task.expires <= self.now:
            self._expire(launch)
        else:
            self._move(launch, Event.CONFIRMED)

    def _expire(self, launch: Launch) -> None:
        if self._move(launch, Event.TOKEN_OLD):
            text = "No pod could be created while the task's token was good. Airflow's queued timeout takes over."
            self._note(launch, "pod launch expired", text)

    def _drop_stale(self, launch: Launch, row: Row | None, verdict: Verdict) -> None:
        # A short task can finish before its pod is seen to start, so the watch gets one more round to tell.
        finished_as = row.state if row and verdict is Verdict.FINISHED and row.state != "failed" else None
        may_have_run = finished_as is not None and launch.state in (State.CREATING, State.CLAIMING, State.PENDING)
        if may_have_run and launch.stale_since is None:
            launch.stale_since = self.now
            return
        self._release(launch, finished_as if may_have_run else None)
        if verdict is not Verdict.ELSEWHERE:
            self._abandon(launch)
        else:  # its pod, if it has one, is left for its new scheduler to claim
            self._withdraw_create(launch, Event.WITHDRAWN)

    def _recheck_running(self, launch: Launch, verdict: Verdict) -> None:
        if verdict in (Verdict.WAITING, Verdict.STARTED):
            launch.stale_since = None
            self._suspects.discard(launch)
        elif launch.stale_since is None:
            launch.stale_since = self.now
            self._suspects.add(launch)
        elif self.now - launch.stale_since >= self.policy.timings.stale_running:
            self.outbox.repairs.append(f"{_describe(launch.pod)} held a slot for a task that is not ours to run")
            self._suspects.discard(launch)
            self._release(launch, None)

    def _settle(self, launch: Launch, task: Task, row: Row | None, verdict: Verdict) -> None:
        failure = launch.ending.failure
        if row is None or verdict in (Verdict.STALE, Verdict.ELSEWHERE):
            self._release(launch, None)
        elif failure is None or row.state == "success":
            # A blind SUCCESS would fail a task that is still running, so repeat what the row says.
            self._release(launch, row.state)
        elif verdict is Verdict.WAITING and self._may_relaunch(launch, task):
            self._relaunch(launch, task)
        elif verdict is Verdict.WAITING and launch.ending.may_relaunch and task.payload is None:
            # Adopted, so we cannot build its pod again. It never started, so Airflow may safely requeue it.
            self._note(launch, "pod lost", f"{failure}. Airflow's queued timeout takes over.")
            self._release(launch, None)
        else:
            self._note(launch, "pod failed", failure)
            self._release(launch, row.state if verdict is Verdict.FINISHED else "failed", failure)
        self._clean_up(launch)

    def _may_relaunch(self, launch: Launch, task: Task) -> bool:
        limit = math.inf if self.policy.relaunches < 0 else self.policy.relaunches
        return launch.ending.may_relaunch and task.payload is not None and task.relaunches < limit

    def _relaunch(self, launch: Launch, task: Task) -> None:
        delay = patience.relaunch_delay(task.relaunches, self.policy, self._rng.random())
        task.relaunches += 1
        text = f"{launch.ending.failure}. The task had not started, so it gets pod number {task.relaunches + 1}."
        self._note(launch, "pod relaunched", text)
        launch.holds_slot = False
        self._alarms[self._open(task, State.QUEUED)] = self.now + delay

    # Endings and clean-up

    def _end(self, launch: Launch, ending: Ending) -> bool:
        if not self._move(launch, Event.OVER):
            return False
        launch.ending = ending
        if not launch.holds_slot:
            self._clean_up(launch)
        return True

    def _abandon(self, launch: Launch) -> None:
        launch.unwanted = True
        moved = self._withdraw_create(launch, Event.REVOKED if launch.doomed else Event.WITHDRAWN)
        if launch.state is State.ENDED:
            self._clean_up(launch)
        elif moved and launch.state is State.CLEANING:
            self._dispose(launch, m.Action.DELETE, check_owner=True)
        elif launch.state is State.PENDING and launch.errand is None:
            # The watch may lag, so the launcher looks at the pod first.
            self._dispose(launch, m.Action.DELETE_UNSTARTED, check_owner=True)

    def _withdraw_create(self, launch: Launch, event: Event) -> bool:
        moved = self._move(launch, event)
        if moved and launch.state is State.CANCELLING:
            self.outbox.orders.append(m.Cancel(launch.id))
            self._alarms[launch] = self.now + self.policy.timings.call_deadline + self.policy.timings.late_create
        return moved

    def _clean_up(self, launch: Launch) -> None:
        if launch.pod is None:
            self._move(launch, Event.NOTHING_LEFT)
            return
        if launch.seen.deletion_grace is not None:
            action = m.Action.FORGET
        elif launch.doomed:
            action = m.Action.DELETE
        elif not launch.seen.stopped:
            if self._move(launch, Event.SIDECARS_LEFT):
                self._alarms[launch] = self.now + self.policy.sidecar_grace
            return
        else:
            action = m.Action.MARK if self._keeps_pod(launch) else m.Action.DELETE
        if self._move(launch, Event.DISPOSE):
            self._dispose(launch, action)

    def _stop_sidecars(self, launch: Launch) -> None:
        if self._keeps_pod(launch):
            self._dispose(launch, m.Action.STOP)  # it is marked once it is seen to have stopped
        elif self._move(launch, Event.DISPOSE):
            self._dispose(launch, m.Action.DELETE, check_owner=True)

    def _keeps_pod(self, launch: Launch) -> bool:
        return self.policy.keeps_pod(failed=launch.ending.failure is not None)

    def _dispose(self, launch: Launch, action: m.Action, *, check_owner: bool = False) -> None:
        if launch.pod:
            self._send_errand(launch, m.Dispose(launch.pod, action, launch.id, check_owner or launch.maybe_foreign))

    # Book-keeping

    def _open(self, task: Task | None, state: State) -> Launch:
        launch = Launch(f"{self._prefix}{next(self._serial)}", state, task, holds_slot=task is not None)
        self.launches[launch.id] = self._by_state[state][launch.id] = launch
        if task:
            self.slots[task.key] = launch
        return launch

    def _move(self, launch: Launch, event: Event) -> bool:
        """The only place where a state changes. What belonged to the old state ends with it."""
        target = TRANSITIONS[launch.state].get(event)
        if target is None:
            return False
        del self._by_state[launch.state][launch.id]
        self._alarms.pop(launch, None)
        self._suspects.discard(launch)
        launch.state, launch.create, launch.errand = target, None, None
        if target is State.CLOSED:
            self._release(launch, None)
            self._detach(launch)
            del self.launches[launch.id]
        else:
            self._by_state[target][launch.id] = launch
        return True

    def _release(self, launch: Launch, state: str | None, cause: str | None = None) -> None:
        if launch.holds_slot and launch.task:
            launch.holds_slot = False
            del self.slots[launch.task.key]
            self.outbox.outcomes.append(Outcome(launch.task, state, cause))

    def _attach(self, launch: Launch, pod: m.PodRef) -> None:
        launch.pod = pod
        self._by_uid[pod.uid] = launch

    def _detach(self, launch: Launch) -> None:
        if launch.pod and self._by_uid.get(launch.pod.uid) is launch:
            del self._by_uid[launch.pod.uid]
        launch.pod = None

    def _send_errand(self, launch: Launch, order: m.Order) -> None:
        launch.errand = order
        self.outbox.orders.append(order)

    def _note(self, launch: Launch, event: str, text: str) -> None:
        if launch.task:
            self.outbox.notes.append(Note(launch.task, event, text))


def _describe(pod: m.PodRef | None) -> str:
    return f"Pod {pod.namespace}/{pod.name}" if pod else "The pod"
