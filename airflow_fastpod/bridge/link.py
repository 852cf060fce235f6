"""Keeps a launcher running and supplied with credentials."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from airflow_fastpod.bridge.credentials import CredentialKeeper
from airflow_fastpod.bridge.launcher_process import LauncherProcess
from airflow_fastpod.messages import Configure, Order, Report

_RESTART_SECONDS = 1.0  # so that a launcher which cannot start does not keep the scheduler busy
_SILENCE_SECONDS = 60.0  # even an idle launcher reports every ten


class Link:
    process: LauncherProcess
    _silent_for: float
    _listened_at: float

    def __init__(self, config: Configure, credentials: CredentialKeeper, warn: Callable[[str], None]) -> None:
        self.credentials = credentials
        self._config = config
        self._warn = warn
        self._lock = threading.Lock()  # or new credentials could go to a launcher that has just been replaced
        self._spawn()
        credentials.start(on_change=lambda connection: self.send([connection]))

    def send(self, orders: Sequence[Order]) -> None:
        with self._lock:
            self.process.send(orders)

    def receive(self, wait: float = 0) -> list[Report]:
        reports = self.process.receive(wait)
        now = time.monotonic()
        # Only time in which we were listening counts: the whole machine may have been paused.
        self._silent_for = 0.0 if reports else self._silent_for + min(now - self._listened_at, 5)
        self._listened_at = now
        return reports

    def restart_if_dead(self) -> bool:
        """True if there is a new launcher, which knows nothing of earlier orders."""
        exit_code = self.process.exit_code
        if exit_code is None and self._silent_for < _SILENCE_SECONDS:
            return False
        if time.monotonic() - self._started_at < _RESTART_SECONDS:
            return False
        fate = "has stopped answering" if exit_code is None else f"ended with code {exit_code}"
        self._warn(f"The launcher (pid {self.process.pid}) {fate}. Starting another.")
        self.process.kill()
        self._spawn()
        return True

    def close(self) -> None:
        self.credentials.stop()
        self.process.stop()

    def _spawn(self) -> None:
        self._started_at = self._listened_at = time.monotonic()
        self._silent_for = 0.0
        with self._lock:
            self.process = LauncherProcess()
            self.process.send([self._config, self.credentials.connection])
