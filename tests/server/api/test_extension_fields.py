"""Each API applies other servers' request fields, or rejects them with an error that names them."""

import json
import re
from pathlib import Path

import pytest

from ferrule.server.api.anthropic.request import MessagesRequest
from ferrule.server.api.common.extension_fields import NEUTRAL_VALUES
from ferrule.server.api.openai.chat_request import ChatCompletionRequest
from ferrule.server.api.openai.completions import CompletionRequest
from ferrule.server.api.openai.embeddings import EmbeddingRequest
from ferrule.server.api.openai.responses.request import ResponsesRequest
from ferrule.server.api.openai.responses.store import ResponseStore
from ferrule.server.api.transport.request_body import parse_body
from ferrule.server.config import Settings
from ferrule.server.engine.params import TokenizerInfo
from ferrule.server.errors import ErrorType, RequestError
from ferrule.server.pipeline.input_processor import InputProcessor
from tests.support.chat_requests import WEATHER_TOOL
from tests.support.templates import load_template_source

MESSAGES = [{"role": "user", "content": "Hi"}]
CHAT_BODIES = {
    ChatCompletionRequest: {"messages": MESSAGES},
    MessagesRequest: {"messages": MESSAGES},
    ResponsesRequest: {"input": "Hi"},
}
BODIES = CHAT_BODIES | {CompletionRequest: {"prompt": "Hi"}}
SCHEMA = {"type": "integer"}

parametrize_apis = pytest.mark.parametrize("api", BODIES)
parametrize_chat_apis = pytest.mark.parametrize("api", CHAT_BODIES)


def build_request(api, fields):
    body = parse_body(api, json.dumps(BODIES[api] | fields).encode())
    if api is ResponsesRequest:
        return body.to_chat_input(body.resolve_history(ResponseStore()))
    return body.to_completion_inputs()[0] if api is CompletionRequest else body.to_chat_input()


def get_error(api, fields):
    with pytest.raises(RequestError) as exc_info:
        build_request(api, fields)
    assert exc_info.value.type == ErrorType.INVALID_REQUEST
    assert exc_info.value.message.startswith(exc_info.value.param)
    return exc_info.value


@parametrize_apis
def test_parse_body_known_field_with_active_value_is_read_or_rejected(api):
    baseline = parse_body(api, json.dumps(BODIES[api]).encode())
    penalties = {"repeat_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1}
    for name in NEUTRAL_VALUES:
        fields = BODIES[api] | penalties | {name: 7}
        try:
            body = parse_body(api, json.dumps(fields).encode())
        except RequestError as error:
            outcome = error.param
        else:
            is_read = body.model_fields_set - baseline.model_fields_set - set(penalties)
            outcome = name if is_read else None
        assert outcome == name


@parametrize_apis
def test_parse_body_known_field_with_neutral_value_is_accepted(api):
    # Skip the fields that `api` declares itself, because their types differ between APIs.
    native_fields = {"tool_choice", "top_logprobs", "add_special_tokens"} & api.model_fields.keys()
    for name in NEUTRAL_VALUES.keys() - native_fields:
        for value in (None, *NEUTRAL_VALUES[name]):
            request = build_request(api, {name: value})
            assert (request.text_constraint, request.response_schema) == (None, None)
            if api is not CompletionRequest:
                assert not request.conversation.template_args.get("enable_thinking")


@parametrize_apis
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"min_tokens": 5}, "min_tokens"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"mirostat": 2, "mirostat_tau": 5}, "mirostat"),
        ({"repeat_last_n": 256, "repetition_penalty": 1.2}, "repeat_last_n"),
        ({"options": {"num_ctx": 8192, "temperature": 0}}, "options.temperature"),
        ({"extra_body": {"guided_choice": ["a"]}}, "extra_body.guided_choice"),
        ({"nvext": {"guided_json": SCHEMA}}, "nvext.guided_json"),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, "response_format.value"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs.choices"),
        ({"stop_token_ids": [1] * 1025}, "stop_token_ids"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["\ud83d"]}, "guided_choice[0]"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": SCHEMA, "guided_regex": "a"}, "guided_regex"),
        ({"response_format": {"type": "json_object"}, "json_schema": SCHEMA}, "json_schema"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
    ],
)
def test_parse_body_unsupported_or_conflicting_field_is_rejected_by_name(api, fields, param):
    assert get_error(api, fields).param == param


@parametrize_apis
def test_parse_body_field_without_effect_on_response_is_ignored(api):
    fields = {"mirostat_tau": 5, "repetition_context_size": 20, "bad_words": [], "keep_alive": 5}
    fields |= {"options": {"num_ctx": 8192, "mirostat": 0}, "cache_prompt": True, "seed": -1}
    assert build_request(api, fields) == build_request(api, {})


