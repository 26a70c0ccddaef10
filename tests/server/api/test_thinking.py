"""The thinking budget, on SmolLM3-3B."""

import json

import pytest

from benchmarks.servers import start_ferrule_server
from ferrule.server.models import resolve_model
from tests.support.chat_requests import CLOCK_TOOL, build_chat_body, create_openai_client

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def generate_with_reasoning():
    with start_ferrule_server(resolve_model("smollm3:Q4_0").path, ["--n-ctx", "1024"]) as server:

        def send_question(question, **fields):
            request = build_chat_body(question, reasoning_effort="low", **fields)
            response = create_openai_client(server).chat.completions.create(**request)
            return response.choices[0], response.usage.completion_tokens_details.reasoning_tokens

        yield send_question


def test_chat_exhausted_thinking_budget_ends_reasoning_before_content(generate_with_reasoning):
    choice, reasoning_tokens = generate_with_reasoning(
        "Capital of France?", max_tokens=48, extra_body={"thinking_budget": 24}
    )
    assert 20 <= reasoning_tokens <= 24
    assert "Paris" in choice.message.content
    assert "think>" not in choice.message.content + choice.message.reasoning_content


def test_chat_thinking_with_max_tokens_reserves_tokens_for_required_call(generate_with_reasoning):
    choice, reasoning_tokens = generate_with_reasoning(
        "What time is it? Think it over.", max_tokens=80, tools=[CLOCK_TOOL], tool_choice=CLOCK_TOOL
    )
    assert 0 < reasoning_tokens <= 60
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_time", {})
