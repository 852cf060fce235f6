import re
import runpy
from pathlib import Path

import pytest
import yaml

from airflow_fastpod import labels
from airflow_fastpod.audit_log import POD_EVENTS
from airflow_fastpod.commands import COMMANDS
from airflow_fastpod.diagnosis.fixes import FIXES
from airflow_fastpod.provider_info import EXECUTOR_PATH
from airflow_fastpod.waits import WaitReason

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_parts_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert page.read_text() == text, "run: python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_each_alert_has_a_runbook():
    (group,) = yaml.safe_load((ROOT / "deploy" / "prometheus-alerts.yaml").read_text())["groups"]
    alerts = {rule["alert"]: rule["annotations"]["runbook"] for rule in group["rules"]}
    sections = re.findall(r"^## (.*)", (ROOT / "docs" / "runbooks.md").read_text(), re.MULTILINE)
    assert alerts == {section: f"docs/runbooks.md#{section.lower()}" for section in sections}


def test_each_reason_event_and_command_is_documented():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("troubleshooting.md", "commands.md"))
    names = [*FIXES, *(reason.value for reason in WaitReason), *POD_EVENTS, *(command.name for command in COMMANDS)]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci" / "run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text()


def test_helm_values_change_only_the_schedulers_executor():
    values = yaml.safe_load((ROOT / "deploy" / "helm-values.yaml").read_text())
    assert values["executor"] == "KubernetesExecutor"
    assert values["scheduler"]["env"] == [
        {"name": "AIRFLOW__CORE__EXECUTOR", "value": f"KubernetesExecutor:{EXECUTOR_PATH}"}
    ]


def test_keys_on_live_pods_keep_their_names():
    assert (labels.LAUNCH_ANNOTATION, labels.SHAPE_ANNOTATION) == ("airflow-fastpod/launch", "airflow-fastpod/shape")
