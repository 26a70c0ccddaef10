"""`EngineClient` with a worker process that stalls, is slow, overproduces or fails to start."""

import asyncio
import contextlib
import os
import re

import pytest

from ferrule.server.engine.client import engine_client, process, supervisor
from ferrule.server.engine.client.engine_client import EngineClient
from ferrule.server.engine.messages import TokenizeRequest
from ferrule.server.engine.params import EngineConfig, EngineRequest, SamplingParams
from ferrule.server.engine.worker.watchdog import StallDetector
from ferrule.server.errors import ErrorType, RequestError
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.anyio


@pytest.fixture
async def engine(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    (tmp_path / "model").touch()
    config = EngineConfig(str(tmp_path / "model"))
    engine = EngineClient(
        config, name="faulty", max_queue=2, worker_module="tests.support.faulty_worker"
    )
    async with engine.run_engine():
        yield engine


def start_request(engine, prompt, tenant_id="", group=None):
    return engine.add_request(EngineRequest([prompt], SamplingParams(), tenant_id=tenant_id), group)


async def run_step(engine, prompt):
    async with start_request(engine, prompt) as stream:
        return await stream.get_output()


async def run_tokenize(engine, prompt):
    return await engine.call_rpc(TokenizeRequest([prompt]))


@pytest.mark.parametrize(
    ("send_request", "prompt", "stall_reason"),
    [
        (run_step, b"deadlock", "a step is blocked"),
        (run_step, b"spin", "a step is still busy"),
        (run_tokenize, b"spin", "preprocessing is still busy"),
        (run_step, b"hold the GIL", "sends no heartbeat and is blocked"),
    ],
)
async def test_engine_stalled_process_is_replaced(
    engine, caplog, monkeypatch, send_request, prompt, stall_reason
):
    monkeypatch.setattr(process, "_HEARTBEAT_IDLE_TIMEOUT_SECONDS", 2)
    with pytest.raises(RequestError, match="stopped unexpectedly"):
        await send_request(engine, prompt)
    with pytest.raises(RequestError, match="restarting"):
        engine.check_ready()
    await wait_until_async(lambda: engine._supervisor._ready_process)
    assert (await run_step(engine, b"fine")).finish_reason == "stop"
    assert stall_reason in caplog.text


async def test_engine_slow_work_is_not_interrupted(engine):
    output, tokens = await asyncio.gather(run_step(engine, b"slow"), run_tokenize(engine, b"slow"))
    assert (output.finish_reason, tokens.token_ids) == ("stop", [1])


def test_stall_detector_while_paging_reports_no_stall():
    detector = StallDetector(cpu_timeout_seconds=1, idle_timeout_seconds=1)
    assert not any(detector.check_stall(0, is_paging=True) for _ in range(1000))
    assert any(detector.check_stall(0, is_paging=False) for _ in range(3))


async def test_supervisor_after_failed_start_backs_off_until_start_succeeds(
    engine, tmp_path, caplog, monkeypatch
):
    def read_delays():
        return re.findall(r"missing\. Trying again in (\S+) s", caplog.text)

    monkeypatch.setattr(supervisor, "MIN_RESTART_DELAY_SECONDS", 0.1)
    for expected in (["0.1", "0.2"], ["0.1", "0.2", "0.1"]):
        (tmp_path / "model").unlink()
        engine._supervisor.get_ready_process().kill_worker()
        await wait_until_async(lambda expected=expected: len(read_delays()) == len(expected))
        (tmp_path / "model").touch()
        await wait_until_async(lambda: engine._supervisor._ready_process)
        assert read_delays() == expected


async def test_engine_client_full_queue_admits_fair_share_of_another_tenant(engine):
    async def fill_queue(tenant_id):
        for count in range(100):
            try:
                await permits.enter_async_context(start_request(engine, b"wait", tenant_id))
            except RequestError as error:
                return count, error.type
        pytest.fail("the queue has no bound")

    for _ in range(2):
        async with contextlib.AsyncExitStack() as permits:
            assert await fill_queue("greedy") == (4, ErrorType.OVERLOADED)
            assert await fill_queue("other") == (2, ErrorType.OVERLOADED)
            assert await fill_queue("greedy") == (0, ErrorType.OVERLOADED)


async def test_engine_client_single_request_group_may_exceed_queue_limit(engine):
    group = object()
    async with contextlib.AsyncExitStack() as permits:
        for _ in range(10):
            await permits.enter_async_context(start_request(engine, b"wait", group=group))
        with pytest.raises(RequestError, match="too many"):
            await permits.enter_async_context(start_request(engine, b"wait", group=object()))


async def test_engine_client_requests_in_preprocessing_count_toward_queue_limit(engine):
    with contextlib.ExitStack() as permits:
        for _ in range(4):
            permits.enter_context(engine.acquire_permit(""))
        with pytest.raises(RequestError, match="too many"):
            await run_step(engine, b"fine")
    assert (await run_step(engine, b"fine")).finish_reason == "stop"


async def test_engine_client_unread_output_is_aborted_without_blocking_other_requests(engine):
    async with start_request(engine, b"flood") as stream:
        await wait_until_async(lambda: not engine._response_queues)
        assert (await run_step(engine, b"fine")).finish_reason == "stop"
        received = 0
        with pytest.raises(RequestError, match="read too slowly"):  # noqa: PT012
            while True:
                received += len((await stream.get_output()).texts[0])
    assert received == pytest.approx(engine_client.MAX_UNREAD_BYTES, rel=0.01)


async def test_dispatcher_large_commands_do_not_delay_small_command(engine):
    query = TokenizeRequest([b"slow", bytes(16 * 2**20)])
    large = [asyncio.create_task(engine.call_rpc(query)) for _ in range(2)]
    await wait_until_async(lambda: len(engine._response_queues) == 2)
    assert (await run_tokenize(engine, b"fine")).token_ids == [1]
    assert not any(task.done() for task in large)
    large[1].cancel()
    assert (await large[0]).token_ids == [2]
