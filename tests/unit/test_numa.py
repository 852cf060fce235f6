"""The truth table is model-labelled, from the rules of Kubernetes and scheduler-plugins."""

import pytest
from kubernetes.client import V1Container

from airflow_fastpod.errors import PodBuildError
from airflow_fastpod.numa import profiles
from airflow_fastpod.numa.resources import PodResources
from airflow_fastpod.pods.self_check import differences
from tests.support.pods import HEAVY, build, build_pod, builder, override


def both(cpu, memory="1Gi", **more):
    amounts = {"cpu": cpu, "memory": memory, **more}
    return {"requests": amounts, "limits": amounts}


def spec(resources, *, init=None, sidecar=None, pod=None):
    inits = [{"name": "init", "resources": init}] if init is not None else []
    inits += [{"name": "side", "restartPolicy": "Always", "resources": sidecar}] if sidecar is not None else []
    return {"containers": [{"name": "base", "resources": resources}], "initContainers": inits, "resources": pod}


TWO = {"cpu": "2", "memory": "1Gi"}
GPU, PAGES = "example.com/gpu", {"hugepages-2Mi": "4Mi"}
UNEQUAL_CPU = {"requests": {"cpu": "1", "memory": "1Gi"}, "limits": TWO}
TRUTH = [
    (spec({}), "BestEffort", {}, False),
    (spec({"requests": TWO}), "Burstable", {}, False),
    (spec({"limits": TWO}), "Guaranteed", {"base": 2}, True),
    (spec(both("2")), "Guaranteed", {"base": 2}, True),
    (spec({"requests": {"cpu": "2000m", "memory": "1024Mi"}, "limits": TWO}), "Guaranteed", {"base": 2}, True),
    (spec(both("1500m")), "Guaranteed", {}, True),
    (spec(UNEQUAL_CPU), "Burstable", {}, False),
    (spec({"requests": {"cpu": "2"}, "limits": {"cpu": "2"}}), "Burstable", {}, False),
    (spec({"requests": {"cpu": "0", "memory": "1Gi"}, "limits": TWO}), "Burstable", {}, False),
    (spec(both("0", "0")), "BestEffort", {}, False),
    (spec({"requests": {"cpu": "2", "memory": "1G"}, "limits": TWO}), "Burstable", {}, False),
    (spec(both("2"), init={}), "Burstable", {}, False),
    (spec(both("2"), sidecar={}), "Burstable", {}, False),
    (spec(both("2"), sidecar=both("100m", "64Mi")), "Guaranteed", {"base": 2}, True),
    (spec(both("2"), sidecar=both("1", "64Mi")), "Guaranteed", {"base": 2, "side": 1}, True),
    (spec(both("500m"), init=both("4")), "Guaranteed", {"init": 4}, True),
    (spec({**UNEQUAL_CPU, "limits": {**TWO, **PAGES}}), "Burstable", {}, False),
    (spec(both("500m", **PAGES)), "Guaranteed", {}, True),
    (spec({"limits": {GPU: "1"}}), "BestEffort", {}, True),
    (spec({"requests": TWO, "limits": {"example.com/unlisted": "1"}}), "Burstable", {}, True),
    (spec({"requests": TWO}, init={"limits": {GPU: "1"}}), "Burstable", {}, True),
    (spec({"requests": TWO, "limits": {GPU: "0"}}), "Burstable", {}, True),
    (spec({}, pod=both("2")), "Guaranteed", {}, False),
    (spec(both("2"), pod=both("2")), "Guaranteed", {}, True),
]


@pytest.mark.parametrize(("pod_spec", "qos", "pinned", "exclusive"), TRUTH, ids=map(str, range(1, 25)))
def test_truth_table(pod_spec, qos, pinned, exclusive):
    resources = PodResources(pod_spec)
    assert (resources.qos_class, resources.pinned_cpus, resources.holds_exclusive_resources) == (qos, pinned, exclusive)


def added(config, **options):
    """What the profile changes in the pod."""
    plain, pod = (build(builder(**given), config) for given in ({}, options))
    found = differences(plain, pod)
    return {item.path: item.ours for item in found if item.path != "metadata.name" and ".args" not in item.path}


PINNED = override(spec={"priorityClassName": "koord-prod"}, resources=both("2"))
FRACTIONAL = override(spec={"priorityClassName": "koord-prod"}, resources=both("1500m"))
SCHEDULER, NOTE = "spec.schedulerName", "metadata.annotations."
KOORDINATOR = {
    SCHEDULER: "koord-scheduler",
    NOTE + "scheduling.koordinator.sh/numa-topology-spec": '{"numaTopologyPolicy":"SingleNUMANode"}',
}
VOLCANO_POLICY = NOTE + "volcano.sh/numa-topology-policy"


