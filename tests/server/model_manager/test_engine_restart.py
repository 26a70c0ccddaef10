"""The server's state after an engine restarts with a different `n_ctx`."""

import httpx
import msgspec
import pytest

from ferrule.server.api.app import create_app
from ferrule.server.api.common.serialization import TRIMMED_HEADER
from ferrule.server.config import Settings
from ferrule.server.model_manager import ModelManager
from tests.support.chat_requests import CHAT_PATH, build_chat_body
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.anyio


async def test_engine_restart_with_smaller_n_ctx_updates_model_list_and_truncation(small_model):
    settings = Settings(
        model=str(small_model), n_ctx=1024, context_overflow="trim", prompt_cache_disk_mb=0
    )
    model_manager = ModelManager(settings)
    transport = httpx.ASGITransport(create_app(model_manager, settings))
    turn = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    request = build_chat_body(messages=[*turn * 24, turn[0]], max_tokens=1)

    async def get_state():
        [listed_model] = (await http.get("/v1/models")).json()["data"]
        tokenized = (await http.post("/tokenize", json={"content": "Hi"})).json()
        response = (await http.post(CHAT_PATH, json=request)).raise_for_status()
        is_truncated = TRIMMED_HEADER in response.headers
        return listed_model["context_length"], tokenized["max_model_len"], is_truncated

    async with (
        model_manager.run_models(),
        model_manager.acquire_chat_model(None) as model,
        httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http,
    ):
        assert await get_state() == (1024, 1024, False)
        # Restart with `n_ctx=256`, to simulate an automatic `n_ctx` under memory pressure.
        supervisor = model._engine._supervisor
        supervisor._config = msgspec.structs.replace(supervisor._config, n_ctx=256)
        old_process = supervisor.get_ready_process()
        old_process.kill_worker()
        await wait_until_async(lambda: supervisor._ready_process not in (None, old_process))
        assert await get_state() == (256, 256, True)
