"""POST /v1/embeddings."""

import asyncio
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Response
from pydantic import Field, field_validator

from ferrule.server.api.common.extension_fields import ExtensibleModel
from ferrule.server.api.transport.request_body import describe_body
from ferrule.server.api.transport.request_context import AuthenticatedContext
from ferrule.server.limits import MAX_EMBEDDING_INPUTS
from ferrule.server.pipeline.embedding_service import EmbeddingOutput

router = APIRouter()

# Below this vector count, serializing is faster than dispatching to a thread.
_MIN_VECTORS_FOR_THREAD = 16


class EmbeddingRequest(ExtensibleModel):
    input: list[str]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    add_special_tokens: Literal[True] = True

    @field_validator("input", mode="plain", json_schema_input_type=str | list[str])
    @classmethod
    def _validate_input(cls, value: Any) -> list[str]:
        texts = value if isinstance(value, list) else [value]
        if texts is value and texts and isinstance(texts[0], int | list):
            raise ValueError(
                "token ids are not supported, because they come from another model's vocabulary. "
                "Send strings; in LangChain, pass check_embedding_ctx_length=False."
            )
        if not 0 < len(texts) <= MAX_EMBEDDING_INPUTS:
            raise ValueError(f"send 1 to {MAX_EMBEDDING_INPUTS} texts, not {len(texts)}")
        for index, text in enumerate(texts):
            if not isinstance(text, str) or not text:
                raise ValueError(f"text {index} must be a string that is not empty")
        return texts


@router.post("/v1/embeddings", openapi_extra=describe_body(EmbeddingRequest))
async def create_embeddings(context: AuthenticatedContext) -> Response:
    body = await context.parse_body(EmbeddingRequest)
    model = await context.enter_context(
        context.models.acquire_embedding_model(body.model, context.tenant_id)
    )
    embedding = model.embed_texts(body.input, context.tenant_id, body.dimensions)
    result = await context.run_until_disconnect(embedding)
    if len(body.input) < _MIN_VECTORS_FOR_THREAD:
        content = _serialize_embeddings(result, model.name, body.encoding_format)
    else:
        content = await asyncio.to_thread(
            _serialize_embeddings, result, model.name, body.encoding_format
        )
    headers = (
        {"X-Ferrule-Trimmed-Inputs": str(result.num_truncated)} if result.num_truncated else {}
    )
    return Response(content, headers=headers, media_type="application/json")


def _serialize_embeddings(result: EmbeddingOutput, model: str, encoding: str) -> bytes:
    # Encoding each row separately limits how long the GIL is held. msgspec encodes bytes as base64.
    rows = (row.tobytes() if encoding == "base64" else row.tolist() for row in result.vectors)
    data = [
        msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": index, "embedding": row}))
        for index, row in enumerate(rows)
    ]
    usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
    return msgspec.json.encode({"object": "list", "model": model, "data": data, "usage": usage})
