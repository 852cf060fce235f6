"""The row queries that databases other than PostgreSQL get."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
from airflow.utils.db import initdb
initdb()
from airflow_fastpod.bridge.database import Database
from airflow_fastpod.pods.identity import task_name
from airflow_fastpod.sandbox.workloads import make_workload, new_job, queue_rows

dead, living = new_job("failed"), new_job()
stored, absent = make_workload("d", "stored", "r"), make_workload("d", "absent", "r")
database = Database()
assert database.read_rows([str(stored.ti.id)]) == {}
queue_rows([stored], dead)
((row_id, row),) = database.read_rows([str(stored.ti.id), str(absent.ti.id)]).items()
assert (row_id, row.state, row.job) == (str(stored.ti.id), "queued", dead)
assert database.dead_schedulers([dead, living, 99], 30) == {dead}
assert database.still_adoptable([task_name(absent.ti)]) == {task_name(stored.ti)}
"""


@pytest.mark.every_version
def test_reads_on_sqlite(tmp_path):
    environment = {**os.environ, "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{tmp_path}/airflow.db"}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
