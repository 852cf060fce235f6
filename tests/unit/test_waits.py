import pytest

from airflow_fastpod.redaction import redact
from airflow_fastpod.waits import Wait, WaitReason


@pytest.mark.parametrize("detail", ["exceeded quota: q", "ends like a reason (gated)", "long " * 1000])
@pytest.mark.parametrize("reason", [WaitReason.QUOTA, WaitReason.API_ERROR])
def test_reason_survives_the_audit_log(reason, detail):
    wait = Wait.from_audit_text(redact(Wait(reason, "ns", detail).audit_text()))
    assert (wait.reason, wait.namespace, detail.startswith(wait.detail)) == (reason, "ns", True)


def test_entry_of_an_earlier_release_is_read():
    text = "The task's pod waits in namespace ns: exceeded quota: q, requested: pods=1"
    assert Wait.from_audit_text(text) == Wait(WaitReason.QUOTA, "ns", "exceeded quota: q, requested: pods=1")
