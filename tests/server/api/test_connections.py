"""Stalled, disconnected and oversized requests, over real sockets to routes without a model."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest
import uvicorn

from ferrule.server.api.app import create_base_app
from ferrule.server.api.transport import request_context, sse
from ferrule.server.api.transport.cancellation import cancel_all_scopes
from ferrule.server.api.transport.connections import build_http_config
from ferrule.server.api.transport.request_context import AuthenticatedContext
from ferrule.server.api.transport.sse import stream_response
from ferrule.server.config import Settings
from ferrule.server.limits import MAX_BODY_BYTES, MAX_HEADER_BYTES
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.anyio


@pytest.fixture
async def server():
    app, model_leases, writers = create_base_app(Settings(api_key=["one", "two"])), [], []

    @contextlib.asynccontextmanager
    async def lease_model(*, is_loaded):
        model_leases.append(None)
        try:
            if not is_loaded:
                await asyncio.Future()
            yield
        finally:
            model_leases.pop()

    async def generate_events():
        while True:
            yield b"data: " + b"x" * 100_000 + b"\n\n"
            await asyncio.sleep(0)

    @app.post("/{action}")
    async def handle_action(action: str, context: AuthenticatedContext):
        body = await context.read_body()
        if action == "echo":
            return {"body": body}
        await context.enter_context(lease_model(is_loaded=action != "wait"))
        return stream_response(generate_events(), lambda _: b"", {}) if action == "stream" else {}

    async def open_connection():
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        return reader, writer

    async def post_action(action, body=b"", *, length=None, key="one"):
        reader, writer = await open_connection()
        size = "Transfer-Encoding: chunked" if length == "chunked" else "Content-Length: {}"
        head = f"POST /{action} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {key}\r\n{size}\r\n\r\n"
        writer.write(head.format(length or len(body)).encode() + body)

        async def read_status():
            return int((await reader.readline()).split()[1])

        return SimpleNamespace(read_status=read_status, disconnect=writer.transport.abort)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = build_http_config(app)
        http = uvicorn.Server(config)
        server_task = asyncio.create_task(http.serve([listener]))
        yield SimpleNamespace(
            open_connection=open_connection,
            post=post_action,
            model_leases=model_leases,
            config=config,
        )
        for writer in writers:
            writer.transport.abort()
        http.should_exit = True
        await server_task
    assert not model_leases


async def test_server_oversized_body_with_or_without_content_length_returns_413(server):
    size = MAX_BODY_BYTES + 1
    assert await (await server.post("quick", length=size)).read_status() == 413
    chunked_request = await server.post("quick", b"%x\r\n" % size + bytes(size), length="chunked")
    assert await chunked_request.read_status() == 413


async def test_server_oversized_headers_are_rejected(server):
    reader, writer = await server.open_connection()
    writer.write(b"POST /quick HTTP/1.1\r\nx-long: ".ljust(MAX_HEADER_BYTES + 1, b"a"))
    assert b"headers are larger" in await reader.read()


async def test_server_http2_upgrade_request_keeps_body(server):
    reader, writer = await server.open_connection()
    head = b"POST /echo HTTP/1.1\r\nHost: localhost\r\nx-api-key: one\r\nContent-Length: 4\r\n"
    for body in (b"once", b"more"):
        writer.write(head + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n\r\n" + body)
        assert (await reader.readuntil(b"}")).endswith(b'{"body":"%s"}' % body)


async def test_server_after_idle_timeout_closes_only_connections_without_request(server):
    server.config.timeout_keep_alive = 0.5
    waiting = await server.post("wait")
    for sent in (b"", b"POST /quick HTTP/1.1\r\nHost:"):
        reader, writer = await server.open_connection()
        writer.write(sent)
        assert await reader.read() == b""
    cancel_all_scopes()
    assert await waiting.read_status() == 503


async def test_server_stalled_upload_returns_408(server, monkeypatch):
    monkeypatch.setattr(request_context, "STALL_SECONDS", 0.3)
    assert await (await server.post("quick", b"half", length=8)).read_status() == 408


async def test_stream_response_with_stalled_reader_releases_model(server, monkeypatch):
    monkeypatch.setattr(sse, "STALL_SECONDS", 0.5)
    assert await (await server.post("stream")).read_status() == 200
    await wait_until_async(lambda: not server.model_leases)


async def test_server_on_disconnect_or_shutdown_ends_pending_request(server):
    uploading = await server.post("quick", b"half", length=8)
    disconnected_request, pending_request = await server.post("wait"), await server.post("wait")
    await wait_until_async(lambda: len(server.model_leases) == 2)
    disconnected_request.disconnect()
    await wait_until_async(lambda: len(server.model_leases) == 1)
    cancel_all_scopes()
    assert (await pending_request.read_status(), await uploading.read_status()) == (503, 503)


async def test_body_limiter_over_fair_share_rejects_only_same_api_key(server, monkeypatch):
    monkeypatch.setattr(request_context._body_limiter, "capacity", 20)
    body = bytes(600_000)
    waiting = [await server.post("wait", body) for _ in range(2)]
    await wait_until_async(lambda: len(server.model_leases) == 2)
    assert await (await server.post("quick", body)).read_status() == 429
    assert await (await server.post("quick", body, key="two")).read_status() == 200
    waiting[0].disconnect()
    await wait_until_async(lambda: len(server.model_leases) == 1)
    assert await (await server.post("quick", body)).read_status() == 200
