"""The timers and writes of one streamed response."""

import asyncio
import itertools
from unittest.mock import patch

import pytest

from ferrule.server.api.transport.sse import MAX_BUFFERED_BYTES, stream_response
from ferrule.server.errors import RequestError
from ferrule.server.lazy_timeout import LazyTimeout
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.anyio


async def run_response(events, send):
    response = stream_response(events, lambda error: error.message.encode(), {})
    await response({"type": "http", "method": "POST"}, asyncio.Event().wait, send)


async def test_lazy_timeout_consecutive_waits_share_one_timer():
    loop, timeout = asyncio.get_running_loop(), LazyTimeout()
    with patch.object(loop, "call_at", wraps=loop.call_at) as call_at:
        for index in range(100):
            assert await timeout.wait_for(asyncio.sleep(0, index), loop.time() + 60) == index
    timeout.close()
    assert call_at.call_count == 1


async def test_lazy_timeout_with_extended_deadline_does_not_expire_early():
    get_time, timeout = asyncio.get_running_loop().time, LazyTimeout()
    await timeout.wait_for(asyncio.sleep(0), get_time() + 0.05)
    for _ in range(2):
        deadline = get_time() + 0.2
        with pytest.raises(TimeoutError):
            await timeout.wait_for(asyncio.Future(), deadline)
        assert get_time() > deadline - 0.01


async def test_sse_ready_events_are_one_write_and_error_is_last():
    writes = []

    async def generate_events():
        yield b"a"
        yield b"b"
        await wait_until_async(lambda: writes)
        yield b"c"
        raise RequestError("!")

    async def record_write(message):
        if message.get("body"):
            writes.append(message["body"])

    await run_response(generate_events(), record_write)
    assert writes == [b"ab", b"c!"]


async def test_sse_blocked_write_bounds_buffered_events():
    event, event_counter, write_started = b"x" * 1024, itertools.count(), asyncio.Event()

    async def generate_events():
        for _ in event_counter:
            yield event

    async def block_write(message):
        if message.get("body"):
            write_started.set()
            await asyncio.Future()

    task = asyncio.create_task(run_response(generate_events(), block_write))
    await write_started.wait()
    await asyncio.sleep(0.05)
    task.cancel()
    await asyncio.wait([task])
    assert next(event_counter) * len(event) == 2 * MAX_BUFFERED_BYTES
