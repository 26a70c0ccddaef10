"""One server instance with its own engine, which the gateway calls through a Ray handle."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

import ray
from prometheus_client import Metric
from ray import serve
from starlette.types import Message, Scope

from ferrule.server.api.app import create_app
from ferrule.server.cluster.node_key import check_node_api_key
from ferrule.server.config import Settings
from ferrule.server.config.api_keys import describe_authentication
from ferrule.server.hardware.host_resources import count_usable_cores
from ferrule.server.model_manager import ModelManager
from ferrule.server.telemetry import configure_logging
from ferrule.server.telemetry.metrics import REGISTRY

logger = logging.getLogger(__name__)


class Replica:
    # Ray awaits the constructor, and routes nothing here until it has returned.
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        self._exit_stack = contextlib.AsyncExitStack()
        configure_logging(settings.log_format)
        check_node_api_key(settings)
        logger.info("%s", describe_authentication(settings.api_key))
        # Ray does not enforce `num_cpus`, so each engine would otherwise use every core.
        resources = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
        threads = settings.n_threads or max(
            min(int(resources.get("CPU", 0)), count_usable_cores()), 1
        )
        settings = settings.model_copy(update={"n_threads": threads})
        self._model_manager = await asyncio.to_thread(ModelManager, settings)
        self._app = create_app(self._model_manager, settings)
        await self._exit_stack.enter_async_context(self._model_manager.run_models())

    async def __del__(self) -> None:
        await self._exit_stack.aclose()

    async def check_health(self) -> None:
        self._model_manager.check_ready()

    async def serve_request(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """Yield the app's ASGI messages. Cancellation reaches the app as `http.disconnect`."""
        request_messages = [{"type": "http.request", "body": body}]
        disconnected = asyncio.Event()
        response_messages = asyncio.Queue[Message | None]()

        async def receive() -> Message:
            if request_messages:
                return request_messages.pop()
            await disconnected.wait()
            return {"type": "http.disconnect"}

        app_task = asyncio.create_task(self._app(scope, receive, response_messages.put))
        app_task.add_done_callback(lambda _: response_messages.put_nowait(None))
        try:
            while message := await response_messages.get():
                yield message
        finally:
            disconnected.set()
            await app_task

    async def collect_metrics(self) -> list[Metric]:
        label = {"replica": serve.get_replica_context().replica_id.unique_id}
        families = list(REGISTRY.collect())
        for family in families:
            family.samples = [s._replace(labels=s.labels | label) for s in family.samples]
        return families
