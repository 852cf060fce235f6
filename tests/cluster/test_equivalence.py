"""Holds, against the real quota admission, quota controller and kube-scheduler."""

import itertools

import pytest

from airflow_fastpod.lifecycle.records import Stage
from tests.support.pods import asking, override
from tests.support.rig import key_of

BIG, SMALL = asking(cpu="2"), asking(cpu="100m")
_nodes = itertools.count()


def test_look_alikes_wait_untried_while_a_small_pod_passes(start, proxy):
    rig = start()
    rig.set_quota(requests_cpu="3")
    held = rig.queue(200, BIG)
    rig.until(lambda: len(rig.notes("pod waiting")) == 199)
    rig.launch(1, SMALL)
    rig.run_for(3)
    assert len(proxy.made("POST", 403)) < 70
    assert not rig.events
    assert all("exceeded quota: quota, requested: requests.cpu=2" in note for note in rig.notes("pod waiting"))
    assert sum("Holding pods" in line for line in rig.seen.lines) == 1
    assert rig.seen.gauges["fastpod.equivalence.held_tasks"] == 199
    assert rig.seen.gauges["fastpod.equivalence.oldest_wait_seconds"] >= 2
    assert rig.seen.counts["fastpod.equivalence.calls_saved"] > 130
    rig.set_quota(requests_cpu="900")
    rig.until_seen(Stage.PENDING, len(held) + 1)
    assert len(rig.notes("pod waiting")) == 199
    rig.until(lambda: rig.seen.gauges["fastpod.equivalence.held_tasks"] == 0)


def test_priority_survives_the_wait(start):
    rig = start()
    rig.set_quota(pods="1")
    last = rig.launch()
    by_priority = {priority: rig.queue(priority_weight=priority) for priority in (3, 9, 1, 7, 5)}
    rig.until(lambda: len(rig.notes("pod waiting")) == 5)
    for priority in sorted(by_priority, reverse=True):
        rig.succeed(last)
        last = by_priority[priority]
        (pod,) = rig.until(lambda: [pod for pod in rig.pods() if pod["status"]["phase"] == "Pending"])
        assert key_of(pod) == last[0].ti.key


def test_other_namespaces_pass(start, namespace, new_namespace):
    other = new_namespace()
    rig = start(
        {
            "kubernetes_executor.multi_namespace_mode": True,
            "kubernetes_executor.multi_namespace_mode_namespace_list": f"{namespace},{other}",
        }
    )
    rig.set_quota(pods="1")
    rig.queue(5)
    rig.until(lambda: len(rig.notes("pod waiting")) == 4)
    rig.queue(5, override({"namespace": other}))
    rig.until(lambda: len(rig.pods(other)) == 5)
    assert len(rig.pods()) == 1


def test_stream_of_small_pods_does_not_starve_a_big_one(start):
    rig = start(quota_starvation=2)
    rig.set_quota(requests_cpu="2")
    small = rig.launch(3, SMALL)
    (big,) = rig.queue(1, BIG)

    def keep_small_pods_coming():
        small.extend(rig.queue(1, SMALL))
        rig.run_for(0.3)
        if small[0].ti.key in rig.keys_with_pods():
            rig.succeed([small.pop(0)])
        return rig.pods_of(big)

    rig.until(keep_small_pods_coming)
    rig.succeed([big])
    rig.until(lambda: rig.keys_with_pods() == {task.ti.key for task in small})


def test_pod_larger_than_the_whole_quota_fails_at_once(start):
    rig = start()
    rig.set_quota(requests_cpu="1500m")
    for task in rig.queue(3, BIG):
        state, cause = rig.outcome(task)
        assert state == "failed"
        assert "requested: requests.cpu=2, used: requests.cpu=0, limited: requests.cpu=1500m" in cause


@pytest.mark.parametrize("retries", [0, 2])
def test_without_waiting_task_publish_max_retries_decides(start, proxy, retries):
    rig = start({"fastpod.wait_for_quota": False, "kubernetes_executor.task_publish_max_retries": retries})
    rig.set_quota(pods="1")
    rig.launch()
    assert "exceeded quota" in rig.outcome(rig.queue()[0])[1]
    assert len(proxy.made("POST", 403)) == 1 + retries


def test_limit_range_pod_security_and_webhook_denials_fail_one_task_each(start, namespace):
    async def review(pod):
        if pod["metadata"]["labels"]["task_id"] == "denied":
            return 'pods "x" is forbidden: exceeded quota: q, requested: pods=1, used: pods=1, limited: pods=1'
        return None

    rig = start()
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    rig.admin.call("PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": labels}})
    limits = {"metadata": {"name": "limits"}, "spec": {"limits": [{"type": "Container", "max": {"cpu": "1"}}]}}
    rig.admin.call("POST", f"/api/v1/namespaces/{namespace}/limitranges", limits)
    rig.add_webhook(namespace, review)
    refused = {
        "maximum cpu usage per Container": rig.queue(1, override(resources={"limits": {"cpu": "2"}})),
        "violates PodSecurity": rig.queue(1, override(spec={"hostPID": True})),
        "denied the request": rig.queue(task_id="denied"),
    }
    for words, (task,) in refused.items():
        assert words in rig.outcome(task)[1]
    rig.launch(3)  # of the same shape as the last two
    assert not rig.notes("pod waiting")


@pytest.fixture
def pool(cluster):
    """A node selector that nothing matches, until `add()`."""
    name = f"pool-{next(_nodes)}"

    class Pool:
        selector = {"nodeSelector": {"pool": name}}  # noqa: RUF012

        def add(self):
            cluster.admin.add_node(name, {"pods": "100", "cpu": "100", "memory": "100Gi"}, {"pool": name})

    yield Pool()
    cluster.admin.call("DELETE", f"/api/v1/nodes?labelSelector=pool={name}")


def launch_unschedulable(rig, config):
    rig.launch(2, config)
    rig.until(lambda: all(pod["status"].get("conditions") for pod in rig.pods()))
    rig.run_for(0.3)


def test_siblings_of_unschedulable_pods_wait_until_one_is_placed(start, pool):
    rig = start({"fastpod.max_unschedulable_per_shape": 2})
    launch_unschedulable(rig, override(spec=pool.selector))
    rig.queue(20, override(spec=pool.selector))
    rig.launch(1, SMALL)
    rig.until(lambda: len(rig.notes("pod waiting")) == 20)
    assert len(rig.pods()) == 3
    assert "Unschedulable" in rig.notes("pod waiting")[0]
    pool.add()
    rig.until_seen(Stage.PENDING, 23)


def test_unschedulable_hold_has_a_time_limit(start, pool):
    rig = start({"fastpod.max_unschedulable_per_shape": 2}, unschedulable_hold=1)
    launch_unschedulable(rig, override(spec=pool.selector))
    rig.launch(5, override(spec=pool.selector))
    assert len(rig.notes("pod waiting")) == 5


TERM = {"topologyKey": "zone", "labelSelector": {}}


@pytest.mark.parametrize(
    ("cap", "spec"),
    [
        (0, {}),
        (2, {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [TERM]}}}),
        (2, {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [TERM]}}}),
        (2, {"topologySpreadConstraints": [{**TERM, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]}),
    ],
    ids=["no-cap", "affinity", "anti-affinity", "spread"],
)
def test_pods_that_are_never_held_for_being_unschedulable(start, pool, cap, spec):
    rig = start({"fastpod.max_unschedulable_per_shape": cap})
    config = override(spec={**pool.selector, **spec})
    launch_unschedulable(rig, config)
    rig.launch(5, config)
    assert not rig.audit
