"""An optional argument whose value is null is removed from the call."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.parsers import Call, get_format
from ferrule.parsers.grammar import build_grammar
from ferrule.parsers.null_argument_filter import NullArgumentFilter
from tests.support.json_strategies import VALUES
from tests.support.parsing import build_tool, parse_at_every_split
from tests.support.vocabularies import get_byte_vocabulary

SEARCH = build_tool(
    "search",
    required=["query"],
    query={"type": "string"},
    min_age={"type": "integer", "default": None},
    district={"enum": ["north", "south"]},
    owner={"type": ["string", "null"]},
    inner={"$ref": "#"},
)


def is_accepted(format, arguments, search=SEARCH):
    grammar = build_grammar(format, tools=[search], choice="auto", parallel=True)
    return get_byte_vocabulary().accepts_text(
        grammar, format.write_calls([Call("search", arguments)])
    )


@pytest.mark.parametrize(
    "name", ["hermes", "json_block", "mistral", "pythonic", "gemma4", "gpt_oss"]
)
def test_null_filter_optional_non_nullable_null_is_dropped(name):
    format = get_format(name)
    arguments = {"min_age": None, "query": "null", "owner": None, "district": None}
    assert is_accepted(format, arguments)
    output = parse_at_every_split(format, format.write_calls([Call("search", arguments)]), [SEARCH])
    assert output.calls == [("search", {"query": "null", "owner": None})]
    assert not is_accepted(format, {"query": None})
    assert not is_accepted(format, {"query": "a", "inner": {"query": "b", "min_age": None}})


@pytest.mark.parametrize(
    "rule", [{"minProperties": 2}, {"anyOf": [{"required": ["min_age"]}, {"required": ["owner"]}]}]
)
def test_grammar_null_argument_that_schema_depends_on_is_rejected(rule):
    parameters = SEARCH["function"]["parameters"] | rule
    search = {"type": "function", "function": {"name": "search", "parameters": parameters}}
    assert is_accepted(get_format("hermes"), {"query": "a", "min_age": 1}, search)
    assert not is_accepted(get_format("hermes"), {"query": "a", "min_age": None}, search)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    arguments=st.dictionaries(st.sampled_from("abcé"), st.none() | VALUES),
    spacing=st.sampled_from([{}, {"indent": 2}, {"separators": ",:"}]),
    size=st.integers(1, 9),
)
def test_null_filter_random_arguments_preserves_remaining_members(arguments, spacing, size):
    text, null_filter = json.dumps(arguments, **spacing), NullArgumentFilter({"a", "b", "é"})
    filtered_text = "".join(
        null_filter.feed_text(text[offset : offset + size]) for offset in range(0, len(text), size)
    )
    expected = {key: value for key, value in arguments.items() if value is not None or key == "c"}
    assert json.loads(filtered_text) == expected
    assert not expected or filtered_text == json.dumps(expected, **spacing)
    assert not null_filter.finish_output()


@pytest.mark.parametrize(
    "text", ['{"a": nul', '{"a": none}', '{"a" 1, x}', "[null]", '{"a": 1,}', '{"a']
)
def test_null_filter_invalid_json_is_unchanged(text):
    null_filter = NullArgumentFilter({"a"})
    assert "".join(map(null_filter.feed_text, text)) + null_filter.finish_output() == text