def test_embeddings_with_unsupported_field_is_rejected_by_name():
    with pytest.raises(RequestError, match=r"^embed_dtype: "):
        parse_body(EmbeddingRequest, b'{"input": "Hi", "embed_dtype": "float16"}')


@parametrize_apis
@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"json_schema": SCHEMA},
        {"json_schema": {"name": "answer", "schema": SCHEMA}},
        {"structured_outputs": {"json": SCHEMA}},
        {"format": SCHEMA},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"guided_json": SCHEMA, "structured_outputs": {"json": SCHEMA}},
    ],
)
def test_parse_body_any_schema_alias_sets_response_schema(api, fields):
    assert build_request(api, fields).response_schema == SCHEMA


@parametrize_apis
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_new_tokens": 5}, 5),
        ({"n_predict": 5}, 5),
        ({"num_predict": -1}, None),
        ({"max_output_tokens": 5}, 5),
        ({"max_tokens": 5, "n_predict": -1}, 5),
    ],
)
def test_parse_body_any_token_limit_alias_sets_max_tokens(api, fields, expected):
    assert build_request(api, fields).max_tokens == expected


@parametrize_apis
def test_parse_body_with_stop_aliases_sets_stop_strings_and_sampling(api):
    fields = {"stop": "a", "stop_sequences": ["b"], "stop_token_ids": [3], "ignore_eos": True}
    request = build_request(api, fields)
    assert request.stop == ["a", "b"]
    assert request.sampling == {"stop_token_ids": [3], "ignore_eos": True}


def test_chat_text_constraint_with_callable_tools_is_rejected_by_name():
    fields = {"guided_choice": ["a"], "tools": [WEATHER_TOOL]}
    assert get_error(ChatCompletionRequest, fields).param == "guided_choice"
    assert build_request(ChatCompletionRequest, fields | {"tool_choice": "none"}).text_constraint


ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
HIGH = ON | {"reasoning_effort": "high"}


@parametrize_chat_apis
@pytest.mark.parametrize(
    ("fields", "template_args", "budget"),
    [
        ({"think": True}, ON, None),
        ({"think": "false"}, OFF, None),
        ({"think": "high"}, HIGH, None),
        ({"thinking": True}, ON, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 32}}, ON, 32),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, OFF, None),
        ({"enable_thinking": True, "thinking_token_budget": 0}, ON, 0),
        ({"enable_thinking": "false"}, OFF, None),
        ({"reasoning": {"effort": "high"}}, HIGH, None),
        ({"reasoning": {"effort": "none"}}, OFF, None),
        ({"reasoning": {"enabled": True}}, ON, None),
        ({"reasoning": {"max_tokens": 32}}, ON, 32),
        ({"reasoning": {"summary": "auto"}}, {}, None),
        ({"reasoning": "off"}, OFF, None),
        ({"thinking_budget_tokens": 32}, {}, 32),
    ],
)
def test_parse_body_any_thinking_alias_sets_flag_and_budget(api, fields, template_args, budget):
    request = build_request(api, fields)
    assert (request.conversation.template_args, request.thinking_budget) == (template_args, budget)


@parametrize_chat_apis
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"think": True, "enable_thinking": False}, "think"),
        ({"think": "sometimes"}, "think"),
        ({"reasoning": {"exclude": True}}, "reasoning.exclude"),
    ],
)
def test_parse_body_invalid_or_conflicting_thinking_field_is_rejected_by_name(api, fields, param):
    assert get_error(api, fields).param == param


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Advise on wool."},
        {"thinking": "Advise on wool.", "reasoning_content": ""},
        {"reasoning_content": "Advise on wool.", "reasoning": "Advise on wool."},
        {"reasoning_details": [{"text": "Advise "}, {"data": "x"}, {"text": "on wool."}]},
    ],
)
def test_chat_history_reasoning_under_any_alias_is_rendered_once(fields):
    call = {"id": "call_1", "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'}}
    messages = [
        {"role": "user", "content": "Do I need a coat in Oslo?"},
        {"role": "assistant", "content": None, "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": "call_1", "content": "4 C"},
    ]
    body = {"messages": messages, "tools": [WEATHER_TOOL], "reasoning_effort": "medium"}
    input_processor = InputProcessor(Settings(), TokenizerInfo(load_template_source("Qwen3.5-4B")))
    prompt = input_processor.render_prompt(build_request(ChatCompletionRequest, body).conversation)
    assert prompt.text.count("Advise on wool.") == 1


def test_extensions_page_compared_with_neutral_values_lists_every_field():
    documentation = (Path(__file__).parents[3] / "docs" / "extensions.md").read_text()
    assert NEUTRAL_VALUES.keys() - set(re.findall(r"`(\w+)", documentation)) == set()
