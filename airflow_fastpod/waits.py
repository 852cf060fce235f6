"""The reasons for which a task's pod can wait, and the audit-log text that records one."""

from __future__ import annotations

import re
from enum import Enum

import msgspec

_AUDIT_TEXT = re.compile(r"The task's pod waits in namespace (\S*): (.*?)(?: \(([a-z_]+)\))?", re.DOTALL)
_LONGEST_DETAIL = 1800  # leaves room for the reason within the length to which all outgoing text is cut


class WaitReason(str, Enum):
    """Why a task has not started. The values appear in audit entries, metrics and `--json` output."""

    # The pod does not exist yet.
    LAUNCHING = "launching"  # it waits for its turn to be created, and nothing is wrong
    QUOTA = "quota"
    MISSING_RIGHT = "missing_right"
    API_UNAVAILABLE = "api_unavailable"
    API_ERROR = "api_error"  # the server answers with an error that may pass, as when a webhook is down
    # The pod exists, and has no node.
    UNSCHEDULABLE = "unschedulable"
    NO_SCHEDULER = "no_scheduler"
    GATED = "gated"
    # The pod has a node.
    PULLING_IMAGE = "pulling_image"
    MOUNTING_VOLUME = "mounting_volume"
    INIT_CONTAINER = "init_container"
    CONTAINER_ERROR = "container_error"
    STARTING = "starting"


class Wait(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Why a task waits, in which namespace, and what Kubernetes says about it."""

    reason: WaitReason
    namespace: str
    detail: str

    def audit_text(self) -> str:
        """Return the text of the `pod waiting` entry in the task's audit log."""
        return (
            f"The task's pod waits in namespace {self.namespace}: {self.detail[:_LONGEST_DETAIL]} ({self.reason.value})"
        )

    @classmethod
    def from_audit_text(cls, text: str) -> Wait | None:
        """Read a `pod waiting` entry back. Return None if the text is not one."""
        if not (match := _AUDIT_TEXT.fullmatch(text)):
            return None
        namespace, detail, reason = match.groups()
        # An entry without a reason is from a release that wrote them for only these two.
        reason = reason or ("quota" if "exceeded quota" in detail else "unschedulable")
        return cls(WaitReason(reason), namespace, detail) if reason in {each.value for each in WaitReason} else None
