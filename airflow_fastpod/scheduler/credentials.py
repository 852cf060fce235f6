"""Loads credentials with the provider's API client, keeps them fresh, and describes the connection for the launcher."""

from __future__ import annotations

import logging
import ssl
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import urllib3
from kubernetes.client import ApiClient
from kubernetes.client.rest import RESTClientObject
from msgspec.structs import replace

from airflow_fastpod.errors import ConfigError
from airflow_fastpod.kube.client import tls_context
from airflow_fastpod.protocol import Connect
from airflow_fastpod.redaction import explain, redact

# A client that overrides one of these may sign or reroute requests in ways that we cannot see.
_REQUEST_METHODS = ("call_api", "request", "param_serialize", "update_params_for_auth")
_HARMLESS_SUBCLASSES = ("airflow.providers.cncf.kubernetes.",)  # they only add timeouts
# Sent while there are no credentials. The server answers 401, for which tasks wait. Without a token it would take
# the calls for those of system:anonymous, and its 403 would fail the tasks.
_PLACEHOLDER = "Bearer no-credentials-yet"
_CHECK_SECONDS = 5


def describe_connection(client: Any, known: Connect | None = None) -> Connect:
    """Return how `client` reaches the API server. Its certificates are checked, unless the result equals `known`.

    The client may refresh its token meanwhile, which can run an exec plugin. Raises ConfigError.
    """
    api_client = getattr(client, "api_client", None)
    if feature := _unsupported_feature(api_client):
        raise ConfigError(
            f"[kubernetes_executor] client_factory: {feature}, which the launcher cannot reproduce. Allowed: a "
            "CoreV1Api whose ApiClient is set up only through its Configuration and default headers."
        )
    assert api_client is not None
    configuration, pools = api_client.configuration, api_client.rest_client.pool_manager
    headers = {name.title(): str(value) for name, value in api_client.default_headers.items()}
    if api_client.cookie:
        headers["Cookie"] = api_client.cookie
    for auth in configuration.auth_settings().values():
        if auth["in"] == "header" and auth["value"]:
            headers[auth["key"].title()] = auth["value"].strip()  # a token file may end with a line break
    tls = pools.connection_pool_kw
    files = {name: Path(tls[name]).absolute() for name in ("ca_certs", "cert_file", "key_file") if tls.get(name)}
    paths = {name: str(path) for name, path in files.items()}
    expected_name = tls.get("assert_hostname")
    ca_data = tls.get("ca_cert_data")
    connection = Connect(
        host=configuration.host,
        headers=headers,
        verify=tls.get("cert_reqs") not in (ssl.CERT_NONE, "CERT_NONE"),
        check_hostname=expected_name is not False,
        server_name=tls.get("server_hostname") or (expected_name if isinstance(expected_name, str) else None),
        ca_file=paths.get("ca_certs"),
        ca_data=ssl.DER_cert_to_PEM_cert(ca_data) if isinstance(ca_data, bytes) else ca_data,
        cert_file=paths.get("cert_file"),
        key_file=paths.get("key_file"),
        file_versions=tuple(path.stat().st_mtime_ns for path in files.values()),
        proxy=pools.proxy.url if pools.proxy else None,
        proxy_headers=dict(pools.proxy_headers) if pools.proxy else None,
    )
    if connection != known:
        try:
            tls_context(connection)
        except OSError as error:
            raise ConfigError(f"The certificates in {', '.join(paths.values())} cannot be used: {error}") from None
    return connection


def _unsupported_feature(api_client: Any) -> str | None:
    """Return what the client does that a `Connect` cannot describe, if anything."""
    if not isinstance(api_client, ApiClient):
        return "its client has no kubernetes.client.ApiClient"
    layers = [(type(api_client).__name__, vars(api_client))]
    for kind in type(api_client).__mro__[: type(api_client).__mro__.index(ApiClient)]:
        if not kind.__module__.startswith(_HARMLESS_SUBCLASSES):
            layers.append((kind.__name__, dict(vars(kind))))
    for name, members in layers:
        if overridden := [method for method in _REQUEST_METHODS if method in members]:
            return f"{name} overrides {overridden[0]}()"
    rest = api_client.rest_client
    if type(rest) is not RESTClientObject or "request" in vars(rest):
        return "it replaces the REST client"
    if type(rest.pool_manager) not in (urllib3.PoolManager, urllib3.ProxyManager):
        return f"it connects through {type(rest.pool_manager).__name__}"
    if rest.pool_manager.connection_pool_kw.get("ssl_context"):
        return "it brings its own SSL context"
    return "its proxy has its own SSL context" if getattr(rest.pool_manager, "proxy_ssl_context", None) else None


