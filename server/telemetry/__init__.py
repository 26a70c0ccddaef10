"""Prometheus metrics and logging."""

from ferrule.server.telemetry.logs import configure_logging
from ferrule.server.telemetry.metrics import record_engine_restart, record_scheduler_stats
from ferrule.server.telemetry.request_stats import InferenceStats, track_inference

__all__ = [
    "InferenceStats",
    "configure_logging",
    "record_engine_restart",
    "record_scheduler_stats",
    "track_inference",
]
