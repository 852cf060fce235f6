"""The product's promises hold whatever the seed. FASTPOD_SEEDS=20000 runs more of them."""

import gc
import os

import pytest

from airflow_fastpod.lifecycle.steps import WAIT, act
from airflow_fastpod.protocol import PodAction
from tests.simulation.simulate import Simulation

SEEDS, BATCH = int(os.environ.get("FASTPOD_SEEDS", "200")), 25


@pytest.fixture(autouse=True, scope="module")  # a freeze for each test would keep all their garbage
def _without_airflows_heap():
    gc.freeze()
    yield
    gc.unfreeze()


def violations(seeds):
    return {seed: found for seed in seeds if (found := Simulation(seed).run().violations)}


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_promises_hold(first):
    assert violations(range(first, first + BATCH)) == {}, "replay one with: python -m tests.simulation.simulate SEED"


@pytest.mark.parametrize("seed", range(20))
def test_seed_replays_exactly(seed):
    assert Simulation(seed).run().trace == Simulation(seed).run().trace


async def log_of_an_idle_agent(client, pod):
    return "airflow-fastpod: Waiting for a task."


def delete_unless_it_is_the_host(launch, pod, policy, now):
    return WAIT if launch.was_started_by(pod.ref) else act(launch, pod, PodAction.DELETE, policy, now)


FAULTS = {
    "a used pod is deleted": ("lifecycle.pool.end_idle_pod", lambda state: PodAction.DELETE_UNUSED, "was stopped"),
    "a busy agent counts as idle": ("launcher.change_warm_pod._end_of_log", log_of_an_idle_agent, "was stopped"),
    "idle pods never give way": ("lifecycle.store.Store.give_way", lambda *_: None, "is queued"),
    "a pod that has gone is still counted": ("lifecycle.store.WarmPool.forget", lambda *_: None, "a record of"),
    "a deletion goes by the host name": (
        "lifecycle.clean_up._clean_up_warm",
        delete_unless_it_is_the_host,
        "was stopped",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_that_is_put_back_is_found(monkeypatch, fault):
    name, replacement, words = FAULTS[fault]
    monkeypatch.setattr(f"airflow_fastpod.{name}", replacement)
    crowded = (
        each for each in map(Simulation, range(2000)) if each.server.quota and each.settings["fastpod.warm_pods"] > 2
    )
    assert any(words in str(each.run().violations) for each in crowded)
