"""NodeResourceTopology objects for two-socket nodes."""


def zone(name, **free):
    resources = [
        {"name": key, "capacity": value, "allocatable": value, "available": value} for key, value in free.items()
    ]
    return {"name": name, "type": "Node", "resources": resources}


def topology_object(name, policy="single-numa-node", scope="container", **attributes):
    attributes = {"topologyManagerPolicy": policy, "topologyManagerScope": scope, **attributes}
    return {
        "apiVersion": "topology.node.k8s.io/v1alpha2",
        "kind": "NodeResourceTopology",
        "metadata": {"name": name},
        "attributes": [{"name": key, "value": value} for key, value in attributes.items()],
        "zones": [
            zone("node-1", cpu="6", memory="16Gi"),
            zone("node-0", cpu=4, memory="8Gi", **{"example.com/gpu": 1}),
            {**zone("socket-0", cpu=64), "type": "Socket"},
        ],
    }
