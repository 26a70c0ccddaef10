"""The thread pool that renders prompts and builds grammars, which can each take seconds.

This pool is separate from the event loop's default executor, whose tasks (parsing request bodies
and validating the calls of running streams) must not queue behind expensive requests.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_executor = ThreadPoolExecutor(thread_name_prefix="preprocess")


async def run_in_preprocess_thread(function: Callable[..., Result], *arguments: object) -> Result:
    context = contextvars.copy_context()
    return await asyncio.wrap_future(_executor.submit(context.run, function, *arguments))
