"""The pool of warm pods, through a real executor and API server. The tests play the kubelet."""

import json
import time

import pytest
from airflow.providers.cncf.kubernetes.executors.kubernetes_executor import KubernetesExecutor

from airflow_fastpod.cli.live import read_task_report, read_warm_pods
from airflow_fastpod.cli.local_airflow import LocalAirflow
from airflow_fastpod.cli.warm_pods import check_claim
from airflow_fastpod.warm import keys
from airflow_fastpod.warm.contract import (
    CLAIM_ID_LENGTH,
    CLAIM_LINE,
    EXIT_NOT_BEGUN,
    EXIT_NOT_REUSABLE,
    IDLE_LINE,
    RETIRE,
)
from tests.support import kubelet
from tests.support.fault_proxy import CUT, LOSE_REPLY, Delay, first, refusal
from tests.support.pods import MINIMAL, TYPICAL, override
from tests.support.rig import label
from tests.support.warm_pods import (
    COLD,
    claim_of,
    cold_pod_of,
    finish,
    idle_pods,
    is_gone,
    is_warm,
    make_ready,
    misses,
    name_of,
    serve_log,
    start_on,
    workload_in,
)


def test_off_by_default_at_no_cost(start, proxy):
    rig = start()
    (task,) = rig.launch()
    assert [is_warm(pod) for pod in rig.pods()] == [False]
    assert len(proxy.made("POST")) == 1
    assert not [call for call in proxy.calls if "airflow-fastpod/" in call.query.get("labelSelector", "")]
    assert rig.pod_of(task)["spec"]["containers"][0]["args"][1] == "-m"


@pytest.mark.every_version
def test_claimed_pod_is_the_cold_pod_but_for_its_name_and_the_agent(warm):
    rig, (idle,) = warm(settings={"kubernetes_executor.pod_template_file": TYPICAL})
    assert rig.slots == 0
    assert not {"airflow-worker", "kubernetes_executor"} & idle["metadata"]["labels"].keys()
    (task,), (other,) = rig.launch(), rig.launch(config=COLD)
    claimed, cold = rig.pod_of(task), rig.pod_of(other)
    assert name_of(claimed) == name_of(idle)
    assert workload_in(claimed)["token"] == task.token
    assert task.token not in json.dumps(claimed)

    own = {"run_id", "ti_id", "task_instance_id", "airflow-fastpod/launch", "airflow-fastpod/task-instance"}
    for group, added in {
        "labels": [keys.CONFIG_LABEL, keys.POOL_LABEL],
        "annotations": [keys.CLAIM_ANNOTATION, keys.CLAIMS_ANNOTATION, keys.DAG_ANNOTATION],
    }.items():
        ours, theirs = claimed["metadata"][group], cold["metadata"][group]
        assert ours.keys() == {*theirs, *added}
        assert {key for key in theirs if ours[key] != theirs[key]} <= own
    worker = claimed["spec"]["containers"][0]
    del worker["startupProbe"], worker["volumeMounts"][-1], claimed["spec"]["volumes"][-1]
    worker["args"] = cold["spec"]["containers"][0]["args"]
    assert claimed["spec"] == cold["spec"]

    rig.succeed([task])
    assert rig.outcome(task)[0] == "success"
    rig.until(lambda: is_gone(rig, idle) and idle_pods(rig) and rig.seen.counts["fastpod.warm.hits"] == 1)
    assert (misses(rig), rig.audit) == ({"opted_out"}, [])


def test_tasks_without_a_fitting_pod_start_cold_and_demand_moves_the_pool(warm):
    rig, (idle,) = warm()
    own_image = override(image="other")
    tasks = [*rig.launch(3, own_image), *rig.launch(config=override(spec={"activeDeadlineSeconds": 60}))]
    assert not any(is_warm(rig.pod_of(task)) for task in tasks)
    rig.until(lambda: is_gone(rig, idle) and misses(rig) == {"none_ready", "deadline"})
    (other,) = make_ready(rig, 1)
    assert name_of(rig.pod_of(*rig.launch(config=own_image))) == name_of(other)


