"""Locks between processes that share a cache. The OS releases them when a process exits."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ferrule.server.errors import SetupError

logger = logging.getLogger(__name__)


@contextmanager
def acquire_file_lock(path: Path, activity: str, *, wait: bool) -> Iterator[None]:
    """Lock `path`. `activity` describes the holder in messages, as in "importing SmolLM3-3B"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock_context = lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise SetupError(f"Another process is {activity}. Try again when it is done.") from None
        logger.info("Waiting for another process that is %s", activity)
        lock_context = lock.acquire()
    with lock_context:
        yield
