import pytest

from airflow_fastpod.devtools.sandbox.processes import free_port
from airflow_fastpod.provider_info import EXECUTOR_PATH
from tests.support.commands import assert_lines, findings, run
from tests.support.waiting import wait_for

ROOMY = {
    "core.parallelism": 256,
    "core.max_active_tasks_per_dag": 256,
    "scheduler.max_tis_per_query": 128,
}


def doctor(airflow, *arguments):
    return run("fastpod", "doctor", *arguments, environment=airflow.environment)


@pytest.mark.every_version
def test_sound_installation(install, cluster, namespace):
    airflow = install(
        "", {**ROOMY, "fastpod.warm_pods": 2, "logging.logging_config_class": "airflow_fastpod.task_log.LOGGING_CONFIG"}
    )
    airflow.run_commands(["pools", "set", "default_pool", "256", ""])
    result = doctor(airflow)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("Skipped: 2. Faults: 0. Warnings: 0.\n")  # quotas, and the claim
    assert "it then needs this package too" in result.stdout
    assert "the default template can start warm" in result.stdout
    assert "accepts a worker pod" in result.stdout
    assert cluster.admin.pods(namespace) == []


def test_faults_name_their_namespace_and_fix(install, cluster, namespace, new_namespace, tmp_path):
    limited = new_namespace()
    role = {"rules": [{"apiGroups": [""], "resources": ["pods", "pods/log"], "verbs": ["create", "get", "list"]}]}
    cluster.admin.call("PATCH", f"/apis/rbac.authorization.k8s.io/v1/namespaces/{limited}/roles/pod-launcher", role)
    (tmp_path / "pod.yaml").write_text("spec:\n  restartPolicy: Never\n  containers:\n  - name: base\n    picture: x\n")
    settings = {
        **ROOMY,
        "core.executor": f"KubernetesExecutor,{EXECUTOR_PATH}",
        "kubernetes_executor.multi_namespace_mode": True,
        "kubernetes_executor.multi_namespace_mode_namespace_list": f"{namespace},{limited}",
    }
    airflow = install("", settings)
    (airflow.home / "airflow.cfg").write_text("[fastpod]\nWait_For_Qouta = no\n[fast_pod]\nskip_completed = no\n")
    result = doctor(airflow, "--json", "--template", tmp_path / "pod.yaml")
    assert result.returncode == 1
    assert_lines(
        findings(result, "fault"),
        "would handle each other's pods",
        f"in namespace {limited}, cannot patch, watch, delete pods bind the scheduler's account",
        f"in namespace {namespace}, the API server refuses a worker pod",
        f"in namespace {limited}, the API server refuses a worker pod",
    )
    assert "spec.containers[0].image: Required value" in findings(result, "fault")[-1]
    assert_lines(
        findings(result, "skipped"),
        "install this package on the API server",
        f"quotas: in namespace {namespace}, they cannot be read",
        f"quotas: in namespace {limited}, they cannot be read",
    )
    assert_lines(
        findings(result, "warning"),
        "Did you mean 'wait_for_quota'?",
        "[fast_pod] is ignored. Did you mean 'fastpod'?",
        "line 5: spec.containers[0].picture is not a pod field, and is ignored.",
        f"in namespace {limited}, cannot list events",
        "default_pool has 128 slots",
    )


def test_misspelt_field_is_a_fault(install, tmp_path):
    (tmp_path / "pod.yaml").write_text("spec:\n  containers:\n  - name: base\n    imge: x\n")
    result = doctor(install("", ROOMY), "--json", "--template", tmp_path / "pod.yaml")
    assert result.returncode == 1
    assert_lines(findings(result, "fault"), "line 4: spec.containers[0].imge is not a pod field. Did you mean 'image'?")


def test_stock_installation_with_a_small_quota_and_shipped_limits(install, cluster, namespace):
    cluster.admin.add_quota(namespace, {"pods": "5"})
    wait_for(lambda: cluster.admin.quota(namespace).get("used"))
    airflow = install(
        "", {"core.executor": "KubernetesExecutor", "kubernetes_executor.config_file": cluster.admin_kubeconfig}
    )
    result = doctor(airflow, "--json")
    assert result.returncode == 0
    assert_lines(
        findings(result, "warning"),
        "is still KubernetesExecutor",
        f"in namespace {namespace}, quota has room for 5 workers, parallelism is 32, and the rest wait",
        "parallelism is 32",
        "max_active_tasks_per_dag is 16",
        "max_tis_per_query is 16",
    )


@pytest.mark.parametrize("case", ["option", "no-file", "token", "unreachable", "certificate", "class"])
def test_what_would_stop_the_executor(install, cluster, case):
    config = "kubernetes_executor.config_file"
    settings, words = {
        "option": ({}, "numa_pods cannot be 'some'"),
        "no-file": ({config: cluster.folder / "missing"}, "credentials cannot be loaded"),
        "certificate": ({"kubernetes_executor.ssl_ca_cert": __file__}, "test_doctor.py cannot be used"),
        "class": ({"core.executor": "airflow_fastpod.FastpodExecutor"}, "cannot load airflow_fastpod.Fastpod"),
        "token": ({config: cluster.kubeconfig(token="hunter2")}, "HTTP 401"),
        "unreachable": ({config: cluster.kubeconfig(port=free_port())}, "Cannot reach the API server"),
    }[case]
    airflow = install("", settings)
    if case == "option":
        (airflow.home / "airflow.cfg").write_bytes(b"[FastPod]\r\nNUMA_Pods = some\r\n")
    result = doctor(airflow, "--json")
    assert result.returncode == 1
    assert_lines(findings(result, "fault"), words)
    assert "hunter2" not in result.stdout + result.stderr


def test_doctor_and_diff_name_a_container_that_cannot_be_measured(install, tmp_path):
    template = tmp_path / "pod.yaml"
    template.write_text("spec: {restartPolicy: Never, containers: [{name: base, image: airflow, command: [/start]}]}")
    dags = "from airflow.sdk import DAG, BaseOperator\nwith DAG('etl'): BaseOperator(task_id='load')"
    airflow = install(dags, {"fastpod.measure_usage": True})
    assert "usage: tasks of the default template are measured " in findings(doctor(airflow, "--json"), "ok")
    warnings = findings(doctor(airflow, "--template", template, "--json"), "warning")
    assert any(each.startswith("usage: no task of the default template is measured") for each in warnings)
    diff = run("fastpod", "diff", "--template", template, "--json", environment=airflow.environment)
    assert_lines(findings(diff, "warning"), "etl.load: it is not measured")
