"""Scenario: does the cost of a task grow with the pods that are alive, or with the tasks that are past?"""

from __future__ import annotations

import json
import statistics

from airflow_fastpod.bench.plan import FASTPOD
from airflow_fastpod.bench.stage import Seat, Stage

_BATCH = 1000
_ENDLESS = "endless"
# The soak measures our memory, not the server's speed, and the least pod gets through it soonest.
_LEAST_POD = {"spec": {"restartPolicy": "Never", "containers": [{"name": "base", "image": "worker"}]}}


def scale(stage: Stage) -> None:
    _soak(stage)
    seats = dict(zip(("few live", "many live"), stage.seat([FASTPOD, FASTPOD]), strict=True))
    live = dict(zip(seats, stage.run.load.live, strict=True))
    for name, seat in seats.items():
        seat.ask("start")
        stage.hollow_node(seat.namespace, f"--endless-dag={_ENDLESS}")
        for made in range(0, live[name], _BATCH):
            stage.say(f"{made} of {live[name]} live pods")
            count = min(_BATCH, live[name] - made)
            seat.ask("prepare", count=count, dag_id=_ENDLESS)
            seat.ask("queue")
            seat.wait_for_pods(made + count)
        _pass_through(stage, seat, 100)  # by its end, the node has started every pod before it
        seat.ask("pause")
    for _ in range(stage.run.load.repeats):
        for name, seat in seats.items():
            stage.say(f"{_BATCH} tasks beside {live[name]} live pods")
            cpu, loop = _pass_through(stage, seat, _BATCH)
            stage.record(name, "CPU per task", "ms", cpu / _BATCH * 1000)
            stage.record(name, "loop time per task", "ms", loop / _BATCH * 1000)
        # Only now have both had a burst beside their live pods, whose buffers are no part of a pod's cost.
        few, many = (seat.memory_mib() for seat in seats.values())
        more_pods = live["many live"] - live["few live"]
        stage.record(FASTPOD.name, "memory per live pod", "KiB", (many - few) * 1024 / more_pods)


def _soak(stage: Stage) -> None:
    template = stage.workspace.folder / "least.json"
    template.write_text(json.dumps(_LEAST_POD))
    (seat,) = stage.seat([FASTPOD], {"kubernetes_executor.pod_template_file": template})
    seat.ask("start")
    node = stage.hollow_node(seat.namespace)
    memory = []
    for done in range(0, stage.run.load.soak, _BATCH):
        stage.say(f"{done} of {stage.run.load.soak} tasks through one executor")
        _pass_through(stage, seat, _BATCH)
        memory.append(seat.memory_mib())
    # Medians, because a single reading swings by megabytes with the buffers of the last burst.
    fifth = len(memory) // 5
    early, late = statistics.median(memory[fifth : 2 * fifth]), statistics.median(memory[-fifth:])
    stage.record(FASTPOD.name, "memory growth after the first fifth", "%", (late / early - 1) * 100)
    seat.program.stop()
    node.stop()


def _pass_through(stage: Stage, seat: Seat, count: int) -> tuple[float, float]:
    """The CPU seconds and loop seconds that these tasks took."""
    run_id = seat.ask("prepare", count=count)
    seat.ask("take_figures_anew")
    cpu = seat.cpu_seconds()
    seat.ask("queue")
    figures = seat.wait_for_outcomes(count)
    seat.ask("pause")
    stage.check_each_ran_once(seat.name, run_id, count)
    return seat.cpu_seconds() - cpu, figures["loop_seconds"]
