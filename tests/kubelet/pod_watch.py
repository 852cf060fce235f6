"""Keeps the watch events of a namespace's pods, so that tests can look at pods that have gone, and record them."""

import contextlib
import json
import threading
import time
from collections import defaultdict

import urllib3

# What differs from run to run, or says nothing about how a pod ended.
LEFT_OUT = {
    *("hostIP", "hostIPs", "podIP", "podIPs", "containerID", "observedGeneration", "qosClass", "user"),
    *("resources", "allocatedResources", "volumeMounts", "lastProbeTime", "lastTransitionTime"),
}


class PodWatch:
    def __init__(self, admin, namespace):
        self._events = defaultdict(list)  # by pod name: (time, type, pod)
        self._actions = defaultdict(list)  # by pod name: (time, call, body)
        response = urllib3.PoolManager(ca_certs=admin.ca_file).request(
            "GET",
            f"{admin.server}/api/v1/namespaces/{namespace}/pods?watch=true&resourceVersion=0&timeoutSeconds=86400",
            headers={"Authorization": f"Bearer {admin.token}"},
            preload_content=False,
        )
        threading.Thread(target=self._follow, args=(response,), daemon=True).start()

    def pods(self):
        """Return every pod as last seen, deleted ones too, in the order of their creation."""
        return [events[-1][2] for events in list(self._events.values())]

    def history(self, pod):
        """Return every version of a pod."""
        return [version for _, _, version in self._events[pod["metadata"]["name"]]]

    def is_gone(self, pod):
        return self._events[pod["metadata"]["name"]][-1][1] == "DELETED"

    def note_action(self, pod, call, body):
        self._actions[pod["metadata"]["name"]].append((time.monotonic(), call, body))

    def clear(self):
        self._events.clear()
        self._actions.clear()

    def save(self, folder, title):
        """Write one file a pod. The worker's arguments and environment, which hold secrets, are left out."""
        folder.mkdir(parents=True, exist_ok=True)
        for number, (name, events) in enumerate(list(self._events.items()), 1):
            created = events[0][0]
            actions = [
                {"t": round(at - created, 2), "call": call, "body": body} for at, call, body in self._actions[name]
            ]
            recorded = []
            for at, kind, pod in events:
                event = {"t": round(at - created, 2), "type": kind, "object": _essentials(pod, with_spec=not recorded)}
                if not recorded or {**recorded[-1], "t": event["t"]} != event:
                    recorded.append(event)
            text = f'{{"actions": {_one_a_line(actions)},\n"events": {_one_a_line(recorded)}}}\n'
            (folder / f"{title.replace('_', '-')}-{number}.json").write_text(text)

    def _follow(self, response):
        with contextlib.suppress(urllib3.exceptions.HTTPError):  # the API server ends with the suite
            for event in map(json.loads, response):
                self._events[event["object"]["metadata"]["name"]].append(
                    (time.monotonic(), event["type"], event["object"])
                )


def _essentials(pod, with_spec):
    result = {}
    if with_spec:
        spec = pod["spec"]
        result["spec"] = {key: spec[key] for key in ("restartPolicy", "terminationGracePeriodSeconds")}
        for group in ("initContainers", "containers"):
            if group in spec:
                keys = ("name", "image", "restartPolicy")
                result["spec"][group] = [{key: entry[key] for key in keys if key in entry} for entry in spec[group]]
    if "deletionGracePeriodSeconds" in pod["metadata"]:
        result["metadata"] = {"deletionGracePeriodSeconds": pod["metadata"]["deletionGracePeriodSeconds"]}
    return {**result, "status": _trim(pod["status"])}


def _trim(value):
    if isinstance(value, dict):
        return {key: "" if key == "imageID" else _trim(item) for key, item in value.items() if key not in LEFT_OUT}
    return [_trim(item) for item in value] if isinstance(value, list) else value


def _one_a_line(items):
    return "[" + ",".join(f"\n{json.dumps(item)}" for item in items) + ("\n]" if items else "]")
