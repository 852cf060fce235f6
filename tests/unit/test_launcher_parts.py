import itertools
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_fastpod import messages as m
from airflow_fastpod.launcher import skip_cache
from airflow_fastpod.launcher.api import Reply
from airflow_fastpod.launcher.refusals import Refusal, classify
from airflow_fastpod.launcher.tracker import decode_pod
from airflow_fastpod.redaction import redact
from tests.support.kubelet import container, exited

QUOTA = 'pods "p" is forbidden: exceeded quota: q, requested: {}, used: x=1, limited: {}'


@pytest.mark.parametrize(
    ("status", "reason", "message", "kind"),
    [
        (403, "Forbidden", QUOTA.format("cpu=1500m,memory=1Gi", "cpu=2,memory=1024Mi"), Refusal.QUOTA_FULL),
        (403, "Forbidden", QUOTA.format("cpu=1,memory=1Gi", "cpu=2,memory=1G"), Refusal.NEVER_FITS),
        (403, "Forbidden", QUOTA.format("cpu=lots", "cpu=2"), Refusal.QUOTA_FULL),
        (403, "Forbidden", 'pods "p" is forbidden: failed quota: q: must specify cpu', Refusal.FINAL),
        (403, "", 'admission webhook "w" denied the request: ' + QUOTA.format("a=1", "a=2"), Refusal.FINAL),
        (409, "AlreadyExists", "", Refusal.NAME_TAKEN),
        (409, "Conflict", "", Refusal.PASSING),
        (404, "NotFound", 'namespaces "n" not found', Refusal.FINAL),
        (404, "", "default backend", Refusal.PASSING),
        (500, "InternalError", 'failed calling webhook "w"', Refusal.PASSING),
    ],
)
def test_refusals(status, reason, message, kind):
    assert classify(Reply(status, json.dumps({"reason": reason, "message": message}).encode()))[0] is kind


@pytest.mark.parametrize(
    ("policy", "status", "phase"),
    [
        ("Never", {"phase": "Failed", "containerStatuses": [exited(1, name="a"), exited(0, name="job")]}, "SUCCEEDED"),
        (
            "Never",
            {"phase": "Running", "containerStatuses": [exited(0, name="a"), container("job", running={})]},
            "RUNNING",
        ),
        ("Never", {"phase": "Pending", "containerStatuses": [container("job", running={})]}, "RUNNING"),
        ("Never", {"phase": "Running", "containerStatuses": [exited(2, name="job")]}, "FAILED"),
        ("OnFailure", {"phase": "Running", "containerStatuses": [exited(2, name="job")]}, "RUNNING"),
        (
            "Always",
            {"containerStatuses": [{**container("job", running={}), "lastState": exited(0)["state"]}]},
            "SUCCEEDED",
        ),
        ("Never", {"phase": "Pending", "reason": "ProviderFailed"}, "FAILED"),
        (
            "Never",
            {"phase": "Pending", "containerStatuses": [container("a", waiting={"reason": "ErrImagePull"})]},
            "WAITING",
        ),
    ],
)
def test_the_first_container_decides_whatever_its_name(policy, status, phase):
    spec = {"restartPolicy": policy, "containers": [{"name": "job"}, {"name": "a"}]}
    state = decode_pod(json.dumps({"spec": spec, "status": status})).state()
    assert state.phase is m.Phase[phase]
    assert state.reason != "ErrImagePull"


def test_failed_init_container_is_named_without_its_log():
    init = container("fetch", terminated={"exitCode": 3, "reason": "Error", "message": "password=hunter2"})
    state = decode_pod(json.dumps({"status": {"phase": "Failed", "initContainerStatuses": [init]}})).state()
    assert (state.reason, state.detail) == ("Error", "container 'fetch' ended with Error, exit code 3")


def test_skip_cache_is_bounded_in_size_and_age():
    now, counters = [0], Counter()
    cache = skip_cache.SkipCache(counters, enabled=True, clock=lambda: now[0])
    for uid in range(skip_cache.MAX_PODS + 5):
        cache.add(str(uid))
    assert (len(cache), cache.skips("0"), cache.skips("5")) == (skip_cache.MAX_PODS, False, True)
    now[0] += skip_cache.MAX_SECONDS
    assert (len(cache), cache.skips("5")) == (0, False)
    assert counters == {"skip_cache.hits": 1, "skip_cache.misses": 2}


@given(st.lists(st.integers(0, 400), max_size=6))
def test_messages_survive_a_stream_cut_anywhere(cuts):
    batches = [[m.Create("l", "n", "p", b"\0" * 99, "s", True, -1, float("inf")), m.Stop()], [m.Lease(1.5)]]
    stream, unframer = b"".join(map(m.frame, batches)), m.Unframer(list[m.Order])
    edges = [0, *sorted(cuts), None]
    received = [order for start, end in itertools.pairwise(edges) for order in unframer.feed(stream[start:end])]
    assert received == batches[0] + batches[1]


def test_redaction_hides_short_values_only_in_quotes_and_keeps_to_one_line():
    pod = {"spec": {"containers": [{"env": [{"name": "A", "value": "1"}, {"name": "B", "value": "two\nlines"}]}]}}
    assert (
        redact('1 pod, value "1",\nthen two\\nlines\0 eyJhbGci.eyJzdWIi.c2ln', pod)
        == '1 pod, value "***", then *** ***'
    )
