"""The OpenAI SDK against SmolLM3-3B."""

import json

import pytest
from openai import pydantic_function_tool
from pydantic import BaseModel

from tests.support.chat_requests import WEATHER_TOOL, build_chat_body, create_openai_client

pytestmark = pytest.mark.slow


class TripStop(BaseModel):
    city: str
    nights: int


class Trip(BaseModel):
    """Book a trip."""

    stops: list[TripStop]


TRIP = Trip(stops=[TripStop(city="Lima", nights=2), TripStop(city="Cusco", nights=3)])


def build_request(text, **fields):
    return build_chat_body(text, max_tokens=600) | fields


def test_sdk_parse_and_stream_nested_schema_return_model(smollm3_server):
    request = build_request("My trip: 2 nights in Lima, then 3 in Cusco.", response_format=Trip)
    completions = create_openai_client(smollm3_server).chat.completions
    assert completions.parse(**request).choices[0].message.parsed == TRIP
    with completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == TRIP


def test_sdk_parse_and_stream_strict_tool_return_arguments(smollm3_server):
    request = build_request(
        "Book one trip: 2 nights in Lima, then 3 in Cusco.", tools=[pydantic_function_tool(Trip)]
    )
    completions = create_openai_client(smollm3_server).chat.completions
    with completions.stream(**request) as stream:
        for completion in (stream.get_final_completion(), completions.parse(**request)):
            [call] = completion.choices[0].message.tool_calls
            assert call.function.parsed_arguments == TRIP


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "get_weather"}}]
)
def test_sdk_forced_call_with_thinking_follows_reasoning(smollm3_server, choice):
    request = build_request(
        "Weather in Oslo?", tools=[WEATHER_TOOL], tool_choice=choice, reasoning_effort="low"
    )
    message = (
        create_openai_client(smollm3_server).chat.completions.create(**request).choices[0].message
    )
    assert message.reasoning_content
    assert "think>" not in message.reasoning_content
    assert message.content is None
    assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == ["Oslo"]


def test_chat_tool_choice_none_with_relevant_tool_returns_no_call(smollm3_server):
    request = build_request(
        "Weather in Oslo?", tools=[WEATHER_TOOL], tool_choice="none", max_tokens=40
    )
    message = (
        create_openai_client(smollm3_server).chat.completions.create(**request).choices[0].message
    )
    assert message.tool_calls is None
    assert "tool_call" not in message.content
    assert '"arguments"' not in message.content


def test_chat_parallel_tool_calls_false_returns_one_call(smollm3_server):
    request = build_request("Get the weather in Oslo and in 杭州.", tools=[WEATHER_TOOL])
    create = create_openai_client(smollm3_server).chat.completions.create
    responses = [create(**request, parallel_tool_calls=parallel) for parallel in (True, False)]
    assert [len(response.choices[0].message.tool_calls) for response in responses] == [2, 1]


def test_chat_in_tool_loop_reuses_cached_history(smollm3_server):
    request, previous_total_tokens = (
        build_request("Get the weather in Oslo.", tools=[WEATHER_TOOL], tool_choice="required"),
        0,
    )
    for _ in range(4):
        response = create_openai_client(smollm3_server).chat.completions.create(**request)
        assert response.usage.prompt_tokens_details.cached_tokens >= previous_total_tokens - 2
        assert response.choices[0].finish_reason == "tool_calls"
        previous_total_tokens = response.usage.total_tokens
        message = response.choices[0].message.model_dump()
        request["messages"].append(message)
        for call in message["tool_calls"]:
            # Serialize the arguments again without whitespace, as pydantic-ai does.
            arguments = json.loads(call["function"]["arguments"])
            call["function"]["arguments"] = json.dumps(arguments, separators=(",", ":"))
            request["messages"].append(
                {"role": "tool", "tool_call_id": call["id"], "content": "busy"}
            )
