"""The one record of every launch. The launcher can die at any time, and is set going again from here.

Two rules hold throughout. Each task gets exactly one outcome, unless Airflow takes it back first. And a launch
that has lost its slot is still followed, in silence, until its pod is cleaned up.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from msgspec.structs import replace

from airflow_fastpod import messages as m
from airflow_fastpod.lifecycle import endings, rows, sightings
from airflow_fastpod.lifecycle.records import Ending, Launch, Row, Task
from airflow_fastpod.lifecycle.register import Register
from airflow_fastpod.lifecycle.states import LIVE, Event, State


class Ledger(Register):
    # What Airflow asks

    def submit(self, task: Task) -> None:
        self.withdraw(task.key)
        self.open(task, State.QUEUED)

    def adopt(self, task: Task) -> Launch:
        """Give the task a slot. `claim` or `found_no_pod` must follow."""
        self.withdraw(task.key)
        return self.open(task, State.SEEKING)

    def withdraw(self, key: Hashable, *, revoke: bool = False) -> None:
        """Free the key's slot with no outcome. A pod that has started is deleted only on revocation."""
        if launch := self.slots.pop(key, None):
            launch.holds_slot = False
            launch.doomed |= revoke
            endings.abandon(self, launch)

    # What the executor has done

    def built(self, launch: Launch, create: m.Create) -> None:
        if self.move(launch, Event.BUILT):
            launch.create = create
            self.outbox.orders.append(create)

    def unbuildable(self, launch: Launch, cause: str) -> None:
        endings.end(self, launch, Ending(cause))

    def claim(self, launch: Launch, worker: m.Worker) -> None:
        if self.move(launch, Event.FOUND):
            if earlier := self.by_uid.get(worker.pod.uid):  # the task has been away, and is back
                self.move(earlier, Event.TAKEN)
            self.attach(launch, worker.pod)
            self.send_errand(launch, m.Claim(worker.pod, worker.owner))

    def found_no_pod(self, launch: Launch) -> None:
        if launch.state is State.SEEKING:
            endings.end(self, launch, Ending("The task's scheduler died, and left no pod for it", may_relaunch=True))

    def launcher_restarted(self) -> None:
        """Order again all that is unanswered. Creates wait for a lease, which comes after a row check."""
        for launch in self.launches.values():
            if launch.create:
                self.outbox.orders.append(replace(launch.create, maybe_exists=True))
            elif isinstance(launch.errand, m.Dispose):
                self.outbox.orders.append(replace(launch.errand, check_owner=True))
            elif launch.errand:
                self.outbox.orders.append(launch.errand)
        self.compare_pods()

    def compare_pods(self) -> None:
        followed = [launch for state in (*LIVE, State.LINGERING) for launch in self.in_state(state)]
        self.outbox.orders.append(m.Compare([launch.pod for launch in followed if launch.pod]))

    # What the world says

    def apply(self, report: sightings.Sighting) -> None:
        sightings.apply(self, report)

    def advance(self, now: float) -> None:
        self.now = now
        for launch in [launch for launch, due in self.alarms.items() if due <= now]:
            del self.alarms[launch]
            if launch.state in LIVE:
                sightings.tend(self, launch)
            elif launch.state is State.CANCELLING:
                self.move(launch, Event.NOTHING_LEFT)
            elif launch.state is State.LINGERING:
                endings.stop_sidecars(self, launch)

    def needing_rows(self, *, recheck: bool = False, running_too: bool = False) -> list[Launch]:
        """The launches whose rows `apply_rows` should now be given."""
        return rows.needed(self, recheck=recheck, running_too=running_too)

    def apply_rows(self, launches: Iterable[Launch], found: Mapping[str, Row]) -> None:
        for launch in launches:
            if launch.task:
                rows.apply(self, launch, launch.task, found.get(launch.task.row_id))