class CredentialKeeper:
    """Refreshes credentials in a background thread, and keeps the last ones until it has better ones."""

    def __init__(self, make_client: Callable[[], Any], period: float, warn: Callable[[str], None]) -> None:
        self._make_client = make_client
        self._period = period
        self._warn = warn
        self._wake = threading.Event()
        self._stopped = False
        with _plugin_errors() as errors:
            self.client = make_client()
            self.connection = describe_connection(self.client)
        if errors:
            warn(redact(f"Cannot load the Kubernetes credentials. {errors[0]}"))
            self.renew()
        if not _has_credentials(self.connection):
            headers = {**self.connection.headers, "Authorization": _PLACEHOLDER}
            self.connection = replace(self.connection, headers=headers)
            self.renew()

    def start(self, on_change: Callable[[Connect], None]) -> None:
        threading.Thread(target=self._run, args=(on_change,), name="fastpod-credentials", daemon=True).start()

    def renew(self) -> None:
        """Read the credentials from their source again, as after a 401. Returns at once."""
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _run(self, on_change: Callable[[Connect], None]) -> None:
        failed, timeout = False, 3 * self._period
        while True:
            reload = self._wake.wait(self._period) or failed
            self._wake.clear()
            if self._stopped:
                return
            attempt = _in_background(self._load, reload)
            try:
                if not wait([attempt], timeout).done:
                    timeout *= 2  # a slow plugin gets enough time in the end, and hung ones do not pile up
                    raise TimeoutError("their source, such as an exec plugin, does not answer")
                self.client, connection = attempt.result()
                failed, timeout = False, 3 * self._period
                if connection != self.connection:
                    self.connection = connection
                    on_change(connection)
            except Exception as error:
                failed = True
                self._warn(f"Cannot renew the Kubernetes credentials, so the last ones stay in use. {explain(error)}")

    def _load(self, reload: bool) -> tuple[Any, Connect]:
        """Return a client and its connection. Raises if they would be worse than the present ones."""
        with _plugin_errors() as errors:
            # No client reacts to a 401, but a new one reads the kubeconfig and the token file again.
            client = self._make_client() if reload else self.client
            connection = describe_connection(client, self.connection)
        if errors:
            raise ConfigError(errors[0])
        if connection != self.connection:
            if _has_credentials(self.connection) and not _has_credentials(connection):
                raise ConfigError("Their source now holds no token or client certificate.")
            _check_with_server(client, connection)
        return client, connection


def _has_credentials(connection: Connect) -> bool:
    authorization = connection.headers.get("Authorization", "")
    is_usable = " " in authorization and authorization.isprintable() and authorization != _PLACEHOLDER
    return is_usable or bool(connection.cert_file)


def _check_with_server(client: Any, connection: Connect) -> None:
    """Raise if the API server refuses a connection. One without credentials may still work, through a proxy."""
    pools = client.api_client.rest_client.pool_manager
    pools.clear()  # an open connection would go on using the previous certificate
    try:
        url = f"{connection.host.rstrip('/')}/api"
        reply = pools.request("GET", url, headers=connection.headers, timeout=_CHECK_SECONDS, retries=False)
    except urllib3.exceptions.HTTPError as error:
        if isinstance(error, urllib3.exceptions.SSLError) or not _has_credentials(connection):
            raise
        return  # an outage says nothing against them, and the present ones may expire meanwhile
    if reply.status == 401 or (reply.status == 403 and b"system:anonymous" in reply.data):
        raise ConfigError(f"The API server does not accept what their source now holds (HTTP {reply.status}).")


@contextmanager
def _plugin_errors() -> Iterator[list[str]]:
    """Collect the failures of an exec plugin, which the Kubernetes client logs and then ignores."""
    errors: list[str] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.module == "kube_config" and record.levelno >= logging.ERROR:
            errors.append(f"The kubeconfig's exec plugin failed: {record.getMessage()}")
            return False
        return True

    logging.root.addFilter(collect)
    try:
        yield errors
    finally:
        logging.root.removeFilter(collect)


def _in_background(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Call a function in a daemon thread. A thread pool would keep the scheduler from exiting if the call hung."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fastpod-credentials-load", daemon=True).start()
    return future
