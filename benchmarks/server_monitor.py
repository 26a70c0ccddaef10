"""Inspect a running ferrule server from outside: its engine process and its metrics."""

from collections import Counter

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from benchmarks.servers import RunningServer


def find_engine_process(
    server: RunningServer, worker_module: str = "generation_worker"
) -> psutil.Process:
    module_name = f"ferrule.server.engine.worker.{worker_module}"
    children = psutil.Process(server.process.pid).children()
    [engine] = [child for child in children if module_name in child.cmdline()]
    return engine


def fetch_metric_samples(server: RunningServer) -> list[Sample]:
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def fetch_metric_totals(server: RunningServer) -> Counter[str]:
    """Sum each metric over its labels, keyed by its name without the `ferrule_` prefix.

    Keys such as `5xx` count HTTP responses by status class, excluding /health.
    """
    totals = Counter[str]()
    for sample in fetch_metric_samples(server):
        totals[name := sample.name.removeprefix("ferrule_")] += int(sample.value)
        if name == "http_requests_total" and sample.labels["route"] != "/health":
            totals[f"{sample.labels['status'][0]}xx"] += int(sample.value)
    return totals
