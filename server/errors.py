"""Errors that a user can correct. Each message names the cause, so none needs a traceback."""

from enum import StrEnum, auto

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class SetupError(Exception):
    """Start-up or a command fails because the model, template or a setting is invalid."""


class ErrorType(StrEnum):
    INVALID_REQUEST = auto()
    UNAUTHENTICATED = auto()
    FORBIDDEN = auto()
    NOT_FOUND = auto()
    TIMEOUT = auto()
    TOO_LARGE = auto()
    # The model's output failed validation.
    INVALID_OUTPUT = auto()
    OVERLOADED = auto()
    # The client disconnected before the response.
    CANCELLED = auto()
    INTERNAL = auto()
    UNAVAILABLE = auto()

    @property
    def is_server_fault(self) -> bool:
        return self in (ErrorType.INTERNAL, ErrorType.UNAVAILABLE)


class RequestError(Exception):
    """One request is rejected or fails. `api.transport.error_responses` maps it to HTTP."""

    def __init__(
        self,
        message: str,
        *,
        type: ErrorType = ErrorType.INVALID_REQUEST,
        code: str | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.type = type
        self.code = code
        self.param = param


class ContextLengthError(RequestError):
    def __init__(self, num_tokens: int, n_ctx: int, *, is_exact: bool = True) -> None:
        # LangChain, pydantic-ai and LiteLLM each recognise an overflow by one of these phrases.
        super().__init__(
            f"prompt is too long: {num_tokens} tokens > {n_ctx - 1} maximum; the input exceeds the "
            f"context window{'' if is_exact else ', and counting stopped early'}. The request "
            "exceeds the available context size, so shorten it or raise the server's n_ctx.",
            code=CONTEXT_LENGTH_EXCEEDED,
            param="messages",
        )
