"""Marks for tests that need a feature of a later Airflow."""

from importlib import metadata

import pytest
from packaging.version import Version

AIRFLOW = Version(metadata.version("apache-airflow-core")).release[:2]


def needs_airflow(major, minor):
    return pytest.mark.skipif((major, minor) > AIRFLOW, reason=f"needs Airflow {major}.{minor}")
