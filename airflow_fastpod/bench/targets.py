"""The project's targets, judged on the medians of one run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from airflow_fastpod.bench.plan import CELERY, FASTPOD, LIMIT, NO_PODS, TUNED, WARM, WARM_REUSED, WATCHED_LIMIT
from airflow_fastpod.bench.results import Results, number

_OURS, _STOCK = FASTPOD.name, TUNED.name


class _Target(NamedTuple):
    scenario: str
    metric: str
    over: str | None  # the figure is this contender's median over that of `under`
    under: str | None
    least: float | None = None
    most: float | None = None


_TARGETS = (
    _Target("build", "plain", _STOCK, _OURS, least=100),
    _Target("build", "with overrides", _STOCK, _OURS, least=30),
    _Target("build", "with a hook", _STOCK, _OURS, least=8),
    _Target("burst", "launch rate", _OURS, _STOCK, least=5),
    _Target("burst", "launch rate", _OURS, LIMIT, least=0.9),
    _Target("burst", "launch rate", _OURS, WATCHED_LIMIT, least=1.05),
    _Target("burst", "launch rate", _OURS, None, least=300),
    _Target("burst", "finish and clean-up rate", _OURS, WATCHED_LIMIT, least=0.9),
    _Target("burst", "loop time per task", _STOCK, _OURS, least=200),
    _Target("burst", "CPU per task", _STOCK, _OURS, least=15),
    _Target("burst", "memory added", _STOCK, _OURS, least=3),
    _Target("distance", "launch rate", _OURS, LIMIT, least=0.95),
    _Target("backlog", "left behind: first pod", _OURS, None, most=2),
    _Target("backlog", "left behind: longest heartbeat", _OURS, None, most=250),
    _Target("backlog", "kept: first pod", _OURS, None, most=2),
    _Target("backlog", "kept: longest heartbeat", _OURS, None, most=250),
    _Target("quota", "held: refused calls", _OURS, None, most=150),
    _Target("quota", "held: small pod", _OURS, None, most=1),
    _Target("quota", "turnover: refused calls per task", _OURS, None, most=0.5),
    _Target("quota", "turnover: quota in use", _OURS, None, least=80),
    _Target("history", "longest heartbeat", "large log", "empty log", most=2),
    _Target("history", "status", "large log", "empty log", most=2),
    _Target("scheduler", "throughput", _OURS, _STOCK, least=3),
    _Target("scheduler", "throughput", _OURS, NO_PODS.name, least=0.8),
    _Target("scheduler", "two schedulers: throughput", _OURS, _STOCK, least=3),
    _Target("scheduler", "far: throughput", _OURS, _STOCK, least=12),
    _Target("scale", "CPU per task", "many live", "few live", most=1),
    _Target("scale", "loop time per task", "many live", "few live", most=1),
    _Target("scale", "loop time per task", "large burst", "small burst", most=1.1),
    _Target("scale", "longest heartbeat", "large burst", None, most=250),
    _Target("scale", "memory per live pod", _OURS, None, most=10),
    _Target("scale", "memory growth after the first fifth", _OURS, None, most=2),
    _Target("start", "queued to first line, p50", _STOCK, WARM.name, least=8),
    _Target("start", "queued to first line, p95", _STOCK, WARM.name, least=6),
    _Target("start", "queued to first line, p50", WARM.name, CELERY.name, most=1),
    _Target("start", "queued to first line, p95", WARM.name, CELERY.name, most=1),
    _Target("start", "fan-out", WARM_REUSED.name, _STOCK, least=8),
    _Target("start", "fan-out", WARM_REUSED.name, CELERY.name, least=1),
    _Target("start", "CPU per task, all processes", _STOCK, WARM_REUSED.name, least=10),
    _Target("start", "memory of an idle pod", WARM.name, None, most=150),
)


class Verdict(NamedTuple):
    what: str
    measured: str
    target: str
    met: bool


def verdicts(results: Results) -> Iterator[Verdict]:
    for scenario, metric, over, under, least, most in _TARGETS:
        top = results.find(scenario, metric, over or "")
        bottom = results.find(scenario, metric, under) if under else None
        if top is None or (under and (bottom is None or bottom.median <= 0)):
            continue
        value = top.median / bottom.median if bottom else top.median
        unit = "x" if bottom else f" {top.unit}".rstrip()
        yield Verdict(
            f"{scenario}, {metric}" + (f": {over} / {under}" if bottom else ""),
            number(value) + unit,
            f"at least {least:g}{unit}" if least is not None else f"at most {most:g}{unit}",
            (least is None or value >= least) and (most is None or value <= most),
        )
