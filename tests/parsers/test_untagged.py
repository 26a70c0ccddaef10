"""Calls without the tags of their format (SmolLM3), or with another format's tags (SmolLM2)."""

import json

import pytest

from ferrule.parsers import Call, CallEnded, Content, create_parser, get_format
from ferrule.parsers.grammar import build_grammar
from tests.support.chat_requests import WEATHER_TOOL
from tests.support.parsing import parse_at_every_split, parse_output
from tests.support.vocabularies import get_byte_vocabulary

HERMES = get_format("hermes")
CALL = '{\n  "name": "get_weather",\n  "arguments": {\n    "city": "Oslo"\n  }\n}'
DICT = "{'name': 'get_weather', 'arguments': {'city': 'Oslo'}}"
TAGGED = HERMES.write_calls([Call("get_weather", {"city": "Oslo"})])


def is_accepted(text, parallel=True, format=HERMES):
    grammar = build_grammar(format, tools=[WEATHER_TOOL], choice="auto", parallel=parallel)
    return get_byte_vocabulary().accepts_text(grammar, text)


@pytest.mark.parametrize(
    ("text", "content", "num_calls"),
    [
        (CALL, "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        ("{'parameters': {'city': 'Oslo'}, 'name': 'get_weather'}", "", 1),
        (f"Here it is:\n\n{CALL}\n", "Here it is:", 1),
        (f"Both:\n```json\n{CALL}\n{CALL}\n```", "Both:", 2),
        (f"```json\n{CALL}\n```\n```json\n{CALL}\n```", "", 2),
        (f"{CALL}\n</tool_call>", "", 1),
        (f"{CALL}}},\n{CALL}", "", 2),
        (f'A 2{{ 5" nail. {TAGGED}', 'A 2{ 5" nail.', 1),
        (f"First:\n{CALL}\nThen:\n```json\n{DICT}\n```", "First: Then:", 2),
        (f"Let me check.\n\n{DICT}", "Let me check.", 1),
        (f"{{'type': 'function', 'function': {DICT}}}", "", 1),
        (f'{{"a": 1}} ```xml\n{TAGGED}', '{"a": 1}', 1),
        (f"Mind the '{{' in it. {TAGGED}", "Mind the '{' in it.", 1),
        (f"{'First, some thought. ' * 10}{TAGGED}", "First, some thought. " * 10, 1),
        (f"Like this:\n```json\n{CALL}\n```\n{TAGGED}", "Like this:", 1),
        (f"Like this: {DICT} So: {TAGGED}", f"Like this: {DICT} So:", 1),
    ],
)
def test_parser_untagged_object_at_end_of_turn_is_call(text, content, num_calls):
    assert is_accepted(text)
    output = parse_at_every_split(HERMES, text, [WEATHER_TOOL])
    assert output.content.split() == content.split()
    assert output.calls == [("get_weather", {"city": "Oslo"})] * num_calls


@pytest.mark.parametrize(
    "text",
    [
        f"You can use this call:\n\n{CALL}\n\nIt would return the weather.",
        f"```json\n{CALL}\n```\nWait, that is the wrong tool.",
        f"First {DICT}, then {DICT}. That is how.",
        f"{DICT} {'That is how it is done. ' * 9} {DICT}",
        f'{CALL}\n{{"result": "rain"}}',
        f'{CALL}\n{{"result": "rain"',
        f"{'That is how it is done. ' * 9}For example:\n```json\n{CALL}\n```",
        '{"name": "get_weather", "description": "The weather."}',
        json.dumps({"name": "get_weather", "parameters": WEATHER_TOOL["function"]["parameters"]}),
        '```json\n{"name": "other", "arguments": {}}\n```',
        f'{{"example": {CALL}}}',
        f"{{'example': {DICT}}}",
        "{'name': 'get_weather', 'arguments': {'city': some_city}}",
        "Like {'name': 'get_weather', 'arguments': {'city': 'Oslo}}. That is all.",
        f'{CALL}\n{{"name": "get_weather"',
        f"{CALL} {{",
        "A set {1, 2} and a {",
    ],
)
def test_parser_untagged_example_or_non_call_object_is_content(text):
    assert is_accepted(text)
    assert is_accepted(text, parallel=False)
    output = parse_at_every_split(HERMES, text, [WEATHER_TOOL])
    assert (output.content, output.calls, output.in_call) == (text, [], False)


@pytest.mark.parametrize("call", [CALL, DICT])
def test_parser_truncated_untagged_call_yields_no_call_or_content(call):
    for end in range(call.index("city"), len(call) + 1):
        output = parse_output(HERMES, f"Here: {call[:end]}", [WEATHER_TOOL], cut=True)
        assert (output.content, output.calls, output.in_call) == ("Here:", [], True)


def test_parser_untagged_call_with_truncated_tagged_repeat_yields_no_call_or_content():
    output = parse_output(HERMES, f"{CALL}\n{TAGGED[:30]}", [WEATHER_TOOL], cut=True)
    assert (output.content, output.calls, output.in_call) == ("", [], True)


def test_grammar_untagged_call_with_invalid_argument_is_rejected():
    assert not is_accepted(f"Here it is: {CALL.replace('Oslo', 'Rome')}")


def test_parser_json_block_with_added_tags_drops_tags():
    parser = create_parser("json_block", [WEATHER_TOOL])
    events = parser.feed(f"<tool_call>[{CALL}, {CALL}]</tool_call>") + parser.finish()
    assert sum(isinstance(event, CallEnded) for event in events) == 2
    assert not any(isinstance(event, Content) for event in events)


@pytest.mark.parametrize("name", ["json_block", "llama3_json"])
def test_parser_untagged_format_tool_definition_or_plain_json_is_content(name):
    format, listing = (
        get_format(name),
        f"I have this one:\n{json.dumps(WEATHER_TOOL['function'])}\nOK?",
    )
    assert is_accepted(listing, format=format)
    assert is_accepted(f"{listing}\n{CALL}", parallel=False, format=format)
    assert not is_accepted('{"name": "get_weather", "args": {}}', format=format)
    for text in (listing, '{"name": "get_weather", "reason": "It fits best."}'):
        output = parse_at_every_split(format, text, [WEATHER_TOOL])
        assert (output.content, output.calls, output.in_call) == (text, [], False)


OTHER_TAGGED = HERMES.write_calls([Call("get_weather", {"city": "杭州"})])


@pytest.mark.parametrize(
    ("text", "expected_cities"),
    [
        (f"{TAGGED}\n{CALL}", ["Oslo"]),
        (f"{TAGGED}\n{OTHER_TAGGED}\n\n</think>\n```json\n{CALL}\n```", ["Oslo", "杭州"]),
        (f"{TAGGED}\n</think>\n{TAGGED}\n{OTHER_TAGGED}", ["Oslo", "杭州"]),
        (f"{TAGGED}\n{TAGGED}\n</think>\n{TAGGED}\n{TAGGED}", ["Oslo", "Oslo"]),
        (f"{TAGGED}\n</think>\n{TAGGED}\n{TAGGED}", ["Oslo", "Oslo"]),
        (f"{TAGGED}\n{TAGGED}", ["Oslo", "Oslo"]),
        (f"{OTHER_TAGGED}\n{CALL}", ["杭州", "Oslo"]),
    ],
)
def test_parser_repeated_call_is_delivered_once(text, expected_cities):
    text = f"<think>I need the\n</think>\n{text}"
    assert is_accepted(text)
    output = parse_at_every_split(HERMES, text, [WEATHER_TOOL])
    assert [arguments["city"] for _, arguments in output.calls] == expected_cities
    assert output.content == ""
