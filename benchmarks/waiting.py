"""Polling with a timeout, for benchmarks and tests."""

import time
from collections.abc import Callable
from typing import TypeVar

DEFAULT_TIMEOUT_SECONDS = 60

Result = TypeVar("Result")


def wait_until(
    condition: Callable[[], Result],
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    *,
    poll_interval_seconds: float = 0.005,
) -> Result:
    """Return the first truthy result of `condition`, or raise TimeoutError."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition is still false after {timeout_seconds} s")
        time.sleep(poll_interval_seconds)
    return result