@pytest.mark.parametrize(
    ("fault", "lands"),
    [
        (LOSE_REPLY, True),
        (CUT, True),
        (Delay(before=6), True),
        (lambda: refusal(429), True),
        (lambda: refusal(403), False),
    ],
    ids=["reply lost", "call lost", "call late", "throttled", "refused"],
)
def test_claim_that_goes_wrong_gives_the_task_exactly_one_pod(warm, proxy, fault, lands):
    rig, (idle,) = warm()
    proxy.rule = first(1, "PATCH", fault)
    (task,) = rig.launch()
    rig.until(lambda: lands or is_gone(rig, idle))
    rig.run_for(0.5)
    assert is_warm(rig.pod_of(task)) == lands
    rig.succeed([task])
    assert (rig.outcome(task)[0], rig.audit) == ("success", [])


def test_pod_that_ends_before_it_begins_the_task_costs_no_retry(warm):
    rig, _ = warm(4, {"kubernetes_executor.pod_launch_failure_retries": 0})
    tasks = rig.launch(4)
    expired, exited, killed, deleted = map(rig.pod_of, tasks)
    rig.set_status(expired, kubelet.failed(EXIT_NOT_BEGUN))
    rig.set_status(exited, kubelet.SUCCEEDED)
    rig.set_status(killed, kubelet.failed(137, "OOMKilled"))
    rig.delete(deleted)
    for task in tasks:
        cold_pod_of(rig, task)
    rig.until(lambda: all(len(rig.pods_of(task)) == 1 for task in tasks))
    assert not rig.events
    rig.succeed(tasks)
    assert [rig.outcome(task)[0] for task in tasks] == ["success"] * 4


@pytest.mark.parametrize("winner", ["cold", "warm"])
def test_slow_pod_gets_a_cold_one_beside_it_and_the_first_to_start_counts(warm, winner):
    rig, (idle,) = warm(claim_check=0.1, warm_start=0.5)
    (task,) = rig.queue()
    cold = cold_pod_of(rig, task)
    first_pod, second_pod = (cold, idle) if winner == "cold" else (idle, cold)
    start_on(rig, task, first_pod)
    rig.set_status(first_pod, kubelet.RUNNING)
    if winner == "cold":  # live logs need exactly one pod with the task's labels
        rig.until(lambda: [label(pod, "run_id") for pod in rig.pods_of(task)].count(task.ti.run_id) == 1)
    rig.set_status(second_pod, kubelet.failed(1))  # Airflow has refused it the task
    rig.run_for(1.5)
    assert (rig.slots, dict(rig.events), is_gone(rig, first_pod)) == (1, {}, False)
    rig.report([task], "success")
    rig.set_status(first_pod, kubelet.SUCCEEDED)
    assert rig.outcome(task)[0] == "success"
    rig.until(lambda: not rig.pods_of(task))


def test_slow_pod_that_runs_the_whole_task_first_is_not_kept_as_a_failure(warm):
    rig, (idle,) = warm(claim_check=0.1, warm_start=0.5)
    (task,) = rig.queue()
    cold_pod_of(rig, task)
    start_on(rig, task, idle)
    rig.report([task], "success")
    rig.set_status(idle, kubelet.SUCCEEDED)
    assert rig.outcome(task)[0] == "success"
    rig.until(lambda: is_gone(rig, idle) and not rig.pods_of(task))


