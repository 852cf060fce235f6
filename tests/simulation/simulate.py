"""Runs one seed: it chooses the settings, the tasks and the faults, and the product's promises are checked.

`python -m tests.simulation.simulate SEED` prints what happened.
"""

import contextlib
import importlib
import os
import random
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import tests.conftest  # noqa: F401  (gives Airflow a private home)
from airflow_fastpod.lifecycle.warm_pod import Role
from airflow_fastpod.pods import self_check
from airflow_fastpod.warm.keys import CLAIM_ANNOTATION
from tests.simulation.airflow_model import AirflowModel, Row
from tests.simulation.api_server import ApiServer
from tests.simulation.nodes import Nodes
from tests.simulation.scheduler import Scheduler
from tests.simulation.world import World
from tests.support.pods import MINIMAL, override
from tests.support.rig import Recorder

kube_config = importlib.import_module("airflow.providers.cncf.kubernetes.kube_config")  # only now that it has a home

FAULTS = ("lost call", "lost reply", "late call", "throttled call", "watch gap", "lagging status", "missed change")
FAULTS += ("wrong forecast", "failing forecast", "no NUMA room")
FAULTY_SECONDS, MOST_SECONDS = 60, 900
STALL_SECONDS = 300  # less than a pod's lifetime, so that no task is left to that
_merge_mismatch = cache(self_check.merge_mismatch)
_all_settings = cache(kube_config.conf.as_dict)  # the provider reads these for each executor, and uses none


@contextlib.contextmanager
def seeding_the_process(world):
    names = random.Random(world.random.random())
    replaced = {
        "executor.gc": SimpleNamespace(freeze=dict, unfreeze=dict),
        "compat.stats": Recorder,
        "launcher.tasks._running": set(),
        "compat.version_warnings": list,
        "launcher.admission.cache._POLL_SECONDS": 0.1,  # it is a third of all timers
        "pods.self_check.merge_mismatch": _merge_mismatch,
    }
    # These draw random bytes only in a process's first run.
    importlib.import_module("airflow_fastpod.scheduler.heartbeat")
    _merge_mismatch()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.object(kube_config.conf, "as_dict", _all_settings))
        stack.callback(random.setstate, random.getstate())
        random.seed(world.random.random())
        for name in ("os.urandom", "random._urandom"):
            stack.enter_context(mock.patch(name, names.randbytes))
        for name, value in replaced.items():
            stack.enter_context(mock.patch(f"airflow_fastpod.{name}", value))
        yield


