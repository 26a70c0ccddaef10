"""Properties of the tool loop that hold for every client library."""

from itertools import pairwise
from statistics import mode
from typing import Literal

import pytest

from ferrule.server.pipeline import output_stream
from tests.support.agent_loops import AGENT_LOOPS
from tests.support.clients import TOOL_CALL_TEXT, set_client_environment

pytestmark = pytest.mark.parametrize("loop", AGENT_LOOPS.values(), ids=list(AGENT_LOOPS))


@pytest.fixture
def tool_invocations():
    return []


@pytest.fixture
def weather_tool(tool_invocations):
    def get_weather(city: Literal["Oslo", "杭州"], days: Literal[1, 2, 3] = 1) -> str:
        """The weather in a city."""
        tool_invocations.append((city, days))
        return f"Report {len(tool_invocations)}: snow."

    return get_weather


def test_agent_loop_with_keep_alives_runs_complete_call(
    fake_model_server, monkeypatch, loop, weather_tool, tool_invocations
):
    set_client_environment(fake_model_server, monkeypatch)
    monkeypatch.setattr(output_stream, "KEEP_ALIVE_SECONDS", 0.002)
    fake_model_server.model.set_output(
        f"<think>Hm.</think>{TOOL_CALL_TEXT}", seconds_per_token=0.003
    )
    assert [(step.prompt_tokens, step.cached_tokens) for step in loop(weather_tool, 2)] == [
        (5, 2)
    ] * 2
    assert tool_invocations == [("Oslo", 2)] * 2


@pytest.mark.parametrize(
    ("text", "finish", "expected_message"),
    [
        # A client that appended closing braces to this JSON would get a valid call.
        (TOOL_CALL_TEXT.partition(', "days"')[0], "length", "was truncated"),
        (TOOL_CALL_TEXT.replace("2", '2, "city": "Oslo"'), "stop", "is invalid"),
    ],
    ids=["truncated", "invalid"],
)
def test_agent_loop_invalid_call_is_not_run(
    fake_model_server,
    monkeypatch,
    loop,
    weather_tool,
    tool_invocations,
    text,
    finish,
    expected_message,
):
    set_client_environment(fake_model_server, monkeypatch)
    fake_model_server.model.set_output(text, finish)
    with pytest.raises(Exception, match=f"{expected_message}|length limit was reached"):
        list(loop(weather_tool, 1))
    assert tool_invocations == []


@pytest.mark.slow
def test_agent_loop_each_step_reuses_cached_history(small_server, monkeypatch, loop, weather_tool):
    set_client_environment(small_server, monkeypatch)
    steps = list(loop(weather_tool, 10))
    assert len(steps) == 10
    recomputed_counts = [
        previous.prompt_tokens + previous.completion_tokens - step.cached_tokens
        for previous, step in pairwise(steps)
    ]
    assert all(
        count < previous.completion_tokens
        for count, previous in zip(recomputed_counts, steps[:-1], strict=True)
    ), steps
    # The grammar allows an indented call, which has more tokens. The next prompt has the template's
    # spacing, so that call is prefilled again.
    modal_length = mode(step.completion_tokens for step in steps)
    compact_call_counts = [
        max(count, 0)
        for count, previous in zip(recomputed_counts, steps[:-1], strict=True)
        if previous.completion_tokens <= modal_length
    ]
    assert len(compact_call_counts) >= 7, steps
    # The model may generate "days" as "day" + "s". In the next prompt "days" is one token, so
    # the later tokens are prefilled again.
    assert sum(compact_call_counts) < 0.1 * modal_length * len(compact_call_counts), steps
