import copy
from types import SimpleNamespace
from unittest import mock

import pytest
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator

from airflow_fastpod import compat
from tests.support.pods import HEAVY, override


@pytest.mark.every_version
def test_pod_operator_builds_the_same_pod_after_the_executor_has_run(start):
    def operator_pod():
        full = override({"name": "fixed", "labels": {"a": "b"}}, env=[{"name": "A", "value": "1"}])["pod_override"]
        operator = KubernetesPodOperator(
            task_id="t",
            name="fixed",
            namespace="n",
            random_name_suffix=False,
            pod_template_file=str(HEAVY),
            full_pod_spec=full,
        )
        before = copy.deepcopy(full)
        with mock.patch.object(KubernetesPodOperator, "hook", SimpleNamespace(is_in_cluster=False)):
            pod = compat.sanitize(operator.build_pod_request_obj())
        assert full == before
        return pod

    expected, members = operator_pod(), dict(vars(PodGenerator))
    start({"kubernetes_executor.pod_template_file": HEAVY}).launch(2, override(env=[{"name": "B"}]))
    assert operator_pod() == expected
    assert dict(vars(PodGenerator)) == members
    assert PodGenerator.reconcile_pods.__module__ == PodGenerator.__module__
