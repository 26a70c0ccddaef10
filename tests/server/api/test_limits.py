import importlib
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.over_limit_requests import (
    OVER_LIMIT_REQUESTS,
    STRING_SCHEMA,
    USER_MESSAGE,
    build_tool,
    build_tool_call_message,
)
from benchmarks.scaling import SCALABLE_REQUESTS, start_memory_limited_server
from ferrule.server import limits
from ferrule.server.api.transport.json_limits import decode_json
from ferrule.server.errors import RequestError
from tests.support.chat_requests import CHAT_PATH, build_chat_body, post_chat_completion

PAGE = Path(__file__).parents[3] / "docs" / "limits.md"


@pytest.fixture(scope="module")
def memory_limited_server(small_model):
    with start_memory_limited_server(small_model) as server:
        yield server


@pytest.mark.parametrize("name", OVER_LIMIT_REQUESTS)
def test_chat_over_limit_request_error_names_limit(memory_limited_server, name):
    response = memory_limited_server.http.post(
        CHAT_PATH, content=OVER_LIMIT_REQUESTS[name].build_body()
    )
    assert response.status_code in (400, 413)
    assert OVER_LIMIT_REQUESTS[name].expected_message in response.json()["error"]["message"]
    assert memory_limited_server.http.get("/health").status_code == 200


@pytest.mark.parametrize("name", SCALABLE_REQUESTS)
def test_apply_template_at_ten_times_typical_size_renders_prompt(memory_limited_server, name):
    build_request, typical_size = SCALABLE_REQUESTS[name]
    request = build_request(10 * typical_size)
    prompt = memory_limited_server.http.post("/apply-template", json=request).json()["prompt"]
    assert len(prompt) > len(json.dumps(request)) / 2


def test_tokenize_with_pieces_at_size_limit_stays_within_memory_limit(memory_limited_server):
    # Each digit is one token, which maximizes the token count for `MAX_TOKENIZE_BYTES`.
    content = "1" * limits.MAX_TOKENIZE_BYTES
    response = memory_limited_server.http.post(
        "/tokenize", json={"content": content, "with_pieces": True}
    )
    assert response.status_code == 200
    assert response.content.count(b'"piece":"1"') == len(content)
    assert (
        memory_limited_server.http.post("/tokenize", json={"content": content + "1"}).status_code
        == 413
    )


def test_chat_request_at_max_json_depth_is_served(memory_limited_server):
    depth = limits.MAX_JSON_DEPTH
    schema = STRING_SCHEMA
    for _ in range(63):
        schema = {"properties": {"a": schema}}
    messages = [
        USER_MESSAGE,
        build_tool_call_message('{"a":' * depth + "0" + "}" * depth),
        USER_MESSAGE,
    ]
    request = build_chat_body(messages=messages, tools=[build_tool("save", schema)], max_tokens=1)
    assert post_chat_completion(memory_limited_server.http, request).usage.completion_tokens == 1


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^a*$", "minLength": 10**8},
        {"type": "integer", "multipleOf": 999_999_937},
    ],
)
def test_chat_schema_keyword_over_grammar_limit_is_rejected_only_if_strict(
    memory_limited_server, schema
):
    def build_request(strict):
        response_format = {
            "type": "json_schema",
            "json_schema": {"schema": schema, "strict": strict},
        }
        return build_chat_body(response_format=response_format, max_tokens=1)

    assert (
        post_chat_completion(memory_limited_server.http, build_request(False))
        .choices[0]
        .finish_reason
        == "length"
    )
    assert (
        "cannot be enforced"
        in memory_limited_server.http.post(CHAT_PATH, json=build_request(True)).text
    )


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text('[]{}"\\,é')), st.sampled_from([0, 1]))
def test_decode_json_with_brackets_in_strings_counts_only_structural_depth(strings, extra_depth):
    value = strings
    for level in range(limits.MAX_JSON_DEPTH - 1 + extra_depth):
        value = [*strings, value] if level % 2 else {"".join(strings): value}
    if extra_depth:
        with pytest.raises(RequestError, match="levels of nesting"):
            decode_json(json.dumps(value))
    else:
        assert decode_json(json.dumps(value).encode("utf-8-sig")) == value


def test_limits_page_compared_with_constants_has_equal_values():
    rows = re.findall(r"^\|.*\| ([\d,.]+)( MiB)?[^|]*\| `([\w.]+)` \|$", PAGE.read_text(), re.M)
    assert len(rows) == PAGE.read_text().count("` |\n")
    for number, mebibytes, name in rows:
        module, _, constant = f"ferrule.{name}".rpartition(".")
        documented_value = float(number.replace(",", "")) * (2**20 if mebibytes else 1)
        assert getattr(importlib.import_module(module), constant) == documented_value, name
    documented_names = {name for _, _, name in rows}
    assert {f"server.limits.{name}" for name in vars(limits) if name.isupper()} <= documented_names
