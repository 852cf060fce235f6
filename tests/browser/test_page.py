"""The page as its users see it. Screenshots go to the folder that FASTPOD_SCREENSHOTS names."""

import os
import re
import signal
from urllib.parse import urlencode

import psutil
import pytest
import urllib3
from playwright.sync_api import expect

from airflow_fastpod.web.routes import app
from tests.browser.conftest import RUN_ID

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def screenshot(site, tmp_path):
    folder = os.environ.get("FASTPOD_SCREENSHOTS", tmp_path)
    return lambda tab, name: tab.screenshot(path=f"{folder}/{site.namespace}-{name}.png")


def open_from_the_menu(tab):
    tab.get_by_label("Browse").click()
    tab.get_by_role("menuitem", name="Pods").click()
    return tab.frame_locator("iframe")


def task_address(dag_id, task_id):
    return f"api/task?{urlencode({'dag_id': dag_id, 'task_id': task_id, 'run_id': RUN_ID})}"


def test_stranger_is_refused_on_every_route(site):
    paths = [route.path.replace("{name}", "page.js") for route in app.routes]
    assert len(paths) == 5
    for headers in ({}, {"Authorization": "Bearer forged"}, {"Cookie": "_token=forged"}):
        replies = [urllib3.request("GET", f"{site.url}/fastpod{path}", headers=headers, timeout=60) for path in paths]
        assert {reply.status for reply in replies} <= {401, 403}


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_now_shows_what_waits_and_leads_to_its_tab(site, log_in, screenshot, theme):
    tab = log_in(theme=theme)
    page = open_from_the_menu(tab)
    expect(page.get_by_role("row").filter(has_text="add nodes that fit")).to_contain_text("unschedulable")
    expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible()
    expect(page.locator("img")).to_have_count(0)
    expect(page.get_by_text("started warm in the last hour")).to_be_visible()
    expect(page.locator("html")).to_have_css("color-scheme", theme)
    expect(page.get_by_text(re.compile(r"Read \d+ s ago"))).to_be_visible()
    expect(page.get_by_text("so reasons come from the audit log")).to_have_count(0 if site.may_list_pods else 1)
    expect(page.get_by_role("columnheader", name="Idle")).to_have_count(int(site.may_list_pods))
    screenshot(tab, f"now-{theme}")

    page.get_by_role("link", name="orders.train").click()
    expect(tab).to_have_url(re.compile("/tasks/train/plugin/fastpod-task"))
    expect(page.get_by_role("definition").filter(has_text="unschedulable")).to_contain_text("node affinity/selector")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_use_sorts_filters_and_has_advice_to_copy(log_in, screenshot, theme):
    tab = log_in(theme=theme)
    tab.context.grant_permissions(["clipboard-read"])
    page = open_from_the_menu(tab)
    page.get_by_role("link", name="Use").click()
    names = page.locator("tbody a")
    expect(page.get_by_role("row").filter(has_text="orders.join")).to_contain_text("too few tries to advise")
    screenshot(tab, f"use-{theme}")
    page.get_by_role("button", name="Peak memory").click()
    expect(names).to_have_text(["orders.join", "orders.extract", "payroll.sum"])
    page.get_by_role("searchbox").fill("EXTRACT")
    expect(names).to_have_text(["orders.extract"])
    page.locator("summary").click()
    page.get_by_role("button", name="Copy").click()
    screenshot(tab, f"advice-{theme}")
    copied = {}
    exec(f"from kubernetes.client import models as k8s\n{tab.evaluate('navigator.clipboard.readText()')}", copied)
    (container,) = copied["executor_config"]["pod_override"].spec.containers
    assert 250 < int(container.resources.requests["memory"].removesuffix("Mi")) < 600


def test_tab_of_a_mapped_task_shows_its_time_and_usage(site, log_in, screenshot):
    tab = log_in()
    tab.goto(f"{site.url}/dags/orders/runs/{RUN_ID}/tasks/extract/mapped/4")
    tab.get_by_role("link", name="Pod", exact=True).click()
    page = tab.frame_locator("iframe")
    expect(page.get_by_role("definition").filter(has_text="Peak memory")).to_contain_text("request 2Gi")
    expect(page.get_by_text(re.compile(r"Pod's start: \d"))).to_be_visible()
    screenshot(tab, "task")


def test_page_refreshes_itself_and_outlasts_its_reader_and_a_slow_cluster(site, log_in, cluster):
    tab = log_in()
    tab.goto(f"{site.url}/fastpod/")
    expect(tab.get_by_text("What waits, and why")).to_be_visible()
    (reader,) = (
        each for each in psutil.Process(site.server.process.pid).children() if "web.reader" in str(each.cmdline())
    )
    cluster.api_server.process.send_signal(signal.SIGSTOP)
    try:
        reader.kill()
        expect(tab.get_by_text("The cluster is slow to list pods")).to_be_visible()
        expect(tab.get_by_role("row").filter(has_text="add nodes that fit")).to_be_visible()
    finally:
        cluster.api_server.process.send_signal(signal.SIGCONT)
    expect(tab.get_by_text("The cluster is slow to list pods")).to_have_count(0)
    tab.context.clear_cookies()
    expect(tab.get_by_role("alert")).to_contain_text("Your login has ended")


def test_user_learns_nothing_beyond_their_rights(site, log_in, screenshot):
    if not site.is_fab:
        pytest.skip("the simple manager has no rights by DAG")
    tab = log_in("orders")
    tab.goto(f"{site.url}/fastpod/")
    expect(tab.get_by_text("Only the DAGs that you may read are counted")).to_be_visible()
    screenshot(tab, "restricted")

    def get(path):
        return tab.request.get(f"{site.url}/fastpod/{path}")

    status, why = get("api/status"), get(task_address("orders", "train"))
    assert status.json()["totals"] == {"waiting": 2, "starting": 0, "running": 0}
    assert not re.search("payroll|markup|onerror|Unschedulable", status.text() + why.text())
    hidden, unknown = get(task_address("payroll", "pay")), get(task_address("payrol", "pay"))
    assert (hidden.status, hidden.text()) == (unknown.status, unknown.text())
    assert (hidden.status, get("api/usage").status, tab.request.post(f"{site.url}/fastpod/api/status").ok) == (
        403,
        403,
        False,
    )
    token = site.airflow.log_in("public")
    assert tab.request.get(f"{site.url}/fastpod/api/status", headers={"Authorization": f"Bearer {token}"}).status == 403
