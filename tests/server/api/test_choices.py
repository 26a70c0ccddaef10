"""Logprobs and several choices in chat, through the OpenAI SDK."""

import json
import math

import pytest
from openai import BadRequestError

from tests.support.chat_requests import (
    UNBOUNDED_GENERATION,
    WEATHER_TOOL,
    build_chat_body,
    create_openai_client,
)


@pytest.fixture
def chat_completions(small_server):
    return create_openai_client(small_server).chat.completions


def decode_logprob_tokens(logprobs):
    return b"".join(bytes(token.bytes) for token in logprobs.content).decode()


def collect_stream(chat_completions, request):
    with chat_completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def test_chat_with_logprobs_returns_tokens_that_concatenate_to_content(chat_completions):
    request = build_chat_body("What is the capital of France?", logprobs=True, top_logprobs=3)
    for response in (chat_completions.create(**request), collect_stream(chat_completions, request)):
        [choice] = response.choices
        assert decode_logprob_tokens(choice.logprobs) == choice.message.content
        for token in choice.logprobs.content:
            values = [top.logprob for top in token.top_logprobs]
            assert values == sorted(values, reverse=True)
            assert (len(values), values[0]) == (3, token.logprob)
            assert 0 < sum(map(math.exp, values)) < 1.0001
    assert chat_completions.create(**build_chat_body(max_tokens=1)).choices[0].logprobs is None


def test_chat_logprobs_with_stop_string_exclude_stop_tokens(chat_completions):
    request = build_chat_body("What is the capital of France?", logprobs=True, stop=" France is")
    [choice] = chat_completions.create(**request).choices
    assert decode_logprob_tokens(choice.logprobs) == choice.message.content == "The capital of"


def test_chat_logprobs_with_grammar_are_raw_values(chat_completions):
    request = build_chat_body("Hi", tools=[WEATHER_TOOL], tool_choice=WEATHER_TOOL, max_tokens=80)
    response = chat_completions.create(**request, logprobs=True)
    [choice] = response.choices
    assert json.loads(choice.message.tool_calls[0].function.arguments)["city"]
    assert "get_weather" in decode_logprob_tokens(choice.logprobs)
    assert len(choice.logprobs.content) == response.usage.completion_tokens
    assert -9999 < min(token.logprob for token in choice.logprobs.content) < -3
    assert response.usage.completion_tokens_details.forced_tokens == 0
    assert chat_completions.create(**request).usage.completion_tokens_details.forced_tokens > 0


def test_chat_seeded_choices_are_distinct_and_reproducible(deterministic_server):
    chat_completions = create_openai_client(deterministic_server).chat.completions
    # The KV cache has capacity for only one copy of this prompt, so no two choices share a batch.
    request = build_chat_body(
        "Name a colour, a town or a fish. " * 24, temperature=2, seed=7, max_tokens=4
    )
    first, repeated, single = (
        [choice.message.content for choice in response.choices]
        for response in (
            chat_completions.create(**request, n=3),
            collect_stream(chat_completions, request | {"n": 3}),
            chat_completions.create(**request),
        )
    )
    assert len(set(first)) == 3
    assert (repeated, single) == (first, first[:1])


def test_chat_usage_with_several_choices_counts_prompt_once(chat_completions):
    request = build_chat_body(
        "Name a colour, a town or a fish. " * 8, **UNBOUNDED_GENERATION | {"max_tokens": 4}
    )
    cold = chat_completions.create(**request, n=3)
    repeated = collect_stream(chat_completions, request | {"n": 3})
    single = chat_completions.create(**request)
    assert [choice.index for choice in cold.choices] == [0, 1, 2]
    assert cold.usage.prompt_tokens == repeated.usage.prompt_tokens == single.usage.prompt_tokens
    assert cold.usage.prompt_tokens_details.cached_tokens < 30
    assert cold.usage.completion_tokens == repeated.usage.completion_tokens == 12


def test_chat_stream_with_two_choices_returns_separate_calls(chat_completions):
    request = build_chat_body(
        "Oslo?", tools=[WEATHER_TOOL], tool_choice=WEATHER_TOOL, max_tokens=80, n=2
    )
    request["tools"] = [WEATHER_TOOL | {"function": WEATHER_TOOL["function"] | {"strict": True}}]
    choices = collect_stream(chat_completions, request).choices
    assert [choice.finish_reason for choice in choices] == ["tool_calls"] * 2
    [first], [second] = (choice.message.tool_calls for choice in choices)
    assert first.id != second.id
    assert all(json.loads(call.function.arguments)["city"] for call in (first, second))


@pytest.mark.parametrize(
    "fields", [{"n": 0}, {"n": 17}, {"top_logprobs": 2}, {"top_logprobs": 21, "logprobs": True}]
)
def test_chat_invalid_n_or_top_logprobs_error_names_field(chat_completions, fields):
    with pytest.raises(BadRequestError) as exc_info:
        chat_completions.create(**build_chat_body(**fields))
    assert exc_info.value.param == next(iter(fields))
