"""A table of facts, and the action that follows from each. It is now 100, and things last changed at 99."""

import dataclasses
import math
from datetime import timedelta

import pytest
from msgspec.structs import replace

from airflow_fastpod.lifecycle.actions import (
    ActOnPod,
    AuditWait,
    AwaitRestart,
    CancelCreate,
    Close,
    FreeSlot,
    Replace,
    Request,
    WaitUntil,
)
from airflow_fastpod.lifecycle.facts import record_task_instance
from airflow_fastpod.lifecycle.reconcile import reconcile
from airflow_fastpod.lifecycle.records import AuditHistory, Intent, Launch, PodRecord, Task
from airflow_fastpod.protocol import PodAction, PodRef, WaitReason
from tests.support.launches import (
    EPOCH,
    NAME,
    PENDING,
    POLICY,
    QUOTA,
    RUNNING,
    SIDECARS_LEFT,
    SUCCEEDED,
    create,
    failed,
    instance,
    listed,
    stuck,
)

NOW, WAIT = 100, WaitUntil(math.inf)
REF, OTHER = PodRef("ns", "ours", "1"), PodRef("ns", "other", "2")
TASK_FIELDS = {field.name for field in dataclasses.fields(Task)}
QUEUED, STARTED = instance("queued"), instance("running", hostname="ours")
REQUEUED_AND_STARTED = instance("running", queued_at=EPOCH.replace(year=2000))
READ, CREATE, LIST = Request.READ_TASK_INSTANCE, Request.CREATE_POD, Request.LIST_PODS
WARM = replace(RUNNING, is_warm=True, is_ready=True)
UNPLACED, IMPORTING = replace(PENDING, is_warm=True), replace(WARM, is_ready=False)
PASSED_ON = Replace(None, delete_pod=True, was_warm=True)
CLAIMED = {"warm_request": "request"}
UPLOADING = replace(SIDECARS_LEFT, sidecars=("upload",))
RESTARTS = replace(failed("Error"), stopped=False, restarts=True, exited_at=50)
DONE, FAILURE = FreeSlot("success"), FreeSlot("failed", "why")


def pod(state, changed_at=99, owner="7", **facts):
    return PodRecord(REF, owner, state, changed_at, has_run=state.has_run, was_ready=state.is_ready, **facts)


def launch(task_instance, pod=None, **facts):
    task_facts = {
        "workload": "workload",
        "queued_at": EPOCH,
        **{name: facts.pop(name) for name in TASK_FIELDS & {*facts}},
    }
    facts = {"begins_at": 90, "read_at": NOW, **facts}
    return Launch("l", Task("key", "id", NAME, **task_facts), task_instance=task_instance, pod=pod, **facts)


def act(action, check_owner=False):
    return ActOnPod(PodAction[action], check_owner)


class Says:
    """Equals an action of this type, with this state, whose cause holds these words."""

    def __init__(self, kind, words, **fields):
        self.kind, self.words, self.fields = kind, words, fields

    def matches(self, action):
        same_fields = all(getattr(action, name, None) == value for name, value in self.fields.items())
        return isinstance(action, self.kind) and self.words in action.cause and same_fields


def fails(words, **fields):
    return Says(FreeSlot, words, state="failed", **fields)


