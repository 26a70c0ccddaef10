"""/v1/completions through the OpenAI SDK, and the token routes."""

import functools

import pytest
from openai import BadRequestError

from tests.support.chat_requests import (
    WEATHER_TOOL,
    build_chat_body,
    create_openai_client,
    post_chat_completion,
)

# The OpenAI SDK emits a `DeprecationWarning` for /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

# These prompts have high-probability continuations, which rounding cannot change.
DAYS, COUNTING = "Sunday, Monday, Tuesday,", "1, 2, 3, 4, 5, 6,"


@pytest.fixture
def create_completion(deterministic_server):
    completions = create_openai_client(deterministic_server).completions
    return functools.partial(completions.create, model="any", temperature=0, max_tokens=4)


def post_json(server, path, **fields):
    return server.http.post(path, json=fields).raise_for_status().json()


def tokenize_text(server, text):
    return post_json(server, "/tokenize", content=text)["tokens"]


def test_completions_text_and_token_ids_skip_template(small_server, create_completion):
    ids = tokenize_text(small_server, COUNTING)
    for prompt in (COUNTING, [COUNTING], ids, [ids]):
        response = create_completion(prompt=prompt, echo=True, max_tokens=2)
        assert [(c.text, c.finish_reason) for c in response.choices] == [
            (f"{COUNTING} 7", "length")
        ]
        assert (response.object, response.usage.prompt_tokens) == ("text_completion", len(ids))
    assert create_completion(prompt=COUNTING, max_tokens=None).usage.completion_tokens == 16


def test_completions_with_several_prompts_orders_choices_by_prompt_then_sample(
    small_server, create_completion
):
    request = {"prompt": [DAYS, COUNTING], "n": 2, "stop": [".", ","], "max_tokens": 12}
    response = create_completion(**request)
    assert [choice.text for choice in response.choices] == [" Wednesday"] * 2 + [" 7"] * 2
    assert response.usage.prompt_tokens == len(
        tokenize_text(small_server, DAYS) + tokenize_text(small_server, COUNTING)
    )
    *chunks, last = create_completion(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for expected in response.choices:
        choice_chunks = [
            chunk.choices[0] for chunk in chunks if chunk.choices[0].index == expected.index
        ]
        assert "".join(choice.text for choice in choice_chunks) == expected.text
        assert [choice.finish_reason for choice in choice_chunks if choice.finish_reason] == [
            "stop"
        ]
    assert last.usage.total_tokens == response.usage.total_tokens


def test_completions_with_echo_returns_same_logprobs_as_generation(create_completion):
    [generated] = create_completion(prompt=COUNTING, logprobs=2).choices
    text = COUNTING + generated.text
    response = create_completion(prompt=text, logprobs=2, echo=True, max_tokens=0)
    prompt_logprobs = response.choices[0].logprobs
    assert response.choices[0].text == "".join(prompt_logprobs.tokens) == text
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        len(prompt_logprobs.tokens),
        0,
    )
    assert (prompt_logprobs.token_logprobs[0], prompt_logprobs.top_logprobs[0]) == (None, None)
    assert prompt_logprobs.token_logprobs[-4:] == pytest.approx(
        generated.logprobs.token_logprobs, abs=0.1
    )
    assert prompt_logprobs.text_offset[-4:] == generated.logprobs.text_offset
    assert all(map(text.startswith, prompt_logprobs.tokens, prompt_logprobs.text_offset))
    chunks = [
        c.choices[0] for c in create_completion(prompt=COUNTING, logprobs=0, echo=True, stream=True)
    ]
    assert [
        token for c in chunks if c.logprobs for token in c.logprobs.tokens
    ] == prompt_logprobs.tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [49152]},
        {"prompt": [[1], [-1]]},
        {"prompt": []},
        {"prompt": [[]]},
        {"prompt": ["a"] * 65},
        {"best_of": 2},
        {"suffix": "end"},
        {"logprobs": 21},
    ],
)
def test_completions_unsupported_field_error_names_field(create_completion, fields):
    with pytest.raises(BadRequestError) as exc_info:
        create_completion(**{"prompt": "a"} | fields)
    assert exc_info.value.param == next(iter(fields))


def test_detokenize_of_tokenized_text_returns_original(small_server):
    text = "Hi , 杭州 🦊<|im_end|>"
    ids = tokenize_text(small_server, text)
    assert post_json(small_server, "/detokenize", tokens=ids) == {"content": text, "prompt": text}
    tokenized = post_json(small_server, "/tokenize", prompt=text, return_token_strs=True)
    assert (tokenized["tokens"], tokenized["count"], tokenized["max_model_len"]) == (
        ids,
        len(ids),
        4096,
    )
    assert tokenized["token_strs"][-1] == "<|im_end|>"
    pieces = [
        t["piece"]
        for t in post_json(small_server, "/tokenize", content=text, with_pieces=True)["tokens"]
    ]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()
    assert small_server.http.post("/detokenize", json={"tokens": [49152]}).status_code == 400
    assert small_server.http.post("/tokenize", json={}).status_code == 400
    assert (
        small_server.http.post("/tokenize", json={"content": "a " * 3 * 2**20}).status_code == 413
    )


def test_apply_template_with_tools_returns_chat_prompt(small_server):
    request = build_chat_body(tools=[WEATHER_TOOL], max_tokens=1)
    ids = tokenize_text(
        small_server, post_json(small_server, "/apply-template", **request)["prompt"]
    )
    assert ids == post_json(small_server, "/tokenize", **request)["tokens"]
    assert len(ids) == post_chat_completion(small_server.http, request).usage.prompt_tokens
