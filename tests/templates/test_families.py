"""Every chat template in llama.cpp renders every type of history without loss."""

import re
from dataclasses import replace

import pytest

from benchmarks.external_data import fetch_llama_cpp_models
from ferrule.parsers import Call
from ferrule.templates import Message
from tests.support.template_families import EXPECTED_FORMATS, NO_TEXT_BEFORE_CALLS
from tests.support.templates import (
    AGENT_LOOP,
    ANSWER,
    CALLS,
    FOLLOW_UP,
    QUESTION,
    SYSTEM,
    TIME,
    TOOLS,
    WEATHER,
    WEATHER_CALL,
    build_tool,
    contains_in_order,
    load_real_template,
    render_prompt_text,
)

every_template = pytest.mark.parametrize("name", EXPECTED_FORMATS)

ROUND = [CALLS, WEATHER, TIME]
REMINDER = Message("system", "Mind the tide.")
EDGE_CASE_HISTORIES = {
    "system only": [SYSTEM],
    "several system messages": [SYSTEM, REMINDER, QUESTION],
    "later system message": [SYSTEM, QUESTION, ANSWER, REMINDER, FOLLOW_UP],
    "system message last": [QUESTION, *ROUND, REMINDER],
    "assistant first": [SYSTEM, ANSWER, QUESTION],
    "assistant last": [QUESTION, ANSWER],
    "two user turns": [QUESTION, FOLLOW_UP],
    "two assistant turns": [QUESTION, ANSWER, Message("assistant", "Windy too."), FOLLOW_UP],
    "empty answer": [QUESTION, Message("assistant"), FOLLOW_UP],
    "user after results": [SYSTEM, QUESTION, *ROUND, FOLLOW_UP],
    "two rounds": [SYSTEM, QUESTION, *ROUND, *ROUND, ANSWER, FOLLOW_UP],
    "answer, then calls": [QUESTION, ANSWER, *ROUND, Message("assistant", "Done."), FOLLOW_UP],
    "calls first": ROUND,
    "calls without results": [QUESTION, CALLS, FOLLOW_UP],
    "one result missing": [QUESTION, CALLS, TIME],
    "result without a call": [QUESTION, ANSWER, WEATHER],
    "empty result": [QUESTION, CALLS, replace(WEATHER, content=""), TIME],
}
EDGE_CASE_TOOLS = [
    {"type": "function", "function": {"name": "no_schema"}},
    build_tool("no_properties", "Takes nothing"),
    build_tool(
        "hard_schema",
        "Takes anything",
        anything={},
        whatever=True,
        maybe={"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        either={"type": ["string", "null"], "enum": ["a", None]},
        linked={"$ref": "#/$defs/Node"},
        items={"type": "array", "items": {"type": "object", "properties": {"type": {}}}},
    ),
]


def test_expected_formats_llama_cpp_chat_templates_are_all_listed():
    names = {file.stem for file in (fetch_llama_cpp_models() / "templates").glob("*.jinja")}
    assert set(EXPECTED_FORMATS) == {
        name for name in names if not re.search("tts|ASR|translate", name)
    }


@every_template
def test_detect_format_real_template_returns_expected_format(name):
    assert load_real_template(name).format.name == EXPECTED_FORMATS[name]


@every_template
def test_render_agent_loop_includes_system_prompt_tools_calls_and_results(name):
    text = render_prompt_text(load_real_template(name), AGENT_LOOP, TOOLS)
    for part in SYSTEM.content, QUESTION.content, "forecast", "local clock":
        assert text.count(part) == 1
    assert "IANA name" in text
    turns = text.partition(QUESTION.content)[2].replace("\\u676d\\u5dde", "杭州")
    assert contains_in_order(turns, "get_weather", "杭州", "get_time", "Europe/Oslo")
    assert contains_in_order(turns, "杭州", "drizzle", "teatime")
    assert contains_in_order(turns, "Europe/Oslo", "teatime")


@every_template
@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "no tools"])
def test_render_edge_case_history_includes_every_message(name, tools):
    for label, messages in EDGE_CASE_HISTORIES.items():
        text = render_prompt_text(load_real_template(name), messages, tools)
        assert [m.content for m in messages if m.content not in text] == [], label
        assert text.count("Europe/Oslo") == messages.count(CALLS), label
        assert ("local clock" in text) == bool(tools), label


@every_template
def test_render_edge_case_schemas_includes_tools_and_arguments(name):
    arguments = {"items": [1.5, None, {"deep": True}], "type": "", "broken": '{"city": "Lim'}
    calls = (Call("no_schema", {}), Call("hard_schema", arguments))
    messages = [QUESTION, Message("assistant", calls=calls), Message("tool"), Message("tool")]
    for each in EDGE_CASE_TOOLS:
        assert each["function"]["name"] in render_prompt_text(
            load_real_template(name), [QUESTION], [each]
        )
    assert contains_in_order(
        render_prompt_text(load_real_template(name), messages, EDGE_CASE_TOOLS), "out there", "Lim"
    )


@pytest.mark.parametrize("name", sorted(EXPECTED_FORMATS.keys() - NO_TEXT_BEFORE_CALLS))
@pytest.mark.parametrize("thinking", [False, True])
def test_render_text_before_call_appears_in_prompt(name, thinking):
    calling = Message("assistant", "One moment.", "I need the sky.", (WEATHER_CALL,))
    args = {"enable_thinking": thinking}
    text = render_prompt_text(
        load_real_template(name), [QUESTION, calling, WEATHER], TOOLS, template_args=args
    )
    assert contains_in_order(text, "One moment.", "drizzle")


@pytest.mark.slow
@every_template
def test_render_long_history_finishes_within_limits(name):
    tools = [
        *TOOLS,
        *(build_tool(f"tool{n}", "Another", key={"type": "string"}) for n in range(498)),
    ]
    text = render_prompt_text(load_real_template(name), [SYSTEM, QUESTION, *ROUND * 333], tools)
    assert text.count(WEATHER.content) == 333
