"""Schema keywords over HTTP, on SmolLM2-135M."""

import json
import re

import pytest

from tests.support.chat_requests import CHAT_PATH, build_chat_body


def create_parameters(schema):
    return {"type": "object", "properties": {"field": schema}, "required": ["field"]}


def generate_field(server, schema):
    json_schema = {"name": "reply", "schema": create_parameters(schema)}
    response_format = {"type": "json_schema", "json_schema": json_schema}
    response = server.http.post(
        CHAT_PATH, json=build_chat_body("Hi", max_tokens=64, response_format=response_format)
    )
    assert response.status_code == 200, response.text
    return json.loads(response.json()["choices"][0]["message"]["content"])["field"]


@pytest.mark.parametrize("use_grammar", [True, False])
@pytest.mark.parametrize(
    ("keyword", "value"), [("pattern", "^(a{9000}){9000}$"), ("$ref", "other.json")]
)
def test_chat_invalid_tool_keyword_returns_400_naming_keyword(
    small_server, use_grammar, keyword, value
):
    function = {"name": "probe", "parameters": create_parameters({keyword: value})}
    tools = [{"type": "function", "function": function}]
    response = small_server.http.post(
        CHAT_PATH, json=build_chat_body(tools=tools, grammar=use_grammar)
    )
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "invalid_schema")
    assert error["message"].startswith(f"tool 'probe': `{keyword}` at $.field is invalid")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"^[\u{4e00}-\u{9fff}]{2}$", "[\u4e00-\u9fff]{2}"),
        ("^\U00050000$", "\U00050000"),
        ("^(a{ 9000 }){ 9000 }$", re.escape("a{ 9000 }{ 9000 }")),
    ],
)
def test_chat_ecmascript_pattern_returns_matching_text(small_server, pattern, expected):
    assert re.fullmatch(
        expected, generate_field(small_server, {"type": "string", "pattern": pattern})
    )


def test_chat_integer_with_quoted_enum_returns_listed_integer(small_server):
    assert generate_field(small_server, {"type": "integer", "enum": ["17", "42"]}) in (17, 42)
