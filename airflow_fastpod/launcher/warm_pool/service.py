"""Connects the pool to the rest of the launcher, and takes the commands that concern it."""

from __future__ import annotations

from airflow_fastpod import protocol
from airflow_fastpod.kube.client import ApiClient
from airflow_fastpod.launcher.create_pod import PodCreator
from airflow_fastpod.launcher.informer.tracker import PodTracker
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.tasks import Clock
from airflow_fastpod.launcher.warm_pool.claim_pod import PodClaimer
from airflow_fastpod.launcher.warm_pool.pool import WarmPool
from airflow_fastpod.launcher.work_queue import WorkQueue


class WarmService:
    def __init__(
        self,
        config: protocol.Configure,
        client: ApiClient,
        queue: WorkQueue,
        tracker: PodTracker,
        creator: PodCreator,
        reporter: Reporter,
        clock: Clock,
    ) -> None:
        self._reporter = reporter
        self._pool = pool = WarmPool(config, client, queue, tracker, reporter, clock)
        self._claimer = PodClaimer(pool, client, queue, tracker, reporter, creator.create)
        tracker.pool_takes = pool.observe
        tracker.on_full_cluster = pool.rebalance
        creator.on_full_quota = pool.give_way

    def handles(self, command: protocol.Command) -> bool:
        """Act on a command, and return whether that is all that it needs."""
        match command:
            case protocol.Create(warm=protocol.WarmRequest() as request, maybe_exists=False):
                self._claimer.claim(command, request)
            case protocol.ChangePod(action=protocol.PodAction.REUSE):
                is_taken = self._pool.reuse(command.pod)
                self._reporter.send(protocol.ChangeEnded(command.pod.uid, command.action, refused=not is_taken))
            case protocol.SetDefaultWarmPod():
                self._pool.demand.set_default(command.config)
                self._pool.rebalance()
            case protocol.Cancel():
                self._claimer.cancel(command.launch)
                return False
            case _:
                return False
        return True

    def tick(self) -> int:
        """Bring the pool up to date, and return how many idle pods are ready."""
        self._pool.rebalance()
        return self._pool.idle_pods

    def close(self) -> None:
        self._claimer.cancel_all()
        self._pool.close()
