"""The per-request context of routes: the tenant, the model, and resources to release.

Routes await through `RequestContext`, so every wait is cancelled on disconnect or shutdown. A
request's body counts toward `MAX_BUFFERED_BODY_BYTES` from its first byte until the response ends.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from ferrule.server.api.transport.auth import Authenticator
from ferrule.server.api.transport.cancellation import CancelFunction, create_cancel_scope
from ferrule.server.api.transport.connections import STALL_SECONDS
from ferrule.server.api.transport.request_body import Body, parse_body
from ferrule.server.config import Settings
from ferrule.server.errors import ErrorType, RequestError
from ferrule.server.fair_share import FairShareLimiter
from ferrule.server.limits import MAX_BODY_BYTES
from ferrule.server.model_manager import ModelManager
from ferrule.server.pipeline.generation_service import GenerationService

Result = TypeVar("Result")

MAX_BUFFERED_BODY_BYTES = 8 * MAX_BODY_BYTES
MIN_UPLOAD_BYTES_PER_SECOND = 10_000
# Below this size, parsing is faster than dispatching to a thread.
_SMALL_BODY_BYTES = 4 * 2**10
# Body sizes are rounded up to a multiple of this, because even an empty request uses memory.
_BLOCK_BYTES = 64 * 2**10
_body_limiter = FairShareLimiter(
    MAX_BUFFERED_BODY_BYTES // _BLOCK_BYTES,
    "too many large requests are in progress; try again shortly",
)


@dataclass
class RequestContext:
    request: Request
    # Cached prefixes and draft history are shared only within one tenant.
    tenant_id: str
    # Closed when the response is sent or aborted; for a stream, that is after the route returns.
    cleanup: contextlib.AsyncExitStack
    _body_is_read: bool = False

    @property
    def models(self) -> ModelManager:
        model_manager: ModelManager = self.request.app.state.models
        return model_manager

    @property
    def settings(self) -> Settings:
        settings: Settings = self.request.app.state.settings
        return settings

    async def parse_body(self, model: type[Body]) -> Body:
        body = await self.read_body()
        if len(body) < _SMALL_BODY_BYTES:
            return parse_body(model, body)
        return await asyncio.to_thread(parse_body, model, body)

    async def read_body(self) -> bytes:
        _check_body_size(int(self.request.headers.get("content-length", 0)))
        try:
            async with create_cancel_scope():
                body = await self._receive_body()
        except ClientDisconnect:
            raise _build_disconnect_error() from None
        except TimeoutError:
            raise RequestError(
                "the request's body is arriving too slowly", type=ErrorType.TIMEOUT
            ) from None
        self._body_is_read = True
        return body

    async def enter_context(
        self, resource: contextlib.AbstractAsyncContextManager[Result]
    ) -> Result:
        """Enter `resource`, unless the client disconnects first. Exit it after the response."""
        return await self.run_until_disconnect(self.cleanup.enter_async_context(resource))

    async def acquire_chat_model(self, name: str | None) -> GenerationService:
        return await self.enter_context(self.models.acquire_chat_model(name, self.tenant_id))

    async def run_until_disconnect(self, awaitable: Awaitable[Result]) -> Result:
        """Await `awaitable`, and cancel it if the client disconnects."""
        async with create_cancel_scope() as cancel_scope:
            watcher = asyncio.create_task(self._watch_for_disconnect(cancel_scope))
            try:
                return await awaitable
            finally:
                watcher.cancel()

    async def _watch_for_disconnect(self, cancel_scope: CancelFunction) -> None:
        # ASGI delivers `http.disconnect` through `receive`, after the body.
        if self._body_is_read:
            await self.request.receive()
            cancel_scope(_build_disconnect_error())

    async def _receive_body(self) -> bytes:
        body, num_blocks = bytearray(), 0
        get_time = asyncio.get_running_loop().time
        deadline = get_time() + STALL_SECONDS
        async with asyncio.timeout_at(deadline) as timeout:
            async for chunk in self.request.stream():
                body += chunk
                _check_body_size(len(body))
                if num_new_blocks := len(body) // _BLOCK_BYTES + 1 - num_blocks:
                    self.cleanup.enter_context(
                        _body_limiter.acquire_permits(self.tenant_id, num_new_blocks)
                    )
                    num_blocks += num_new_blocks
                extra_seconds = len(chunk) / MIN_UPLOAD_BYTES_PER_SECOND
                deadline = min(deadline + extra_seconds, get_time() + STALL_SECONDS)
                timeout.reschedule(deadline)
        return bytes(body)


async def _authenticate_request(request: Request) -> AsyncIterator[RequestContext]:
    authenticator: Authenticator = request.app.state.authenticator
    tenant_id = authenticator.identify_tenant(request.headers)
    async with contextlib.AsyncExitStack() as cleanup:
        yield RequestContext(request, tenant_id, cleanup)


AuthenticatedContext = Annotated[RequestContext, Depends(_authenticate_request)]


def _check_body_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise RequestError(
            f"the request is larger than {MAX_BODY_BYTES >> 20} MiB", type=ErrorType.TOO_LARGE
        )


def _build_disconnect_error() -> RequestError:
    return RequestError("the client closed the connection", type=ErrorType.CANCELLED)
