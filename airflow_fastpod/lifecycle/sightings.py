"""What follows from the launcher's reports on a launch."""

from __future__ import annotations

from airflow_fastpod import messages as m
from airflow_fastpod.lifecycle import endings, patience
from airflow_fastpod.lifecycle.records import Ending, Launch
from airflow_fastpod.lifecycle.register import Register
from airflow_fastpod.lifecycle.states import LIVE, Event, State

Sighting = m.Seen | m.Gone | m.Taken | m.Refused | m.Dropped | m.Disposed | m.Held


def apply(books: Register, report: Sighting) -> None:
    launch = _subject(books, report)
    if launch is None:
        return
    missed = launch.pod_name if launch.state in LIVE and getattr(report, "by_comparison", False) else None
    match report:
        case m.Seen():
            _seen(books, launch, report.state)
        case m.Disposed():
            if launch.state is State.CLEANING:
                books.move(launch, Event.NOTHING_LEFT)
        case m.Gone():
            _gone(books, launch)
        case m.Taken():
            books.move(launch, Event.TAKEN)
        case _:
            _create_answered(books, launch, report)
    if missed and launch.state not in LIVE:
        books.outbox.repairs.append(f"{missed} had ended or left, unseen by the watch")


def tend(books: Register, launch: Launch) -> None:
    """Decide what a live pod, as last seen, calls for."""
    if launch.unwanted:
        endings.abandon(books, launch)
    limit = patience.give_up_at(launch, books.policy, books.now) if launch.state in LIVE else None
    if limit is None:
        books.alarms.pop(launch, None)
    elif limit[0] > books.now:
        books.alarms[launch] = limit[0]
    else:
        launch.doomed = True  # or it might start after all, beside its replacement
        endings.end(books, launch, Ending(f"{launch.pod_name} {limit[1]}", may_relaunch=True))


def _subject(books: Register, report: Sighting) -> Launch | None:
    if isinstance(report, m.Seen):
        return books.by_uid.get(report.pod.uid) or _launch_of_new_pod(books, report)
    if isinstance(report, m.Disposed | m.Gone | m.Taken):
        return books.by_uid.get(report.uid)
    return books.launches.get(report.launch)


def _launch_of_new_pod(books: Register, report: m.Seen) -> Launch | None:
    if not report.launch.startswith(books.id_prefix):
        return None
    launch = books.launches.get(report.launch)
    if launch is None or launch.state not in (State.CREATING, State.CANCELLING, State.HALTED):
        # A create that landed long after it had timed out, or a pod that was given back.
        launch = books.open(None, State.CANCELLING)
        launch.unwanted = launch.maybe_foreign = True
    books.attach(launch, report.pod)
    return launch


def _seen(books: Register, launch: Launch, state: m.PodState) -> None:
    if state.phase < launch.seen.phase or (launch.seen.stopped and not state.stopped):
        return  # a list can be older than the watch
    launch.seen = state
    if launch.state is State.LINGERING:
        if state.stopped or state.deletion_grace is not None:
            endings.clean_up(books, launch)
    elif state.phase is m.Phase.FAILED:
        may_relaunch = state.reason not in books.policy.no_relaunch_reasons
        endings.end(books, launch, Ending(f"{launch.pod_name} failed: {state.detail}", may_relaunch))
    elif state.ended:
        endings.end(books, launch, Ending())
    else:
        books.move(launch, Event.POD_STARTED if state.phase is m.Phase.RUNNING else Event.POD_WAITING)
        if launch.state in LIVE:
            tend(books, launch)


def _gone(books: Register, launch: Launch) -> None:
    ending = Ending(f"{launch.pod_name} was deleted before its task ended", may_relaunch=True)
    books.detach(launch)
    if not endings.end(books, launch, ending) and launch.state is not State.ENDED:
        books.move(launch, Event.NOTHING_LEFT)


def _create_answered(books: Register, launch: Launch, report: m.Refused | m.Dropped | m.Held) -> None:
    if launch.state is State.CANCELLING:
        if isinstance(report, m.Refused) or (isinstance(report, m.Dropped) and not report.maybe_exists):
            books.move(launch, Event.NOTHING_LEFT)
    elif launch.state is not State.CREATING or launch.task is None:
        return
    elif isinstance(report, m.Refused):
        endings.end(books, launch, Ending(report.cause))
    elif isinstance(report, m.Dropped):
        endings.expire(books, launch)
    elif not launch.task.told_of_wait:
        launch.task.told_of_wait = True
        books.note(launch, "pod waiting", report.reason)
