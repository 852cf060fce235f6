"""`fastpod status` shows how many tasks wait, start and run, why they wait, and what holds the slots."""

from __future__ import annotations

import argparse
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_fastpod.cli import output

if TYPE_CHECKING:
    from airflow_fastpod.diagnosis.summary import Summary


def run(arguments: argparse.Namespace) -> int:
    with output.stdout_to_stderr():
        from airflow_fastpod.cli.live import LiveAirflow, read_summary, read_warm_pods

        live = LiveAirflow()
        summary, warm_pods = read_summary(live), read_warm_pods(live)
    if arguments.json:
        output.print_json({**summary.as_json(), "warm_pods": warm_pods})
    else:
        _print_tasks(summary)
        _print_queues(summary)
        _print_slots(summary)
        if warm_pods:
            _print_warm_pods(warm_pods)
    return 0


def _print_tasks(summary: Summary) -> None:
    console = output.console()
    for warning in summary.warnings + summary.usage_warnings:
        console.print(output.text(warning, "yellow"), soft_wrap=True)
    console.print("Tasks: " + ", ".join(f"{count} {state}" for state, count in summary.totals.items()), style="bold")
    if not summary.groups:
        return
    table = output.table("State", "Reason", "Namespace", "Tasks", "Oldest wait")
    for group in summary.groups:
        oldest = "" if group.oldest_wait_seconds is None else timedelta(seconds=group.oldest_wait_seconds)
        table.add_row(*map(output.text, (group.state, group.reason, group.namespace, group.tasks, oldest)))
    console.print(table)
    for group in summary.groups:
        if group.fix and (task := group.oldest_task):
            place = f" in namespace {group.namespace}" if group.namespace else ""
            index = f"[{task['map_index']}]" if task["map_index"] >= 0 else ""
            console.print(output.text(f"{group.reason}{place}: {group.detail}"), soft_wrap=True)
            console.print(output.text(f"    Oldest: {task['dag_id']}.{task['task_id']}{index}, run {task['run_id']}"))
            console.print(output.text(f"    Fix: {group.fix}"), soft_wrap=True)


def _print_queues(summary: Summary) -> None:
    if any(queue["name"] != "default" for queue in summary.queues):
        table = output.table("Queue", "Waiting", "Starting", "Running")
        for queue in summary.queues:
            table.add_row(*map(output.text, queue.values()))
        output.console().print(table)


def _print_slots(summary: Summary) -> None:
    console = output.console()
    console.print("\nSlots", style="bold")
    if not summary.schedulers:
        console.print("No Airflow scheduler has a recent heartbeat.", style="red")
    owners = [(f"Scheduler {job['job_id']} on {job['host']}", job) for job in summary.schedulers]
    owners += [(f"Pool {pool['name']}", pool) for pool in summary.pools]
    for name, usage in owners:
        limit = f"of {usage['slots']}" if usage["slots"] >= 0 else "with no limit"
        console.print(output.text(f"{name}: {usage['used']} {limit}"))
    if summary.slot_holders:
        table = output.table("Held by DAG", "Pool", "State", "Reason", "Tasks")
        for holder in summary.slot_holders:
            table.add_row(*map(output.text, holder.values()))
        console.print(table)


def _print_warm_pods(report: dict[str, Any]) -> None:
    console, (warm, cold) = output.console(), report["starts_in_last_hour"].values()
    console.print("\nWarm pods", style="bold")
    reasons = "".join(f" {count} cold: {reason}." for reason, count in cold.items())
    console.print(output.text(f"In the last hour, {warm} of {warm + sum(cold.values())} tasks started warm.{reasons}"))
    table = output.table(
        "Namespace", "Configuration", "Starting", "Idle", "Serving", "Retiring", "Held without a task", "Queue", ""
    )
    for row in report["configurations"]:
        held = ", ".join(f"{amount} {name}" for name, amount in row["requests"].items())
        table.add_row(*map(output.text, {**row, "requests": held}.values()))
    console.print(table if table.rows else "There is none now. If tasks start cold, `fastpod doctor` says why.")
    if report["foreseen"]:
        table = output.table("Foreseen: DAG", "Task", "Due", "Pod", "Role")
        for row in report["foreseen"]:
            table.add_row(*map(output.text, row.values()))
        console.print(table)