@pytest.mark.parametrize(
    ("profile", "always", "for_pinning"),
    [
        ("topology-aware", {SCHEDULER: "topo-aware-scheduler"}, {}),
        ("volcano", {SCHEDULER: "volcano", VOLCANO_POLICY: "single-numa-node"}, {}),
        (
            "koordinator",
            KOORDINATOR,
            {
                "metadata.labels.koordinator.sh/qosClass": "LSR",
                NOTE + "scheduling.koordinator.sh/resource-spec": '{"preferredCPUBindPolicy":"FullPCPUs"}',
            },
        ),
        ("nri", {}, {NOTE + "prefer-shared-cpus.resource-policy.nri.io/pod": "false"}),
    ],
)
def test_each_profile_sets_just_its_keys(profile, always, for_pinning):
    assert added(PINNED, numa_profile=profile) == {**always, **for_pinning}
    assert added(FRACTIONAL, numa_profile=profile) == always
    assert added(None, numa_profile=profile) == {}
    assert added(None, numa_profile=profile, numa_pods="all") == always
    assert added(PINNED, numa_profile=profile, numa_pods="none") == {}


def test_koordinator_is_not_asked_for_what_its_webhook_would_refuse():
    no_priority = {**override(resources=both("2")), "fastpod": {"numa": True}}
    containers = [{"name": "base", "resources": both("2")}, {"name": "side", "resources": both("100m")}]
    fractional_total = {
        **override(spec={"containers": containers, "priorityClassName": "p"}),
        "fastpod": {"numa": True},
    }
    for config, words in [(no_priority, "priorityClassName"), (fractional_total, "add up to a whole number")]:
        assert added(config, numa_profile="koordinator") == KOORDINATOR
        assert words in build_pod(builder(numa_profile="koordinator"), config).warning


def test_policy_and_scheduler_name_options():
    keys = added(FRACTIONAL, numa_profile="koordinator", numa_policy="best-effort", numa_scheduler_name="mine")
    assert sorted(keys.values()) == ["mine", '{"numaTopologyPolicy":"BestEffort"}']


def test_users_keys_are_never_overwritten():
    metadata = {"annotations": {"volcano.sh/numa-topology-policy": "none"}}
    assert added(override(metadata, {"schedulerName": "own"}, resources=both("2")), numa_profile="volcano") == {}


def test_task_opts_in_opts_out_or_chooses_its_policy():
    def policy(asked, **options):
        return added({**PINNED, "fastpod": {"numa": asked}}, numa_profile="volcano", **options).get(VOLCANO_POLICY)

    assert policy(False) is policy("Off", numa_pods="all") is None
    assert policy(True, numa_pods="none") == "single-numa-node"
    assert policy("Best_Effort", numa_pods="none") == "best-effort"


def test_pod_is_classified_after_the_hook():
    pod_builder = builder(
        hook=lambda pod: pod.spec.containers.append(V1Container(name="added")), numa_profile="volcano"
    )
    assert "schedulerName" not in build(pod_builder, PINNED)["spec"]


def test_task_that_cannot_have_it_is_told_which_container_and_how_to_fix_it():
    with pytest.raises(PodBuildError) as caught:
        build(builder(HEAVY, numa_profile="nri"), {**PINNED, "fastpod": {"numa": True}})
    assert "init container 'fetch-dags' has no cpu limit: give it one, equal to its request" in str(caught.value)
    assert "'base'" not in str(caught.value)
    fractional = build_pod(builder(numa_profile="nri"), {**FRACTIONAL, "fastpod": {"numa": True}})
    assert "container 'base' asks for a fraction of a CPU" in fractional.warning


def test_with_no_profile_nothing_is_classified(monkeypatch):
    monkeypatch.setattr(profiles, "PodResources", None)
    assert "numa_profile is none" in build_pod(builder(), {**PINNED, "fastpod": {"numa": True}}).warning


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"numa": "tight"}, "Allowed: True, False, single-numa-node, restricted"),
        ({"nuam": 1}, "Allowed: numa"),
        ("x", "a dict"),
    ],
)
def test_wrong_value_lists_the_right_ones(settings, message):
    with pytest.raises(PodBuildError, match=message):
        build(builder(), {"fastpod": settings})
