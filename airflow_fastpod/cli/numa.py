"""`fastpod numa` shows which nodes can take a task's pod on one NUMA zone, and why the others cannot."""

from __future__ import annotations

import argparse
from typing import Any

from airflow_fastpod.cli import output

_BLOCKED = {
    "airflow": "Airflow's own workers block it",
    "airflow and others": "Airflow's workers and other foreign pods block it",
    "others": "foreign pods block it, none of them Airflow's",
}


def run(arguments: argparse.Namespace) -> int:
    with output.stdout_to_stderr():
        from airflow_fastpod.cli.numa_report import build_report

        report = build_report(arguments)
    if arguments.json:
        output.print_json(report)
    else:
        _print(report)
    return int(not all(pod["nodes"] for pod in report["pods"].values()))


def _print(report: Any) -> None:
    console = output.console()
    zones = output.table("Node", "Policy, scope", "Zone", "Free", title="Zones")
    cache = output.table(
        "Node", "Foreign: all", "none", "only exclusive", "Topology data", "Verdict", title="Foreign pods"
    )
    fits = output.table("Pod of", "Node", "Fits", "Why", title="Fit")
    for node in report["nodes"]:
        name = node["node"] + (" (cordoned)" if node["cordoned"] else "")
        policy = f"{node['policy']}, {node['scope']}" if node["policy"] else "no topology object"
        for zone, free in node["free"].items() or [("", {})]:
            amounts = ", ".join(f"{resource} {amount}" for resource, amount in free.items())
            zones.add_row(*map(output.text, (name, policy, zone, amounts)))
        counts = [f"{pods['count']} ({pods['airflow_workers']} Airflow)" for pods in node["foreign_pods"].values()]
        freshness = {None: "no fingerprint", True: "stale", False: "fresh"}[node["stale"]]
        freshness += f" ({node['fingerprint_method']})" if node["stale"] is not None else ""
        cache.add_row(*map(output.text, (name, *counts, freshness, _BLOCKED.get(node["blocked_by"], "not blocked"))))
    for subject in report["pods"]:
        for node in report["nodes"]:
            fit = node["fit"][subject]
            verdict = output.text("yes", "green") if fit["fits"] else output.text("no", "red")
            fits.add_row(output.text(subject), output.text(node["node"]), verdict, output.text(fit["why"]))
    console.print(zones, fits, cache)
    console.print(output.text(f"Scheduler {report['scheduler']}, foreign-pod detection {report['foreign_pods_mode']}."))
    for subject, pod in report["pods"].items():
        pinned = ", ".join(f"{count} for {name}" for name, count in pod["pinned_cpus"].items()) or "none"
        places = f"Can go to {', '.join(pod['nodes'])}." if pod["nodes"] else "No node can take it now."
        lines = [f"{subject}: {pod['qos_class']}, scheduler {pod['scheduler']}, pinned CPUs: {pinned}. {places}"]
        console.print(output.text("\n  ".join(lines + pod["remarks"])), soft_wrap=True)
