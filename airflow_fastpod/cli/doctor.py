"""`fastpod doctor` checks an installation, and says how to fix each fault."""

from __future__ import annotations

import argparse

from airflow_fastpod.cli import findings, output


def run(arguments: argparse.Namespace) -> int:
    with output.stdout_to_stderr():
        from airflow_fastpod.cli.checks import run_checks

        found = list(run_checks(arguments.template))
    return findings.show(found, as_json=arguments.json)
