"""From a container's reading to the audit log, `why`, `status` and `fastpod usage`."""

import json

import pytest
from kubernetes.client import V1Container, V1Pod, V1PodSpec, V1ResourceRequirements

from airflow_fastpod.cli.checks.workload import check_waiting_tasks
from airflow_fastpod.cli.live import read_summary, read_task_report
from airflow_fastpod.cli.main import main
from airflow_fastpod.diagnosis.connection import connect
from airflow_fastpod.diagnosis.usage import read_usage
from airflow_fastpod.warm.contract import CLAIM_ID_LENGTH, USAGE_LINE
from tests.support import kubelet
from tests.support.warm_pods import claim_of, finish, name_of, serve_log, start_on

pytestmark = pytest.mark.every_version
ON = {"fastpod.measure_usage": True}
MIB = 2**20
RESOURCES = V1ResourceRequirements(requests={"cpu": "1", "memory": "1Gi"}, limits={"memory": "2Gi"})
SIZED = {"pod_override": V1Pod(spec=V1PodSpec(containers=[V1Container(name="base", resources=RESOURCES)]))}


def line(mib, claim="cold", cpu_ms=500):
    return f"{USAGE_LINE}{claim[:CLAIM_ID_LENGTH]} {mib * MIB} {cpu_ms} 100 2000\n"


def entries(rig, task, count=1):
    ti, query = task.ti, "SELECT event, extra FROM log WHERE event LIKE 'usage%%' AND run_id = %s AND map_index = %s"
    rows = rig.until(lambda: len(found := rig.sql(query, ti.run_id, ti.key.map_index)) >= count and found)
    return [(event, json.loads(extra)) for event, extra in rows]


def peaks(rig, task):
    return [fields["peak_memory_bytes"] // MIB for _, fields in entries(rig, task)]


def usage(*arguments, **filters):
    with connect() as connection:
        return read_usage(connection, *arguments, **filters)["tasks"]


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["usage", *arguments])
    return " ".join(capsys.readouterr().out.split())


def test_each_try_is_recorded_once_and_advised_on(start, capsys):
    rig = start(ON)
    tasks = rig.launch(6, SIZED, dag_id=rig.namespace, queue="heavy")
    for number, task in enumerate(tasks):
        rig.move([task], "success", kubelet.with_message(kubelet.SUCCEEDED, line(100 * number, cpu_ms=100 * number)))
    rig.until_idle()
    assert [peaks(rig, task) for task in tasks] == [[0], [100], [200], [300], [400], [500]]
    why = read_task_report(rig.namespace, "task", tasks[3].ti.run_id, 3)
    assert why["usage"]["text"] == (
        "Peak memory 300Mi (request 1Gi, limit 2Gi). CPU 150m over 2.0 s (request 1, limit none), throttled for 0.1 s."
    )
    (task,) = usage(1, rig.namespace)
    assert (task["tries"], task["peak_memory_bytes"], task["throttled_seconds"]) == (6, 500 * MIB, 0.6)
    assert task["advice"] == {"requests": {"cpu": "250m", "memory": "576Mi"}, "limits": {"memory": "2Gi"}}
    assert (usage(1, rig.namespace, "heavy"), usage(1, rig.namespace, "light"), usage(1e-9)) == ([task], [], [])
    assert f"{rig.namespace}.task 6 500Mi 250m 1Gi, 1 576Mi, 250m" in printed(capsys, "--dag", rig.namespace)
    assert "No such try has been measured" in printed(capsys, "--dag", rig.namespace, "--queue", "light")


def test_oom_kill_counts_as_the_limit_and_no_reading_is_a_cause(start):
    rig = start({**ON, "fastpod.save_pod_output": True})
    (task,) = rig.launch(config=SIZED)
    rig.move([task], "running", kubelet.with_message(kubelet.failed(137, "OOMKilled"), line(1234)))
    state, cause = rig.outcome(task)
    rig.until_idle()
    assert (state, entries(rig, task)[0][1]["oom_killed_at_bytes"]) == ("failed", 2048 * MIB)
    assert "usage" not in f"{cause} {rig.audit}"


@pytest.mark.parametrize(
    "message", ["", line(1).replace("500", "-5"), line(10**20), f"{USAGE_LINE}cold <b>secret</b>\n"]
)
def test_missing_or_forged_reading_harms_no_task_and_is_reported(start, message):
    rig = start(ON)
    (task,) = rig.launch()
    rig.move([task], "success", kubelet.with_message(kubelet.SUCCEEDED, message))
    assert rig.outcome(task)[0] == "success"
    text = "The task's container has ended without saying what it used."
    assert entries(rig, task) == [("usage missing", {"text": text})]
    assert any("tries gave no usage" in warning for warning in read_summary().as_json()["warnings"])
    assert [each.level for each in check_waiting_tasks() if "tries gave no usage" in each.message] == ["warning"]


def test_nothing_is_recorded_by_default(start):
    rig = start()
    (task,) = rig.launch()
    assert rig.pod_of(task)["spec"]["containers"][0]["args"][1] == "-m"
    rig.move([task], "success", kubelet.with_message(kubelet.SUCCEEDED, line(1)))
    rig.until_idle()
    assert not rig.audit
    assert not rig.sql("SELECT 1 FROM log WHERE run_id = %s AND event = 'usage'", task.ti.run_id)


def test_tries_of_a_dead_scheduler_are_recorded_whether_adopted_or_swept(start):
    first = start(ON)
    running, ended = first.launch(2)
    first.run([running])
    first.die()
    first.move([ended], "success", kubelet.with_message(kubelet.SUCCEEDED, line(7)))
    second = start(ON)
    second.adopt()
    second.move([running], "success", kubelet.with_message(kubelet.SUCCEEDED, line(8)))
    second.until(lambda: not second.pods())
    assert (peaks(second, ended), peaks(second, running)) == ([7], [8])


@pytest.mark.parametrize("may_read_logs", [True, False])
def test_reused_pod_reports_each_try_by_its_log_or_else_when_it_ends(warm, may_read_logs):
    rig, (pod,) = warm(1, ON, max_tasks=5)
    rig.set_quota(pods="1")  # so that no other pod takes its place in the pool
    rig.until(lambda: rig.admin.quota(rig.namespace)["used"] == {"pods": "1"})
    lines, tasks, record = [], [], rig.store.pool.pods[name_of(pod)]
    serve_log(rig, lambda pod: "".join(lines) * may_read_logs)
    for mib in (300, 200):
        tasks += rig.launch()
        claimed = rig.pod_of(tasks[-1])
        assert claimed["metadata"]["uid"] == pod["metadata"]["uid"]
        start_on(rig, tasks[-1], claimed)
        lines.append(line(mib, claim_of(claimed)))
        finish(rig, tasks[-1])
        rig.until(lambda: not (record.seen.launch or record.awaits_a_change))  # its release has been seen
    if may_read_logs:
        assert [peaks(rig, task) for task in tasks] == [[300], [200]]
    rig.set_status(pod, kubelet.with_message(kubelet.SUCCEEDED, "".join(lines)))
    rig.until(lambda: pod["metadata"]["uid"] not in [each["metadata"]["uid"] for each in rig.pods()])
    assert [peaks(rig, task) for task in tasks] == [[300], [200]]
