"""A timeout for an operation that repeats for each token and rarely expires."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

Result = TypeVar("Result")


class LazyTimeout:
    """Like `asyncio.timeout_at`, but consecutive waits share one event loop timer.

    The timer is rescheduled only when it fires. Waits must not overlap, and `deadline` must not
    decrease from one wait to the next.
    """

    def __init__(self) -> None:
        self._deadline = 0.0
        self._active_timeout: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def wait_for(self, awaitable: Awaitable[Result], deadline: float) -> Result:
        """Cancel `awaitable` and raise TimeoutError at the event loop time `deadline`."""
        self._deadline = deadline
        if self._timer is None:
            self._start_timer()
        try:
            async with asyncio.timeout(None) as self._active_timeout:
                return await awaitable
        finally:
            self._active_timeout = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _start_timer(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_at(self._deadline, self._handle_timer, self._deadline)

    def _handle_timer(self, timer_deadline: float) -> None:
        self._timer = None
        if self._active_timeout is None:
            return
        if self._deadline > timer_deadline:
            self._start_timer()
        else:
            self._active_timeout.reschedule(0)
