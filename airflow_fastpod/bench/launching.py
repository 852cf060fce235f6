"""Scenarios about speed: building pods, and bursts near and far."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

from airflow_fastpod.bench import raw
from airflow_fastpod.bench.plan import FASTPOD, IMMUTABLE, LIMIT, SHIPPED, TUNED, WATCHED_LIMIT
from airflow_fastpod.bench.stage import Seat, Stage
from airflow_fastpod.sandbox.processes import Program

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
    seats = {seat.name: seat for seat in stage.seat([SHIPPED, TUNED, IMMUTABLE, FASTPOD])}
    for number, name in _turns(stage, list(seats), stage.run.load.repeats, seats[FASTPOD.name], busy=False):
        _whole_burst(stage, seats[name], first=number == 1)


def distance(stage: Stage) -> None:
    """Only the launch is measured. Stock would take many minutes to clean up from so far, one call at a time."""
    contenders = {contender.name: contender for contender in (TUNED, FASTPOD)}
    (builder,) = stage.seat([FASTPOD])
    for _, name in _turns(stage, list(contenders), stage.run.load.slow_repeats, builder, busy=True):
        (seat,) = stage.seat([contenders[name]])
        runs = _prepare(stage, seat)
        _start(seat, busy=True)
        _launch(stage, seat, runs)
        seat.program.stop()
        node = stage.hollow_node(seat.namespace)
        node.wait_until(lambda: not stage.admin.count_unfinished_pods(seat.namespace), "finish the pods")  # noqa: B023
        _check(stage, seat, runs, node)


def _turns(stage: Stage, names: list[str], rounds: int, builder: Seat, *, busy: bool) -> Iterator[tuple[int, str]]:
    """Each contender's turn in each round, in alternating order. The limits take theirs in between."""
    _raw_burst(stage, builder, watched=False, busy=False)  # a new server is slow for its first few hundred pods
    order = [*names, LIMIT, WATCHED_LIMIT]
    for number in range(1, rounds + 1):
        for name in order if number % 2 else order[::-1]:
            stage.say(f"round {number}, {name}")
            if name in names:
                yield number, name
            else:
                rate = _raw_burst(stage, builder, watched=name == WATCHED_LIMIT, busy=busy)
                stage.record(name, "launch rate", "pods/s", rate)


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


def _prepare(stage: Stage, seat: Seat) -> dict[str, int]:
    """The size of the warm-up and of the burst, by run id."""
    load = stage.run.load
    sizes = (2, load.shipped_burst) if seat.name == SHIPPED.name else (_WARM_UP, load.burst)
    return {seat.ask("prepare", count=size): size for size in sizes}


def _start(seat: Seat, *, busy: bool) -> None:
    seat.ask("start", busy=busy)
    time.sleep(1)
    seat.ask("settle")


def _launch(stage: Stage, seat: Seat, runs: dict[str, int]) -> None:
    warm_up, count = runs.values()
    seat.ask("queue")
    seat.wait_for_pods(warm_up)
    began = seat.ask("queue")
    stage.record(seat.name, "launch rate", "pods/s", count / (seat.wait_for_pods(warm_up + count) - began))


def _check(stage: Stage, seat: Seat, runs: dict[str, int], node: Program) -> None:
    node.stop()
    for run_id, size in runs.items():
        stage.check_each_ran_once(seat.name, run_id, size)


def _whole_burst(stage: Stage, seat: Seat, *, first: bool) -> None:
    runs = _prepare(stage, seat)
    tasks, bare_memory = sum(runs.values()), seat.memory_mib()
    if first:
        _start(seat, busy=False)
    seat.ask("take_figures_anew")
    cpu, calls = seat.cpu_seconds(), stage.admin.pod_calls()
    _launch(stage, seat, runs)
    if first:
        stage.record(seat.name, "memory added", "MiB", seat.memory_mib() - bare_memory)
    node = stage.hollow_node(seat.namespace)
    began = time.monotonic()
    cleaning = seat.wait_for_pods(0) - began
    figures = seat.wait_for_outcomes(tasks)
    seat.ask("pause")
    cpu = seat.cpu_seconds() - cpu
    _check(stage, seat, runs, node)
    deletes = sum(count for (verb, _), count in (stage.admin.pod_calls() - calls).items() if verb == "DELETE")
    stage.record(seat.name, "finish and clean-up rate", "pods/s", tasks / cleaning)
    stage.record(seat.name, "loop time per task", "ms", figures["loop_seconds"] / tasks * 1000)
    stage.record(seat.name, "longest heartbeat", "ms", figures["longest"] * 1000)
    stage.record(seat.name, "CPU per task", "ms", cpu / tasks * 1000)
    stage.record(seat.name, "DELETE calls per pod", "", deletes / tasks)
