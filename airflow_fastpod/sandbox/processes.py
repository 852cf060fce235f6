"""Starts the sandbox's programs, and sees to it that none outlives us."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

from airflow_fastpod.errors import FastPodError

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)
_ports_given: set[int] = set()


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def die_with_parent() -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Program:
    def __init__(self, command: Sequence[object], log: Path, **popen: Any) -> None:
        self.log = log
        with log.open("ab") as output:
            popen = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **popen}
            # Its own session, so that Ctrl-C reaches only us, and we stop things in order.
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                [str(part) for part in command], start_new_session=True, preexec_fn=die_with_parent, **popen
            )

    def failure(self, what: str) -> FastPodError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-25:])
        return FastPodError(f"{self.log.stem} {what}. The end of its log:\n{tail}")

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise self.failure(f"ended with code {self.process.returncode}")

    def wait_until(self, condition: Callable[[], T], what: str, seconds: float = 120) -> T:
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            self.check_alive()
            if time.monotonic() > deadline:
                raise self.failure(f"did not {what} within {seconds:.0f} s")
            time.sleep(0.1)
        return result

    def finish(self) -> None:
        if self.process.wait():
            raise self.failure(f"ended with code {self.process.returncode}")

    def stop(self, first: signal.Signals = signal.SIGKILL) -> None:
        """End it with all that it started. The sandbox holds nothing worth a slow shutdown."""
        family = []
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.send_signal(first)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            self.process.kill()
            self.process.wait()
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()


class Workspace(contextlib.ExitStack):
    """A private folder and the programs that run in it. Leaving the `with` block ends and removes them all."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = self.new_folder()

    def new_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="fastpod-"))
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def run(
        self, name: str, command: Sequence[object], *, stop_with: signal.Signals = signal.SIGKILL, **popen: Any
    ) -> Program:
        program = Program(command, self.folder / f"{name}.log", **{"cwd": self.folder, **popen})
        self.callback(program.stop, stop_with)
        return program

    def __exit__(self, *details: Any) -> bool:
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not cut clean-up short
        try:
            return bool(super().__exit__(*details))
        finally:
            signal.signal(signal.SIGINT, previous)


def interrupt_on_termination() -> None:
    """Make `kill`, and a closed terminal, clean up as Ctrl-C does."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a shell's background job starts deaf to SIGINT
        signal.signal(number, signal.default_int_handler)


def clean_environment() -> dict[str, str]:
    """Our environment, without what would point the sandbox at the user's own Airflow, cluster or proxy."""
    foreign = ("AIRFLOW", "_AIRFLOW", "KUBECONFIG", "KUBERNETES_", "ETCD", "PG")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    direct = ",".join(filter(None, ["127.0.0.1", "localhost", os.environ.get("no_proxy")]))
    return {**environment, "NO_PROXY": direct, "no_proxy": direct}
