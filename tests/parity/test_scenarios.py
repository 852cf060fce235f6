"""Each scenario ends under ours as it does under stock."""

from collections import Counter
from typing import NamedTuple

import pytest

from airflow_fastpod.warm.keys import NAME_PREFIX
from tests.parity import waves
from tests.parity.differences import GAINS
from tests.parity.run import read_notes
from tests.parity.scenarios import SCENARIOS
from tests.parity.site import HERE, OUR_MODES, WARM_PODS
from tests.support.versions import AIRFLOW

pytestmark = pytest.mark.timeout(3600)
CORE = (
    "clear_task_running",
    "clear_task_pending",
    "clear_task_deferred",
    "mark_failed_mapped_running",
    "mark_success_run_queued",
    "evict_running",
    "evict_pending",
    "restart_running",
    "restart_queued",
)


class Result(NamedTuple):
    outcomes: dict
    slots_held: int
    hosts: Counter  # how many tasks each pod has begun


def play(site, names):
    for folder in ("gates", "edits"):
        (site.home / folder).mkdir()
    if "cordon_and_drain" in names:  # not in the scenario's thread, with which the node would end
        site.add_node(f"{site.namespace}-spare")
        site.change_node(f"{site.namespace}-spare", {"spec": {"unschedulable": True}})
    site.start("dag-processor")
    site.wait(lambda: site.parsed_at("quick"))
    outcomes = waves.play(site, [SCENARIOS[name] for name in names])

    def hosts():
        return Counter(note["host"] for note in read_notes(site) if note["text"].endswith("begins"))

    if site.mode == "reused" and max(hosts().values()) == 1:  # among few scenarios, each may have found a fresh pod
        # Without room for a refill, no pod is replaced while it runs a task.
        quota = {"metadata": {"name": "pool"}, "spec": {"hard": {"pods": str(WARM_PODS)}}}
        site.admin.call("POST", f"/api/v1/namespaces/{site.namespace}/resourcequotas", quota)
        for number in range(3 * WARM_PODS):
            if max(hosts().values()) == 1:
                waves.run_quick_task(site, f"again{number}")
    slots_held = 0 if site.mode == "stock" else site.slots_held()
    return Result(outcomes, slots_held, hosts())


@pytest.fixture(scope="module")
def results(in_each_mode, cluster):
    cluster.admin.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "held"}, "value": 0})
    return in_each_mode(play, {"core.dags_folder": HERE / "dags", "scheduler.use_job_schedule": True})


def outcome(results, mode, name):
    found = results[mode].result().outcomes[name]
    if isinstance(found, Exception):
        raise RuntimeError(f"The scenario did not end in the mode {mode}") from found
    return found


def case(name, mode):
    return pytest.param(name, mode, marks=[pytest.mark.core] if name in CORE else [])


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        case(name, mode)
        for name in SCENARIOS
        if SCENARIOS[name].since <= AIRFLOW != SCENARIOS[name].but_not
        for mode in OUR_MODES
    ],
)
def test_scenario(results, name, mode):
    gained = GAINS[name].result if name in GAINS else {}
    assert outcome(results, mode, name) == outcome(results, "stock", name)._replace(**gained)


@pytest.mark.core
@pytest.mark.parametrize("mode", OUR_MODES)
def test_no_slot_is_left(results, mode):
    assert results[mode].result().slots_held == 0


@pytest.mark.core
@pytest.mark.parametrize("mode", OUR_MODES)
def test_tasks_ran_in_the_pods_of_the_mode(results, mode):
    hosts = results[mode].result().hosts
    in_warm_pods = [count for host, count in hosts.items() if host.startswith(NAME_PREFIX)]
    assert bool(in_warm_pods) is (mode != "cold")
    assert (max(hosts.values()) > 1) is (mode == "reused")
