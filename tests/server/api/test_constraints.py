"""Output constraints and stop conditions of other servers, on SmolLM2-135M."""

import json
import re

import jsonschema
import pytest

from tests.support.chat_requests import CHAT_PATH, build_chat_body, stream_chat_completion

QUESTION = "What is the capital of France?"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
}


@pytest.fixture(params=["chat", "completions"])
def post_request(request, deterministic_server):
    def post_request(**fields):
        if request.param == "chat":
            return deterministic_server.http.post(
                CHAT_PATH, json=build_chat_body(QUESTION, max_tokens=64) | fields
            )
        defaults = {"prompt": QUESTION, "temperature": 0, "max_tokens": 64}
        return deterministic_server.http.post("/v1/completions", json=defaults | fields)

    return post_request


def read_choice(response):
    assert response.status_code == 200, response.text
    [choice] = response.json()["choices"]
    text = choice["text"] if "text" in choice else choice["message"]["content"]
    return text, choice["finish_reason"]


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SCHEMA},
        {"json_schema": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ],
)
def test_generation_with_schema_field_returns_valid_json(post_request, fields):
    text, finish_reason = read_choice(post_request(**fields))
    jsonschema.validate(json.loads(text), SCHEMA)
    assert finish_reason == "stop"


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["Oslo", "杭州"]}, "Oslo|杭州"),
        ({"guided_choice": [" <think>a</think> "]}, " <think>a</think> "),
        ({"structured_outputs": {"choice": ["Oslo", "Lima"]}}, "Oslo|Lima"),
        ({"guided_regex": r"\d{3}-[A-Z]{2}"}, r"\d{3}-[A-Z]{2}"),
        ({"regex": "^(yes|no)$"}, "yes|no"),
        ({"structured_outputs": {"regex": "x[ab]"}}, "x[ab]"),
        ({"grammar": 'root ::= "n=" digit{2}\ndigit ::= [0-9]'}, r"n=\d\d"),
        ({"guided_grammar": 'root ::= "yes" | "no"'}, "yes|no"),
    ],
)
def test_generation_with_text_constraint_returns_matching_text(post_request, fields, pattern):
    text, finish_reason = read_choice(post_request(**fields))
    assert re.fullmatch(pattern, text)
    assert finish_reason == "stop"


def test_chat_stream_with_guided_choice_returns_listed_choice(small_server):
    assert stream_chat_completion(
        small_server.http, build_chat_body(guided_choice=["Oslo", "Lima"])
    ).content in (
        "Oslo",
        "Lima",
    )


@pytest.mark.parametrize(
    ("param", "value", "message"),
    [
        ("guided_regex", "(a", "guided_regex: "),
        ("guided_regex", r"(a+)\1", "cannot enforce"),
        ("guided_regex", "(a{9000}){9000}", "limit"),
        ("grammar", 'root ::= ("a"{9000}){9000}', "limit"),
        ("grammar", 'root ::= "(" root? ")"', "recursive"),
        ("guided_grammar", "yes or no", "not valid GBNF"),
        ("stop_token_ids", [10**6], "this model's ids"),
    ],
)
def test_generation_with_unenforceable_constraint_names_the_field(
    post_request, param, value, message
):
    response = post_request(**{param: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert message in response.json()["error"]["message"]


def test_generation_with_stop_token_id_ends_before_stop_token(small_server, post_request):
    [token_id] = small_server.http.post("/tokenize", json={"content": " fox"}).json()["tokens"]
    fields = {"logit_bias": {token_id: 100}, "max_tokens": 3}
    assert read_choice(post_request(**fields)) == (" fox" * 3, "length")
    assert read_choice(post_request(**fields, stop_token_ids=[token_id])) == ("", "stop")


def test_generation_with_ignore_eos_reaches_max_tokens(small_server, post_request):
    [token_id] = small_server.http.post("/tokenize", json={"content": "<|im_end|>"}).json()[
        "tokens"
    ]
    fields = {"logit_bias": {token_id: 100}, "max_tokens": 3}
    assert read_choice(post_request(**fields)) == ("", "stop")
    response = post_request(**fields, ignore_eos=True)
    assert read_choice(response)[1] == "length"
    assert response.json()["usage"]["completion_tokens"] == 3
