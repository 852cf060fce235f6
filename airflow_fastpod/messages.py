"""What the scheduler and the launcher say to each other.

Orders go to the launcher, and reports come back. Times are `time.monotonic()`, which both processes share.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec


class _Value(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class _Message(_Value, frozen=True, tag=True):
    pass


class TaskName(NamedTuple):
    """How a pod's annotations name its task."""

    dag_id: str
    task_id: str
    run_id: str
    try_number: int
    map_index: int


class PodRef(_Value, frozen=True):
    namespace: str
    name: str
    uid: str


class Phase(IntEnum):
    """How far the task's container has come. Sidecars have no say in it."""

    WAITING = 0
    RUNNING = 1
    SUCCEEDED = 2
    FAILED = 3


class PodState(_Value, frozen=True):
    phase: Phase = Phase.WAITING
    stopped: bool = False  # no container of the pod runs, or will
    reason: str = ""  # why a container failed or waits, as one Kubernetes word
    detail: str = ""  # the same for people
    deletion_grace: int | None = None  # seconds, once the pod is being deleted

    @property
    def ended(self) -> bool:
        return self.phase >= Phase.SUCCEEDED


class Worker(_Value, frozen=True):
    """A worker pod of any scheduler, as a survey found it."""

    pod: PodRef
    version: str
    owner: str
    task: TaskName
    created: str
    state: PodState


class Timings(_Value, frozen=True):
    """Every wait that is not an option, in seconds."""

    call_deadline: float = 40  # the server gives up on a create after 34
    watch_silence: float = 70  # bookmarks come about once a minute
    row_recheck: float = 5
    lease: float = 15  # half the silence after which another scheduler adopts our tasks
    adoption_deadline: float = 10  # adoption holds row locks and delays the scheduler's own heartbeat
    late_create: float = 60  # the longest that the server works on any request
    image_pull_grace: float = 90  # the kubelet's first four pulls
    termination_slack: float = 60  # past the pod's own grace period
    stale_running: float = 30  # a worker outlives its task's row for a while, to upload logs
    token_margin: float = 30  # for the pod to be placed and Python to start
    relaunch_backoff: float = 1
    quota_patience: float = 30  # until room is reserved for a pod that smaller ones keep overtaking
    unschedulable_hold: float = 120  # about one autoscaler round
    credential_check: float = 10


# Orders


class Configure(_Message, frozen=True):
    """Always the first order."""

    owner: str
    namespaces: tuple[str, ...]  # an empty name stands for the whole cluster
    max_concurrent_requests: int
    max_requests_per_second: float
    skip_completed: bool
    wait_for_quota: bool
    quota_retries: int
    max_unschedulable: int
    delete_options: dict[str, Any]
    headers: dict[str, str]
    watch_seconds: int | None
    tcp_keepalive: tuple[int, int, int] | None  # idle, interval, count
    timings: Timings


class Connect(_Message, frozen=True):
    """How to reach the API server. Sent again whenever any of it changes."""

    host: str
    headers: dict[str, str]
    verify: bool = True
    check_hostname: bool = True
    server_name: str | None = None
    ca_file: str | None = None
    ca_data: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    file_versions: tuple[int, ...] = ()  # makes a rotated certificate a change
    proxy: str | None = None
    proxy_headers: dict[str, str] | None = None

    def __repr__(self) -> str:
        return "Connect(...)"


class Lease(_Message, frozen=True):
    """The waiting tasks are still ours. A frozen scheduler stops renewing this, and so stops launching."""

    until: float


class Create(_Message, frozen=True):
    launch: str
    namespace: str
    name: str
    body: bytes
    shape: str
    placed_alone: bool  # no other pod has a say in where it may run
    priority: int
    expires: float
    maybe_exists: bool = False

    def __repr__(self) -> str:
        return f"Create({self.launch}, {self.namespace}/{self.name})"


class Cancel(_Message, frozen=True):
    launch: str


class Action(Enum):
    DELETE = "delete"
    DELETE_UNSTARTED = "delete unless the task's container has started"
    MARK = "label as done"
    STOP = "stop the sidecars"
    FORGET = "drop further events"


class Dispose(_Message, frozen=True):
    pod: PodRef
    action: Action
    launch: str = ""
    check_owner: bool = False


class Sweep(_Message, frozen=True):
    """Dispose of a dead scheduler's pod, behind all other work, unless it has changed since the survey."""

    worker: Worker
    action: Action


class Claim(_Message, frozen=True):
    pod: PodRef
    previous_owner: str


class Survey(_Message, frozen=True):
    id: int
    leftovers: bool  # only other schedulers' finished pods, from a list that may be stale


class Compare(_Message, frozen=True):
    """List again, report every pod afresh, and account for each of these."""

    pods: list[PodRef]


class Stop(_Message, frozen=True):
    pass


# Reports


class Seen(_Message, frozen=True):
    pod: PodRef
    launch: str
    state: PodState
    by_comparison: bool = False


class Gone(_Message, frozen=True):
    uid: str
    by_comparison: bool = False


class Taken(_Message, frozen=True):
    """The pod carries another scheduler's label."""

    uid: str
    by_comparison: bool = False


class Refused(_Message, frozen=True):
    launch: str
    cause: str


class Dropped(_Message, frozen=True):
    """A create was cancelled, or its token ran out."""

    launch: str
    maybe_exists: bool


class Disposed(_Message, frozen=True):
    uid: str


class Held(_Message, frozen=True):
    launch: str
    shape: str
    reason: str


class Found(_Message, frozen=True):
    survey: int
    workers: list[Worker]


class Unauthorized(_Message, frozen=True):
    pass


class Notice(_Message, frozen=True):
    text: str


class Tally(_Message, frozen=True):
    calls: list[tuple[str, int, float]]  # method, status, seconds
    counters: dict[str, int]
    gauges: dict[str, float]


Order = Configure | Connect | Lease | Create | Cancel | Dispose | Sweep | Claim | Survey | Compare | Stop
Report = Seen | Gone | Taken | Refused | Dropped | Disposed | Held | Found | Unauthorized | Notice | Tally

_HEADER = 4
M = TypeVar("M")


def frame(batch: Sequence[Order] | Sequence[Report]) -> bytes:
    payload = msgspec.msgpack.encode(batch)
    return len(payload).to_bytes(_HEADER, "big") + payload


class Unframer(Generic[M]):
    """Turns a byte stream, cut anywhere, back into messages."""

    def __init__(self, batch_type: type[list[M]]) -> None:
        self._decoder = msgspec.msgpack.Decoder(batch_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[M]:
        self._buffer += data
        messages: list[M] = []
        while len(self._buffer) >= (end := _HEADER + int.from_bytes(self._buffer[:_HEADER], "big")):
            messages += self._decoder.decode(self._buffer[_HEADER:end])
            del self._buffer[:end]
        return messages
