"""The engine process of an embedding model. Each step tokenizes a chunk and computes one batch."""

import numpy as np
from numpy.typing import NDArray

from ferrule.server.engine.backend.embedding_context import EmbeddingContext, load_embedding_model
from ferrule.server.engine.backend.interface import BackendError
from ferrule.server.engine.messages import (
    AbortRequest,
    EmbedRequest,
    EngineReady,
    EngineResponse,
    RpcRequest,
)
from ferrule.server.engine.params import TokenizerInfo
from ferrule.server.engine.scheduler.embedding_scheduler import EmbeddingScheduler
from ferrule.server.engine.worker.connection import WorkerConnection, run_worker


def serve_model(connection: WorkerConnection) -> None:
    context = load_embedding_model(connection.config)
    scheduler = EmbeddingScheduler(context)
    ready = EngineReady(TokenizerInfo(), context.n_ctx, context.startup_log_lines)
    connection.report_ready(ready, max_running_requests=context.max_texts)
    while True:
        while not (scheduler.has_unfinished_requests and connection.commands.empty()):
            match connection.commands.get():
                case RpcRequest(request_id, EmbedRequest() as payload):
                    scheduler.add_request(request_id, payload)
                case AbortRequest(request_id):
                    scheduler.abort_request(request_id)
        if responses := _run_step(connection, context, scheduler):
            connection.send_message(responses)


def _run_step(
    connection: WorkerConnection, context: EmbeddingContext, scheduler: EmbeddingScheduler
) -> list[EngineResponse]:
    with connection.watchdog.watch_preprocessing(scheduler.bytes_to_tokenize):
        failures = scheduler.tokenize_next_chunks()
    if not (batch := scheduler.schedule_batch()):
        return failures
    texts = [item.token_ids for item in batch]
    result: NDArray[np.float32] | BackendError
    try:
        with connection.guard_step(sum(map(len, texts))):
            result = context.embed_texts(texts)
    except BackendError as error:
        result = error
    return failures + scheduler.update_from_output(batch, result)


if __name__ == "__main__":
    run_worker(serve_model)
