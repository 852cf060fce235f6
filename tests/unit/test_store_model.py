"""The store and `reconcile` against a model of Airflow, the launcher and the cluster, in any order of events.

It covers cancellation, holds, refused clean-up, adoption, and a launcher that dies with its work half done.
"""

import itertools
from collections import deque
from dataclasses import dataclass, replace
from datetime import timedelta

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from airflow_fastpod import protocol
from airflow_fastpod.lifecycle.actions import Request
from airflow_fastpod.lifecycle.records import AuditHistory, Intent, Task
from airflow_fastpod.lifecycle.store import Store
from airflow_fastpod.protocol import Phase, PodAction, PodRef, PodState
from tests.support import launches as facts

PICK = st.integers(0, 7)


@dataclass
class Pod:
    ref: PodRef
    launch: str
    task: str
    owner: str = "7"
    state: PodState = facts.PENDING
    runs_task: bool = False
    is_marked: bool = False


class World(RuleBasedStateMachine):
    @initialize(keeps_pods=st.booleans())
    def begin(self, keeps_pods):
        self.store = Store(replace(facts.POLICY, delete_pods=not keeps_pods), "l")
        self.now, self.ids = 0.0, itertools.count()
        self.instances, self.pods, self.launch_tasks = {}, {}, {}
        self.commands, self.reports, self.creates = deque(), deque(), {}
        self.awaiting_outcome = set()

    def pick(self, items, index):
        items = list(items)
        return items[index % len(items)] if items else None

    # Airflow

    def hand_over(self, task_id, workload="workload"):
        self.store.add(Task(task_id, task_id, facts.NAME, workload), self.now)
        self.awaiting_outcome.add(task_id)

    def set_state(self, task_id, state, **fields):
        self.instances[task_id] = self.instances[task_id]._replace(state=state, **fields)

    def queue(self, task_id):
        self.instances[task_id] = facts.instance("queued", queued_at=facts.EPOCH + timedelta(seconds=self.now))
        self.hand_over(task_id)

    @rule()
    def queue_new_task(self):
        self.queue(f"task{next(self.ids)}")

    @rule(index=PICK)
    def revoke_and_queue_again(self, index):
        if task_id := self.pick((key for key, each in self.instances.items() if each.state == "queued"), index):
            self.store.withdraw(task_id, Intent.REVOKE)
            self.now += 1
            self.queue(task_id)

    @rule(index=PICK)
    def mark_failed_by_hand(self, index):
        if task_id := self.pick((key for key, each in self.instances.items() if each.state == "queued"), index):
            self.set_state(task_id, "failed")

    @rule(has_started=st.booleans())
    def adopt(self, has_started):
        task_id = f"task{next(self.ids)}"
        self.instances[task_id] = facts.instance("queued", queued_at=facts.EPOCH + timedelta(seconds=self.now))
        pod = self.pods[task_id] = Pod(PodRef("ns", task_id, task_id), "theirs", task_id, owner="6")
        if has_started:
            self.start(pod)
        self.hand_over(task_id, workload=None)

    @rule(seconds=st.sampled_from([0.1, 4, 40]))
    def heartbeat(self, seconds):
        self.now += seconds
        store = self.store
        while self.reports:
            store.record_report(self.reports.popleft(), self.now)
        store.reconcile_all(self.now)
        for launch in [
            *store.requesting(Request.READ_TASK_INSTANCE),
            *(x for x in store.slots.values() if x.needs_recheck),
        ]:
            store.record_task_instance(launch, self.instances.get(launch.task.id), self.now, self.now)
        store.reconcile_all(self.now)
        for launch in store.requesting(Request.READ_AUDIT_LOG):
            store.record_history(launch, AuditHistory())
        for launch in store.requesting(Request.LIST_PODS):
            pods = (pod for pod in self.pods.values() if pod.task == launch.task.id and not pod.is_marked)
            store.record_listed_pods(launch, [facts.listed(pod.ref, pod.state, pod.owner, pod.task) for pod in pods])
        for launch in store.requesting(Request.CREATE_POD):
            self.launch_tasks[launch.id] = launch.task.id
            store.record_create(launch, facts.create(launch.id), self.now)
        store.reconcile_all(self.now)
        for launch in store.requesting(Request.REQUEUE):
            store.record_requeue(launch)
        store.reconcile_all(self.now)
        self.commands += store.commands
        store.commands.clear()
        while store.results.outcomes:
            self.take_outcome(*store.results.outcomes.pop(0))

    def take_outcome(self, task, release):
        assert task.id in self.awaiting_outcome, "a task got two outcomes"
        self.awaiting_outcome.remove(task.id)
        state = self.instances[task.id].state
        if release.state == "failed" and state in ("queued", "running"):
            assert release.cause
            assert not any(pod.runs_task for pod in self.pods.values() if pod.task == task.id), "a healthy task failed"
            self.set_state(task.id, "failed")
        elif release.requeue:
            assert state == "queued"
            self.now += 1
            self.queue(task.id)
        else:
            assert state not in ("queued", "running"), "a task was dropped"
            assert release.state in (None, state)

    # The launcher

    def report(self, pod):
        self.reports.append(protocol.PodSeen(pod.ref, pod.launch, pod.owner, pod.task, pod.state))

    @precondition(lambda self: self.commands)
    @rule(refuses=st.booleans())
    def handle_commands(self, refuses):
        while self.commands:
            match command := self.commands.popleft():
                case protocol.Create() if command.launch in self.pods:
                    self.report(self.pods[command.launch])
                case protocol.Create():
                    self.creates[command.launch] = command
                    self.reports.append(protocol.CreateHeld(command.launch, facts.QUOTA, True))
                case protocol.Cancel() if self.creates.pop(command.launch, None):
                    self.reports.append(protocol.CreateEnded(command.launch))
                case protocol.ChangePod():
                    self.change(command, refuses)
                case protocol.Resync():
                    self.reports += (protocol.PodGone(ref.uid) for ref in command.pods if ref.uid not in self.pods)
                    for pod in self.pods.values():
                        if pod.owner == "7" and not pod.is_marked:
                            self.report(pod)

    def change(self, command, refuses):
        pod, action = self.pods.get(command.pod.uid), command.action
        if pod is None:
            self.reports.append(protocol.PodGone(command.pod.uid))
            return
        if not refuses:
            if action is PodAction.DELETE_UNSTARTED and pod.state.phase is Phase.WAITING:
                action = PodAction.DELETE
            if action is PodAction.DELETE:
                assert not pod.runs_task, "a pod was deleted under its task"
                del self.pods[pod.ref.uid]
            pod.owner = "7" if action is PodAction.ADOPT else pod.owner
            pod.is_marked |= action in (PodAction.MARK_DONE, PodAction.MARK_DONE_AND_REPLACED)
        if action in (PodAction.ADOPT, PodAction.DELETE_UNSTARTED):
            self.report(pod)
        self.reports.append(protocol.ChangeEnded(pod.ref.uid, action, refuses))

    @precondition(lambda self: self.creates)
    @rule(index=PICK, is_refused=st.sampled_from([False, False, False, True]))
    def answer_create(self, index, is_refused):
        launch = self.creates.pop(self.pick(self.creates, index)).launch
        task_id = self.launch_tasks[launch]
        if is_refused:
            self.reports.append(protocol.CreateEnded(launch, "refused"))
        elif self.instances[task_id].state == "queued":  # else the permit waits for the cancellation
            self.pods[launch] = Pod(PodRef("ns", f"{task_id}-{launch}", launch), launch, task_id)
            self.report(self.pods[launch])
        else:
            self.creates[launch] = facts.create(launch)

    @rule()
    def kill_launcher(self):
        for lost in (self.commands, self.reports, self.creates):
            lost.clear()
        self.store.send_again()

    # The cluster

    def start(self, pod):
        pod.state, pod.runs_task = facts.RUNNING, self.instances[pod.task].state == "queued"
        if pod.runs_task:
            self.set_state(pod.task, "running", hostname=pod.ref.name)

    @rule(index=PICK, goes_well=st.booleans())
    def advance_pod(self, index, goes_well):
        if not (pod := self.pick((pod for pod in self.pods.values() if not pod.state.ended), index)):
            return
        if pod.state.phase is Phase.WAITING and goes_well:
            self.start(pod)
        elif pod.runs_task and goes_well:
            self.set_state(pod.task, "success")
            pod.state, pod.runs_task = facts.SUCCEEDED, False
        else:
            pod.state, pod.runs_task = facts.failed("Error" if pod.state.has_run else "OutOfcpu"), False
        if pod.owner == "7":
            self.report(pod)

    @rule(index=PICK)
    def delete_pod_by_force(self, index):
        if (pod := self.pods.pop(self.pick(self.pods, index), None)) and pod.owner == "7":
            self.reports.append(protocol.PodGone(pod.ref.uid))

    # What must hold

    @invariant()
    def slots_are_those_of_the_tasks_without_an_outcome(self):
        assert set(self.store.slots) == self.awaiting_outcome
        assert {launch for launch in self.store.launches.values() if launch.holds_slot} == set(
            self.store.slots.values()
        )

    def teardown(self):
        """Once nothing more goes wrong, every task ends, and every pod of ours is deleted or marked."""
        if not hasattr(self, "store"):
            return
        for _ in range(14):
            self.heartbeat(11)
            self.handle_commands(False)
            for index in range(len(self.creates)):
                self.answer_create(index, False)
            for index in range(2 * len(self.pods)):
                self.advance_pod(index, True)
        assert (self.store.launches, self.awaiting_outcome) == ({}, set())
        assert all(each.state in ("success", "failed") for each in self.instances.values())
        assert all(pod.is_marked for pod in self.pods.values() if pod.owner == "7")


TestWorld = World.TestCase
TestWorld.settings = settings(max_examples=150, stateful_step_count=50)
