"""Run a chat template, which is untrusted code, in a child process.

Jinja's sandbox blocks access to files and Python's internals, but does not limit time or memory:
`'x' * 10**10`, `10**10**10` and many filters run within one C call, which no counter or trace
function can interrupt. Templates therefore run in `interpreter`, which sets OS limits on its CPU
time and address space. Worker processes are reused and shared by all templates, so a rendering
costs one round trip through a socket.
"""

import contextlib
import math
import pickle
import signal
from collections.abc import Iterator, Mapping
from typing import Any

from . import interpreter, worker_pool
from .errors import TemplateLimitError, TemplateProcessError, TemplateRenderError
from .special_token_escaping import remove_taint_markers

MAX_SOURCE_CHARACTERS = 1_000_000
MAX_PROBING_SECONDS = 5
# Some legitimate templates scan the whole history for each message, which is quadratic.
RENDER_SECONDS = 0.5
RENDER_SECONDS_PER_ITEM = 0.005
MAX_RENDER_SECONDS = 10
OUTPUT_CHARACTERS = 100_000
OUTPUT_CHARACTERS_PER_BYTE = 16

_WORKERS = worker_pool.WorkerPool()


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise TemplateLimitError(
                f"The chat template is longer than the limit of {MAX_SOURCE_CHARACTERS:,} "
                "characters."
            )
        self._source = source
        self._remaining_probe_seconds = math.inf

    @contextlib.contextmanager
    def limit_probe_time(self) -> Iterator[None]:
        """Limit the total CPU time of the renderings in the block to `MAX_PROBING_SECONDS`."""
        self._remaining_probe_seconds = MAX_PROBING_SECONDS
        try:
            yield
        finally:
            self._remaining_probe_seconds = math.inf

    def render_text(self, variables: Mapping[str, Any]) -> str:
        num_items = len(variables["messages"]) + len(variables.get("tools", ()))
        seconds = min(RENDER_SECONDS + RENDER_SECONDS_PER_ITEM * num_items, MAX_RENDER_SECONDS)
        pickled = pickle.dumps(variables)
        max_characters = OUTPUT_CHARACTERS + OUTPUT_CHARACTERS_PER_BYTE * len(pickled)
        outcome, text, seconds_used = _call_worker(self._source, pickled, seconds, max_characters)
        self._remaining_probe_seconds -= seconds_used
        if self._remaining_probe_seconds < 0:
            raise TemplateLimitError(
                f"The chat template took longer to probe than the limit of {MAX_PROBING_SECONDS} s."
            )
        if outcome == "text":
            return str(text)
        error_class = TemplateLimitError if outcome == "limit" else TemplateRenderError
        raise error_class(f"The chat template {remove_taint_markers(text)}")


def _call_worker(source: str, variables: bytes, seconds: float, max_characters: int) -> Any:
    try:
        return _WORKERS.send_request(source, variables, seconds, max_characters)
    except worker_pool.WorkerExitedError as error:
        if error.exit_status == -signal.SIGPROF:
            raise TemplateLimitError(
                f"The chat template ran past its time limit: {seconds:.2g} s to render this "
                f"conversation, or {interpreter.MAX_COMPILE_SECONDS} s to compile."
            ) from None
        reason = f"exited with status {error.exit_status}"
    except worker_pool.WorkerStalledError:
        reason = f"used no CPU time for {worker_pool.IDLE_TIMEOUT_SECONDS} s and was terminated"
    except OSError as error:
        reason = f"could not start: {error.strerror}"
    raise TemplateProcessError(f"The chat template process {reason}.")
