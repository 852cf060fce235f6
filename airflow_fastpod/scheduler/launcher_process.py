"""One launcher process, and a channel to it on which the scheduler can never block."""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from airflow_fastpod.protocol import Command, FrameDecoder, Report, Stop, encode_frame

_STOP_SECONDS = 4
_READ_BYTES = 1 << 18


class LauncherProcess:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)  # whatever default timeout a plugin has set
        with theirs:
            # A fresh interpreter: a fork would inherit database sockets, signal handlers and Airflow's memory.
            self._process = subprocess.Popen(
                [sys.executable, "-m", "airflow_fastpod.launcher", str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env={**os.environ, "PYTHONPATH": _import_path()},
            )
        self.pid = self._process.pid
        self._outgoing: queue.SimpleQueue[bytes | bytearray] = queue.SimpleQueue()
        self._incoming: deque[bytes] = deque()
        self._arrived = threading.Event()
        self._decoder: FrameDecoder[Report] = FrameDecoder(list[Report])
        self._threads = [
            threading.Thread(target=self._write, name="fastpod-commands", daemon=True),
            threading.Thread(target=self._read, name="fastpod-reports", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def send(self, commands: Sequence[Command]) -> None:
        if commands:
            self._outgoing.put(encode_frame(commands))

    def receive(self, wait: float = 0) -> list[Report]:
        if wait:
            self._arrived.wait(wait)
            self._arrived.clear()
        if not self._incoming:
            return []
        return self._decoder.feed(b"".join([self._incoming.popleft() for _ in range(len(self._incoming))]))

    def stop(self) -> None:
        """Stop the launcher, after giving it a moment to finish cleaning up."""
        self.send([Stop()])
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._outgoing.put(b"")
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._socket.close()

    # Each thread makes one long system call a batch, so a busy interpreter lock hardly slows them.

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._outgoing.get():
                self._socket.sendall(data)

    def _read(self) -> None:
        # Not recv(): it shrinks a large block each time, which fragments this thread's heap without end.
        buffer = memoryview(bytearray(_READ_BYTES))
        with contextlib.suppress(OSError):
            while size := self._socket.recv_into(buffer):
                self._incoming.append(bytes(buffer[:size]))
                self._arrived.set()


def _import_path() -> str:
    """Return a PYTHONPATH that gives the launcher this copy of the package, even one found by a relative path."""
    inherited = [str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    home = Path(__file__).absolute().parents[2]
    installed = home.name in ("site-packages", "dist-packages")
    return os.pathsep.join(inherited if installed else [*inherited, str(home)])
