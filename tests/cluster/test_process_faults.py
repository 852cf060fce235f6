"""Schedulers, launchers and databases that die or freeze."""

import os
import signal
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import psutil
import pytest
from airflow.providers.cncf.kubernetes.executors.kubernetes_executor import KubernetesExecutor
from airflow.utils.session import create_session

from airflow_fastpod.lifecycle.records import Stage
from airflow_fastpod.pods.sample_workload import make_workload
from tests.support import airflow_actions, kubelet
from tests.support.fault_proxy import CUT, LOSE_REPLY, Delay, first, refusal
from tests.support.rig import label
from tests.support.versions import AIRFLOW
from tests.support.waiting import wait_for


def owners(rig):
    return {label(pod, "airflow-worker") for pod in rig.pods()}


@pytest.mark.parametrize("fault", [lambda: refusal(500), LOSE_REPLY], ids=["refused", "reply-lost"])
def test_adoption_survives_a_failed_patch_and_pods_that_finish_meanwhile(start, proxy, fault):
    old = start()
    tasks = old.launch(4)
    old.run(tasks)
    old.die()
    old.delete(old.pod_of(tasks[3]))
    new = start()
    proxy.rule = first(2, "PATCH", fault)
    assert new.adopt() == 1
    with create_session() as session:
        queued_at = [airflow_actions.row_of(task, session).queued_dttm for task in tasks[:3]]
    again = [
        SimpleNamespace(key=task.ti.key, id=task.ti.id, queued_by_job_id=old.job, queued_dttm=time)
        for task, time in zip(tasks, queued_at, strict=False)
    ]
    assert new.executor.try_adopt_task_instances(again) == [], "Airflow may repeat the call"
    new.succeed(tasks[:2])
    new.until(lambda: new.slots == 1 and len(new.pods()) == 1 and owners(new) == {str(new.job)})
    new.succeed(tasks[2:3])
    assert [new.outcome(task) for task in tasks[:3]] == [("success", None)] * 3
    assert len(proxy.made("POST")) == 4


def test_adoption_past_its_deadline_keeps_every_task_and_finishes_later(start, proxy):
    old = start()
    alive, podless = old.launch(2)
    old.run([alive, podless])
    old.die()
    old.delete(old.pod_of(podless))
    proxy.rule = lambda call: CUT
    new = start(adoption_deadline=0.5)
    assert new.adopt() == 0
    assert new.slots == 2
    proxy.rule = None
    assert "left no pod" in new.outcome(podless)[1]
    new.until(lambda: owners(new) == {str(new.job)})
    assert new.slots == 1


def test_adoption_prefers_the_live_pod_and_reads_every_page(start, proxy):
    old = start()
    tasks = old.launch(520)
    old.set_status(old.pod_of(tasks[0]), kubelet.rejected("OutOfcpu"))
    proxy.rule = lambda call: CUT if call.verb == "PATCH" else None
    old.until(lambda: old.admin.count_pods(old.namespace) == 521)
    old.die()
    proxy.rule = None
    new = start()
    assert new.adopt() == 0
    new.until_seen(Stage.PENDING, 520)
    assert any("continue" in call.query for call in proxy.made("LIST"))
    assert not new.events


@pytest.mark.every_version
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kinds", [(KubernetesExecutor, None), (None, KubernetesExecutor)], ids=["upgrade", "rollback"])
def test_stock_and_fastpod_adopt_each_others_pods(start, cluster, kinds):
    if kinds[1] and AIRFLOW == (3, 2):
        pytest.skip("on Airflow 3.2, stock ends the scheduler whenever it adopts a task")
    direct = {"kubernetes_executor.config_file": cluster.kubeconfig()}
    old = start(direct, kind=kinds[0])
    tasks = old.launch(3)
    old.run(tasks)
    old.stop()
    new = start(direct, kind=kinds[1])
    assert new.adopt() == 0
    new.until(lambda: owners(new) == {str(new.job)})
    assert new.slots == 3
    new.succeed(tasks)
    new.until(lambda: not new.slots and not new.pods())
    assert [new.events[task.ti.key][-1][0] for task in tasks] == ["success"] * 3


