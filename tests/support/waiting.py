"""Polling for async tests, in which the blocking `wait_until` would stall the event loop."""

import asyncio

from benchmarks.waiting import DEFAULT_TIMEOUT_SECONDS


async def wait_until_async(condition):
    async with asyncio.timeout(DEFAULT_TIMEOUT_SECONDS):
        while not condition():
            await asyncio.sleep(0.02)
