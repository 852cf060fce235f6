import pytest

from airflow_fastpod.pods.validation import executor_config_warnings, invalid_names, invalid_quantities


def pod(metadata=None, **container):
    return {
        "metadata": {"name": "a.b-1", "namespace": "default", **(metadata or {})},
        "spec": {"containers": [{"name": "base", **container}]},
    }


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("pod_overide", "pod_override"),
        ("podOverride", "pod_override"),
        ("POD_OVERRIDE", "pod_override"),
        ("pod_template", "pod_template_file"),
        ("fast_pod", "fastpod"),
    ],
)
def test_misspelt_key_is_named_with_the_one_that_was_meant(key, meant):
    assert executor_config_warnings({key: 1}) == [
        f"executor_config has the key {key!r}, which is ignored. Did you mean {meant!r}?"
    ]


@pytest.mark.parametrize("config", [None, "text", {"pod_override": 1, "fastpod": 1}, {"memory": 1, "cpu": 1, 7: 1}])
def test_known_keys_and_those_of_other_executors_get_no_warning(config):
    assert executor_config_warnings(config) == []


@pytest.mark.parametrize(("value", "hint"), [("4GB", "4Gi"), ("512 mb", "512Mi"), ("1GiB", "1Gi"), ([1], None)])
def test_invalid_quantity_is_named_with_its_field_and_value(value, hint):
    (problem,) = invalid_quantities(pod(resources={"requests": {"cpu": 0.5, "memory": value}}))
    assert problem.startswith(f"spec.containers[0].resources.requests.memory is {value!r}")
    assert problem.endswith(f"Did you mean '{hint}'?" if hint else "4Gi.")


def test_valid_pod_has_no_problems():
    valid = pod({"labels": {"a": "", "b": "Run_1.x"}}, resources={"limits": {"memory": "4G", "cpu": 2, "x/y": "1e3"}})
    assert invalid_quantities(valid) + invalid_names(valid) == []


@pytest.mark.parametrize(
    ("invalid", "field"),
    [
        (pod({"name": "My_Pod"}), "metadata.name is 'My_Pod'"),
        (pod({"name": "a" * 254}), "metadata.name"),
        (pod({"namespace": "a.b"}), "metadata.namespace"),
        (pod(name="Base"), "spec.containers[0].name"),
        (pod({"labels": {"owner": "a@b"}}), "metadata.labels.owner is 'a@b'"),
    ],
)
def test_invalid_name_is_named_with_its_field(invalid, field):
    (problem,) = invalid_names(invalid)
    assert problem.startswith(field)
