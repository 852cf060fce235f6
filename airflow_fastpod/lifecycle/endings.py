"""The ways in which a launch ends, and what is then done with its pod."""

from __future__ import annotations

from airflow_fastpod.lifecycle.records import Ending, Launch
from airflow_fastpod.lifecycle.register import Register
from airflow_fastpod.lifecycle.states import Event, State
from airflow_fastpod.messages import Action, Cancel, Dispose


def end(books: Register, launch: Launch, ending: Ending) -> bool:
    """A launch that holds a slot now waits for its row. False if it had ended before."""
    if not books.move(launch, Event.OVER):
        return False
    launch.ending = ending
    if not launch.holds_slot:
        clean_up(books, launch)
    return True


def expire(books: Register, launch: Launch) -> None:
    if books.move(launch, Event.TOKEN_OLD):
        text = "No pod could be created while the task's token was good. Airflow's queued timeout takes over."
        books.note(launch, "pod launch expired", text)


def abandon(books: Register, launch: Launch) -> None:
    """Its task no longer wants it. May be called again at each sighting."""
    launch.unwanted = True
    moved = stop_creating(books, launch, Event.REVOKED if launch.doomed else Event.WITHDRAWN)
    if launch.state is State.ENDED:
        clean_up(books, launch)
    elif moved and launch.state is State.CLEANING:
        _dispose(books, launch, Action.DELETE, check_owner=True)
    elif launch.state is State.PENDING and launch.errand is None:
        # The watch may lag, so the launcher looks at the pod first.
        _dispose(books, launch, Action.DELETE_UNSTARTED, check_owner=True)


def stop_creating(books: Register, launch: Launch, event: Event) -> bool:
    moved = books.move(launch, event)
    if moved and launch.state is State.CANCELLING:
        timings = books.policy.timings
        books.outbox.orders.append(Cancel(launch.id))
        books.alarms[launch] = books.now + timings.call_deadline + timings.late_create
    return moved


def clean_up(books: Register, launch: Launch) -> None:
    if launch.pod is None:
        books.move(launch, Event.NOTHING_LEFT)
        return
    if launch.seen.deletion_grace is not None:
        action = Action.FORGET
    elif launch.doomed:
        action = Action.DELETE
    elif not launch.seen.stopped:
        if books.move(launch, Event.SIDECARS_LEFT):
            books.alarms[launch] = books.now + books.policy.sidecar_grace
        return
    else:
        action = Action.MARK if _keeps_pod(books, launch) else Action.DELETE
    if books.move(launch, Event.DISPOSE):
        _dispose(books, launch, action)


def stop_sidecars(books: Register, launch: Launch) -> None:
    if _keeps_pod(books, launch):
        _dispose(books, launch, Action.STOP)  # it is marked once it is seen to have stopped
    elif books.move(launch, Event.DISPOSE):
        _dispose(books, launch, Action.DELETE, check_owner=True)


def _keeps_pod(books: Register, launch: Launch) -> bool:
    return books.policy.keeps_pod(failed=launch.ending.failure is not None)


def _dispose(books: Register, launch: Launch, action: Action, *, check_owner: bool = False) -> None:
    if launch.pod:
        books.send_errand(launch, Dispose(launch.pod, action, launch.id, check_owner or launch.maybe_foreign))
