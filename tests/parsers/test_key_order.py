"""The grammar accepts a call object with its keys in any order, and still constrains the call."""

import itertools
import json

import pytest

from ferrule.parsers import get_format, list_formats
from ferrule.parsers.grammar import build_grammar
from ferrule.parsers.shapes import JsonEnvelope
from tests.support.parsing import build_tool, parse_at_every_split, parse_output
from tests.support.vocabularies import get_byte_vocabulary

TOOLS = [
    build_tool("square_area", required=["side"], side={"type": "integer"}),
    build_tool("greet", required=["name"], name={"type": "string"}),
    build_tool("ping"),
]
# The start tag and end tag around one call object.
ENVELOPES = {
    "hermes": ("<tool_call>\n", "\n</tool_call>"),
    "mistral": ("[TOOL_CALLS][", "]"),
} | {
    name: (shape.start + "[" * shape.array, "]" * shape.array + shape.end)
    for name, format in list_formats().items()
    if isinstance(shape := format.shape, JsonEnvelope)
}

every_envelope = pytest.mark.parametrize("name", ENVELOPES)
every_choice = pytest.mark.parametrize("choice", ["auto", "required"])


def is_accepted(name, text, choice, tools=TOOLS):
    grammar = build_grammar(get_format(name), tools=tools, choice=choice, parallel=True)
    return get_byte_vocabulary().accepts_text(grammar, text)


def wrap_call(name, members, **spacing):
    start_tag, end_tag = ENVELOPES[name]
    return start_tag + json.dumps(dict(members), **spacing) + end_tag


@every_choice
def test_grammar_three_calls_with_arguments_first_are_accepted(choice):
    objects = [{"arguments": {"side": side}, "name": "square_area"} for side in (2, 3, 4)]
    text = "<|tool_call|>" + json.dumps(objects)
    assert is_accepted("granite", text, choice)
    expected = [("square_area", {"side": side}) for side in (2, 3, 4)]
    assert parse_at_every_split("granite", text, TOOLS).calls == expected


@every_envelope
@every_choice
@pytest.mark.parametrize("keys", [("name", "arguments"), ("function", "parameters")])
def test_grammar_any_key_order_accepts_the_call(name, choice, keys):
    call = list(zip(keys, ["greet", {"name": "ping"}], strict=True))
    grammar = build_grammar(get_format(name), tools=TOOLS, choice=choice, parallel=True)
    for metadata in ([], [("id", 7)], [("id", "call_1"), ("type", "function")]):
        for members in itertools.permutations(call + metadata):
            text = wrap_call(name, members)
            assert get_byte_vocabulary().accepts_text(grammar, text), text
            assert parse_output(name, text, TOOLS).calls == [("greet", {"name": "ping"})]


@every_envelope
@pytest.mark.parametrize(
    "members",
    [{"name": "ping"}, {"name": "ping", "arguments": None}, {"arguments": None, "name": "ping"}],
)
def test_grammar_tool_without_arguments_accepts_null_or_no_member(name, members):
    text = wrap_call(name, members)
    assert is_accepted(name, text, "auto")
    assert parse_output(name, text, TOOLS).calls == [("ping", {})]


@every_envelope
@every_choice
@pytest.mark.parametrize(
    "members",
    [
        {"arguments": {"side": "two"}, "name": "square_area"},
        {"arguments": {"side": 2}, "name": "greet"},
        {"arguments": {"side": 2}, "name": "circle_area"},
        {"arguments": {}, "name": "square_area"},
        {"arguments": None, "name": "square_area"},
        {"arguments": {"side": 2}},
        {"arguments": {"side": 2}, "name": "square_area", "parameters": {"side": 3}},
        {"id": "call_1", "name": "square_area"},
        {"name": "ping", "args": {}},
    ],
    ids=json.dumps,
)
def test_grammar_invalid_call_in_any_order_is_rejected(name, choice, members):
    assert not is_accepted(name, wrap_call(name, members), choice)


def test_grammar_required_call_with_empty_array_is_rejected():
    assert is_accepted("granite", "<|tool_call|>[]", "auto")
    assert not is_accepted("granite", "<|tool_call|>[]", "required")


def test_grammar_five_hundred_tools_with_arguments_first_selects_the_name():
    tools = [build_tool(f"tool_{n}", **{f"key_{n}": {"type": "string"}}) for n in range(500)]
    for name, expected in (("tool_499", True), ("tool_1", False)):
        text = wrap_call("granite", {"arguments": {"key_499": "x"}, "name": name})
        assert is_accepted("granite", text, "auto", tools) == expected


@pytest.mark.parametrize(
    ("name", "choice"),
    [("hermes", "auto"), *itertools.product(["json_block", "llama3_json"], ["auto", "required"])],
)
def test_parser_and_grammar_untagged_call_with_arguments_first_is_accepted(name, choice):
    text = '{"arguments": {"side": 2}, "name": "square_area"}'
    if name == "json_block":
        text = f"```json\n{text}\n```"
    assert is_accepted(name, text, choice)
    output = parse_at_every_split(name, text, TOOLS)
    assert (output.content, output.calls) == ("", [("square_area", {"side": 2})])


def test_parser_untagged_object_with_arguments_first_and_unknown_name_is_content():
    text = '{"arguments": {"side": 2}, "name": "other", "a": {"name": "ping", "arguments": {}}}'
    output = parse_at_every_split("hermes", text, TOOLS)
    assert (output.content, output.calls) == (text, [])