def test_launcher_killed_again_and_again_loses_and_doubles_nothing(start, proxy):
    rig = start({"fastpod.max_concurrent_requests": 16})
    proxy.rule = lambda call: Delay(after=0.2) if call.verb in ("POST", "DELETE") else None
    tasks = rig.queue(150)
    killed = []

    def kill_after(verb, calls):
        rig.until(lambda: len(proxy.made(verb)) >= calls and rig.launcher.pid not in killed)
        killed.append(rig.launcher.pid)
        os.kill(killed[-1], signal.SIGKILL)

    kill_after("POST", 30)
    kill_after("POST", 90)
    rig.until_seen(Stage.PENDING, 150)
    creates = len(proxy.made("POST"))
    assert len(rig.pods()) == len({call.json["metadata"]["name"] for call in proxy.made("POST")}) == 150
    assert not proxy.made("DELETE")
    rig.run(tasks)
    kill_after("POST", 0)
    rig.delete(rig.pod_of(tasks[0]))
    rig.succeed(tasks[1:])
    kill_after("DELETE", 30)
    rig.until_idle()
    assert len(proxy.made("POST")) == creates
    assert rig.outcome(tasks[0])[0] == "failed"
    assert [rig.outcome(task) for task in tasks[1:]] == [("success", None)] * 149
    assert (rig.slots, rig.pods(), rig.seen.counts["fastpod.launcher_restarts"]) == (0, [], 4)
    assert not any(map(psutil.pid_exists, killed))


def test_frozen_launcher_does_not_block_the_heartbeat(start):
    rig = start()
    rig.queue()
    rig.until_seen(Stage.PENDING)
    os.kill(rig.launcher.pid, signal.SIGSTOP)
    rig.queue(600)  # more than a socket's buffer takes
    rig.until_seen(Stage.CREATING, 600)
    pid = rig.launcher.pid
    rig.executor.end()
    assert not psutil.pid_exists(pid)


