"""The gateway's routing key and validation, without a Ray cluster."""

import asyncio
import json

import httpx
import pytest

from ferrule.server.cluster import build
from ferrule.server.cluster.affinity import compute_affinity_key
from ferrule.server.cluster.gateway import Gateway
from ferrule.server.config import Settings
from ferrule.server.errors import SetupError


def compute_key(tenant_id="", **request):
    return compute_affinity_key(json.dumps(request).encode(), tenant_id)


def build_user_messages(*texts):
    return [{"role": "user", "content": text} for text in texts]


def test_affinity_key_same_tools_is_equal_across_apis_and_order():
    chat = compute_key(
        tools=[{"function": {"name": name}} for name in "ab"], messages=build_user_messages("x")
    )
    assert chat == compute_key(tools=[{"name": name, "parameters": {}} for name in "ba"], input="y")
    assert chat == compute_key(tools=[{"name": name, "input_schema": {}} for name in "ab"])
    assert chat != compute_key(tools=[{"name": "a"}], messages=build_user_messages("x"))
    assert chat != compute_key("another API key", tools=[{"name": name} for name in "ab"])


@pytest.mark.parametrize("field", ["messages", "input"])
def test_affinity_key_without_tools_is_stable_across_turns(field):
    assert (
        compute_key(**{field: build_user_messages("x")})
        == compute_key(**{field: build_user_messages("x", "y")})
        != compute_key(**{field: build_user_messages("y")})
    )


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"\xff", b'{"tools": 1}', b'{"input": "x"}', b'{"a":' + b"[" * 100_000],
    ids=lambda body: repr(body[:14]),
)
def test_affinity_key_malformed_or_unroutable_body_is_empty(body):
    assert compute_affinity_key(body, "") == ""


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({"apikey": "k"}, "no setting"),
        ({"host": "::"}, "http_options"),
        ({"n_ctx": 1}, "n_ctx"),
        ({"api_key": "k"}, "FERRULE_API_KEY"),
        ({"models": [{"model": "a/b"}]}, "config file"),
    ],
)
def test_cluster_invalid_args_error_explains_cause(args, reason):
    with pytest.raises(SetupError, match=reason):
        build(args)


@pytest.mark.parametrize("application_keys", [[], ["other"]])
def test_gateway_with_node_key_missing_from_application_fails(monkeypatch, application_keys):
    monkeypatch.setenv("FERRULE_API_KEY", "Xk29abc")
    with pytest.raises(SetupError, match="every node") as caught:
        Gateway(Settings(api_key=application_keys), None)
    assert "Xk29abc" not in str(caught.value)
    Gateway(Settings(api_key=[*application_keys, "Xk29abc"]), None)


def test_cluster_build_with_empty_key_variable_fails(monkeypatch):
    monkeypatch.setenv("FERRULE_API_KEY", "")
    with pytest.raises(SetupError, match="A key is empty"):
        build({})


@pytest.mark.parametrize(
    ("address", "headers", "reason"),
    [
        ("192.0.2.1", {"host": "localhost"}, "allow_open_access"),
        ("127.0.0.1", {"host": "rebound.example"}, "rebound.example"),
        ("127.0.0.1", {"origin": "https://page.example"}, "page.example"),
    ],
)
def test_gateway_without_key_serves_only_loopback(address, headers, reason):
    # The transport opens no socket. It calls the app as if a connection had reached `address`.
    transport = httpx.ASGITransport(Gateway(Settings(), None).__serve_build_asgi_app__())
    request = httpx.Request("POST", f"http://{address}/v1/chat/completions", headers=headers)

    async def send_request():
        response = await transport.handle_async_request(request)
        return response.status_code, (await response.aread()).decode()

    status, text = asyncio.run(send_request())
    assert status == 403
    assert reason in text
