"""Both executors, noting the time of each heartbeat, from which a real scheduler's loop time follows."""

from __future__ import annotations

import time

from airflow.providers.cncf.kubernetes.executors.kubernetes_executor import KubernetesExecutor

from airflow_fastpod.executor import FastPodKubernetesExecutor


class _Timed(KubernetesExecutor):
    def heartbeat(self) -> None:
        self.log.info("heartbeat-at %f", time.time())
        super().heartbeat()


class Stock(_Timed):
    pass


class FastPod(_Timed, FastPodKubernetesExecutor):
    pass