def test_reuse_stays_within_one_dag_and_the_limit(warm, proxy):
    rig, (idle,) = warm(max_tasks=3)
    for state in ("success", "deferred"):
        (task,) = rig.launch()
        assert name_of(rig.pod_of(task)) == name_of(idle)
        assert workload_in(rig.pod_of(task))["token"] == task.token
        finish(rig, task, state)
    (released,) = rig.until(lambda: [pod for pod in idle_pods(rig) if name_of(pod) == name_of(idle)])
    assert (claim_of(released), label(released, "task_id"), rig.slots) == ("", None, 0)
    rig.run_for(0.3)
    (last,) = rig.launch()
    assert name_of(rig.pod_of(last)) == name_of(idle)
    finish(rig, last)

    (fresh,) = make_ready(rig, 1)
    finish(rig, *rig.launch())
    (other,) = rig.launch(dag_id="other")
    own = rig.pod_of(other)
    assert name_of(own) != name_of(fresh)
    rig.set_status(own, kubelet.RUNNING)
    finish(rig, other)
    # It is not deleted, because its last task may still be uploading its log.
    rig.until(lambda: [claim_of(pod) for pod in rig.pods() if name_of(pod) == name_of(fresh)] == [RETIRE])
    for pod in (idle, fresh):
        rig.set_status(pod, kubelet.SUCCEEDED)
    rig.until(lambda: is_gone(rig, idle) and is_gone(rig, fresh))
    assert (rig.until(lambda: misses(rig)), rig.audit) == ({"other_dag"}, [])


@pytest.mark.parametrize("max_tasks", [1, 5])
def test_kills_and_revocation_are_as_with_cold_pods(warm, clock, max_tasks):
    rig, _ = warm(3, max_tasks=max_tasks, exit_grace=100)
    serve_log(rig, lambda pod: IDLE_LINE)
    supervisor_killed, task_killed, revoked = tasks = rig.launch(3)
    pods = [rig.pod_of(task) for task in tasks]
    start_on(rig, supervisor_killed, pods[0])
    rig.set_status(pods[0], kubelet.failed(137, "OOMKilled"))
    rig.report([task_killed], "failed")
    rig.run_for(0.3)
    rig.set_status(pods[1], kubelet.failed(EXIT_NOT_REUSABLE if max_tasks > 1 else 0, "OOMKilled"))
    rig.executor.revoke_task(ti=revoked.ti)
    assert [rig.outcome(task)[0] for task in tasks[:2]] == ["failed", "failed"]
    rig.until(lambda: "WITHDRAW_CLAIM" in str([each.pod and each.pod.done for each in rig.store.launches.values()]))
    clock.skip(100)
    rig.until(lambda: is_gone(rig, pods[2]) and len(rig.notes("pod failed")) == 2)
    assert all("OOMKilled" in cause for cause in rig.notes("pod failed"))
    assert (rig.slots, rig.events.get(revoked.ti.key)) == (0, None)


@pytest.mark.parametrize("wait_for_quota", [True, False])
def test_idle_pods_give_way_to_a_task_that_a_quota_holds_up(warm, wait_for_quota):
    rig, pods = warm(2, {"fastpod.wait_for_quota": wait_for_quota})
    rig.set_quota(pods="2")
    rig.until(lambda: rig.admin.quota(rig.namespace)["used"] == {"pods": "2"})
    rig.launch(config=COLD)
    rig.until(lambda: all(is_gone(rig, pod) for pod in pods))  # a new one may take the room that is left
    assert not rig.events


def test_idle_pods_give_way_to_a_task_without_a_node_and_return_if_that_does_not_help(warm, proxy, clock):
    rig, _ = warm(2)
    (task,) = rig.launch(config={**COLD, **override(spec={"schedulerName": "played-by-the-test"})})
    message = "0/3 nodes are available: 3 Insufficient memory."
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    rig.set_status(rig.pod_of(task), {"conditions": [condition]})
    rig.until(lambda: not idle_pods(rig))
    rig.run_for(1)
    assert len(proxy.made("POST")) == 3
    clock.skip(16)
    rig.until(lambda: len(idle_pods(rig)) == 2)


def test_idle_pods_go_with_their_template_and_their_scheduler(warm, tmp_path):
    (template := tmp_path / "pod.yaml").write_text(MINIMAL.read_text())
    rig, (idle,) = warm(settings={"kubernetes_executor.pod_template_file": template})
    template.write_text(TYPICAL.read_text())
    (successor,) = rig.until(lambda: is_gone(rig, idle) and idle_pods(rig))
    assert "initContainers" in successor["spec"]
    rig.executor.end()
    assert rig.pods() == []


def test_pod_is_replaced_at_the_end_of_its_lifetime(warm, clock):
    rig, (idle,) = warm()
    clock.skip(601)
    rig.until(lambda: is_gone(rig, idle) and idle_pods(rig))


