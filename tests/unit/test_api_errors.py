import json

import pytest

from airflow_fastpod.kube import errors

QUOTA = 'pods "p" is forbidden: exceeded quota: q, requested: {}, used: cpu=1, limited: {}'
DENIED = 'admission webhook "w" denied the request: '


def error(status, reason, message):
    return errors.error_from_reply(status, json.dumps({"reason": reason, "message": message}).encode())


@pytest.mark.parametrize(
    ("status", "reason", "message", "kind"),
    [
        (403, "Forbidden", QUOTA.format("cpu=lots", "cpu=2"), errors.QuotaError),
        (403, "Forbidden", 'pods "p" is forbidden: failed quota: q: must specify cpu', errors.RefusedError),
        (403, "Forbidden", 'pods "p" is forbidden: status unknown for quota: q', errors.TransientError),
        (403, "Forbidden", 'pods is forbidden: User "system:anonymous" cannot create', errors.UnavailableError),
        (403, "", DENIED + QUOTA.format("a=1", "a=2"), errors.RefusedError),
        (500, "", DENIED + "no", errors.PassingRefusalError),
        (429, "", DENIED + "later", errors.PassingRefusalError),
        (403, "Forbidden", 'pods is forbidden: User "a" cannot create resource "pods"', errors.MissingRightError),
        (403, "Forbidden", 'pods "p" is forbidden: not yet ready to handle request', errors.TransientError),
        (409, "AlreadyExists", "", errors.AlreadyExistsError),
        (409, "Conflict", "", errors.ConflictError),
        (404, "NotFound", 'namespaces "n" not found', errors.NotFoundError),
        (404, "", "default backend", errors.UnavailableError),
        (410, "Expired", "", errors.ExpiredError),
        (504, "Timeout", "Timeout: Too large resource version: 9, current: 1", errors.ExpiredError),
        (504, "Timeout", "request did not complete", errors.UnavailableError),
        (302, "", "", errors.UnavailableError),
        (500, "InternalError", 'Internal error occurred: failed calling webhook "w": refused', errors.WebhookError),
        (500, "InternalError", "resource quota evaluation timed out", errors.TransientError),
        (500, "", "etcdserver: request is too large", errors.RefusedError),
    ],
)
def test_each_reply_gets_its_type(status, reason, message, kind):
    assert type(error(status, reason, message)) is kind


@pytest.mark.parametrize(
    ("requested", "limited", "never_fits"),
    [("cpu=1500m,memory=1Gi", "cpu=2,memory=1024Mi", False), ("cpu=1,memory=1Gi", "cpu=2,memory=1G", True)],
)
def test_quota_refusal_says_what_is_free(requested, limited, never_fits):
    refusal = error(403, "Forbidden", QUOTA.format(requested, limited))
    assert (refusal.never_fits, refusal.free["cpu"]) == (never_fits, 1000)


def test_only_describe_gives_the_servers_words_and_it_hides_env_values():
    refusal = error(400, "", DENIED + "hunter2 is weak")
    assert str(refusal) == "HTTP 400"
    assert refusal.describe({"env": [{"name": "A", "value": "hunter2"}]}) == f"HTTP 400: {DENIED}*** is weak"
