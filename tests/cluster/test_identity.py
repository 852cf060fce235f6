"""A pod belongs to one task instance, by its id."""

import json

import pytest
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator

from airflow_fastpod.pods.sample_workload import make_workload
from tests.support import airflow_actions, kubelet
from tests.support.fault_proxy import refusal
from tests.support.pods import DATA
from tests.support.rig import label, path_of
from tests.support.situations import (
    KEEP_PODS,
    PROXY,
    cause_of_failure,
    create_pod,
    create_pod_of_another_airflow,
    name_of,
    next_pod,
    pod_names,
    start_task,
)

QUICK_SWEEP = {"scheduler.orphaned_tasks_check_interval": 0.5}


def calls_on(proxy, pod):
    return [call.verb for call in proxy.calls if call.path == path_of(pod) and call.verb != "GET"]


def test_adoption_leaves_the_pods_of_another_airflow(start, proxy):
    old = start()
    with_pod, without_pod = tasks = old.launch(2)
    old.die()
    others = [create_pod_of_another_airflow(old, task, old.pod_of(task)) for task in tasks]
    for pod in others:
        old.set_status(pod, kubelet.RUNNING)
    ours = [next(pod for pod in old.pods_of(task) if "another" not in name_of(pod)) for task in tasks]
    old.delete(ours[1])
    for task, pod in zip(tasks, ours, strict=True):
        airflow_actions.start(task, name_of(pod))
    new = start()
    assert new.adopt() == 1
    new.report([with_pod], "success")
    new.set_status(ours[0], kubelet.SUCCEEDED)
    assert new.outcome(with_pod) == ("success", None)
    new.until(lambda: pod_names(new) == set(map(name_of, others)))
    assert (new.slots, [calls_on(proxy, pod) for pod in others]) == (0, [[], []])
    assert without_pod.ti.key not in new.events


def test_sweep_leaves_the_pods_of_another_airflow(start, proxy):
    dead = start()
    (task,) = dead.launch()
    dead.die()
    other = create_pod_of_another_airflow(dead, task, dead.pod_of(task))
    dead.succeed([task])
    rig = start(QUICK_SWEEP)
    rig.until(lambda: len(rig.pods()) < 2)
    rig.run_for(1)
    assert (pod_names(rig), calls_on(proxy, other)) == ({name_of(other)}, [])


def test_sweep_still_takes_the_pod_of_an_earlier_try(start):
    dead = start()
    (task,) = dead.launch()
    dead.die()
    dead.move([task], "up_for_retry", kubelet.SUCCEEDED)
    rig = start(QUICK_SWEEP)
    rig.until(lambda: not rig.pods())


def test_watch_ignores_the_pods_of_another_airflow_with_the_same_job_id(start, proxy):
    rig = start({"fastpod.resync_period": 0.5}, stale_running=0.2)
    (task,) = rig.launch()
    ours = start_task(rig, task)
    statuses = [kubelet.failed(), kubelet.SUCCEEDED, kubelet.RUNNING, kubelet.waiting("ContainerCreating")]
    others = [create_pod_of_another_airflow(rig, task, ours) for _ in statuses]
    for pod, status in zip(others, statuses, strict=True):
        rig.set_status(pod, status)
    rig.run_for(2)
    assert (rig.slots, rig.events) == (1, {})
    rig.report([task], "success")
    rig.set_status(ours, kubelet.SUCCEEDED)
    rig.until(lambda: name_of(ours) not in pod_names(rig))
    rig.run_for(1)
    assert [calls_on(proxy, pod) for pod in others] == [[]] * len(others)


def found_by_log_lookup(rig, task):
    """Return the names of the pods that stock's lookup for live logs finds."""
    selector = PodGenerator.build_selector_for_k8s_executor_pod(**task.ti.key._asdict(), airflow_worker=rig.job)
    found = rig.admin.call("GET", f"/api/v1/namespaces/{rig.namespace}/pods?labelSelector={selector}")
    return [name_of(pod) for pod in found["items"]]