def test_pod_with_an_init_container_serves_no_newer_dag_version(warm, monkeypatch):
    rig, (idle,) = warm(settings={"kubernetes_executor.pod_template_file": TYPICAL})
    assert rig.executor._heartbeat.database.dag_changed_at("dag") == 0
    changed_at = time.time()
    monkeypatch.setattr(rig.executor._heartbeat.database, "dag_changed_at", lambda dag_id: changed_at)
    assert not is_warm(rig.pod_of(*rig.launch()))
    rig.until(lambda: is_gone(rig, idle) and misses(rig) == {"too_old"})
    make_ready(rig, 1)
    assert is_warm(rig.pod_of(*rig.launch()))


def test_pool_that_cannot_start_backs_off_and_says_why(start, proxy):
    def policy(call):
        is_idle_pod = call.verb == "POST" and "dag_id" not in call.json["metadata"]["labels"]
        return refusal(403, "Forbidden", "every pod needs a dag_id") if is_idle_pod else None

    proxy.rule = policy
    rig = start({"fastpod.warm_pods": 3})
    rig.until(lambda: [line for line in rig.seen.lines if "every pod needs a dag_id" in line])
    rig.launch()
    rig.run_for(1.5)
    assert len(proxy.made("POST", 403)) <= 8


def test_schedulers_remove_only_their_own_pods_until_one_dies(warm, start):
    ours, (our_pod,) = warm()
    theirs, _ = warm(2)
    tasks = theirs.launch(1)
    running = theirs.pod_of(*tasks)
    assert is_warm(running)
    assert [name_of(pod) for pod in idle_pods(ours)] == [name_of(our_pod)]
    start_on(theirs, *tasks, running)
    theirs.until(lambda: len(idle_pods(theirs)) == 2)
    theirs.die()
    # A create that was on its way can land after the first sweep.
    heir = start({"fastpod.warm_pods": 1, "scheduler.orphaned_tasks_check_interval": 0.5})
    assert heir.adopt() == 0
    heir.until(lambda: not idle_pods(theirs) and label(heir.pod_of(*tasks), "airflow-worker") == str(heir.job))
    assert not is_gone(ours, our_pod)
    heir.succeed(tasks)
    assert heir.outcome(*tasks)[0] == "success"


def test_stock_adopts_a_claimed_pod_and_leaves_idle_ones_alone(warm, start, cluster):
    rig, _ = warm(2)
    tasks = rig.launch()
    start_on(rig, *tasks, rig.pod_of(*tasks))
    rig.until(lambda: len(idle_pods(rig)) == 2)
    rig.die()
    stock = start({"kubernetes_executor.config_file": cluster.kubeconfig()}, kind=KubernetesExecutor)
    assert stock.adopt() == 0
    assert label(stock.pod_of(*tasks), "airflow-worker") == str(stock.job)
    stock.succeed(tasks)
    stock.until(lambda: not stock.slots and not stock.pods_of(*tasks))
    assert stock.events[tasks[0].ti.key][-1][0] == "success"
    assert len(idle_pods(rig)) == 2


def test_launcher_killed_while_it_claims_gives_no_task_two_pods_and_keeps_the_pool(warm, proxy):
    rig, idle = warm(3)
    proxy.rule = first(2, "PATCH", Delay(after=60))
    tasks = rig.queue(2)
    rig.beat()
    rig.until(lambda: len(rig.keys_with_pods() & {task.ti.key for task in tasks}) == 2)
    rig.launcher.kill()
    rig.until(lambda: len(idle_pods(rig)) == 3 and rig.seen.counts["fastpod.launcher_restarts"])
    rig.run_for(1)
    assert not any(is_gone(rig, pod) for pod in idle)
    assert all(is_warm(rig.pod_of(task)) for task in tasks)
    rig.succeed(tasks)
    assert [rig.outcome(task)[0] for task in tasks] == ["success"] * 2


