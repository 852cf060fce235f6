"""The ledger's books: every open launch, indexed. States change here and nowhere else."""

from __future__ import annotations

import itertools
import random
from collections.abc import Hashable
from dataclasses import dataclass, field

from airflow_fastpod.lifecycle.records import Launch, Note, Outcome, Policy, Task
from airflow_fastpod.lifecycle.states import TRANSITIONS, Event, State
from airflow_fastpod.messages import Order, PodRef


@dataclass
class Outbox:
    orders: list[Order] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)


class Register:
    def __init__(self, policy: Policy, rng: random.Random) -> None:
        self.policy = policy
        self.rng = rng
        self.now = 0.0
        self.outbox = Outbox()
        self.launches: dict[str, Launch] = {}
        self.slots: dict[Hashable, Launch] = {}
        self.by_uid: dict[str, Launch] = {}
        self.by_state: dict[State, dict[str, Launch]] = {state: {} for state in State}
        self.alarms: dict[Launch, float] = {}
        self.suspects: set[Launch] = set()  # running, though their rows say otherwise
        # Two teams' executors in one scheduler share its job id, so the label alone does not make a pod ours.
        self.id_prefix = f"{rng.getrandbits(48):012x}-"
        self._serial = itertools.count(1)

    def take_outbox(self) -> Outbox:
        taken, self.outbox = self.outbox, Outbox()
        return taken

    def in_state(self, state: State) -> list[Launch]:
        return list(self.by_state[state].values())

    def open(self, task: Task | None, state: State) -> Launch:
        launch = Launch(f"{self.id_prefix}{next(self._serial)}", state, task, holds_slot=task is not None)
        self.launches[launch.id] = self.by_state[state][launch.id] = launch
        if task:
            self.slots[task.key] = launch
        return launch

    def move(self, launch: Launch, event: Event) -> bool:
        """False if the table has no such move. What belonged to the old state ends with it."""
        target = TRANSITIONS[launch.state].get(event)
        if target is None:
            return False
        del self.by_state[launch.state][launch.id]
        self.alarms.pop(launch, None)
        self.suspects.discard(launch)
        launch.state, launch.create, launch.errand = target, None, None
        if target is State.CLOSED:
            self.release(launch, None)
            self.detach(launch)
            del self.launches[launch.id]
        else:
            self.by_state[target][launch.id] = launch
        return True

    def release(self, launch: Launch, state: str | None, cause: str | None = None) -> None:
        """Give the task its outcome, unless it has had one."""
        if launch.holds_slot and launch.task:
            launch.holds_slot = False
            del self.slots[launch.task.key]
            self.outbox.outcomes.append(Outcome(launch.task, state, cause))

    def attach(self, launch: Launch, pod: PodRef) -> None:
        launch.pod = pod
        self.by_uid[pod.uid] = launch

    def detach(self, launch: Launch) -> None:
        if launch.pod and self.by_uid.get(launch.pod.uid) is launch:
            del self.by_uid[launch.pod.uid]
        launch.pod = None

    def send_errand(self, launch: Launch, order: Order) -> None:
        launch.errand = order
        self.outbox.orders.append(order)

    def note(self, launch: Launch, event: str, text: str) -> None:
        if launch.task:
            self.outbox.notes.append(Note(launch.task, event, text))
