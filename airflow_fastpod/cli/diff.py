"""`fastpod diff` builds every task's pod both ways, and shows any difference from stock."""

from __future__ import annotations

import argparse

from airflow_fastpod.cli import findings, output


def run(arguments: argparse.Namespace) -> int:
    with output.stdout_to_stderr():
        from airflow_fastpod.cli.comparison import Comparison
        from airflow_fastpod.cli.local_airflow import LocalAirflow

        local = LocalAirflow(arguments.template)
        tasks, import_errors = local.read_dags(arguments.dags, arguments.dag)
        comparison = Comparison(local, local.connect() if arguments.dry_run else None)
        found = [
            findings.Finding("fault", name, f"cannot be imported, so its tasks are not compared. {error}")
            for name, error in import_errors.items()
        ]
        found += [finding for task in tasks for finding in comparison.check(task)]
        found += [findings.Finding("warning", "settings", warning) for warning in local.warnings]
    headline = f"{comparison.same} of {len(tasks)} tasks get the same pod as with stock. "
    if local.settings.options.warm_pods:
        headline += f"{comparison.warm} can start warm. "
    if arguments.dry_run:
        headline += f"Dry runs: {comparison.dry_runs}. "
    facts = {"tasks": len(tasks), "same": comparison.same, "warm": comparison.warm, "dry_runs": comparison.dry_runs}
    return findings.show(found, as_json=arguments.json, headline=headline, **facts)
