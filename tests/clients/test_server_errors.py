"""The bodies of 5xx responses."""

import sys

import pytest

from ferrule.server.api.transport.error_responses import build_client_error
from ferrule.server.errors import ErrorType, RequestError
from tests.support.chat_requests import build_chat_body

MODULE_PATH = f"{sys.prefix}/lib/site-packages/ferrule/server/engine/grammar.py"
TRACEBACK = f'Traceback (most recent call last):\n  File "{MODULE_PATH}", line 86\nKeyError: 241'
MESSAGES = {
    f"the matcher failed: {TRACEBACK}": "the matcher failed; see the server's log",
    TRACEBACK: "internal error; see the server's log",
    "panic: overflow\nstack backtrace:\n 0: unwind": "panic: overflow; see the server's log",
    f"cannot open '{MODULE_PATH}'": "cannot open 'grammar.py'; see the server's log",
    r"cannot open C:\Users\ann\model.gguf": "cannot open model.gguf; see the server's log",
    "cannot load owner/repo/model.gguf": "cannot load owner/repo/model.gguf",
}


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses", "messages"])
@pytest.mark.parametrize(("original", "expected"), MESSAGES.items())
def test_error_response_with_status_500_omits_traceback_and_directories(
    fake_model_server, path, original, expected
):
    fake_model_server.model.set_error(RequestError(original, type=ErrorType.INTERNAL))
    request = {"completions": {"prompt": "Hi"}, "responses": {"input": "Hi"}}.get(
        path, build_chat_body()
    )
    response = fake_model_server.http.post(f"/v1/{path}", json=request)
    assert (response.status_code, response.json()["error"]["message"]) == (500, expected)


def test_build_client_error_with_traceback_redacts_message_and_logs_original(caplog):
    error = build_client_error(
        RequestError(f"the matcher failed: {TRACEBACK}", type=ErrorType.INTERNAL)
    )
    assert error.message == "the matcher failed; see the server's log"
    assert MODULE_PATH in caplog.text
