"""When the pool replaces a claimed pod, on a passed-in clock."""

import json
from unittest import mock

import pytest

from airflow_fastpod import protocol
from airflow_fastpod.launcher.warm_pool.pool import WarmPool

POD = {"metadata": {"labels": {}, "annotations": {}}, "spec": {"containers": [{"name": "base"}]}}
CONFIG = protocol.WarmPodConfig("key", "airflow", json.dumps(POD).encode(), 0, has_init_containers=False)


@pytest.mark.parametrize(
    ("size", "claims", "max_tasks", "created_by_second"),
    [
        (4, 1, 1, {0.4: 0, 0.6: 1}),
        (4, 2, 1, {0.4: 0, 0.6: 2}),
        (4, 3, 1, {0: 3, 0.6: 3}),
        (1, 1, 1, {0: 1, 0.6: 1}),
        (1, 1, 10, {4.9: 0, 5.1: 1}),
    ],
)
def test_claimed_pod_is_replaced_at_once_only_if_few_are_left(size, claims, max_tasks, created_by_second):
    clock, queue = mock.Mock(return_value=0), mock.Mock()
    settings = protocol.Configure("1", "", (), warm=protocol.WarmOptions(size, max_tasks))
    pool = WarmPool(settings, mock.Mock(), queue, mock.Mock(owner="1", waiting_for_room=set()), mock.Mock(), clock)
    pool.demand.set_default(CONFIG)
    pool.rebalance()
    for pod in pool._pods.values():
        pod.is_ready = True
    for _ in range(claims):
        pool.end_claim(pool.take(protocol.WarmRequest(CONFIG, "dag", created_after=-1)))
    for second, created in created_by_second.items():
        clock.return_value = second
        pool.rebalance()
        assert queue.submit.call_count == size + created
