"""The pool of warm pods, through a real executor and API server. The tests play the kubelet."""

import json

import pytest
from cryptography.fernet import Fernet

from airflow_fastpod.warm import keys, program
from airflow_fastpod.warm.agent import CLAIM_ID_LENGTH, EXIT_NOT_BEGUN, EXIT_NOT_REUSABLE, RETIRE
from tests.support import kubelet
from tests.support.fault_proxy import CUT, LOSE_REPLY, first
from tests.support.pods import MINIMAL, TYPICAL, override
from tests.support.rig import label, wait_for

COLD = {"fastpod": {"warm": False}}


def idle_pods(rig):
    owned = (pod for pod in rig.pods() if label(pod, keys.IDLE_OWNER_LABEL) == str(rig.job))
    return [pod for pod in owned if "deletionTimestamp" not in pod["metadata"]]


def name_of(pod):
    return pod["metadata"]["name"]


def is_warm(pod):
    return label(pod, keys.CONFIG_LABEL) is not None


def claim_of(pod):
    return pod["metadata"]["annotations"][keys.CLAIM_ANNOTATION]


def workload_in(pod):
    secret = program.secret_in(pod["spec"]["containers"][0]["args"])
    return json.loads(Fernet(secret).decrypt(claim_of(pod)[CLAIM_ID_LENGTH:]))


def make_ready(rig, count):
    """Wait for this many idle pods, report them Ready, and wait until the executor has seen that."""
    pods = rig.until(lambda: len(found := idle_pods(rig)) == count and found)
    for pod in pods:
        rig.set_status(pod, kubelet.RUNNING)
    rig.run_for(0.7)
    return pods


@pytest.fixture
def warm(start):
    """Starts an executor, and returns it with its idle pods once they are ready."""

    def warm(count=1, settings=None, max_tasks=1, **arguments):
        options = {"fastpod.warm_pods": count, "fastpod.warm_pod_max_tasks": max_tasks}
        rig = start({**options, **(settings or {})}, **arguments)
        return rig, make_ready(rig, count)

    return warm
