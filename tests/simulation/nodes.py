"""Models of kube-scheduler, the kubelet and the agent. The statuses are those that a real kubelet wrote."""

import asyncio
import json

from cryptography.fernet import Fernet

from airflow_fastpod.warm import contract
from airflow_fastpod.warm.keys import CLAIM_ANNOTATION, CLAIMS_ANNOTATION
from airflow_fastpod.warm.program import is_agent
from tests.support import kubelet

_NO_ROOM = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "2 Too many pods."}
_DELAYS = {"lost call", "lost reply", "late call", "throttled call", "watch gap"}
_NOT_READY = {**kubelet.RUNNING, "conditions": []}
_CREATING = kubelet.waiting("ContainerCreating")


class Nodes:
    def __init__(self, world, server, airflow, pods_each):
        self.world, self.server, self.airflow, self.pods_each = world, server, airflow, pods_each
        self.containers = {}
        self.passes_claims_on, self.cordoned_at = True, {}
        server.on_change = self._on_change
        for name in ("a", "b"):
            self.cordon(name, is_cordoned=False)

    def cordon(self, name, *, is_cordoned=True):
        self.cordoned_at[name] = self.cordoned_at.get(name) or self.world.monotonic() if is_cordoned else None
        self.server.write(
            name, {"metadata": {"name": name, "uid": name}, "spec": {"unschedulable": is_cordoned}}, "nodes"
        )
        self.world.later(0.01, self._place)

    def _on_change(self, old, new):
        name = (new or old)["metadata"]["name"]
        if old is None:  # a foreseen pod's name can come again
            self.containers.pop(name, None)
        if name in self.containers:
            self.containers[name].update(new)
            self._check_claim(old, new)
        if not (old and new) or new["status"]["phase"] != old["status"]["phase"]:
            self.world.later(0.01, self._place)

    def _check_claim(self, old, new):
        claims = [pod and pod["metadata"]["annotations"].get(CLAIMS_ANNOTATION) for pod in (old, new)]
        since = new and claims[0] != claims[1] and self.cordoned_at[new["spec"]["nodeName"]]
        # A fault can keep the news from a scheduler, or hold its claim up.
        if since and self.world.monotonic() > since + 2 and not self.world.faults & _DELAYS:
            self.world.violate(f"{new['metadata']['name']} is claimed on a cordoned node")

    def _place(self):
        live = [pod for pod in self.server.pods.values() if pod["status"]["phase"] in ("Pending", "Running")]
        room = {
            name: self.pods_each
            for name, node in self.server.items["nodes"].items()
            if not node["spec"]["unschedulable"]
        }
        for node in (pod["spec"].get("nodeName") for pod in live):
            if node in room:
                room[node] -= 1
        for name in (pod["metadata"]["name"] for pod in live if not pod["spec"].get("nodeName")):
            if room[node := max(room, key=room.get)] > 0 and self.world.happens("no NUMA room"):
                self.server.change(
                    name,
                    lambda pod, node=node: (pod["spec"].update(nodeName=node), pod.update(status=kubelet.NO_NUMA_ROOM)),
                )
            elif room[node] > 0:
                room[node] -= 1
                self.server.change(
                    name, lambda pod, node=node: (pod["spec"].update(nodeName=node), pod.update(status=_CREATING))
                )
                self.containers[name] = Container(self, self.server.pods[name])
            else:
                self.server.change(name, lambda pod: pod["status"].update(conditions=[_NO_ROOM]))


