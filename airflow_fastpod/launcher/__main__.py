"""The launcher process: `python -m airflow_fastpod.launcher SOCKET_FD PARENT_PID`."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import signal
import socket
import sys
from typing import cast

import uvloop

from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.service import Service
from airflow_fastpod.messages import Configure, Connect, Order, Stop, Unframer

_TICK_SECONDS = 0.5
_CLEAN_UP_SECONDS = 1.0


class _Channel(asyncio.Protocol):
    def __init__(self) -> None:
        self.service: Service | None = None
        self.stopping = asyncio.Event()
        self.clean_up_seconds = 0.0
        self._unframer: Unframer[Order] = Unframer(list[Order])
        self._config: Configure | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._reporter = Reporter(cast("asyncio.WriteTransport", transport))

    def data_received(self, data: bytes) -> None:
        # An exception here closes the channel. The scheduler then starts a new launcher, and loses nothing.
        for order in self._unframer.feed(data):
            if isinstance(order, Stop):
                self.clean_up_seconds = _CLEAN_UP_SECONDS
                self.stopping.set()
            elif self.service:
                self.service.obey(order)
            elif isinstance(order, Configure):
                self._config = order
            elif self._config and isinstance(order, Connect):
                self.service = Service(self._config, order, self._reporter)

    def connection_lost(self, exc: Exception | None) -> None:
        self.stopping.set()


async def _serve(descriptor: int, parent: int) -> None:
    channel = _Channel()
    await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=socket.socket(fileno=descriptor))
    # A LocalExecutor's forks keep the other end of the socket open, so its closing is not enough to go by.
    while os.getppid() == parent and not channel.stopping.is_set():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(channel.stopping.wait(), _TICK_SECONDS)
        if channel.service:
            channel.service.tick()
    if channel.service:
        await channel.service.close(channel.clean_up_seconds)
    os._exit(0)  # nothing here needs saving, and calls in flight must not be waited for


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the scheduler stops us
    gc.freeze()
    uvloop.run(_serve(int(sys.argv[1]), int(sys.argv[2])))
