"""Scenarios about speed: building pods, and bursts near and far."""

from __future__ import annotations

import sys
import time

from airflow_fastpod.bench import raw
from airflow_fastpod.bench.plan import FASTPOD, IMMUTABLE, LIMIT, SHIPPED, TUNED, WATCHED_LIMIT, Contender
from airflow_fastpod.bench.stage import Seat, Stage

_BUILT_IN_PLACE = 1000
_WARM_UP = 64  # opens every connection, and brings the server's code paths into memory


def build(stage: Stage) -> None:
    (seat,) = stage.seat([FASTPOD])
    few = stage.run.load.built_by_stock
    ways = ((TUNED, "stock", few), (IMMUTABLE, "immutable", few), (FASTPOD, "inplace", _BUILT_IN_PLACE))
    for case in ("plain", "with overrides", "with a hook"):
        stage.say(case)
        for _ in range(stage.run.load.repeats):
            for contender, way, count in ways:
                arguments = {"template": str(stage.run.template), "way": way, "case": case, "count": count}
                microseconds, kib = seat.ask("time_building", **arguments)
                stage.record(contender.name, case, "µs a pod", microseconds)
                stage.record(contender.name, f"{case}: peak allocation", "KiB", kib)


def burst(stage: Stage) -> None:
    _bursts(stage, [SHIPPED, TUNED, IMMUTABLE, FASTPOD], busy=False)


def distance(stage: Stage) -> None:
    _bursts(stage, [TUNED, FASTPOD], busy=True)


def _bursts(stage: Stage, contenders: list[Contender], *, busy: bool) -> None:
    load = stage.run.load
    seats = stage.seat(contenders)
    sizes = {seat.name: load.shipped_burst if seat.name == SHIPPED.name else load.burst for seat in seats}
    _raw_burst(stage, seats[-1], watched=False, busy=False)  # a new server is slow for its first few hundred pods
    turns: list[Seat | str] = [*seats, LIMIT, WATCHED_LIMIT]
    for number in range(1, (load.slow_repeats if busy else load.repeats) + 1):
        for turn in turns if number % 2 else turns[::-1]:
            stage.say(f"round {number}, {getattr(turn, 'name', turn)}")
            if isinstance(turn, Seat):
                _one_burst(stage, turn, sizes[turn.name], first=number == 1, busy=busy)
            else:
                rate = _raw_burst(stage, seats[-1], watched=turn == WATCHED_LIMIT, busy=busy)
                stage.record(turn, "launch rate", "pods/s", rate)


def _raw_burst(stage: Stage, builder: Seat, *, watched: bool, busy: bool) -> float:
    namespace, count = stage.new_namespace(), _WARM_UP + stage.run.load.burst
    bodies = builder.ask("bodies", count=count, template=str(stage.run.template), namespace=namespace)
    # A busy scheduler takes a core from the server, so the limit must do without one too.
    hog = stage.workspace.run("hog", [sys.executable, "-c", "while True: pass"]) if busy else None
    connection = stage.connection(as_contender=True)
    rate = raw.launch_rate(connection, namespace, bodies[:_WARM_UP], bodies[_WARM_UP:], watched=watched)
    if hog:
        hog.stop()
    return rate


def _one_burst(stage: Stage, seat: Seat, count: int, *, first: bool, busy: bool) -> None:
    warm_up = 2 if seat.name == SHIPPED.name else _WARM_UP
    runs = {seat.ask("prepare", count=size): size for size in (warm_up, count)}
    bare_memory = seat.memory_mib()
    if first:
        seat.ask("start", busy=busy)
        time.sleep(1)
        seat.ask("settle")
    seat.ask("take_figures_anew")
    cpu, calls = seat.cpu_seconds(), stage.admin.pod_calls()
    seat.ask("queue")
    seat.wait_for_pods(warm_up)
    began = seat.ask("queue")
    stage.record(seat.name, "launch rate", "pods/s", count / (seat.wait_for_pods(warm_up + count) - began))
    if first and not busy:
        stage.record(seat.name, "memory added", "MiB", seat.memory_mib() - bare_memory)
    node = stage.hollow_node(seat.namespace)
    began = time.monotonic()
    tasks = warm_up + count
    cleaning = seat.wait_for_pods(0) - began
    figures = seat.wait_for_outcomes(tasks)
    seat.ask("pause")
    cpu = seat.cpu_seconds() - cpu
    node.stop()
    for run_id, size in runs.items():
        stage.check_each_ran_once(seat.name, run_id, size)
    if not busy:
        deletes = sum(n for (verb, _), n in (stage.admin.pod_calls() - calls).items() if verb == "DELETE")
        stage.record(seat.name, "finish and clean-up rate", "pods/s", tasks / cleaning)
        stage.record(seat.name, "loop time per task", "ms", figures["loop_seconds"] / tasks * 1000)
        stage.record(seat.name, "longest heartbeat", "ms", figures["longest"] * 1000)
        stage.record(seat.name, "CPU per task", "ms", cpu / tasks * 1000)
        stage.record(seat.name, "DELETE calls per pod", "", deletes / tasks)
