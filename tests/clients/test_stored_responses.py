"""Responses that later requests refer to by id, through the OpenAI SDK."""

from types import SimpleNamespace

import openai
import pytest

from benchmarks.servers import start_ferrule_server
from ferrule.server.api.openai.responses import store
from ferrule.server.errors import RequestError
from tests.support.chat_requests import create_openai_client
from tests.support.clients import RESPONSES_TOOL, TOOL_CALL_TEXT


@pytest.fixture
def responses(fake_model_server):
    fake_model_server.model.set_output("Hello.")
    return create_openai_client(fake_model_server).responses


def list_messages(server):
    return [(m.role, m.content) for m in server.model.request.conversation.messages]


def assert_is_not_stored(responses, response):
    with pytest.raises(openai.NotFoundError, match="is not stored"):
        responses.retrieve(response.id)
    with pytest.raises(openai.BadRequestError, match="is not stored") as error:
        responses.create(model="any", input="More.", previous_response_id=response.id)
    assert error.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match="is not stored"):
        responses.create(model="any", input=[{"id": response.output[0].id}])


def test_responses_with_previous_response_id_equals_resent_history(fake_model_server, responses):
    options = {"model": "any", "tools": [RESPONSES_TOOL]}
    question = {"role": "user", "content": "Weather?"}
    fake_model_server.model.set_output(f"<think>Hm.</think>Looking.{TOOL_CALL_TEXT}")
    with responses.stream(input=[question], instructions="Old.", **options) as stream:
        first = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Snow"}
    conversations = []
    for fields in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [question, *({"id": item.id} for item in first.output), result]},
        {"input": [question, *first.output, result]},
    ):
        responses.create(instructions="New.", **options, **fields)
        conversations.append(fake_model_server.model.request.conversation)
    assert conversations == conversations[-1:] * 3
    assert [m.role for m in conversations[0].messages] == ["system", "user", "assistant", "tool"]


def test_responses_delete_of_first_response_keeps_history_of_later_response(
    fake_model_server, responses
):
    first = responses.create(model="any", input="One.")
    second = responses.create(model="any", input="Two.", previous_response_id=first.id)
    assert responses.retrieve(second.id) == second
    responses.delete(first.id)
    assert_is_not_stored(responses, first)
    responses.create(model="any", input="Three.", previous_response_id=second.id)
    contents = [content for _, content in list_messages(fake_model_server)]
    assert contents == ["One.", "Hello.", "Two.", "Hello.", "Three."]


def test_responses_create_with_store_false_stores_nothing(responses):
    assert_is_not_stored(responses, responses.create(model="any", input="Hi.", store=False))


def test_response_store_over_byte_limit_evicts_oldest_response(responses, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 25_000)
    first, *others = (responses.create(model="any", input="x" * 10_000) for _ in range(3))
    too_large = responses.create(model="any", input="x" * 25_000)
    assert_is_not_stored(responses, first)
    assert_is_not_stored(responses, too_large)
    assert [responses.retrieve(response.id) for response in others] == others


def test_response_store_expired_response_is_not_found(monkeypatch):
    response_store = store.ResponseStore()
    response_store.add_response({"id": "resp_1", "output": []}, [])
    expiry_time = store.time.monotonic() + store.MAX_STORED_SECONDS
    assert response_store.get_history("resp_1") == []
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: expiry_time))
    with pytest.raises(RequestError, match="is not stored"):
        response_store.get_history("resp_1")


def test_server_with_two_keys_stores_responses_separately(small_model):
    with start_ferrule_server(small_model, ["--api-key", "first,second"]) as server:
        own, other = (
            create_openai_client(server).with_options(api_key=key).responses
            for key in ("first", "second")
        )
        first = own.create(model="any", input="Hi.", max_output_tokens=4)
        assert_is_not_stored(other, first)
        follow_up = {"model": "any", "input": "More.", "previous_response_id": first.id}
        usage = own.create(max_output_tokens=1, **follow_up).usage
        assert usage.input_tokens == own.input_tokens.count(**follow_up).input_tokens
        assert usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
