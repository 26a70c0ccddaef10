"""The encoding of /tokenize responses."""

import asyncio
import json
import tracemalloc

import pytest

from ferrule.server.api.token_list import TokenList
from ferrule.server.engine.messages import TokenizeResult

pytestmark = pytest.mark.anyio


async def encode_tokens(tokens):
    token_list = await TokenList.from_tokens(tokens)
    async for chunk in token_list.encode_response(512, with_pieces=True, with_token_strs=True):
        yield chunk


@pytest.mark.parametrize("pair_count", [0, 1, 8192, 8193])
async def test_token_list_across_batch_boundaries_encodes_every_token(pair_count):
    tokens = TokenizeResult([7, 9] * pair_count, [b'a"', b"\xe6"] * pair_count)
    assert json.loads(b"".join([chunk async for chunk in encode_tokens(tokens)])) == {
        "tokens": [{"id": 7, "piece": 'a"'}, {"id": 9, "piece": [0xE6]}] * pair_count,
        "token_strs": ['a"', "\ufffd"] * pair_count,
        "count": 2 * pair_count,
        "max_model_len": 512,
    }


async def test_token_list_with_many_tokens_bounds_memory_and_yields_to_the_event_loop():
    token_count = 500_000
    tokens = TokenizeResult([1000] * token_count, [b"word"] * token_count)
    loop = asyncio.get_running_loop()
    num_bytes = num_bytes_at_last_iteration = max_bytes_per_iteration = 0

    def record_iteration():
        nonlocal num_bytes_at_last_iteration
        num_bytes_at_last_iteration = num_bytes

    tracemalloc.start()
    try:
        async for chunk in encode_tokens(tokens):
            num_bytes += len(chunk)
            unyielded_bytes = num_bytes - num_bytes_at_last_iteration
            max_bytes_per_iteration = max(max_bytes_per_iteration, unyielded_bytes)
            loop.call_soon(record_iteration)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert num_bytes > 30 * token_count
    assert peak_bytes < 12 * token_count
    assert max_bytes_per_iteration < 2**20
