"""Null, empty and echoed fields that client libraries send are accepted by each API."""

import pytest
from anthropic.types import ModelInfo
from openai.types import Completion, Model

from tests.support import chat_requests, clients
from tests.support.chat_requests import WEATHER_TOOL

QUESTION = {"role": "user", "content": "Is it cold in Oslo?"}
FUNCTION = WEATHER_TOOL["function"]
CALL = {"name": FUNCTION["name"], "arguments": '{"city":"Oslo"}'}
SCHEMA_FORMAT = {
    "name": "Report",
    "description": "A weather report.",
    "strict": True,
    "schema": {"type": "object", "properties": {"is_cold": {"type": "boolean"}}},
}
MAX_TOKENS = 2


def test_models_api_response_with_openai_and_anthropic_types_validates(small_server):
    [model] = small_server.http.get("/v1/models").json()["data"]
    assert Model.model_validate(model).id == ModelInfo.model_validate(model).id


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA_FORMAT}},
        {"reasoning_effort": "low", "top_k": 5, "stop": ["Observation:"], "stream": False},
    ],
)
def test_chat_echoed_assistant_message_is_accepted(small_server, fields):
    assistant_message = {
        "role": "assistant",
        "name": "agent",
        "tool_calls": [{"id": "call_1", "type": "function", "function": CALL}],
        **dict.fromkeys(("content", "refusal", "annotations", "audio", "function_call")),
    }
    result = {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "3"}]}
    request = {
        "model": "any",
        "messages": [QUESTION, assistant_message, result],
        "tools": [WEATHER_TOOL],
        "temperature": 0,
        "max_completion_tokens": MAX_TOKENS,
    }
    assert chat_requests.post_chat_completion(
        small_server.http, request | fields
    ).usage.prompt_tokens


@pytest.mark.parametrize("tools", [[], [{"type": "function", "strict": False, **FUNCTION}]])
def test_responses_echoed_output_items_are_accepted(small_server, tools):
    text_part = {"type": "output_text", "text": "Checking.", "annotations": []}
    items = [
        QUESTION,
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": None},
        {"type": "message", "role": "assistant", "status": "completed", "content": []},
        {"type": "message", "role": "assistant", "id": "msg_1", "content": [text_part]},
        {"type": "function_call", "id": "fc_1", "call_id": "call_1", "status": "completed", **CALL},
        {"type": "function_call_output", "call_id": "call_1", "output": "3"},
    ]
    request = {
        "model": "any",
        "input": items,
        "include": [],
        "tools": tools,
        "text": {"format": {"type": "json_schema", **SCHEMA_FORMAT}},
        "temperature": 0,
        "max_output_tokens": MAX_TOKENS,
    }
    assert clients.post_response(small_server.http, request).usage.input_tokens


def test_messages_cache_control_and_tool_options_are_accepted(small_server):
    request = {
        "model": "any",
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [QUESTION],
        "tools": [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
    }
    assert clients.post_message(small_server.http, request).usage.output_tokens


def test_completions_null_and_default_fields_are_accepted(small_server):
    request = {"model": "any", "prompt": ["Oslo is"], "max_tokens": MAX_TOKENS, "n": 1}
    request |= {"logprobs": None, "seed": None, "top_p": 1, "frequency_penalty": 0}
    response = small_server.http.post("/v1/completions", json=request)
    assert Completion.model_validate(response.json()).choices
