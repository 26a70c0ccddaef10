"""Conversations that exceed `n_ctx`, with and without `context_overflow: trim`."""

import pytest
from openai import BadRequestError

from benchmarks.servers import start_ferrule_server
from tests.support.chat_requests import build_chat_body, create_openai_client

HEADER = "x-ferrule-trimmed-messages"


@pytest.fixture(scope="module")
def trim_client(small_model):
    with start_ferrule_server(
        small_model, ["--n-ctx", "512", "--context-overflow", "trim"]
    ) as server:
        yield create_openai_client(server).chat.completions


def build_history(turns):
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(turns):
        messages.append({"role": "user", "content": f"What comes after {number}?"})
        messages.append({"role": "assistant", "content": f"That is {number + 1}."})
    return [*messages, {"role": "user", "content": f"What comes after {turns}?"}]


@pytest.mark.parametrize(
    ("role", "word_count"), [("user", 50_000), ("user", 6_000_000), ("assistant", 500_000)]
)
def test_chat_oversized_prompt_is_rejected_without_full_tokenization(
    small_server, role, word_count
):
    messages = [
        *build_history(0),
        {"role": role, "content": "word " * word_count},
        *build_history(0)[1:],
    ]
    with pytest.raises(BadRequestError, match=r"too long: \d+ tokens > 4095 max.*stopped early"):
        create_openai_client(small_server).chat.completions.create(
            **build_chat_body(messages=messages)
        )


def test_chat_oversized_conversation_with_trim_is_served_and_cached(trim_client):
    short = trim_client.with_raw_response.create(
        **build_chat_body(messages=build_history(2), max_tokens=1)
    )
    assert HEADER not in short.headers
    cache_hit_rates = []
    for turns in range(60, 64):
        response = trim_client.with_raw_response.create(
            **build_chat_body(messages=build_history(turns))
        )
        completion = response.parse()
        assert str(turns + 1) in completion.choices[0].message.content
        assert int(response.headers[HEADER]) % 2 == 0
        assert 256 < completion.usage.prompt_tokens <= 512 - 24
        cache_hit_rates.append(
            completion.usage.prompt_tokens_details.cached_tokens / completion.usage.prompt_tokens
        )
    assert sum(rate > 0.8 for rate in cache_hit_rates) >= 2
    with trim_client.create(**build_chat_body(messages=build_history(63), stream=True)) as stream:
        assert stream.response.headers[HEADER] == response.headers[HEADER]


def test_chat_oversized_single_message_with_trim_is_rejected(trim_client):
    with pytest.raises(BadRequestError) as exc_info:
        trim_client.create(**build_chat_body("word " * 600))
    assert exc_info.value.code == "context_length_exceeded"


@pytest.mark.parametrize("prompt", ["word " * 5000, "word " * 50_000, [1] * 5000], ids=len)
def test_completions_with_overlong_prompt_names_prompt_param(small_server, prompt):
    error = small_server.http.post("/v1/completions", json={"prompt": prompt}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
