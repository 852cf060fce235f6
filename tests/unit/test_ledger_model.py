"""Drives the ledger with a simulated cluster whose reports are reordered, repeated and lost."""

import itertools
import random
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from airflow_fastpod import messages as m
from airflow_fastpod.lifecycle.ledger import Ledger
from airflow_fastpod.lifecycle.records import Policy, Row, Task
from airflow_fastpod.lifecycle.states import TRANSITIONS, State

JOB, KEYS = 1, st.sampled_from("abc")
PICK = st.integers(0, 20)
RUNNING = m.PodState(m.Phase.RUNNING)
SUCCEEDED = m.PodState(m.Phase.SUCCEEDED, stopped=True)
POD_STATES = [
    RUNNING,
    SUCCEEDED,
    m.PodState(m.Phase.SUCCEEDED),
    m.PodState(m.Phase.FAILED, True, "OutOfcpu"),
    m.PodState(m.Phase.FAILED, False, "Error"),
    m.PodState(m.Phase.WAITING, reason="ErrImagePull"),
    m.PodState(m.Phase.WAITING, reason="InvalidImageName"),
    m.PodState(m.Phase.RUNNING, deletion_grace=30),
]


def pick(items, index):
    return list(items)[index % len(items)]


class LedgerModel(RuleBasedStateMachine):
    @initialize(delete=st.booleans(), relaunches=st.sampled_from([0, 2, -1]))
    def begin(self, delete, relaunches):
        fatal = frozenset({"ErrImagePull", "InvalidImageName"})
        self.ledger = Ledger(Policy(JOB, delete, relaunches=relaunches, fatal_waiting_reasons=fatal), random.Random(0))
        self.serial = itertools.count()
        self.rows, self.tasks = {}, []
        self.slots = {}  # as Airflow sees them
        self.endings = Counter()
        self.orders, self.reports = [], []
        self.pods = {}  # the ref's latest Seen, for each pod that exists and is ours
        self.taken, self.created = set(), set()

    def collect(self):
        outbox = self.ledger.take_outbox()
        self.orders += outbox.orders
        for task, state, _ in outbox.outcomes:
            assert self.slots.pop(task.key) is task, "an outcome for a launch that does not hold the slot"
            self.endings[task] += 1
            row = self.rows.get(task.row_id)
            assert state != "success" or row.state == "success", "a blind success"
            assert state != "failed" or (row.job, row.try_number) == (JOB, task.name.try_number), "failed another's"
        for launch in self.ledger.in_state(State.QUEUED):
            if outbox.notes and launch.task is outbox.notes[-1].task and outbox.notes[-1].event == "pod relaunched":
                assert self.rows[launch.task.row_id].state == "queued", "relaunched a task that had started"

    def give_slot(self, key, payload):
        if key in self.slots:
            self.endings[self.slots[key]] += 1
        self.rows[key] = Row("queued" if payload else "running", 1, JOB, next(self.serial))
        self.tasks.append(Task(key, key, m.TaskName("d", key, "r", 1, -1), payload))
        self.slots[key] = self.tasks[-1]
        return self.tasks[-1]

    def show(self, ref, launch, state):
        self.pods[ref] = m.Seen(ref, launch, state)
        self.reports.append(self.pods[ref])

    def remove(self, ref, report):
        if self.pods.pop(ref, None):
            self.reports.append(report)

    # Airflow

    @rule(key=KEYS, at_once=st.booleans())
    def queue(self, key, at_once):
        self.ledger.submit(self.give_slot(key, "payload"))
        if at_once:  # or few runs would get far
            self.heartbeat(0, True, True)
            self.drain()

    @rule(key=KEYS, has_pod=st.booleans())
    def adopt(self, key, has_pod):
        launch = self.ledger.adopt(task := self.give_slot(key, None))
        if has_pod:
            ref = m.PodRef("n", "p", f"uid-{next(self.serial)}")
            self.pods[ref] = m.Seen(ref, "", RUNNING)
            self.ledger.claim(launch, m.Worker(ref, "1", "9", task.name, "", RUNNING))
        else:
            self.ledger.found_no_pod(launch)
        self.collect()

    @rule(key=KEYS, revoke=st.booleans())
    def take_back(self, key, revoke):
        if task := self.slots.pop(key, None):
            self.endings[task] += 1
        self.ledger.withdraw(key, revoke=revoke)
        self.collect()

    @rule(
        key=KEYS,
        change=st.sampled_from(
            [("state", s) for s in ("running", "success", "failed", None)] + [("job", 2), ("try_number", 2)]
        ),
    )
    def change_row(self, key, change):
        if key in self.rows:
            self.rows[key] = self.rows[key]._replace(**dict([change]))

    @rule(seconds=st.sampled_from([0, 5, 200]), database_up=st.booleans(), builds=st.booleans())
    def heartbeat(self, seconds, database_up, builds):
        self.ledger.advance(self.ledger.now + seconds)
        if database_up:
            self.ledger.apply_rows(self.ledger.needing_rows(recheck=True, running_too=seconds > 100), self.rows)
        for launch in self.ledger.in_state(State.BUILDING):
            if builds:
                self.ledger.built(launch, m.Create(launch.id, "n", "p", b"", "", True, 0, 0))
            else:
                self.ledger.unbuildable(launch, "bad template")
        self.collect()

    # The launcher and the cluster

    @precondition(lambda self: self.orders)
    @rule(index=PICK, answer=st.sampled_from(["done", "done", "done", "refused", "expired"]))
    def carry_out(self, index, answer):
        order = self.orders.pop(index % len(self.orders))
        match order:
            case m.Create(launch=launch) if launch in self.created:
                assert order.maybe_exists, "one launch was ordered twice"
                ref = m.PodRef("n", "p", launch)
                self.reports.append(self.pods.get(ref) or m.Dropped(launch, maybe_exists=True))
            case m.Create(launch=launch) if answer == "done":
                self.created.add(launch)
                self.show(m.PodRef("n", "p", launch), launch, m.PodState())
            case m.Create(launch=launch):
                self.reports.append(m.Refused(launch, "no") if answer == "refused" else m.Dropped(launch, False))
            case m.Claim(pod=ref):
                self.reports.append(self.pods.get(ref) or self.absence(ref))
            case m.Dispose():
                self.dispose(order)
            case m.Compare(pods=refs):
                self.reports += [*self.pods.values(), *(self.absence(ref) for ref in refs if ref not in self.pods)]

    def absence(self, ref):
        return m.Taken(ref.uid) if ref in self.taken else m.Gone(ref.uid)

    def dispose(self, order):
        seen = self.pods.get(order.pod)
        holder = self.ledger.by_uid.get(order.pod.uid)
        assert not (holder and holder.holds_slot), "touched the pod of a launch that holds a slot"
        if order.action is m.Action.STOP:
            if seen:
                self.show(order.pod, seen.launch, m.PodState(seen.state.phase, stopped=True))
        elif order.action is m.Action.DELETE_UNSTARTED:
            if seen and seen.state.phase is m.Phase.WAITING:
                self.remove(order.pod, m.Gone(order.pod.uid))
        else:
            self.pods.pop(order.pod, None)
            self.reports.append(m.Disposed(order.pod.uid))

    @precondition(lambda self: self.pods)
    @rule(index=PICK, state=st.sampled_from(POD_STATES))
    def pod_moves_on(self, index, state):
        seen = pick(self.pods.values(), index)
        if not seen.state.ended and state.phase >= seen.state.phase:
            self.show(seen.pod, seen.launch, state)

    @precondition(lambda self: self.pods)
    @rule(index=PICK, taken=st.booleans())
    def pod_leaves(self, index, taken):
        ref = pick(self.pods, index)
        if taken:
            self.taken.add(ref)
        self.remove(ref, self.absence(ref))

    @precondition(lambda self: self.reports)
    @rule(index=PICK, again=st.booleans())
    def deliver(self, index, again):
        index %= len(self.reports)
        self.ledger.apply(self.reports[index] if again else self.reports.pop(index))
        self.collect()

    @rule()
    def launcher_dies(self):
        self.orders, self.reports = [], []
        self.ledger.launcher_restarted()
        self.collect()

    def drain(self):
        while self.orders or self.reports:
            if self.orders:
                self.carry_out(0, "done")
            if self.reports:
                self.deliver(0, again=False)

    # What must hold

    @invariant()
    def slots_equal_live_launches(self):
        live = [launch for launch in self.ledger.launches.values() if launch.holds_slot]
        assert {launch.task.key: launch.task for launch in live} == self.slots
        assert len(live) == len(self.ledger.slots) == len(self.slots)
        assert all(self.endings[task] == (task not in self.slots.values()) for task in self.tasks)

    def teardown(self):
        """Once every pod has ended and every message has arrived, each task has had its outcome and nothing is left."""
        if not hasattr(self, "ledger"):
            return
        for _ in range(8):
            for seen in list(self.pods.values()):
                if not seen.state.ended:
                    self.show(seen.pod, seen.launch, SUCCEEDED)
            self.ledger.compare_pods()
            self.heartbeat(200, True, True)
            self.drain()
            for launch in self.ledger.in_state(State.HALTED):  # Airflow's queued timeout
                self.take_back(launch.task.key, revoke=True)
        assert all(self.endings[task] == 1 for task in self.tasks)
        assert not self.pods
        ledger = self.ledger
        assert not any(
            [
                ledger.launches,
                ledger.slots,
                ledger.by_uid,
                ledger.alarms,
                ledger.suspects,
                *ledger.by_state.values(),
            ]
        )


TestLedgerModel = LedgerModel.TestCase
TestLedgerModel.settings = settings(max_examples=400, stateful_step_count=60)


def test_every_state_can_reach_the_end():
    reaching = {State.CLOSED}
    for _ in State:
        reaching |= {state for state, moves in TRANSITIONS.items() if reaching & set(moves.values())}
    assert reaching == set(State)
