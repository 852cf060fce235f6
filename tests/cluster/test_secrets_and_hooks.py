"""Nothing that a container wrote is stored, and no rule of the user's is skipped."""

import functools
import re
from pathlib import Path

import pytest
from aiohttp import web
from airflow import settings
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from kubernetes.client import V1PodSecurityContext

from tests.support import kubelet
from tests.support.situations import ON_A_NODE, cause_of_failure, name_of


def crash_with_secrets(rig, proxy):
    (task,) = rig.launch(1, ON_A_NODE)
    proxy.rule = lambda call: web.Response(text="+ login hunter2") if call.path.endswith("/log") else None
    ending = kubelet.container(terminated={"exitCode": 3, "reason": "Error", "message": "bad password swordfish"})
    rig.move([task], "queued", {**kubelet.failed(), "containerStatuses": [ending]})
    cause = cause_of_failure(rig, task)
    rig.until_idle()
    return rig.pod_of(task), cause


def test_no_text_of_a_container_is_stored_by_default(start, proxy):
    rig = start()
    pod, cause = crash_with_secrets(rig, proxy)
    assert "Error, exit code 3" in cause
    assert f"kubectl logs -n {rig.namespace} {name_of(pod)} -c base" in cause
    everything = repr([rig.audit, rig.events, rig.seen.lines])
    assert [secret for secret in ("hunter2", "swordfish") if secret in everything] == []


def test_save_pod_output_puts_it_in_one_entry_and_nowhere_else(start, proxy):
    rig = start({"fastpod.save_pod_output": True})
    _, cause = crash_with_secrets(rig, proxy)
    assert rig.notes("pod output") == ["+ login hunter2\nTermination message: bad password swordfish"]
    assert "swordfish" not in repr([cause, rig.seen.lines])


def test_changelogs_query_finds_stored_output_and_deletes_it(start, proxy):
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    columns, rows = re.search(r"(?s)```sql\s+(SELECT .*?) (FROM log.*?);", changelog).groups()
    rig = start({"fastpod.save_pod_output": True})
    crash_with_secrets(rig, proxy)
    rig.until(lambda: rig.notes("pod output"))
    assert "hunter2" in repr(rig.sql(f"{columns} {rows}"))
    rig.sql(f"DELETE {rows}")
    assert "hunter2" not in repr(rig.sql("SELECT * FROM log"))


def forbid_root(pod):
    pod.spec.security_context = V1PodSecurityContext(run_as_non_root=True)
    return pod


@pytest.mark.every_version
@pytest.mark.parametrize("way", ["assigned", "wrapped", "generator"])
def test_what_a_plugin_puts_in_airflows_place_is_called(start_either, monkeypatch, way):
    rig = start_either()
    rig.launch()
    construct = PodGenerator.construct_pod
    if way == "generator":
        monkeypatch.setattr(PodGenerator, "construct_pod", lambda **fields: forbid_root(construct(**fields)))
    else:
        wrap = functools.wraps(settings.pod_mutation_hook) if way == "wrapped" else lambda hook: hook
        monkeypatch.setattr(settings, "pod_mutation_hook", wrap(functools.partial(forbid_root)))
    (task,) = rig.launch()
    assert rig.pod_of(task)["spec"]["securityContext"] == {"runAsNonRoot": True}
