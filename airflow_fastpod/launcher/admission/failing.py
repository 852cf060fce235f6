"""Holds the creates of one group that keep failing with the same error, so that they back off together.

One of them is tried at a time, each in its turn. Whenever one gets any other answer, two more are let go.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from airflow_fastpod.kube.errors import TransientError, WebhookError
from airflow_fastpod.launcher.admission.held import CreateCall
from airflow_fastpod.launcher.tasks import Clock
from airflow_fastpod.waits import Wait

_KEEP_EMPTY_SECONDS = 60  # longer than a call can take, so that a hold outlasts its last probe


@dataclass(eq=False)
class _Hold:
    error: TransientError
    wait: Wait
    probe_at: float
    probes: int = 1
    allowance: int = 0
    calls: deque[CreateCall] = field(default_factory=deque)
    # Labels decide whether a webhook is called, so another pod of one of these tasks would fail alike.
    task_ids: set[str] = field(default_factory=set)


class FailingCreates:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._holds: dict[str, dict[str, _Hold]] = {}  # by group, and then by error
        self._released: dict[CreateCall, _Hold] = {}

    def hold_back(self, call: CreateCall) -> Wait | None:
        """Hold a call that has not been tried, if its task's other pods need a webhook that is down."""
        if not call.failures and call not in self._released:
            for hold in self._holds.get(call.group, {}).values():
                if call.command.task_id in hold.task_ids:
                    hold.calls.append(call)
                    return hold.wait
        return None

    def failed(self, call: CreateCall, error: TransientError, wait: Wait) -> None:
        holds = self._holds.setdefault(call.group, {})
        hold = holds.setdefault(str(error), _Hold(error, wait, self._clock() + error.retry_delay(1)))
        if self._released.get(call) is hold:
            del self._released[call]
        self.answered_otherwise(call)
        hold.error, hold.wait = error, wait
        hold.calls.append(call)
        if isinstance(error, WebhookError):
            hold.task_ids.add(call.command.task_id)

    def answered_otherwise(self, call: CreateCall) -> None:
        if hold := self._released.pop(call, None):
            hold.allowance, hold.probes, hold.probe_at = hold.allowance + 2, 0, self._clock()
            hold.task_ids.clear()

    def release(self) -> list[CreateCall]:
        """Return the calls that should be tried now."""
        now, released = self._clock(), []
        for group, holds in list(self._holds.items()):
            for name, hold in list(holds.items()):
                if hold.calls and now >= hold.probe_at:
                    hold.probes += 1
                    hold.probe_at = now + hold.error.retry_delay(hold.probes)
                    released += self._take(hold, max(hold.allowance, 1))
                elif not hold.calls and now >= hold.probe_at + _KEEP_EMPTY_SECONDS:
                    del holds[name]
                hold.allowance = 0
            if not holds:
                del self._holds[group]
        return released

    def _take(self, hold: _Hold, most: int) -> list[CreateCall]:
        taken: list[CreateCall] = []
        while hold.calls and len(taken) < most:
            if not (call := hold.calls.popleft()).is_over:
                self._released[call] = hold
                taken.append(call)
        return taken
