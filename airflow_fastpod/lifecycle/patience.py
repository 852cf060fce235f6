"""How long a live pod in trouble is waited for."""

from __future__ import annotations

from airflow_fastpod.lifecycle.records import Launch, Policy
from airflow_fastpod.messages import Phase

_PULL_FAILED = "ErrImagePull"
_MAX_RELAUNCH_DELAY = 30.0


def give_up_at(launch: Launch, policy: Policy, now: float) -> tuple[float, str] | None:
    """When to give up on the pod if it stays as last seen, and why. Notes when its trouble began."""
    seen = launch.seen
    if seen.deletion_grace is not None:
        if launch.deleting_since is None:
            launch.deleting_since = now
        deadline = launch.deleting_since + seen.deletion_grace + policy.timings.termination_slack
        return deadline, "was deleted, and stayed Terminating past its grace period; its node may be lost"
    if seen.phase is not Phase.WAITING:
        return None
    cause = f"cannot start: {seen.detail}"
    fatal = seen.reason in policy.fatal_waiting_reasons
    # The kubelet's own throttle is no fault of the image.
    if fatal and seen.reason == _PULL_FAILED and "pull QPS exceeded" in seen.detail:
        return None
    if seen.reason not in (_PULL_FAILED, "ImagePullBackOff"):
        return (now, cause) if fatal else None
    # The kubelet swings between these two reasons, and a registry's bad minute passes.
    if fatal and launch.pull_failing_since is None:
        launch.pull_failing_since = now
    if launch.pull_failing_since is None:
        return None
    return launch.pull_failing_since + policy.timings.image_pull_grace, cause


def relaunch_delay(earlier_relaunches: int, policy: Policy, jitter: float) -> float:
    """A node that turned a pod away is likely to be chosen again, so give it time. `jitter` is in [0, 1)."""
    delay = min(policy.timings.relaunch_backoff * 2.0 ** min(earlier_relaunches, 16), _MAX_RELAUNCH_DELAY)
    return delay * (1 + jitter)