class Container:
    def __init__(self, nodes, pod):
        self.nodes, self.world, self.server = nodes, nodes.world, nodes.server
        self.name, self.args = pod["metadata"]["name"], pod["spec"]["containers"][0]["args"]
        self.is_warm, self.node = is_agent(self.args), pod["spec"]["nodeName"]
        self.claim, self.begun = pod["metadata"]["annotations"].get(CLAIM_ANNOTATION, ""), []
        self.is_disrupted = self.is_stopping = self.has_ended = False
        self.exit_code, self.tries = None, []
        self.is_measured = contract.MESSAGE_VARIABLE in str(pod["spec"]["containers"][0].get("env"))
        self.message = ""
        self.worker = None  # from when it has begun a task until it has uploaded its log
        self._changed = asyncio.Event()
        self._reported_at = self._synced_at = 0
        self._process = self.world.spawn(self._run())
        self._process.add_done_callback(
            lambda process: self._end(self._code_if_stopped() if process.cancelled() else process.result())
        )

    def update(self, pod):
        if pod is None or "deletionTimestamp" in pod["metadata"]:
            self._stop(pod["metadata"]["deletionGracePeriodSeconds"] if pod else 2)
        elif self.is_warm and self.nodes.passes_claims_on and not self.world.happens("missed change"):
            self._synced_at = max(self.world.monotonic() + 0.1, self._synced_at + 0.3)
            self.world.later(self._synced_at - self.world.monotonic(), self._sync, pod["metadata"]["annotations"])

    def _sync(self, annotations):
        self.claim = annotations[CLAIM_ANNOTATION]
        self._changed.set()

    def _stop(self, grace):
        if self.has_ended:
            self._report(None)
        elif not self.is_stopping:
            self.is_stopping = True
            # The agent keeps SIGTERM from a task whose claim has gone.
            is_spared = self.worker and self.is_warm and int(self.args[6]) > 1 and self.claim != self.begun[-1]
            self.world.later(grace if is_spared else 0.05, self.kill)

    def kill(self):
        if self.worker and not self.has_ended:
            self.nodes.airflow.record_kill(self.worker, self)
        self._process.cancel()

    def evict(self):
        self.is_disrupted = True
        for row, try_number in self.tries[-1:]:
            row.evicted.append(try_number)
        self.server.change(self.name, lambda pod: pod.update(status=self._with_condition(pod["status"])))

    def _with_condition(self, status):
        return kubelet.disrupted(status, "EvictionByEvictionAPI", "evicting") if self.is_disrupted else status

    def _report(self, status):
        def write():
            pod = self.server.pods.get(self.name)
            if pod and status:
                self.server.change(self.name, lambda pod: pod.update(status=self._with_condition(status)))
            if (
                pod
                and "deletionTimestamp" in pod["metadata"]
                and (status or pod["status"])["phase"] in ("Succeeded", "Failed")
            ):
                self.server.write(self.name, None) if self.name in self.server.pods else None

        lag = self.world.random.uniform(0, 12 if self.world.happens("lagging status") else 0.5)
        self._reported_at = max(self._reported_at + 0.001, self.world.monotonic() + lag)
        self.world.later(self._reported_at - self.world.monotonic(), write)

    def _end(self, code):
        self.world.note(f"{self.name} exits with {code}")
        self.has_ended, self.worker, self.exit_code = True, None, code
        self._report(kubelet.with_message(kubelet.failed(code) if code else kubelet.SUCCEEDED, self.message))

    async def _run(self):
        await asyncio.sleep(self.world.random.uniform(0.3, 1))
        self._report(_NOT_READY if self.is_warm else kubelet.RUNNING)
        await asyncio.sleep(self.world.random.uniform(1, 3))
        if not self.is_warm:
            return await self._work(self.args[-1])
        self._report(kubelet.RUNNING)
        return await self._serve(self.args[5], int(self.args[6]), self.world.monotonic() + float(self.args[7]))

    async def _work(self, workload):
        ti, claim, readings = json.loads(workload)["ti"], self.claim or contract.NO_CLAIM, self.nodes.airflow.readings
        readings.append(ti["id"])  # its number stands for its peak memory
        line = (
            f"{contract.USAGE_LINE}{claim[: contract.CLAIM_ID_LENGTH]} {len(readings) - 1} 1 0 1\n" * self.is_measured
        )
        self.message = line + self.message
        code = await self.nodes.airflow.work(ti["id"], self)
        self.server.logs.setdefault(self.name, []).extend([line] * (self.is_warm and self.is_measured))
        self.worker = None
        return code

    async def _serve(self, secret, max_tasks, deadline):
        log, code = self.server.logs.setdefault(self.name, []), 0
        while not (code or self.is_stopping or len(self.begun) == max_tasks):
            log.append(contract.IDLE_LINE)
            if not await self._wait_for_claim(deadline):
                break
            self.begun.append(self.claim)
            log.append(contract.CLAIM_LINE + self.claim[: contract.CLAIM_ID_LENGTH])
            code = await self._work(Fernet(secret).decrypt(self.claim[contract.CLAIM_ID_LENGTH :]))
            if max_tasks == 1:
                return code * (code != contract.EXIT_NOT_REUSABLE)
        return self._leave(code)

    def _leave(self, code):
        return code if self.claim in (*self.begun[-1:], contract.RETIRE) else contract.EXIT_NOT_BEGUN

    def _code_if_stopped(self):
        if self.worker or not self.is_warm:
            return 143
        return self._leave(0 if int(self.args[6]) > 1 else contract.EXIT_NOT_BEGUN)

    async def _wait_for_claim(self, deadline):
        release_by = self.world.monotonic() + 30
        while self.claim in ("", contract.RETIRE, *self.begun):
            left = (min(deadline, release_by) if self.claim else deadline) - self.world.monotonic()
            if self.claim == contract.RETIRE or left < 1e-6:
                return False
            self._changed.clear()
            self.world.later(left, self._changed.set)
            await self._changed.wait()
        return True
