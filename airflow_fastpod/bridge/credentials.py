"""Owns the provider's own API client, and describes its connection so that the launcher can make the same."""

from __future__ import annotations

import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import urllib3
from kubernetes.client import ApiClient
from kubernetes.client.rest import RESTClientObject

from airflow_fastpod.errors import ConfigError
from airflow_fastpod.launcher.api import tls_context
from airflow_fastpod.messages import Connect
from airflow_fastpod.redaction import explain

# Whoever overrides one of these may sign or reroute requests in ways that we cannot see.
_REQUEST_METHODS = ("call_api", "request", "param_serialize", "update_params_for_auth")
_HARMLESS_SUBCLASSES = ("airflow.providers.cncf.kubernetes.",)  # they only add timeouts


def describe_connection(client: Any, known: Connect | None = None) -> Connect:
    """Also lets the client refresh its token, which may run an exec plugin. Raises ConfigError."""
    api_client = getattr(client, "api_client", None)
    if obstacle := _obstacle(api_client):
        raise ConfigError(
            f"[kubernetes_executor] client_factory: {obstacle}, which the launcher cannot reproduce. Allowed: a "
            "CoreV1Api whose ApiClient is set up only through its Configuration and default headers."
        )
    assert api_client is not None
    configuration, pools = api_client.configuration, api_client.rest_client.pool_manager
    headers = {name.title(): str(value) for name, value in api_client.default_headers.items()}
    if api_client.cookie:
        headers["Cookie"] = api_client.cookie
    for auth in configuration.auth_settings().values():
        if auth["in"] == "header" and auth["value"]:
            headers[auth["key"].title()] = auth["value"]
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


def _obstacle(api_client: Any) -> str | None:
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
    """Renews credentials in a thread of its own, because an exec plugin can take seconds."""

    def __init__(self, make_client: Callable[[], Any], period: float, warn: Callable[[str], None]) -> None:
        self._make_client = make_client
        self._period = period
        self._warn = warn
        self._wake = threading.Event()
        self._stopped = False
        self.client = make_client()
        self.connection = describe_connection(self.client)

    def start(self, on_change: Callable[[Connect], None]) -> None:
        threading.Thread(target=self._run, args=(on_change,), name="fastpod-credentials", daemon=True).start()

    def renew(self) -> None:
        """The server has refused what we have."""
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _run(self, on_change: Callable[[Connect], None]) -> None:
        while True:
            refused = self._wake.wait(self._period)
            self._wake.clear()
            if self._stopped:
                return
            try:
                if refused:  # no client reacts to a 401, but a new one reads its sources again
                    self.client = self._make_client()
                connection = describe_connection(self.client, self.connection)
            except Exception as error:
                self._warn(f"Cannot renew the Kubernetes credentials. {explain(error)}")
                continue
            if connection != self.connection:
                self.connection = connection
                on_change(connection)