def test_claim_that_has_arrived_is_waited_for_and_one_that_has_not_is_sent_again(warm):
    rig, (idle,) = warm(claim_check=0.1, warm_start=600)
    serve_log(rig, lambda pod: IDLE_LINE)
    (task,) = rig.launch()
    rig.until(lambda: keys.RESENT_ANNOTATION in rig.pod_of(task)["metadata"]["annotations"])
    serve_log(rig, lambda pod: CLAIM_LINE + claim_of(pod)[:CLAIM_ID_LENGTH])
    (launch,) = rig.store.slots.values()
    rig.until(lambda: launch.pod.done)
    assert (name_of(rig.pod_of(task)), rig.seen.counts["fastpod.warm.hits"]) == (name_of(idle), 0)


def test_claims_that_a_policy_denies_back_off_with_its_words_and_doctor_finds_that(warm, proxy):
    rig, _ = warm(4)
    proxy.rule = lambda call: refusal(422, "Invalid", "labels are frozen") if call.verb == "PATCH" else None
    rig.launch()
    rig.until(lambda: any("cannot be claimed" in line and "labels are frozen" in line for line in rig.seen.lines))
    local = LocalAirflow()
    (finding,) = check_claim(local.connect(), local)
    assert "labels are frozen" in finding.message
    proxy.rule = None
    assert [finding.level for finding in check_claim(local.connect(), local)] == ["ok"]


def test_scheduler_claims_a_pod_of_another_and_status_shows_the_pool(warm, start):
    _, (pod,) = warm()
    rig = start({"fastpod.warm_pods": 1}, claim_check=600)
    rig.until(lambda: len(rig.store.pool.pods) == 2 and idle_pods(rig))
    (task,), (cold,) = rig.launch(), rig.launch(config=COLD)
    assert (name_of(rig.pod_of(task)), label(rig.pod_of(task), "airflow-worker")) == (name_of(pod), str(rig.job))
    rig.run([task])
    before = read_warm_pods()
    assert [(each["serving"], each["starting"]) for each in before["configurations"]] == [(1, 1)]
    rig.succeed([task])
    rig.outcome(task)
    rig.notes("cold start")  # saves the audit log
    starts = read_warm_pods()["starts_in_last_hour"]
    assert (starts["warm"] - before["starts_in_last_hour"]["warm"], "opted_out" in starts["cold"]) == (1, True)
    timeline = read_task_report("dag", "task", cold.ti.run_id, 0)["timeline"]
    assert ['"warm": False' in item["text"] for item in timeline if item["event"] == "cold start"] == [True]


def test_idle_pods_give_way_to_the_task_of_a_scheduler_that_has_none(warm, start):
    keeper, _ = warm(2)
    keeper.set_quota(pods="2")
    rig = start({"fastpod.warm_pods": 0})
    (task,) = rig.queue()
    rig.until(lambda: keeper.beat() or rig.pods_of(task))
    assert idle_pods(keeper) == []


def test_idle_pod_that_changes_as_the_scheduler_stops_is_removed(warm, proxy):
    rig, (idle,) = warm()
    proxy.rule = first(1, "DELETE", lambda: rig.relabel(idle, changed="yes"))
    rig.stop()
    assert idle_pods(rig) == []


def test_idle_pods_that_vanish_during_a_gap_in_the_watch_are_replaced(warm, proxy):
    rig, (idle,) = warm()
    proxy.rule = lambda call: refusal(410, "Expired") if call.verb == "WATCH" else None
    proxy.cut_watches()
    rig.delete(idle)
    rig.until(lambda: idle_pods(rig))


def test_long_tasks_in_reusable_pods_are_not_read_at_every_heartbeat(warm, clock, monkeypatch):
    rig, _ = warm(max_tasks=5)
    rig.run(rig.launch())
    rig.until(lambda: rig.seen.counts["fastpod.warm.hits"])
    clock.skip(200)
    rig.run_for(0.2)
    reads, database = [], rig.executor._heartbeat.database
    monkeypatch.setattr(
        database, "task_instances", lambda tasks, read=database.task_instances: reads.append(1) or read(tasks)
    )
    for _ in range(50):
        rig.beat()
    assert len(reads) < 5