CASES = {
    # Before there is a pod
    "a new launch reads its task instance": (launch(None, read_at=-math.inf), READ),
    "a relaunch waits for its back-off": (launch(None, read_at=-math.inf, begins_at=103), WaitUntil(103)),
    "a queued task gets a pod": (launch(QUEUED), CREATE),
    "a create is sent once": (launch(QUEUED, create=create("l")), WAIT),
    "a cleared task gets none": (launch(None), FreeSlot()),
    "nor does another scheduler's": (launch(instance("queued", job=8)), FreeSlot()),
    "nor one that has started": (launch(STARTED, create=create("l")), CancelCreate()),
    "nor one that was marked": (launch(QUEUED._replace(state="skipped"), create=create("l")), CancelCreate()),
    "nor one whose token is nearly dead": (launch(QUEUED, token_deadline=99), CancelCreate(token_expired=True)),
    "which then waits for Airflow": (launch(QUEUED, token_deadline=99, cancelled=True), WAIT),
    "a refusal fails the task": (launch(QUEUED, refusal="no", refused_at=99), fails("no")),
    # Waiting
    "a hold is looked up in the audit log": (
        launch(QUEUED, create=create("l"), wait=QUOTA, wait_is_lasting=True),
        Request.READ_AUDIT_LOG,
    ),
    "and written there": (
        launch(QUEUED, create=create("l"), wait=QUOTA, wait_is_lasting=True, history=AuditHistory()),
        AuditWait(QUOTA),
    ),
    "but only once": (
        launch(QUEUED, create=create("l"), wait=QUOTA, history=AuditHistory(0, WaitReason.QUOTA)),
        WAIT,
    ),
    "an ordinary wait is told after 30 s": (launch(QUEUED, pod(PENDING), wait=PENDING.wait), WaitUntil(120)),
    "an early queued timeout is left to Airflow": (
        launch(QUEUED, pod(PENDING), queued_deadline=99, history=AuditHistory(1)),
        WAIT,
    ),
    "the last one is forestalled": (
        launch(QUEUED, create=create("l"), wait=QUOTA, queued_deadline=99, history=AuditHistory(2)),
        fails("exceeded quota", delete_pod=True),
    ),
    "but not on an old reading": (launch(QUEUED, pod(RUNNING), queued_deadline=99, read_at=98), READ),
    "a failing pull gets its grace": (launch(QUEUED, pod(stuck("ErrImagePull"))), WaitUntil(189)),
    "and is then replaced": (launch(QUEUED, pod(stuck("ErrImagePull"), 5)), Says(Replace, "cannot", delete_pod=True)),
    "unless the task has started": (launch(STARTED, pod(stuck("ErrImagePull"), 5)), WAIT),
    "a bad image name gets none": (launch(QUEUED, pod(stuck("InvalidImageName")), launch_failures=1), fails("Invalid")),
    # The pod has ended
    "an end needs a later reading": (launch(STARTED, pod(SUCCEEDED), read_at=98), READ),
    "success repeats the task instance": (launch(instance("success"), pod(SUCCEEDED)), DONE),
    "even after an OOM kill": (launch(instance("success"), pod(failed("OOMKilled"))), DONE),
    "exit code 0 with a running task waits a moment": (launch(STARTED, pod(SUCCEEDED)), WaitUntil(102)),
    "and then fails it": (launch(STARTED, pod(SUCCEEDED, 90)), fails("still running")),
    "but not a deferred task that is back": (launch(REQUEUED_AND_STARTED, pod(SUCCEEDED, 90)), FreeSlot()),
    "a failure has its cause": (launch(STARTED, pod(failed("OOMKilled"))), fails("OOMKilled")),
    "which is kept when a retry has replaced the try": (
        launch(None, pod(failed("OOMKilled"))),
        Says(FreeSlot, "OOMKilled", state=None),
    ),
    "a pod that its node turned away is replaced": (launch(QUEUED, pod(failed("OutOfcpu"))), Says(Replace, "OutOfcpu")),
    "within the limit": (launch(QUEUED, pod(failed("OutOfcpu")), launch_failures=1), fails("OutOfcpu")),
    "which a drain does not count against": (
        launch(QUEUED, pod(failed("EvictionByEvictionAPI", disrupted=True)), launch_failures=5),
        Says(Replace, "Eviction"),
    ),
    "a crash is not replaced": (launch(QUEUED, pod(failed("Error"))), fails("Error")),
    "a pod stuck Terminating is waited for": (
        launch(STARTED, pod(replace(RUNNING, deletion_grace=30), deleting_since=99)),
        WaitUntil(189),
    ),
    "and for longer while its task sends heartbeats": (
        launch(STARTED, pod(replace(RUNNING, deletion_grace=30), deleting_since=0), heartbeat_seen_at=98),
        WaitUntil(158),
    ),
    "a deletion does not count against the limit": (
        launch(QUEUED, pod(PENDING, gone=True, deleting_since=99), launch_failures=5),
        Says(Replace, "deleted", is_failure=False),
    ),
    "a worker that restarts before the task is waited for": (launch(QUEUED, pod(RESTARTS)), AwaitRestart()),
    "as is one whose successor sends heartbeats": (
        launch(STARTED._replace(heartbeat_at=EPOCH + timedelta(seconds=60)), pod(RESTARTS)),
        AwaitRestart(),
    ),
    "but not one that had the task": (
        launch(STARTED._replace(heartbeat_at=EPOCH + timedelta(seconds=48)), pod(RESTARTS)),
        fails("Error"),
    ),
    "nor for ever": (
        launch(QUEUED, pod(RUNNING, restarting_since=5), launch_failures=1),
        fails("keeps restarting", delete_pod=True),
    ),
    "a task started elsewhere is searched for": (launch(instance("running"), pod(failed("Error"))), LIST),
    "and followed there": (
        launch(instance("running"), pod(failed("Error")), listed_pods=[listed(OTHER, RUNNING)]),
        Says(Replace, "Error", pod=listed(OTHER, RUNNING)),
    ),
    "as it is if that pod started it while ours still waits": (
        launch(instance("running", hostname="task-old"), PodRecord(PodRef("ns", "task-new", "3"), "7", PENDING, 99)),
        LIST,
    ),
    "a list that does not come holds no failure up": (
        launch(instance("running"), pod(failed("Error"), 5)),
        fails("Error"),
    ),
    "a callback's pod that vanished unseen may have run": (
        launch(QUEUED, pod(PENDING, gone=True, deleting_since=99), is_callback=True),
        fails("deleted"),
    ),
    "a callback goes by its exit code": (launch(QUEUED, pod(SUCCEEDED), is_callback=True), DONE),
    "and never runs twice": (
        launch(QUEUED, pod(failed("Evicted", has_run=True, disrupted=True)), is_callback=True),
        fails("Evicted"),
    ),
    # Warm pods
    "a warm pod gets a moment to start its task": (launch(QUEUED, pod(WARM, 99.5), **CLAIMED), WaitUntil(100.5)),
    "then its claim is looked for": (launch(QUEUED, pod(WARM, 90), **CLAIMED), act("CHECK_CLAIM")),
    "one that has arrived is waited for": (
        launch(QUEUED, pod(WARM, 0, done=(PodAction.CHECK_CLAIM,)), **CLAIMED),
        WAIT,
    ),
    "without it the task starts cold": (
        launch(QUEUED, pod(WARM, 90, refusals={PodAction.CHECK_CLAIM: 4}, refused_at=99), **CLAIMED),
        Says(Replace, "not started", starts_cold=True, claims_fail=True),
    ),
    "as it does if the pod ends first, whatever the limit": (
        launch(QUEUED, pod(replace(SUCCEEDED, is_warm=True)), launch_failures=9),
        Says(Replace, "has ended", starts_cold=True),
    ),
    "the slow pod is not deleted while it may run the task": (
        launch(STARTED, pod(WARM), outcome=Replace("slow", delete_pod=True, was_warm=True)),
        act("WITHDRAW_CLAIM", check_owner=True),
    ),
    "a pod that had its task from the start gets all the time that a cold one does": (
        launch(QUEUED, pod(IMPORTING, 0), **CLAIMED),
        WAIT,
    ),
    "if its agent fails, the task starts cold and the pool backs off": (
        launch(QUEUED, pod(failed("OOMKilled", is_warm=True)), **CLAIMED),
        Says(Replace, "OOMKilled", starts_cold=True, claims_fail=True),
    ),
    "the pod of a task that has taken another goes only while it has no node": (
        launch(QUEUED, pod(UNPLACED), outcome=PASSED_ON),
        act("DELETE_UNPLACED", check_owner=True),
    ),
    "with a node it may begin the task at any moment": (
        launch(QUEUED, pod(UNPLACED, done=(PodAction.DELETE_UNPLACED,)), outcome=PASSED_ON),
        act("WITHDRAW_CLAIM", check_owner=True),
    ),
    "but it is not left for ever if it cannot start": (
        launch(QUEUED, pod(replace(UNPLACED, node="a"), done=(PodAction.WITHDRAW_CLAIM,)), outcome=PASSED_ON),
        act("DELETE_UNSTARTED", check_owner=True),
    ),
    "a warm pod whose status lags may have run a turn that has been deferred already": (
        launch(QUEUED, pod(replace(UNPLACED, node="a")), intent=Intent.WITHDRAW, read_before_withdrawal=NOW),
        READ,
    ),
    # Adoption
    "an adopted pod from before a deferral does not fail the queued task": (
        launch(QUEUED, pod(SUCCEEDED, 90), workload=None),
        Says(FreeSlot, "has ended", requeue=True),
    ),
    "an adopted task looks for its pod": (launch(STARTED, workload=None), LIST),
    "unless it has finished": (launch(instance("success"), workload=None), DONE),
    "and prefers a live one": (
        launch(STARTED, workload=None, listed_pods=[listed(REF, SUCCEEDED, created=9), listed(OTHER, RUNNING)]),
        Replace(None, listed(OTHER, RUNNING)),
    ),
    "which is relabelled": (launch(STARTED, pod(RUNNING, owner="6", adopted_from="6")), act("ADOPT", True)),
    "its outcome does not wait for that": (
        launch(STARTED, pod(failed("Error"), owner="6", adopted_from="6")),
        fails("Error"),
    ),
    "one that has not started is queued again": (
        launch(QUEUED, pod(failed("OutOfcpu")), workload=None),
        Says(FreeSlot, "OutOfcpu", requeue=True),
    ),
    "a pod that another scheduler has taken frees its slot": (launch(STARTED, pod(RUNNING, owner="8")), FreeSlot()),
    # Clean-up
    "a withdrawn create is cancelled": (launch(QUEUED, create=create("l"), intent=Intent.WITHDRAW), CancelCreate()),
    "and its answer awaited": (launch(QUEUED, create=create("l"), intent=Intent.WITHDRAW, cancelled=True), WAIT),
    "a finished pod is deleted": (launch(instance("success"), pod(SUCCEEDED), outcome=DONE), act("DELETE")),
    "and forgotten": (launch(instance("success"), pod(SUCCEEDED, done=(PodAction.DELETE,)), outcome=DONE), Close()),
    "a failed one's output is not saved": (
        launch(STARTED, pod(failed("Error", node="n")), outcome=FAILURE),
        act("MARK_DONE"),
    ),
    "a failed one is kept": (launch(STARTED, pod(failed("Error")), outcome=FAILURE), act("MARK_DONE")),
    "out of its successor's way": (
        launch(QUEUED, pod(failed("OutOfcpu")), outcome=Replace("why")),
        act("MARK_DONE_AND_REPLACED"),
    ),
    "injected sidecars get ten seconds": (
        launch(instance("success"), pod(SIDECARS_LEFT), outcome=DONE),
        WaitUntil(109),
    ),
    "after the last of ours": (
        launch(instance("success"), pod(SIDECARS_LEFT, 5, sidecars_ended_at=98), outcome=DONE),
        WaitUntil(108),
    ),
    "which get an hour": (launch(instance("success"), pod(UPLOADING), outcome=DONE), WaitUntil(3699)),
    "even if the task's container restarts": (
        launch(instance("success"), pod(replace(UPLOADING, restarts=True)), outcome=DONE),
        WaitUntil(3699),
    ),
    "or the pod is another scheduler's still": (
        launch(instance("success"), pod(UPLOADING, owner="6", adopted_from="6"), outcome=DONE),
        act("ADOPT", True),
    ),
    "a kept pod's are then stopped": (launch(STARTED, pod(SIDECARS_LEFT, 5), outcome=FAILURE), act("STOP", True)),
    "what cannot be stopped is deleted": (
        launch(STARTED, pod(SIDECARS_LEFT, 5, refusals={PodAction.STOP: 1}), outcome=FAILURE),
        act("DELETE", True),
    ),
    "a refused delete backs off": (
        launch(None, pod(SUCCEEDED, refusals={PodAction.DELETE: 3}, refused_at=99), outcome=DONE),
        WaitUntil(103),
    ),
    "and is given up on": (launch(None, pod(SUCCEEDED, refusals={PodAction.DELETE: 30}), outcome=DONE), Close()),
    "a revoked pod goes if it has not started": (
        launch(QUEUED, pod(PENDING), intent=Intent.REVOKE),
        act("DELETE_UNSTARTED", True),
    ),
    "or if it has not started its task": (launch(QUEUED, pod(RUNNING), intent=Intent.REVOKE), act("DELETE", True)),
    "but not if it may run the try anew": (
        launch(REQUEUED_AND_STARTED, pod(RUNNING), intent=Intent.REVOKE, started_on=""),
        WAIT,
    ),
    "nor on a reading from before the revocation": (
        launch(QUEUED, pod(PENDING), intent=Intent.REVOKE, read_before_withdrawal=NOW),
        READ,
    ),
    "a pod that seems unstarted stays if a worker has begun the task": (
        launch(None, pod(PENDING), outcome=FreeSlot(), started_on="10"),
        WAIT,
    ),
    "unless that was another pod's": (
        launch(
            None, PodRecord(PodRef("ns", "task-new", "3"), "7", PENDING, 99), outcome=FreeSlot(), started_on="task-old"
        ),
        act("DELETE_UNSTARTED", True),
    ),
    "a requeue is asked for until it is done": (launch(QUEUED, outcome=FreeSlot(requeue=True)), Request.REQUEUE),
    "a finished task's pod that comes back goes": (launch(None, pod(RUNNING), intent=Intent.NONE), act("DELETE", True)),
    "a callback's pod stays until its result is saved": (
        launch(QUEUED, pod(SUCCEEDED), is_callback=True, outcome=DONE),
        WaitUntil(101),
    ),
}


