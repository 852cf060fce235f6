"""What the page's reader tells a user who may not read everything, or whose cluster is slow."""

import json

import pytest

from airflow_fastpod.warm.keys import POOL_LABEL
from airflow_fastpod.web import reports
from tests.support import kubelet
from tests.support.fault_proxy import Delay
from tests.support.warm_pods import COLD

pytestmark = pytest.mark.every_version


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(reports, "_CLUSTER_SECONDS", 120)
    monkeypatch.setattr(reports, "_read_dag_ids", lambda: {"mine", "theirs"})


def ask(report, dag_ids=("mine",), reads_audit_log=True, **arguments):
    return reports.Reports().answer(report, list(dag_ids), reads_audit_log, arguments)


def ask_about(task, **rights):
    ti = task.ti
    return ask("task", dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=ti.key.map_index, **rights)[1]


def test_other_dags_change_no_total_and_no_message(warm):
    rig, _ = warm(1, {"core.parallelism": 5, "fastpod.max_tasks_held_by_quota": 0, "fastpod.measure_usage": True})
    theirs = rig.launch(dag_id="theirs") + rig.launch(2, COLD, dag_id="theirs")
    rig.run(theirs)
    rig.move(theirs[2:], "success", kubelet.SUCCEEDED)
    rig.outcome(theirs[2])
    rig.set_quota(pods="2")
    rig.queue(2, COLD, dag_id="theirs")
    (mine,) = rig.queue(config=COLD, dag_id="mine")
    rig.until(lambda: len(rig.notes("pod waiting")) == 3)

    status, everything = ask("status")[1], ask("status", ["mine", "theirs"])[1]
    assert "theirs" not in json.dumps([status, ask_about(mine)])
    assert (status["totals"], status["warnings"]) == ({"waiting": 1, "starting": 0, "running": 0}, [])
    assert everything["totals"] == {"waiting": 3, "starting": 0, "running": 2}
    assert [
        [job["used"] for job in each["schedulers"] if job["job_id"] == rig.job] for each in (status, everything)
    ] == [[1], [5]]
    assert [pool["used"] for pool in status["pools"]] == [1]
    assert {limit["name"]: limit["used"] for limit in ask_about(mine)["limits"]}["pool"] == 1
    assert status["warm_pods"]["starts_in_last_hour"] == {"warm": 0, "cold": {"opted_out": 1}}
    assert [sum(row["serving"] for row in each["warm_pods"]["configurations"]) for each in (status, everything)] == [
        0,
        1,
    ]


def test_pool_that_is_slow_to_list_is_not_shown_as_merely_empty(warm, proxy, monkeypatch):
    warm(1)
    warning = "The cluster is slow to list warm pods, so for now none is shown."
    assert warning not in ask("status", ["mine", "theirs"])[1]["warnings"]
    monkeypatch.setattr(reports, "_CLUSTER_SECONDS", 1)
    proxy.rule = lambda call: Delay(before=8) if call.query.get("labelSelector") == POOL_LABEL else None
    status = ask("status", ["mine", "theirs"])[1]
    assert status["warm_pods"]["configurations"] == []
    assert warning in status["warnings"]


def test_audit_entries_need_their_own_right(start):
    rig = start()
    rig.set_quota(pods="0")
    (task,) = rig.queue(dag_id="mine")
    rig.until(lambda: rig.notes("pod waiting"))
    assert ask_about(task)["reason"] == "quota"
    told = ask_about(task, reads_audit_log=False), ask("status", reads_audit_log=False)
    assert "quota" not in json.dumps(told)
    assert told[0]["detail"] == "its reason is in the audit log, which you may not read"


def test_unknown_task_suggests_no_other(start):
    start().queue(dag_id="theirs")
    answer = ask("task", ["their"], dag_id="their", task_id="task", run_id="run", map_index=-1)
    assert answer == (404, {"detail": "There is no such task instance."})
