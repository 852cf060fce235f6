"""Finds the pods of tasks whose scheduler has died."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from airflow_fastpod.lifecycle.ledger import Ledger
from airflow_fastpod.lifecycle.matching import pod_to_adopt
from airflow_fastpod.lifecycle.records import Launch, Task
from airflow_fastpod.messages import Found, Survey, TaskName, Worker


@dataclass
class Search:
    """One call of `try_adopt_task_instances`."""

    launches: dict[Launch, bool]  # whether each one's task has started
    airflow_waits: bool = True
    done: bool = False
    handed_back: list[Task] = field(default_factory=list)


class Adoption:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._ids = itertools.count(1)
        self._searches: dict[int, Search] = {}

    def begin(self, tasks: dict[Task, bool]) -> Search:
        """Give each task a slot until a complete list shows that it has no pod."""
        search = Search({self._ledger.adopt(task): started for task, started in tasks.items()})
        self._searches[survey := next(self._ids)] = search
        self._ledger.outbox.orders.append(Survey(survey, leftovers=False))
        return search

    def launcher_restarted(self) -> None:
        self._ledger.outbox.orders += (Survey(survey, leftovers=False) for survey in self._searches)

    def found(self, report: Found) -> None:
        search = self._searches.pop(report.survey, None)
        if search is None:
            return
        by_task: dict[TaskName, list[Worker]] = defaultdict(list)
        for worker in report.workers:
            by_task[worker.task].append(worker)
        for launch, started in search.launches.items():
            if launch.task is None or not launch.holds_slot:
                continue
            if pod := pod_to_adopt(by_task[launch.task.name], task_started=started):
                self._ledger.claim(launch, pod)
            elif search.airflow_waits:
                self._ledger.withdraw(launch.task.key)
                search.handed_back.append(launch.task)
            else:
                self._ledger.found_no_pod(launch)
        search.done = True