@pytest.mark.usefixtures("postgres")  # on MySQL, Airflow would ask the script for mysqlclient
def test_launcher_ends_with_a_killed_scheduler_whose_fork_keeps_the_socket_open(start):
    start()  # for its settings, which the script inherits
    script = """
        import os, sys, time
        from airflow_fastpod import FastPodKubernetesExecutor
        executor = FastPodKubernetesExecutor()
        executor.job_id = 1
        executor.start()
        launcher = executor._heartbeat.launcher.process.pid
        if os.fork() == 0:
            executor.end()
            print("pids", launcher, os.getpid(), flush=True)
        time.sleep(120)
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], stdout=subprocess.PIPE, text=True) as parent:
        line = next(line for line in parent.stdout if line.startswith("pids"))
        launcher, fork = (psutil.Process(int(pid)) for pid in line.split()[1:])
        try:
            assert launcher.status() != psutil.STATUS_ZOMBIE, "the fork's end() stopped its parent's launcher"
            parent.kill()
            wait_for(lambda: not launcher.is_running() or launcher.status() == psutil.STATUS_ZOMBIE)
        finally:
            parent.kill()
            fork.kill()


def test_outcomes_wait_for_a_database_that_is_down(start, postgres):
    rig = start(launch_permit=1)
    tasks = rig.launch(6)
    rig.run(tasks)
    rig.until_seen(Stage.RUNNING, 6)
    rig.report(tasks[1:], "success")
    late = make_workload("dag", "late", f"late-{rig.job}")
    rig.add_rows([late])
    postgres.stop()
    try:
        rig.executor.queue_workload(late, None)
        for task in tasks:
            rig.set_status(rig.pod_of(task), kubelet.failed(137) if task is tasks[0] else kubelet.SUCCEEDED)
        rig.run_for(4)
        assert (rig.slots, rig.events, len(rig.pods())) == (7, {}, 6)
    finally:
        postgres.start()
    assert [rig.outcome(task)[0] for task in tasks] == ["failed"] + ["success"] * 5
    rig.until(lambda: rig.keys_with_pods() == {tasks[0].ti.key, late.ti.key})


@pytest.mark.parametrize("launcher_freezes_too", [False, True])
def test_resumed_scheduler_touches_nothing_that_is_now_anothers(start, proxy, launcher_freezes_too):
    old = start(launch_permit=1)
    old.set_quota(pods="3")
    pending, running, finishing = old.launch(3)
    old.run([running, finishing])
    (waiting,) = old.queue()
    old.until(lambda: old.notes("pod waiting"))
    # This one's delete is ordered, and still being retried when the scheduler freezes.
    proxy.rule = lambda call: refusal(503) if call.verb == "DELETE" else None
    old.executor.revoke_task(ti=pending.ti)
    old.until(lambda: proxy.made("DELETE"))
    if launcher_freezes_too:
        os.kill(old.launcher.pid, signal.SIGSTOP)
    new = start()
    new.run_for(1.2)
    airflow_actions.end_job(old.job)
    assert new.adopt() == 0
    new.until(lambda: owners(new) == {str(new.job)} and new.state_of(waiting) == "scheduled")
    new.set_status(new.pod_of(finishing), kubelet.failed())
    new.set_quota(pods="10")
    proxy.rule = None
    proxy.calls.clear()
    os.kill(old.launcher.pid, signal.SIGCONT)
    new.run_for(2)
    old.until_idle()
    assert (old.slots, old.events, len(old.pods())) == (0, {}, 3)
    assert not proxy.made("POST") + proxy.made("DELETE", 200)


def test_resync_repairs_slots_and_says_so(start):
    rig = start({"fastpod.resync_period": 0.5}, stale_running=0.5)
    healthy, hung = rig.launch(2)
    rig.run([healthy, hung])
    rig.until_seen(Stage.RUNNING, 2)
    airflow_actions.mark(hung, "failed")
    rig.executor.running.discard(healthy.ti.key)
    rig.executor.running.add(healthy.ti.key._replace(task_id="ghost"))
    rig.until(lambda: rig.seen.counts["fastpod.repairs"] == 3)
    assert rig.executor.running == {healthy.ti.key}
    assert sum(line.startswith("Repaired") for line in rig.seen.lines) == 3


def test_task_ended_by_the_scheduler_frees_its_slot_and_its_pod_is_still_cleaned_up(start):
    rig = start()
    (task,) = rig.launch()
    rig.run([task])
    rig.executor.change_state(task.ti.key, "failed", remove_running=True)
    rig.move([task], "failed", kubelet.SUCCEEDED)
    rig.until_idle()
    assert (rig.slots, rig.pods(), rig.events[task.ti.key]) == (0, [], [("failed", None)])


def test_unheard_of_pod_that_has_run_and_gone_is_not_made_again(start, proxy):
    proxy.rule = lambda call: LOSE_REPLY if call.verb == "POST" else CUT
    rig = start()
    (task,) = rig.launch()
    rig.report([task], "running")
    rig.delete(rig.pod_of(task))
    os.kill(rig.launcher.pid, signal.SIGKILL)
    proxy.rule = None
    rig.until(lambda: proxy.made("WATCH", 200))
    rig.run_for(1)
    assert (len(proxy.made("POST")), rig.pods()) == (1, [])


def test_deferred_task_is_adopted_by_a_scheduler_that_still_holds_its_last_turn(start):
    first, second = start(), start()
    (task,) = first.launch()
    first.run([task])
    first.until_seen(Stage.RUNNING)
    second.queue_again(task)  # while the first pod is still busy with its callbacks
    second.die()
    assert first.adopt() == 0
    first.set_status(first.pod_of(task), kubelet.SUCCEEDED)
    first.until(lambda: first.state_of(task) == "scheduled" and not first.slots)
