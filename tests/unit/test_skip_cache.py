from collections import Counter

from airflow_fastpod.launcher.informer import skip_cache


def test_skip_cache_is_bounded_in_size_and_age():
    now, counters = [0], Counter()
    cache = skip_cache.SkipCache(counters, enabled=True, clock=lambda: now[0])
    for uid in range(skip_cache.MAX_PODS + 5):
        cache.add(str(uid))
    assert (len(cache), cache.skips("0"), cache.skips("5")) == (skip_cache.MAX_PODS, False, True)
    now[0] += skip_cache.MAX_SECONDS
    assert (len(cache), cache.skips("5")) == (0, False)
    assert counters == {"skip_cache.hits": 1, "skip_cache.misses": 2}