@pytest.mark.parametrize("replaced", ["relaunch", "deferral", "requeue"])
def test_log_lookup_finds_only_the_newest_pod_of_a_try(start, replaced):
    rig = start(KEEP_PODS)
    (task,) = rig.launch()
    old = rig.pod_of(task)
    if replaced == "relaunch":
        rig.set_status(old, kubelet.rejected("OutOfcpu"))
    elif replaced == "deferral":
        start_task(rig, task)
        rig.move([task], "deferred", kubelet.SUCCEEDED)
        rig.until(lambda: label(rig.pod_of(task), "airflow_executor_done"))
        rig.run_for(0.5)
        rig.queue_again(task)
    else:
        start_task(rig, task)
        rig.queue_again(task)  # as a short deferral does, before the old pod has ended
        next_pod(rig, task, old)
        rig.set_status(old, kubelet.SUCCEEDED)
    new = start_task(rig, task, next_pod(rig, task, old))
    rig.until(lambda: found_by_log_lookup(rig, task) == [name_of(new)])
    assert pod_names(rig) == {name_of(old), name_of(new)}


@pytest.mark.parametrize(
    ("state", "status"),
    [("success", kubelet.SUCCEEDED), ("running", kubelet.failed(137, "OOMKilled"))],
    ids=["0", "137"],
)
def test_task_that_a_revoked_pod_has_started_ends_with_that_pod(start, proxy, state, status):
    rig = start()
    (task,) = rig.launch()
    old = rig.pod_of(task)
    proxy.rule = lambda call: refusal(503) if call.verb == "DELETE" and call.path == path_of(old) else None
    rig.executor.revoke_task(ti=task.ti)
    rig.queue_again(task)
    new = next_pod(rig, task, old)
    start_task(rig, task, old)
    rig.set_status(new, kubelet.failed(1))  # Airflow refuses a second start of one try
    rig.run_for(2)
    assert (rig.events, rig.notes("pod failed"), len(proxy.made("POST"))) == ({}, [], 2)
    rig.report([task], state)
    rig.set_status(old, status)
    if state == "success":
        rig.until(lambda: not rig.slots)
        assert rig.events.get(task.ti.key) in (None, [("success", None)])
    else:
        assert cause_of_failure(rig, task)
        assert rig.slots == 0


def test_host_name_that_is_no_pods_name_hides_no_failure(start):
    rig = start()
    (task,) = rig.launch()
    # `[core] hostname_callable` may give an address, and `hostNetwork` gives the node's name.
    pod = start_task(rig, task, hostname="10.88.0.13")
    rig.set_status(pod, kubelet.failed(137, "OOMKilled"))
    assert "OOMKilled" in cause_of_failure(rig, task)


def test_live_pods_of_release_0_1_0_are_adopted_and_finished(start, proxy):
    """The data holds pods as that release made them, less their tokens."""
    saved = json.loads((DATA / "pods-of-0.1.0.json").read_text())
    saved["meshed"]["spec"]["containers"].insert(0, PROXY)
    dead, rig = start(), start()
    dead.die()
    tasks = {}
    for name, pod in saved.items():
        (worker,) = (container for container in pod["spec"]["containers"] if container["name"] == "base")
        ti = json.loads(worker["args"][-1])["ti"]
        tasks[name] = make_workload(ti["dag_id"], ti["task_id"], ti["run_id"], id=ti["id"], map_index=ti["map_index"])
        pod["metadata"]["labels"]["airflow-worker"] = str(dead.job)
        create_pod(rig, pod)
    dead.add_rows(list(tasks.values()))
    pending, *started = tasks.values()
    for task in started:
        start_task(rig, task)
    proxy_ended = kubelet.exited(137, name=PROXY["name"])
    rig.move([tasks["meshed"]], "running", kubelet.running(kubelet.container(running={}), proxy_ended))
    assert rig.adopt() == 0
    rig.succeed([tasks["finished"]])
    rig.until(lambda: [label(pod, "airflow-worker") for pod in rig.pods()] == [str(rig.job)] * 5)
    rig.until(lambda: rig.events)
    rig.run_for(1)
    assert (rig.slots, list(rig.events)) == (5, [tasks["finished"].ti.key])
    rig.succeed([pending, tasks["running"]])
    rig.move([tasks["meshed"]], "success", {**kubelet.failed(), "containerStatuses": [kubelet.exited(0), proxy_ended]})
    rig.move([tasks["sidecar"]], "success", kubelet.first_status("sidecar-plain-deleted", "terminated"))
    killed = tasks.pop("killed")
    rig.move([killed], "running", kubelet.last_status("oom"))
    assert "OOMKilled" in cause_of_failure(rig, killed)
    assert [rig.outcome(task) for task in tasks.values()] == [("success", None)] * 5
    # The proxy has failed its pod, and the sidecar still has time.
    rig.until(lambda: rig.keys_with_pods() == {killed.ti.key, tasks["meshed"].ti.key, tasks["sidecar"].ti.key})
    assert (rig.slots, proxy.made("POST")) == (0, [])
