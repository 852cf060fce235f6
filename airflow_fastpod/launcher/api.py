"""All HTTP to the API server: TLS, credentials, deadlines, and what counts as a passing error."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
import msgspec

from airflow_fastpod.messages import Connect

JSON = "application/json"
METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
NO_ANSWER = 0
_CONNECT_SECONDS = 10
_NETWORK_ERRORS = (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError)


class Status(msgspec.Struct):
    code: int = 0
    reason: str = ""
    message: str = ""


class Reply(NamedTuple):
    status: int
    body: bytes
    retry_after: float = 0

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def passing(self) -> bool:
        """The request itself is not at fault, so the same one may work later."""
        if self.status == 404:  # a proxy that has lost its back end says this too, but not in the server's words
            return self.details.reason != "NotFound"
        return self.status in (NO_ANSWER, 401, 408, 429) or self.status >= 500

    @property
    def details(self) -> Status:
        try:
            return msgspec.json.decode(self.body, type=Status)
        except msgspec.DecodeError:  # 429s and proxies answer in plain text
            return Status(self.status, "", self.body[:300].decode(errors="replace").strip())

    def summary(self) -> str:
        """Safe to log: a server's message may quote the pod."""
        if self.status == NO_ANSWER:
            return self.body.decode()
        return f"HTTP {self.status} {self.details.reason}".strip()


class StreamError(Exception):
    def __init__(self, reply: Reply) -> None:
        self.reply = reply


def pods_path(namespace: str, name: str = "") -> str:
    if not namespace:
        return "/api/v1/pods"
    return f"/api/v1/namespaces/{quote(namespace, safe='')}/pods{'/' + quote(name, safe='') if name else ''}"


class Api:
    def __init__(
        self,
        connection: Connect,
        *,
        deadline: float = 40,
        headers: Mapping[str, str] | None = None,
        tcp_keepalive: tuple[int, int, int] | None = None,
        observe: Callable[[str, int, float], None] = lambda method, status, seconds: None,
    ) -> None:
        self._deadline = deadline
        self._timeout = aiohttp.ClientTimeout(total=deadline, sock_connect=_CONNECT_SECONDS)
        self._extra_headers = dict(headers or {})
        self._tcp_keepalive = tcp_keepalive
        self._observe = observe
        self._pool: aiohttp.ClientSession | None = None
        self._retiring: set[asyncio.Task[None]] = set()
        self._connection: Connect | None = None
        self.connect(connection)

    def connect(self, connection: Connect) -> None:
        previous = self._connection
        if previous is None or msgspec.structs.replace(previous, headers=connection.headers) != connection:
            self._tls = tls_context(connection)
            self._retire(self._pool)
        self._connection = connection
        self._host = connection.host.rstrip("/")
        self._headers = {**connection.headers, **self._extra_headers}
        self._route: dict[str, Any] = {
            "proxy": connection.proxy,
            "proxy_headers": connection.proxy_headers,
            "server_hostname": connection.server_name if self._host.startswith("https") else None,
            "allow_redirects": False,
        }

    async def call(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        params: Mapping[str, str] | None = None,
        accept: str = JSON,
        content_type: str = JSON,
    ) -> Reply:
        """One try. A network error is a reply too, with the status NO_ANSWER."""
        pool = self._pool = self._pool or self._new_pool()
        headers = {**self._headers, "Accept": accept, "Content-Type": content_type}
        started = time.monotonic()
        try:
            async with pool.request(
                method, self._host + path, data=body, params=params, headers=headers, **self._route
            ) as response:
                reply = await _read(response)
        except _NETWORK_ERRORS as error:
            if isinstance(error, asyncio.TimeoutError):
                self._retire(pool)  # its other connections have probably gone silent as well
            reply = _no_answer(error)
        self._observe(method, reply.status, time.monotonic() - started)
        return reply

    async def stream(self, path: str, params: Mapping[str, str], silence: float) -> AsyncGenerator[list[bytes]]:
        """The lines of a watch, as they come, on a connection of its own. Raises StreamError."""
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=silence)
        try:
            async with (
                self._new_pool() as pool,
                pool.get(
                    self._host + path, params=params, headers=self._headers, timeout=timeout, **self._route
                ) as response,
            ):
                if response.status != 200:
                    self._observe("GET", response.status, 0)
                    raise StreamError(await _read(response))
                unfinished = b""
                async for chunk in response.content.iter_any():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    yield lines
        except _NETWORK_ERRORS as error:
            raise StreamError(_no_answer(error)) from None

    async def close(self) -> None:
        self._retire(self._pool)
        await asyncio.sleep(0)  # a task that has not begun would skip its `finally`
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(*self._retiring, return_exceptions=True)

    def _new_pool(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls, socket_factory=self._new_socket),
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            # The server closes a watch whose reader falls behind, so take in a whole burst.
            read_bufsize=1 << 20,
        )

    def _retire(self, pool: aiohttp.ClientSession | None) -> None:
        """Use fresh connections from now on, and let the calls in flight finish."""
        if pool is not None and pool is self._pool:
            self._pool = None
            task = asyncio.create_task(self._close_later(pool))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)

    async def _close_later(self, pool: aiohttp.ClientSession) -> None:
        try:
            await asyncio.sleep(self._deadline)
        finally:
            await pool.close()

    def _new_socket(self, address: Any) -> socket.socket:
        connection = socket.socket(*address[:3])
        if self._tcp_keepalive:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in zip(("IDLE", "INTVL", "CNT"), self._tcp_keepalive, strict=True):
                with contextlib.suppress(AttributeError, OSError):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_KEEP{name}"), value)
        return connection


async def _read(response: aiohttp.ClientResponse) -> Reply:
    retry_after = response.headers.get("Retry-After", "")
    return Reply(response.status, await response.read(), int(retry_after) if retry_after.isdecimal() else 0)


def _no_answer(error: BaseException) -> Reply:
    # Only connection errors are quoted: others may hold the request's headers, or the proxy's password.
    detail = f": {error}" if isinstance(error, aiohttp.ClientConnectorError) else ""
    return Reply(NO_ANSWER, f"{type(error).__name__}{detail}".encode())


def tls_context(connection: Connect) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=connection.ca_file, cadata=connection.ca_data)
    # Python 3.13 turns this on, and it refuses the CAs of many clusters that kubectl accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = connection.verify and connection.check_hostname
    if not connection.verify:
        context.verify_mode = ssl.CERT_NONE
    if connection.cert_file:
        context.load_cert_chain(connection.cert_file, connection.key_file)
    return context
