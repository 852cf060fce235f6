"""Hypothesis strategies for pods in wire form, rich in the values that merges get wrong."""

from hypothesis import strategies as st

words = st.sampled_from(["", "a", "b", "base", 'é"\\\n', "0"])
keys = st.sampled_from(["a", "b", "dag_id", "run_id", "map_index", "try_number", "example.com/x"])
text_map = st.dictionaries(keys, words, max_size=3)
numbers = st.sampled_from([0, 1, 30])


def record(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


def some(item):
    return st.lists(item, max_size=2)


amounts = st.dictionaries(st.sampled_from(["cpu", "memory"]), st.sampled_from(["0", "1", "500m", "1Gi"]))
resources = record(requests=amounts, limits=amounts)
security = record(runAsUser=numbers, runAsNonRoot=st.booleans())
probe = record(exec=record(command=some(words)), httpGet=record({"port": st.sampled_from([80, "http"])}))
source = record(secretKeyRef=record({"key": words, "name": words}))
container = record(
    {"name": words},
    image=words,
    command=some(words),
    args=some(words),
    tty=st.booleans(),
    env=some(record({"name": words}, value=words, valueFrom=source)),
    envFrom=some(record(prefix=words)),
    ports=some(record({"containerPort": numbers})),
    volumeMounts=some(record({"name": words, "mountPath": words}, readOnly=st.booleans())),
    volumeDevices=some(record({"name": words, "devicePath": words})),
    resources=resources,
    securityContext=security,
    livenessProbe=probe,
)
spec = record(
    {"containers": st.lists(container, max_size=3)},
    initContainers=st.lists(container, max_size=3),
    volumes=some(record({"name": words}, emptyDir=record(medium=words))),
    tolerations=some(record(key=words, tolerationSeconds=numbers)),
    nodeSelector=text_map,
    affinity=record(nodeAffinity=record()),
    securityContext=security,
    hostNetwork=st.booleans(),
    terminationGracePeriodSeconds=numbers,
    serviceAccountName=words,
    imagePullSecrets=some(record({"name": words})),
)
metadata = record(
    name=words,
    generateName=words,
    namespace=words,
    labels=text_map,
    annotations=text_map,
    finalizers=some(words),
    creationTimestamp=st.just("2026-01-02T03:04:05Z"),
    ownerReferences=some(record(dict.fromkeys(("apiVersion", "kind", "name", "uid"), words))),
)
pods = record(apiVersion=st.just("v1"), kind=st.just("Pod"), metadata=metadata, spec=spec) | record(
    {"metadata": metadata, "spec": spec}
)
