"""`fastpod doctor`: checks an installation before the switch."""

from __future__ import annotations

import argparse

from airflow_fastpod.cli import findings, output


def run(arguments: argparse.Namespace) -> int:
    with output.stdout_to_stderr():
        from airflow_fastpod.cli.checks import examine

        found = list(examine(arguments.template))
    return findings.show(found, as_json=arguments.json)
