"""Cancel scopes that raise a `RequestError`, so that a cancelled request gets a response."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from ferrule.server.errors import ErrorType, RequestError

CancelFunction = Callable[[RequestError], None]

_active_scopes: set[CancelFunction] = set()


@contextlib.asynccontextmanager
async def create_cancel_scope() -> AsyncIterator[CancelFunction]:
    """Yield a function that cancels the block and makes it raise that function's argument."""
    timeout = asyncio.timeout(None)
    reason: RequestError | None = None

    def cancel_scope(error: RequestError) -> None:
        nonlocal reason
        if reason is None:
            reason = error
            timeout.reschedule(0)

    _active_scopes.add(cancel_scope)
    try:
        async with timeout:
            yield cancel_scope
    except TimeoutError:
        if reason is None:
            raise
        raise reason from None
    finally:
        _active_scopes.remove(cancel_scope)


def cancel_all_scopes() -> None:
    """Fail every active scope with a `shutting_down` error."""
    for cancel_scope in _active_scopes:
        cancel_scope(
            RequestError(
                "the server is shutting down", type=ErrorType.UNAVAILABLE, code="shutting_down"
            )
        )