@pytest.mark.parametrize(("facts", "expected"), CASES.values(), ids=CASES)
def test_reconcile(facts, expected):
    before = repr(facts)
    action = reconcile(facts, POLICY, NOW)
    assert (
        expected.matches(action) if isinstance(expected, Says) else (type(action), action) == (type(expected), expected)
    )
    assert repr(facts) == before, "reconcile changes nothing"


@pytest.mark.parametrize(("seconds", "expected"), [(1, WAIT), (-1, act("DELETE_UNSTARTED", check_owner=True))])
def test_pending_pod_of_an_adopted_task_that_has_ended_is_kept_if_a_worker_has_begun_it(seconds, expected):
    adopted = launch(None, pod(PENDING), workload=None, queued_at=None, outcome=FreeSlot())
    ended = instance("failed", hostname="10.0.0.1")._replace(heartbeat_at=EPOCH + timedelta(seconds=seconds))
    record_task_instance(adopted, ended, POLICY, NOW, 0)
    assert reconcile(adopted, POLICY, NOW) == expected


@pytest.mark.parametrize(("state", "outcome"), [(PENDING, FreeSlot()), (replace(UNPLACED, node="a"), PASSED_ON)])
@pytest.mark.parametrize("later", [{"queued_at": EPOCH + timedelta(seconds=5)}, {"has_new_id": True}])
def test_pod_has_time_to_show_its_start_if_a_later_worker_has_overwritten_the_host_name(state, outcome, later):
    done = (PodAction.WITHDRAW_CLAIM, PodAction.MARK_REPLACED)
    lagging = launch(QUEUED, pod(state, done=done), outcome=outcome)
    ended = instance("success", hostname="airflow-warm-other")._replace(heartbeat_at=EPOCH + timedelta(seconds=6))
    record_task_instance(lagging, ended._replace(**later), POLICY, NOW, 0)
    assert reconcile(lagging, POLICY, NOW) == WaitUntil(NOW + 30)
    assert reconcile(lagging, POLICY, NOW + 30) == act("DELETE_UNSTARTED", check_owner=True)


@pytest.mark.parametrize(
    ("facts", "is_given_back"),
    [
        ({"outcome": PASSED_ON, "started_on": "ours"}, True),
        ({"outcome": PASSED_ON, "started_on": "airflow-warm-other"}, False),
        ({"outcome": PASSED_ON, "started_on": "10"}, False),
        ({"outcome": FreeSlot(), "started_on": "10"}, True),
        ({"outcome": FreeSlot(), "started_on": "10", "is_taken_back": True}, False),
    ],
)
def test_eviction_gives_a_try_back_only_if_it_ran_in_that_pod(facts, is_given_back):
    evicted = launch(None, pod(WARM, taken_away_since=99), disruption_audited=True, **facts)
    policy = dataclasses.replace(POLICY, records_disruptions=True, disruption_retries=1)
    assert (reconcile(evicted, policy, NOW) is Request.GIVE_TRY_BACK) == is_given_back
