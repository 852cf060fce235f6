"""Scenarios in which something stands in the way: a backlog of finished pods, and a full quota."""

from __future__ import annotations

import statistics
import time

from airflow_fastpod.bench.plan import FASTPOD, TUNED
from airflow_fastpod.bench.raw import add_finished_pods
from airflow_fastpod.bench.stage import PATIENCE_SECONDS, Seat, Stage
from airflow_fastpod.labels import DONE_LABEL
from airflow_fastpod.sandbox.postgres import query

_STORAGE = "ephemeral-storage"  # few templates ask for it, so the quota bites on our overrides alone
_TURNOVER_QUOTA = 50
_SHORT_TASK_SECONDS = 2


def backlog(stage: Stage) -> None:
    load = stage.run.load
    stock, ours = stage.seat([TUNED, FASTPOD])
    for seat in (stock, ours):
        stage.say(f"{load.left_behind} pods left behind, {seat.name}")
        add_finished_pods(
            stage.connection(as_contender=False), seat.namespace, _leftovers(stage, seat, load.left_behind)
        )
        _start_up(stage, seat, "left behind", stays=0)
    stage.say(f"making {load.kept} kept pods")
    marked = f'"labels":{{"{DONE_LABEL}":"True",'.encode()
    for made in range(0, load.kept, 2000):
        bodies = _leftovers(stage, ours, min(2000, load.kept - made))
        add_finished_pods(
            stage.connection(as_contender=False),
            ours.namespace,
            [body.replace(b'"labels":{', marked, 1) for body in bodies],
        )
    for _ in range(load.repeats):
        _start_up(stage, ours, "kept", stays=load.kept)


def _leftovers(stage: Stage, seat: Seat, count: int) -> list[bytes]:
    template = str(stage.run.template)
    return list(seat.ask("bodies", count=count, template=template, namespace=seat.namespace, job_state="failed"))


def _start_up(stage: Stage, seat: Seat, case: str, stays: int) -> None:
    run_id = seat.ask("prepare", count=1)
    node = stage.hollow_node(seat.namespace)
    seat.ask("take_figures_anew")
    clock_offset = time.time() - time.monotonic()
    began = seat.ask("start")
    seat.ask("queue")
    seat.wait_for_outcomes(1)
    cleaned = seat.wait_for_pods(stays)
    stage.record(seat.name, f"{case}: first pod", "s", _first_seen(stage, run_id) - clock_offset - began)
    stage.record(seat.name, f"{case}: longest heartbeat", "ms", seat.ask("figures")["longest"] * 1000)
    if not stays:
        stage.record(seat.name, f"{case}: all cleaned up", "s", cleaned - began)
    seat.ask("end")
    node.stop()
    stage.check_each_ran_once(seat.name, run_id, 1)


def _first_seen(stage: Stage, run_id: str) -> float:
    return float(
        query(stage.database, "SELECT min(start_date) FROM task_instance WHERE run_id = %s", run_id)[0][0].timestamp()
    )


def quota(stage: Stage) -> None:
    stage.cluster.start_controllers()
    # With its default of no retries, stock would simply fail every task.
    seats = stage.seat([TUNED, FASTPOD], {"kubernetes_executor.task_publish_max_retries": -1})
    for seat in seats:
        stage.say(f"{stage.run.load.held} tasks held, {seat.name}")
        seat.ask("start")
        _held(stage, seat)
    stage.say("short tasks through a small quota")
    _turnover(stage, seats[-1])


def _refused_calls(stage: Stage) -> int:
    return sum(count for (verb, status), count in stage.admin.pod_calls().items() if verb == "POST" and status >= 400)


def _held(stage: Stage, seat: Seat) -> None:
    load, limit = stage.run.load, f"requests.{_STORAGE}"
    stage.admin.add_quota(seat.namespace, {limit: "1500Gi"})
    seat.program.wait_until(lambda: stage.admin.quota(seat.namespace).get("used"), "get its quota")
    container = {"name": "tenant", "image": "tenant", "resources": {"requests": {_STORAGE: "1000Gi"}}}
    blocker = {"metadata": {"name": "tenant"}, "spec": {"containers": [container]}}
    stage.admin.call("POST", f"/api/v1/namespaces/{seat.namespace}/pods", blocker)
    big = seat.ask("prepare", count=load.held, requests={_STORAGE: "1000Gi"})
    small = seat.ask("prepare", count=1, requests={_STORAGE: "1Mi"})
    refused = _refused_calls(stage)
    began = seat.ask("queue")
    time.sleep(1)
    asked = time.monotonic()
    seat.ask("queue")
    stage.record(seat.name, "held: small pod", "s", seat.wait_for_pods(2) - asked)
    time.sleep(max(0, began + load.hold_seconds - time.monotonic()))
    stage.admin.quota(seat.namespace, {limit: "1Ei"})
    stage.admin.call("DELETE", f"/api/v1/namespaces/{seat.namespace}/pods/tenant")
    node = stage.hollow_node(seat.namespace)
    seat.wait_for_outcomes(load.held + 1)
    seat.wait_for_pods(0)
    seat.ask("pause")
    node.stop()
    stage.record(seat.name, "held: refused calls", "", _refused_calls(stage) - refused)
    stage.check_each_ran_once(seat.name, big, load.held)
    stage.check_each_ran_once(seat.name, small, 1)


def _turnover(stage: Stage, seat: Seat) -> None:
    count = stage.run.load.through_quota
    stage.admin.quota(seat.namespace, {"pods": str(_TURNOVER_QUOTA)})
    seat.program.wait_until(lambda: "pods" in stage.admin.quota(seat.namespace)["used"], "get its quota")
    run_id = seat.ask("prepare", count=count)
    stage.hollow_node(seat.namespace, f"--seconds={_SHORT_TASK_SECONDS}")
    seat.ask("take_figures_anew")
    refused = _refused_calls(stage)
    deadline = seat.ask("queue") + PATIENCE_SECONDS
    # The pods themselves are counted: the quota's own figure includes those that have ended, for a while.
    in_use = []
    ended = "SELECT count(*) FROM task_instance WHERE run_id = %s AND state = 'success'"
    while query(stage.database, ended, run_id)[0][0] < count - _TURNOVER_QUOTA and time.monotonic() < deadline:
        time.sleep(0.23)  # out of step with the tasks' length
        in_use.append(stage.admin.count_unfinished_pods(seat.namespace))
    seat.wait_for_outcomes(count)
    stage.check_each_ran_once(seat.name, run_id, count)
    stage.record(seat.name, "turnover: refused calls per task", "", (_refused_calls(stage) - refused) / count)
    stage.record(seat.name, "turnover: quota in use", "%", statistics.mean(in_use) / _TURNOVER_QUOTA * 100)
