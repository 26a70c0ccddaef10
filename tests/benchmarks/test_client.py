import json

import httpx

from benchmarks.bfcl import BfclCase
from benchmarks.client import send_chat_request

IRRELEVANCE_CASE = BfclCase("irrelevance_0", [], [], [])


def read_response(response):
    transport = httpx.MockTransport(lambda request: response)
    with httpx.Client(base_url="http://127.0.0.1", transport=transport) as http:
        return send_chat_request(http, {})


def read_chunks(*chunks):
    events = [f"data: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks]
    body = "\r\n\r\n".join([": ping", *events, "data: [DONE]", ""]).encode()
    return read_response(httpx.Response(200, content=(bytes([byte]) for byte in body)))


def build_chunk(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def test_send_chat_request_with_split_chunks_merges_one_response():
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 7},
    }
    response = read_chunks(
        build_chunk(content="杭州\u2028"),
        build_chunk(tool_calls=[{"index": 0, "function": {"name": "a", "arguments": "{"}}]),
        build_chunk(tool_calls=[{"index": 0, "function": {"arguments": "}"}}]),
        build_chunk(tool_calls=[{"index": 1, "function": {"name": "b", "arguments": "{}"}}]),
        build_chunk("tool_calls"),
        {"choices": [], "usage": usage},
    )
    assert (response.content, response.finish_reason, response.error) == (
        "杭州\u2028",
        "tool_calls",
        None,
    )
    assert response.calls == [{"name": "a", "arguments": "{}"}, {"name": "b", "arguments": "{}"}]
    assert (response.prompt_tokens, response.cached_tokens, response.completion_tokens) == (9, 7, 4)


def test_chat_response_with_error_in_irrelevance_case_is_incorrect():
    assert read_chunks(build_chunk("stop")).is_correct(IRRELEVANCE_CASE)
    assert not read_chunks(build_chunk("length"), {"error": {"message": "cut"}}).is_correct(
        IRRELEVANCE_CASE
    )
    assert not read_chunks(build_chunk(content="unfinished")).is_correct(IRRELEVANCE_CASE)
    assert not read_response(httpx.Response(400, text="refused")).is_correct(IRRELEVANCE_CASE)
