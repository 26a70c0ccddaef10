"""Predicates on the state of a `psutil.Process`."""

import time

import psutil


def is_process_idle(process):
    """Return whether `process` uses no user CPU time during the next 0.3 s."""
    start_cpu_seconds = process.cpu_times().user
    time.sleep(0.3)
    return process.cpu_times().user == start_cpu_seconds


def has_process_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
