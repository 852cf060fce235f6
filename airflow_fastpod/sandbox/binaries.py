"""Fetches Kubernetes, etcd and PostgreSQL from conda-forge, once per user."""

from __future__ import annotations

import asyncio
import hashlib
import os
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock
from rattler import VirtualPackage, install, solve

from airflow_fastpod.errors import FastPodError

PACKAGES = ("kubernetes-server==1.34.3", "etcd==3.4.16", "postgresql==17.10")


def locate(program: str) -> Path:
    assets = os.environ.get("KUBEBUILDER_ASSETS")
    if assets and (own := Path(assets, program).absolute()).is_file():
        return own
    return _prefix() / "bin" / program


def _cache_folder() -> Path:
    if chosen := os.environ.get("FASTPOD_CACHE"):
        return Path(chosen).absolute()
    if os.geteuid() == 0:  # PostgreSQL then runs as nobody, who cannot enter root's home
        return Path("/var/cache/airflow-fastpod")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "airflow-fastpod")


@cache
def _prefix() -> Path:
    if sys.platform != "linux":
        raise FastPodError("The embedded cluster runs on Linux only.")
    prefix = _cache_folder() / hashlib.sha256(" ".join(PACKAGES).encode()).hexdigest()[:12]
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    umask = os.umask(0o022)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")):
            if not complete.exists():
                print(f"Fetching {', '.join(PACKAGES)} from conda-forge into {prefix}", file=sys.stderr)
                asyncio.run(_install(prefix))
                complete.touch()
    except Exception as error:
        raise FastPodError(f"Cannot fetch the embedded cluster's programs into {prefix}: {error}") from error
    finally:
        os.umask(umask)
    return prefix


async def _install(prefix: Path) -> None:
    records = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)