class Simulation:
    def __init__(self, seed):
        self.world = world = World(seed)
        self.chance = chance = world.random
        self.server, self.airflow = ApiServer(world), AirflowModel(world)
        self.nodes = Nodes(world, self.server, self.airflow, pods_each=chance.choice((2, 4, 50, 50, 50, 50)))
        self.server.quota = chance.choice((None, None, None, None, 3, 8))
        self.teams = chance.choice(([None], [None], [None], [None, "blue"]))
        self.settings = {
            "core.parallelism": 32,
            "fastpod.warm_pods": chance.choice((0, 1, 2, 4, 8)),
            "fastpod.warm_pod_max_tasks": chance.choice((1, 3, 100)),
            "fastpod.min_warm_pods": chance.choice(("", "", 0, 0, 1)),
            "fastpod.reuse_across_dags": chance.random() < 0.5,
            "fastpod.warm_pod_lifetime": chance.choice((20, 600, 600)),
            "fastpod.queues_file": chance.choice(("", Path(__file__).with_name("queues.yaml"))),
            "fastpod.disruption_retries": chance.choice((0, 1, 3)),
            "fastpod.measure_usage": chance.random() < 0.5,
            "kubernetes_executor.in_cluster": False,
            "kubernetes_executor.delete_worker_pods_on_failure": True,
            "kubernetes_executor.pod_template_file": MINIMAL,
            "scheduler.orphaned_tasks_check_interval": 20,
            "scheduler.task_queued_timeout": 3600,  # so that nothing is left to it
        }
        self.airflow.disruption_retries = self.settings["fastpod.disruption_retries"]
        self.airflow.has_ip_hostnames = chance.random() < 0.25
        self.server.denies_claims, self.nodes.passes_claims_on = chance.random() < 0.04, chance.random() > 0.04
        world.fault_rates = {fault: chance.choice((0, 0, 0.02, 0.15)) for fault in FAULTS}
        self.schedulers, self.gone, self.had_mishaps = [], None, False
        world.note(f"{self.settings} {world.fault_rates} quota {self.server.quota}, {self.nodes.pods_each} pods a node")

    def run(self):
        with seeding_the_process(self.world):
            self.add_tasks()
            for _ in range(self.chance.choice((1, 1, 2))):
                self.start_scheduler()
            mishaps = self.chance.sample(self.mishaps(), self.chance.randrange(4))
            while self.world.monotonic() < FAULTY_SECONDS:
                if mishaps and self.chance.random() < 0.1:
                    self.chance.choice(mishaps)()
                    self.had_mishaps = True
                self.loop_once()
            self.world.fault_rates = {}
            left = self.settle()
            self.check(left)
            self.world.close()
        return self.world

    def settle(self):
        """Run on without faults, and return what is left in the end."""
        busy_at = FAULTY_SECONDS
        while (left := self.what_is_left()) and self.world.monotonic() < MOST_SECONDS:
            states = {row.state for row in self.airflow.rows}
            if states <= {"success", "failed"}:
                self.world.advance(4)  # only callbacks and clean-up remain
            elif "running" in states:
                busy_at = self.world.monotonic()
            elif self.world.monotonic() > busy_at + STALL_SECONDS:
                break
            self.loop_once()
        return left

    def add_tasks(self):
        chance = self.chance
        for number in range(chance.randrange(4, 16)):
            row = Row(
                dag_id=chance.choice(("dag", "dag", "other")),
                task_id=f"task{number}",
                team=chance.choice(self.teams),
                due=chance.choice((10, chance.uniform(0, 50), chance.uniform(5, 25))),
                seconds=chance.choice((0.1, 1, 3, 12)),
                callback_seconds=chance.choice((0.05, 0.05, 3, 15, 60)),
                turns=chance.choice((["success"], ["success"], ["failed"], ["deferred", "success"])),
                config=chance.choice((None, None, None, override(image="large"))),
                queue=chance.choice(("default", "default", "heavy", "light")),
                retries=chance.choice((0, 1, 1)),
            )
            self.airflow.give_new_id(row)
            self.airflow.rows.append(row)

    def start_scheduler(self):
        image = {
            "kubernetes_executor.worker_container_repository": "image",
            "kubernetes_executor.worker_container_tag": self.chance.choice("1112"),
        }
        self.schedulers.append(Scheduler(self.airflow, self.server, self.teams, {**self.settings, **image}))

    def loop_once(self):
        for scheduler in self.chance.sample(self.schedulers, len(self.schedulers)):
            scheduler.loop_once()
            self.world.advance(self.chance.choice((0.1, 1, 1)) / len(self.schedulers))

    def mishaps(self):
        def restart(*, is_killed):
            self.schedulers.pop(self.chance.randrange(len(self.schedulers))).end(is_killed=is_killed)
            self.start_scheduler()

        def revoke():
            scheduler = self.chance.choice(self.schedulers)
            for row in [row for row in self.airflow.rows if (row.state, row.job) == ("queued", scheduler.job)][:1]:
                scheduler.revoke(row)

        def clear():
            for row in [row for row in self.airflow.rows if row.state in ("queued", "running")][:1]:
                self.airflow.clear(row)

        def evict():
            for name in self.chance.sample(list(self.server.pods), min(1, len(self.server.pods))):
                self.world.note(f"{name} is evicted")
                if name in self.nodes.containers:
                    self.nodes.containers[name].evict()
                self.server.delete(name, {})

        def stall_airflow():
            self.airflow.stalled_until = self.world.monotonic() + 14

        def cordon():
            self.nodes.cordon("a")
            self.world.later(20, partial(self.nodes.cordon, "a", is_cordoned=False))

        restarts = [partial(restart, is_killed=each) for each in (True, False)]
        return [
            *restarts,
            revoke,
            clear,
            evict,
            evict,
            stall_airflow,
            cordon,
            lambda: self.chance.choice(self.schedulers).kill_launchers(),
        ]

    def what_is_left(self):
        stores = [store for scheduler in self.schedulers for store in scheduler.stores]
        pooled = [
            pod.name
            for store in stores
            for pod in store.pool.pods.values()
            if pod.role in (Role.IDLE, Role.STARTING) and (not pod.seen or pod.seen.owner == store.policy.owner)
        ]
        # Pods come and go all the time, so a record may outlast its pod until the next look.
        known = {name for store in stores for name, pod in store.pool.pods.items() if pod.seen}
        options = stores[0].pool.options
        most_idle = min(options.least + bool(self.settings["fastpod.queues_file"]), options.warm_pods) * len(stores)
        earlier, self.gone = self.gone, known - self.server.pods.keys()
        return [
            *(f"{row.task_id} is {row.state}" for row in self.airflow.rows if row.state not in ("success", "failed")),
            *(f"a launch of {launch.task.name.task_id!r}" for store in stores for launch in store.launches.values()),
            *(
                f"the slot of {key.task_id}"
                for each in self.schedulers
                for one in each.executors.values()
                for key in one.running
            ),
            *(
                name
                for name, pod in self.server.pods.items()
                if name not in pooled or pod["metadata"]["annotations"][CLAIM_ANNOTATION]
            ),
            *(f"a record of {name}" for name in sorted(self.gone if earlier is None else self.gone & earlier)),
            *["too many idle pods"] * (len(pooled) > most_idle),
        ]

    def check(self, left):
        if left:
            self.world.violate(f"left: {left}")
        for line in (line for scheduler in self.schedulers for line in scheduler.log.lines):
            if "most recent call" in line and "the forecast's query hangs" not in line:
                self.world.violate(f"logged: {line}")
        if not (self.had_mishaps or self.world.faults - {"wrong forecast", "failing forecast", "no NUMA room"}):
            self.check_readings()
        starts = self.airflow.starts
        if len(set(starts)) > len(dict(starts)) and not self.settings["fastpod.reuse_across_dags"]:
            self.world.violate("a pod has run tasks of two DAGs")
        executors = len(self.airflow.live_jobs) * len(self.teams)
        if self.server.calls > (most := 40 * len(self.airflow.rows) + executors * (60 + 2 * self.world.monotonic())):
            self.world.violate(f"{self.server.calls} calls, of at most {most:.0f}")

    def check_readings(self):
        # After a long callback, a reused pod's reading may come only when the pod ends.
        readings = [n for n, each in enumerate(self.airflow.readings) if self.airflow.by_id[each].callback_seconds < 30]
        expected, last_read = readings * self.settings["fastpod.measure_usage"], self.world.monotonic() + 35
        while (recorded := sorted(number for number in self.airflow.recorded if number in readings)) != expected:
            if self.world.monotonic() > last_read:
                return self.world.violate(f"of {len(readings)} readings, these are recorded: {recorded}")
            self.loop_once()
        return None


if __name__ == "__main__":
    print(*Simulation(int(sys.argv[1])).run().trace, sep="\n")
