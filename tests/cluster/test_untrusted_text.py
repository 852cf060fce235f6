"""Text that others wrote reaches logs and events as one short line."""

from tests.support import kubelet
from tests.support.fault_proxy import refusal
from tests.support.pods import override
from tests.support.situations import NO_RELAUNCH, cause_of_failure

FORGED = "[2026-01-01] ERROR forged"
BAD_TEXTS = [
    "a\0b",
    f"a\n{FORGED}",
    f"a\r{FORGED}",
    f"a\u2028{FORGED}",
    "a\x1b[2Jb",
    "a\ud800b",  # half a surrogate pair, which no encoding can write
    "a" * 100_000,
]


def assert_all_text_is_clean(rig):
    causes = [cause for events in rig.events.values() for _, cause in events if cause]
    for text in [*causes, *(entry.extra for entry in rig.audit), *rig.seen.lines]:
        assert len(text) < 5000, text[:200]
        assert not set(text) & set("\0\r\u2028\x1b\ud800"), ascii(text)
        assert f"\n{FORGED}" not in text


def test_path_of_a_template(start):
    rig = start()
    tasks = [rig.queue(1, {"pod_template_file": f"/missing/{text}.yaml"})[0] for text in [*BAD_TEXTS, "plain"]]
    causes = [cause_of_failure(rig, task) for task in tasks]
    assert "/missing/plain.yaml" in causes[-1]
    assert_all_text_is_clean(rig)


def test_exception_of_a_hook_and_other_settings_of_a_task(start, mutation_hook):
    def hook(pod):
        if index := pod.metadata.labels.get("text"):
            raise ValueError(BAD_TEXTS[int(index)])

    mutation_hook(hook)
    rig = start()
    configs = [override({"labels": {"text": str(index)}}) for index in range(len(BAD_TEXTS))]
    configs += [{"fastpod": {"numa": text}} for text in BAD_TEXTS]
    configs += [override({"namespace": text}) for text in BAD_TEXTS]
    tasks = [rig.queue(1, config)[0] for config in configs]
    assert all(cause_of_failure(rig, task) for task in tasks)
    assert_all_text_is_clean(rig)


def test_words_of_the_server_and_of_the_kubelet(start, proxy):
    text = "".join(text for text in BAD_TEXTS if "\ud800" not in text)
    rig = start(NO_RELAUNCH)
    (rejected,) = rig.launch(run_id=f"run-{rig.job}\n{FORGED}")
    rig.set_status(rig.pod_of(rejected), {**kubelet.rejected("Evicted"), "message": text})
    assert "Evicted" in cause_of_failure(rig, rejected)
    proxy.rule = lambda call: refusal(400, "BadRequest", text) if call.verb == "POST" else None
    assert "BadRequest" in cause_of_failure(rig, *rig.queue())
    quota = f"exceeded quota: quota, requested: pods=1, used: pods=1, limited: pods=1, {text}"
    proxy.rule = lambda call: (
        refusal(403, "Forbidden", f'pods "x" is forbidden: {quota}') if call.verb == "POST" else None
    )
    rig.queue()
    rig.until(lambda: any("exceeded quota" in note for note in rig.notes("pod waiting")))
    assert_all_text_is_clean(rig)
