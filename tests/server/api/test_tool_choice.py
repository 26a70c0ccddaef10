"""Grammar-constrained tool calls, on a model too small to call a tool unconstrained."""

import json

import jsonschema
import pytest

from tests.support.chat_requests import (
    CHAT_PATH,
    CLOCK_TOOL,
    WEATHER_TOOL,
    build_chat_body,
    fetch_chat_content,
    post_chat_completion,
    stream_chat_completion,
)

RESPONSE_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tag": {"type": "string", "pattern": "^[a-z]{3}$"}},
    "required": ["ok", "tag"],
}


def build_tool_request(**fields):
    return (
        build_chat_body(
            "What is the weather in Oslo?", tools=[WEATHER_TOOL, CLOCK_TOOL], max_tokens=200
        )
        | fields
    )


def build_named_choice(name):
    return {"type": "function", "function": {"name": name}}


def build_response_format(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema} | fields}


@pytest.mark.parametrize("seed", range(5))
def test_chat_tool_choice_required_returns_valid_call(deterministic_server, seed):
    request = build_tool_request(
        tool_choice="required", parallel_tool_calls=False, temperature=1.5, seed=seed
    )
    response = stream_chat_completion(deterministic_server.http, request)
    assert (response.finish_reason, response.content, response.error) == ("tool_calls", "", None)
    [(name, arguments)] = response.calls
    schemas = {"get_weather": WEATHER_TOOL["function"]["parameters"], "get_time": {"const": {}}}
    jsonschema.validate(json.loads(arguments), schemas[name])


def test_chat_named_tool_choice_returns_one_call_with_object_arguments(deterministic_server):
    [choice] = post_chat_completion(
        deterministic_server.http, build_tool_request(tool_choice=build_named_choice("get_time"))
    ).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_time", {})
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


def test_chat_tool_choice_with_allowed_tools_restricts_calls(deterministic_server):
    allowed = {"mode": "required", "tools": [build_named_choice("get_time")]}
    response = stream_chat_completion(
        deterministic_server.http,
        build_tool_request(tool_choice={"type": "allowed_tools", "allowed_tools": allowed}),
    )
    assert {name for name, _ in response.calls} == {"get_time"}


def test_chat_changed_tool_choice_keeps_cached_prompt(small_server):
    prompt_tokens = post_chat_completion(
        small_server.http, build_tool_request(max_tokens=1)
    ).usage.prompt_tokens
    for choice in ("none", "required", build_named_choice("get_time")):
        usage = post_chat_completion(
            small_server.http, build_tool_request(tool_choice=choice, max_tokens=1)
        ).usage
        # `tool_choice: "none"` inserts a line before the end of the user's turn, so the tokens from
        # there to the end of the generation prompt are recomputed.
        max_recomputed = 7 if choice == "none" else 1
        assert usage.prompt_tokens_details.cached_tokens >= prompt_tokens - max_recomputed


def test_chat_stop_string_inside_call_is_ignored(deterministic_server):
    response = stream_chat_completion(
        deterministic_server.http,
        build_tool_request(tool_choice=build_named_choice("get_weather"), stop=["city", '"', "`"]),
    )
    assert "city" in json.loads(response.calls[0][1])


@pytest.mark.parametrize("max_tokens", [3, 16])
def test_chat_truncated_call_is_dropped_or_fails_stream(deterministic_server, max_tokens):
    request = build_tool_request(
        tool_choice=build_named_choice("get_weather"), max_tokens=max_tokens
    )
    response = stream_chat_completion(
        deterministic_server.http, request | {"stream_options": {"include_usage": True}}
    )
    assert (response.finish_reason, response.content) == ("length", "")
    assert response.usage.completion_tokens == max_tokens
    assert response.error["code"] == "tool_call_truncated"
    assert "max_tokens" in response.error["message"]
    [choice] = post_chat_completion(deterministic_server.http, request).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


@pytest.mark.parametrize("seed", range(3))
def test_chat_structured_output_at_high_temperature_matches_schema(deterministic_server, seed):
    request = build_chat_body(
        response_format=build_response_format(RESPONSE_SCHEMA),
        temperature=1.5,
        seed=seed,
        max_tokens=200,
    )
    jsonschema.validate(
        json.loads(fetch_chat_content(deterministic_server.http, request)), RESPONSE_SCHEMA
    )


def test_chat_stop_string_inside_structured_output_is_ignored(deterministic_server):
    request = build_chat_body(
        response_format=build_response_format(RESPONSE_SCHEMA), stop=":", max_tokens=200
    )
    jsonschema.validate(
        json.loads(fetch_chat_content(deterministic_server.http, request)), RESPONSE_SCHEMA
    )


def test_chat_json_object_format_returns_object(deterministic_server):
    request = build_chat_body(
        "Give Ann's age, 31.", response_format={"type": "json_object"}, max_tokens=200
    )
    assert isinstance(json.loads(fetch_chat_content(deterministic_server.http, request)), dict)


def test_chat_json_object_format_with_schema_matches_schema(deterministic_server):
    request = build_chat_body(
        response_format={"type": "json_object", "schema": RESPONSE_SCHEMA}, max_tokens=200
    )
    jsonschema.validate(
        json.loads(fetch_chat_content(deterministic_server.http, request)), RESPONSE_SCHEMA
    )


def test_chat_unenforceable_keyword_is_rejected_if_strict_else_validated(
    deterministic_server,
):
    flags = {
        "type": "array",
        "items": {"type": "boolean"},
        "minItems": 3,
        "maxItems": 3,
        "uniqueItems": True,
    }
    parameters = {"type": "object", "properties": {"flags": flags}, "required": ["flags"]}

    def build_request(strict):
        tool = {"function": {"name": "impossible", "parameters": parameters, "strict": strict}}
        return build_tool_request(tools=[tool], tool_choice="required")

    rejection = deterministic_server.http.post(CHAT_PATH, json=build_request(strict=True))
    assert rejection.status_code == 400
    assert "uniqueItems" in rejection.json()["error"]["message"]
    response = stream_chat_completion(deterministic_server.http, build_request(strict=False))
    assert (response.finish_reason, response.error["code"]) == (None, "tool_call_invalid")
    assert "impossible" in response.error["message"]
    assert (
        deterministic_server.http.post(CHAT_PATH, json=build_request(strict=False)).json()["error"]
        == response.error
    )
