import os
import re
import signal
import subprocess

import psutil
import urllib3

from airflow_fastpod.sandbox.processes import clean_environment
from tests.support.commands import BIN, run

FAILING_DAG = """
from airflow.sdk import dag, task

@dag(schedule="@daily")
def mine():
    @task
    def broken():
        raise ValueError("[bold]not markup[/bold]")

    broken()

mine()
"""


def test_demo_runs_the_examples_to_success():
    result = run("fastpod", "demo")
    assert result.returncode == 0, result.stdout + result.stderr
    # One pod more each for the retry, the deferral and the sensor.
    assert "14 of 14 tasks ended as expected. 17 pods created, 0 left." in result.stdout
    assert re.search(r"fails_once\s+success\s+2", result.stdout)
    assert "pod waiting: The task's pod waits in namespace airflow: exceeded quota" in result.stdout


def test_own_dags_a_kept_ui_and_ctrl_c(tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "mine.py").write_text(FAILING_DAG)
    command = [BIN / "fastpod", "demo", "--dags", tmp_path / "dags", "--keep"]
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE, text=True) as demo:
        try:
            printed = ""
            while "Press Ctrl-C" not in printed and (line := demo.stdout.readline()):
                printed += line
            assert "mine.broken raised ValueError: [bold]not markup[/bold]" in printed
            assert urllib3.request("GET", re.search(r"http://\S+", printed)[0]).status == 200
            family = psutil.Process(demo.pid).children(recursive=True)
            folders = {member.cwd() for member in psutil.Process(demo.pid).children()}
            sockets = [item for member in family if member.is_running() for item in member.net_connections()]
            assert {item.laddr.ip for item in sockets if item.status == "LISTEN"} == {"127.0.0.1"}
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 1
        finally:
            demo.terminate()
    assert not [member for member in psutil.wait_procs(family, 5)[1] if member.status() != psutil.STATUS_ZOMBIE]
    assert not any(map(os.path.exists, folders))


def test_folder_that_is_none():
    result = run("fastpod", "demo", "--dags", __file__)
    assert (result.returncode, result.stderr) == (2, f"fastpod: --dags: {__file__} is not a folder.\n")
